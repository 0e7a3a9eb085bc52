"""The layers, as one would write them in eager torch."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from schur_kernels import TransferPlan
from schur_kernels.indexing.index_pairs import IndexPairs
from schur_profiling.baselines.ops import Pairs
from schur_triton import Template
from schur_triton.nn.map_bases import list_schur_indices


class Eigenbasis:
    """The Schur layer on one template, from the vertices in `index` and back into `out`."""

    def __init__(self, template: Template, like: Tensor) -> None:
        spaces = torch.repeat_interleave(torch.tensor(template.multiplicities))
        self.basis, self.spaces = template.basis.to(like), spaces.to(like.device)
        self.orbits = template.tuple_orbits(1).to(like.device)

    def __call__(self, out: Tensor, x: Tensor, index: Tensor, weight: Tensor, bias: Tensor) -> None:
        spectrum = self.basis.T @ x.index_select(0, index.flatten()).view(len(index), -1)
        mapped = spectrum.view(*index.shape, -1) @ weight.index_select(0, self.spaces)
        rows = (self.basis @ mapped.flatten(1)).view_as(mapped) + bias[self.orbits, None]
        out.index_add_(0, index.flatten(), rows.flatten(0, 1))


class OrbitWeights:
    """As `Eigenbasis`, for the complete layer: all its weights form one matrix."""

    def __init__(self, template: Template, like: Tensor) -> None:
        self.pairs, self.orbits = (template.tuple_orbits(k).to(like.device) for k in (2, 1))

    def __call__(self, out: Tensor, x: Tensor, index: Tensor, weight: Tensor, bias: Tensor) -> None:
        vertices = index.T.flatten()
        instances = x.index_select(0, vertices).view(index.shape[1], -1)
        blocks = weight.index_select(0, self.pairs.flatten()).unflatten(0, self.pairs.shape)
        matrix = blocks.permute(1, 2, 0, 3).flatten(2).flatten(0, 1)
        rows = torch.addmm(bias[self.orbits].flatten(), instances, matrix)
        out.index_add_(0, vertices, rows.view(len(vertices), -1))


class SecondOrderSchur:
    """Theorem 3 on one template: in the eigenbasis, a weight for each entry and its transpose."""

    def __init__(self, template: Template, like: Tensor) -> None:
        index = {pair: n for n, pair in enumerate(list_schur_indices(template, 2))}
        spaces = [s for s, count in enumerate(template.multiplicities) for _ in range(count)]
        entries = list(product(spaces, repeat=2))
        device = like.device
        self.straight = torch.tensor([index[ab, ab] for ab in entries], device=device)
        self.swapped = torch.tensor([index[ab, ab[::-1]] for ab in entries], device=device)
        self.can_swap = like.new_tensor([a != b for a, b in entries]).view(-1, 1, 1)
        self.basis, self.orbits = template.basis.to(like), template.tuple_orbits(2).to(device)

    def __call__(self, instances: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        basis, square = self.basis, self.orbits.shape
        z = torch.einsum("ia,nijc->najc", basis, instances.unflatten(1, square))
        z = torch.einsum("jb,najc->abnc", basis, z)
        swapped = weight.index_select(0, self.swapped) * self.can_swap
        straight = z.flatten(0, 1) @ weight.index_select(0, self.straight)
        y = torch.baddbmm(straight, z.transpose(0, 1).flatten(0, 1), swapped)
        y = torch.einsum("jb,abnc->najc", basis, y.unflatten(0, square))
        return torch.einsum("ia,najc->nijc", basis, y) + bias[self.orbits]


class Linmaps:
    """Each named map by einsum and broadcast, concatenated, and then a Linear."""

    def __init__(self, names: tuple[str, ...], template: Template, like: Tensor) -> None:
        self.halves, self.size = [name.split("->") for name in names], template.num_vertices
        self.eye = torch.eye(self.size).to(like)[..., None]

    def __call__(self, instances: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        count, _, channels = instances.shape
        axes = [[self.size] * len(half) for half in self.halves[0]]
        x, parts, reduced = instances.view(count, *axes[0], channels), [], {}
        for source, target in self.halves:
            if source not in reduced:
                output_axes = "".join(letter for letter in "ab" if letter in source)
                reduced[source] = torch.einsum(f"n{source}z->n{output_axes}z", x)
            part = reduced[source].transpose(1, 2) if target == "ba" else reduced[source]
            for axis, letter in enumerate(target):
                if letter not in source or letter in target[:axis]:
                    part = part.unsqueeze(1 + axis)
            part = part * self.eye if len(set(target)) < len(target) else part
            parts.append(part.expand(count, *axes[1], channels))
        return torch.nn.functional.linear(torch.cat(parts, -1), weight.flatten(0, 1).T, bias[0])


class UnsortedPlan(TransferPlan):
    """Keeps the planner's index pairs unsorted, which is all that `index_add_` needs."""

    @staticmethod
    def _build_steps(links: Sequence[IndexPairs]) -> tuple[Any, ...]:
        return tuple(Pairs(*pairs) for pairs in links)


class Transfer:
    """Runs a plan's steps by `index_select` and `index_add_`, with the same arithmetic."""

    def __init__(self, plan: TransferPlan) -> None:
        self.sections = plan.sections
        self.inward, self.outward = (
            [step if isinstance(step, Pairs) else Pairs.from_row_map(step) for step in steps]
            for steps in (plan.inward, plan.outward)
        )

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        maps, channels, width = weight.shape
        for step in self.inward:
            x = step(x)
        if not self.sections:
            return torch.addmm(bias, x.view(-1, maps * channels), weight.flatten(0, 1))
        parts = x.split([section.items * section.reductions for section in self.sections])
        weights = weight.split([s.reductions * s.broadcasts for s in self.sections])
        outputs = []
        for section, part, part_weight in zip(self.sections, parts, weights, strict=True):
            rows = part.unflatten(0, (section.items, section.reductions))
            blocks = part_weight.unflatten(0, (section.reductions, section.broadcasts))
            outputs.append(torch.einsum("nac,abcd->nbd", rows, blocks).reshape(-1, width))
        x = torch.cat(outputs)
        for step in self.outward:
            x = step(x)
        return x + bias
