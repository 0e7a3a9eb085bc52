"""The paper's equations, with loops over domains. Shares no code with the implementation."""

import networkx as nx
import numpy as np
import torch

# By precision, as a fraction of the largest expected value.
TOLERANCE = {
    "float64": 1e-12,
    "float32": 3e-6,
    "tf32": 8e-3,
    "float16": 3e-3,
    "bfloat16": 2.5e-2,
    "model": 1e-4,
}


def assert_matches(actual, expected, precision=None):
    """Compares every element, so that one wrong ring among thousands fails."""
    tolerance = TOLERANCE[precision or str(actual.dtype).removeprefix("torch.")]
    scale = float(expected.detach().abs().max()) if expected.numel() else 0.0
    torch.testing.assert_close(
        actual.detach().cpu().double(), expected.detach().double(), rtol=0, atol=tolerance * scale
    )


def compute_projectors(graph):
    """The projectors onto the Laplacian's eigenspaces, by descending eigenvalue."""
    adjacency = nx.to_numpy_array(graph)
    values, vectors = np.linalg.eigh(np.diag(adjacency.sum(1)) - adjacency)
    rounded = values.round(8)
    spaces = [vectors[:, rounded == value] for value in sorted(set(rounded), reverse=True)]
    return [torch.from_numpy(space @ space.T) for space in spaces]


def schur(x, templates, counts, weight, bias=None):
    """Equation 9 on each instance, plus a bias for each orbit of vertices."""
    results = [x.new_zeros(0, weight.shape[2]) + 0 * (x.sum() + weight.sum())]
    row = space = orbit = 0
    for template, count in zip(templates, counts, strict=True):
        size = template.num_vertices
        graph = nx.empty_graph(size)
        graph.add_edges_from(template.edges)
        spaces = compute_projectors(graph)
        instances = x[row : row + count * size].view(count, size, x.shape[1])
        y = sum(p @ instances @ weight[space + b] for b, p in enumerate(spaces))
        if bias is not None:
            y = y + bias[[orbit + index for index in template.orbits]]
        results.append(y.flatten(0, 1))
        row, space, orbit = row + count * size, space + len(spaces), orbit + template.num_orbits
    return torch.cat(results)


def _index_rows(domains, order):
    if order == 0:
        return {d: d for d in range(len(domains))}
    keys = [(d, v) for d, domain in enumerate(domains) for v in domain]
    return {key: row for row, key in enumerate(keys)}


def gather(x, sources, targets, source_order, target_order, min_overlap=1):
    """Message passing between domains, which are lists of vertices (Appendix E.2)."""
    source_row, target_row = _index_rows(sources, source_order), _index_rows(targets, target_order)
    summed, identity = torch.zeros(2, len(target_row), len(source_row), dtype=x.dtype)
    for t, target in enumerate(targets):
        for s, source in enumerate(sources):
            shared = set(source) & set(target)
            if len(shared) < min_overlap:
                continue
            for target_key in [(t, v) for v in shared] if target_order else [t]:
                for source_key in [(s, u) for u in shared] if source_order else [s]:
                    summed[target_row[target_key], source_row[source_key]] += 1
                if source_order and target_order:
                    identity[target_row[target_key], source_row[s, target_key[1]]] += 1
    return torch.cat([summed @ x, identity @ x], 1) if source_order and target_order else summed @ x


def readout(x, sizes):
    return torch.cat([x[:0], *(part.sum(0, keepdim=True) for part in x.split(sizes))])


def linmaps(x, sizes):
    sums = readout(x, sizes).repeat_interleave(torch.tensor(sizes, dtype=torch.long), 0)
    return torch.cat([sums, x], 1)
