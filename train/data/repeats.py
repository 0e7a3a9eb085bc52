"""Finds repeated graphs in data that has no structures to canonicalise."""

import numpy as np
import torch
from torch import Tensor

from schur_triton.data.graphs import Graphs

_REFINEMENT_ROUNDS = 6
# OGB's element, aromaticity and ring membership, and its bond type: protonation changes none.
_PARENT_ATOM_COLUMNS, _PARENT_BOND_COLUMNS = [0, 7, 8], [0]


def group_repeats(graphs: Graphs, has_ogb_features: bool, data_version: int) -> Tensor:
    """Returns a key for each graph, `[graphs]`: its Weisfeiler-Lehman hash, equal for duplicates.

    With `has_ogb_features`, the hash is that of the largest fragment in any protonation state.
    """
    # Without features, the hash would merge different graphs, such as all regular ones of a size.
    if data_version == 1 or not (has_ogb_features or (graphs.x != graphs.x[:1]).any()):
        return torch.arange(len(graphs))
    x, edge_attr, (starts, ends) = graphs.x, graphs.edge_attr, graphs.edges.numpy().T
    if has_ogb_features:
        x, edge_attr = x[:, _PARENT_ATOM_COLUMNS], edge_attr[:, _PARENT_BOND_COLUMNS]
    colors, edge_colors = _hash_rows(x), _hash_rows(edge_attr)
    for _ in range(_REFINEMENT_ROUNDS):
        sums = colors.copy()
        np.add.at(sums, starts, _mix_bits(colors[ends] ^ edge_colors))
        np.add.at(sums, ends, _mix_bits(colors[starts] ^ edge_colors))
        colors = _mix_bits(sums)
    graph_indices = np.arange(len(graphs)).repeat(graphs.vertex_ptr.diff().numpy())
    hashes = np.zeros(len(graphs), np.uint64)
    if has_ogb_features:
        np.maximum.at(hashes, graph_indices, _hash_components(colors, starts, ends))
    else:
        np.add.at(hashes, graph_indices, colors)
    return torch.from_numpy(hashes.view(np.int64))


def _hash_components(colors: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Returns the hash of each vertex's component, with the component's size in its top bits."""
    from scipy.sparse import coo_array  # type: ignore[import-untyped]
    from scipy.sparse.csgraph import connected_components  # type: ignore[import-untyped]

    adjacency = coo_array((np.ones(len(starts), bool), (starts, ends)), (len(colors),) * 2)
    count, components = connected_components(adjacency, directed=False)
    sums = np.zeros(count, np.uint64)
    np.add.at(sums, components, colors)
    return (np.bincount(components).astype(np.uint64) << 52 | sums >> 12)[components]


def _hash_rows(features: Tensor) -> np.ndarray:
    hashes = np.zeros(len(features), np.uint64)
    for column in features.flatten(1).T:
        hashes = _mix_bits(hashes ^ column.double().contiguous().numpy().view(np.uint64))
    return hashes


def _mix_bits(values: np.ndarray) -> np.ndarray:
    """SplitMix64's step."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> 31
