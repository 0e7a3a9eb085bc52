"""A network in the style of CIN (Bodnar et al., 2021) on `schur_kernels` alone.

It keeps states on vertices, edges and rings. Its buckets and overlap maps come from plain index
tensors, so any batching works. It learns to distinguish decalin from bicyclopentyl, which message
passing between vertices cannot.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from schur_kernels import (
    Buckets,
    Domains,
    RowMap,
    Spectra,
    Spectrum,
    gather,
    overlap_map,
    readout,
    schur,
)


def compute_ring_spectrum(size: int) -> Spectrum:
    shift = torch.eye(size, dtype=torch.float64).roll(1, 0)
    values, vectors = torch.linalg.eigh(2 * torch.eye(size) - shift - shift.T)
    multiplicities = values.round(decimals=8).unique_consecutive(return_counts=True)[1]
    return Spectrum(vectors, tuple(multiplicities.tolist()), orbits=(0,) * size)


SPECTRA = Spectra([compute_ring_spectrum(5), compute_ring_spectrum(6)])


class Complex(NamedTuple):
    vertex_ptr: Tensor
    buckets: Buckets
    vertex_to_edge: RowMap
    edge_to_ring: RowMap


def build_complex(vertex_ptr: Tensor, edges: Tensor, rings: list[Tensor]) -> Complex:
    """`edges` is `[edges, 2]`. `rings` has `[rings, size]` for each size, in cyclic order."""
    vertex_sets = Domains.from_buckets([torch.arange(int(vertex_ptr[-1]))[:, None]])
    edge_sets, ring_sets = Domains.from_buckets([edges]), Domains.from_buckets(rings)
    return Complex(
        vertex_ptr,
        Buckets(SPECTRA, [len(bucket) for bucket in rings]),
        overlap_map(vertex_sets, edge_sets, source_order=0, target_order=0),
        overlap_map(edge_sets, ring_sets, source_order=0, target_order=1, min_overlap=2),
    )


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(SPECTRA.num_eigenspaces, width, width) / width)
        self.edge_update, self.vertex_update = (nn.Linear(2 * width, width) for _ in range(2))

    def forward(self, states: list[Tensor], cells: Complex) -> list[Tensor]:
        vertex, edge, ring = states
        ring = ring + schur(edge, cells.buckets, self.weight, gather=cells.edge_to_ring).tanh()
        to_edge = gather(vertex, cells.vertex_to_edge), gather(ring, cells.edge_to_ring.T)
        edge = edge + self.edge_update(torch.cat(to_edge, 1)).tanh()
        to_vertex = vertex, gather(edge, cells.vertex_to_edge.T)
        return [vertex + self.vertex_update(torch.cat(to_vertex, 1)).tanh(), edge, ring]


class Net(nn.Module):
    def __init__(self, width: int = 8, depth: int = 2) -> None:
        super().__init__()
        self.initial_states = nn.Parameter(torch.randn(3, width))
        self.layers = nn.ModuleList(Layer(width) for _ in range(depth))
        self.output = nn.Linear(width, 1)

    def forward(self, cells: Complex) -> Tensor:
        edges = cells.vertex_to_edge
        row_counts = edges.num_sources, edges.num_targets, cells.buckets.num_rows
        states = [
            state.expand(count, -1)
            for state, count in zip(self.initial_states, row_counts, strict=True)
        ]
        for layer in self.layers:
            states = layer(states, cells)
        return self.output(readout(states[0], cells.vertex_ptr) / 10)[:, 0]


def main() -> float:
    """Returns the final loss, which is at least 0.69 unless the molecules are distinguished."""
    torch.manual_seed(0)
    five_rings = torch.tensor([[10, 11, 12, 13, 14], [15, 16, 17, 18, 19]])
    six_rings = torch.tensor([[0, 1, 2, 3, 4, 5], [0, 5, 6, 7, 8, 9]])
    ring_edges = [
        torch.stack([ring, ring.roll(1, 1)], 2).view(-1, 2) for ring in (five_rings, six_rings)
    ]
    edges = torch.cat([*ring_edges, torch.tensor([[10, 15]])]).sort().values.unique(dim=0)
    cells = build_complex(torch.tensor([0, 10, 20]), edges, [five_rings, six_rings])

    model, y = Net(), torch.tensor([0.0, 1.0])
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(cells), y)
        loss.backward()
        optimizer.step()
    print(f"Loss {loss.item():.4f}")
    return loss.item()


if __name__ == "__main__":
    main()
