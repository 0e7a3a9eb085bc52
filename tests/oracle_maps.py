"""Each family of maps as dense float64 matrices, by definition. Shares no implementation code."""

import math
from functools import cache, reduce
from itertools import product

import networkx as nx
import torch

from tests import oracle


def index_tuples(vertices, order):
    return {indices: row for row, indices in enumerate(product(vertices, repeat=order))}


def build_named_map(name, source, target, mean=False):
    """One P-tensor map between two vertex lists: a term for each value of its letters."""
    summed, broadcast = name.split("->")
    shared = [v for v in source if v in target]
    values = {
        letter: shared if letter.islower() else source if letter in summed else target
        for letter in summed + broadcast
    }
    rows, columns = index_tuples(target, len(broadcast)), index_tuples(source, len(summed))
    matrix = [[0] * len(columns) for _ in rows]
    for vertices in product(*values.values()):
        assignment = dict(zip(values, vertices, strict=True))
        matrix[rows[tuple(map(assignment.get, broadcast))]][
            columns[tuple(map(assignment.get, summed))]
        ] += 1
    terms = math.prod(len(values[letter]) for letter in set(summed) - set(broadcast)) if mean else 1
    return torch.tensor(matrix, dtype=torch.float64) / terms


def build_transfer_maps(names, sources, targets, min_overlap=1, mean=False):
    """`[maps, target rows, source rows]`, for all sources and targets (Appendix E.2)."""
    orders = [len(half) for half in names[0].split("->")]
    sizes = [
        [len(d) ** k for d in domains]
        for domains, k in zip((sources, targets), orders, strict=True)
    ]
    result = torch.zeros(len(names), sum(sizes[1]), sum(sizes[0]), dtype=torch.float64)
    for target, rows in zip(targets, result.split(sizes[1], 1) if targets else (), strict=True):
        overlaps = [len(set(source) & set(target)) >= min_overlap for source in sources]
        for s, block in enumerate(rows.split(sizes[0], 2) if sources else ()):
            if overlaps[s]:
                block += torch.stack([build_named_map(n, sources[s], target, mean) for n in names])
                block /= sum(overlaps) if mean else 1
    return result


def build_schur_maps(graph, order):
    """Projects onto one product of eigenspaces, and moves its axes to another of the same type."""
    spaces, size = oracle.compute_projectors(graph), len(graph)
    indices = list(product(range(len(spaces)), repeat=order))
    pairs = [
        (target, source)
        for target in indices
        for source in indices
        if sorted(target) == sorted(source)
    ]

    def get_sort_key(pair):
        rank = math.prod(round(float(spaces[space].trace())) for space in pair[0])
        return rank if order > 1 else 0, sorted(pair[0])

    maps = []
    for target, source in sorted(pairs, key=get_sort_key):
        projector = reduce(torch.kron, [spaces[i] for i in source], torch.ones(1, 1).double())
        unused = list(range(order))
        axes = [unused.pop([source[axis] for axis in unused].index(space)) for space in target]
        permuted = projector.view(*[size] * order, -1).permute(*axes, order)
        maps.append(permuted.reshape(projector.shape))
    return torch.stack(maps)


def find_automorphisms(template):
    graph = template.to_networkx()
    nx.set_node_attributes(graph, dict(enumerate(template.constraints)), "label")
    mappings = nx.vf2pp_all_isomorphisms(graph, graph, node_label="label")
    return [[image[v] for v in graph] for image in mappings]


def build_permutation_matrix(permutation, order):
    """The permutation's matrix on tensors of that order."""
    matrix = torch.eye(len(permutation), dtype=torch.float64)[permutation]
    return reduce(torch.kron, [matrix] * order, torch.ones(1, 1).double())


def build_orbit_masks(template, order):
    """`[orbits, m**order]`: the orbits of tuples, by first appearance."""
    group, rows = find_automorphisms(template), index_tuples(range(template.num_vertices), order)
    representatives = torch.tensor(
        [min(rows[tuple(g[v] for v in indices)] for g in group) for indices in rows]
    )
    return (representatives.unique()[:, None] == representatives).double()


@cache
def build_maps_and_biases(template, kind, in_order, out_order, linmap_names):
    size = template.num_vertices
    if kind == "linmaps":
        maps = build_transfer_maps(linmap_names, [range(size)], [range(size)])
        return maps, torch.ones(1, size**out_order).double()
    maps = build_orbit_masks(template, out_order + in_order).view(
        -1, size**out_order, size**in_order
    )
    has_equal_count = in_order == out_order == 1 and len(maps) == template.num_eigenspaces
    if kind == "schur" or has_equal_count:
        maps = build_schur_maps(template.to_networkx(), in_order)
    return maps, build_orbit_masks(template, out_order)


def apply_to_instances(x, weight, bias, families, counts, shared=False):
    """`Σ_b M_b T W_b + bias` on each instance T, given each template's maps and bias patterns."""
    results = []
    for (maps, patterns), count in zip(families, counts, strict=True):
        rows = count * maps.shape[2]
        instances = x[:rows].view(count, maps.shape[2], x.shape[1])
        y = torch.einsum("boi,nic,bcd->nod", maps, instances, weight[: len(maps)])
        results.append((y + patterns.T @ bias[: len(patterns)]).flatten(0, 1))
        x = x[rows:]
        if not shared:
            weight, bias = weight[len(maps) :], bias[len(patterns) :]
    return torch.cat(results)


def are_independent(maps):
    return int(torch.linalg.matrix_rank(maps.flatten(1))) == len(maps)
