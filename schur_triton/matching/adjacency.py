"""A range of graphs, pruned and indexed for matching."""

import numpy as np

from schur_triton.data.graphs import Graphs
from schur_triton.templates.constraints import Constraint

NONADJACENT, ADJACENT, SAME = 0, 1, 2

_TABLE_BYTES = 1 << 26

# Pruning only saves time, and peeling a long chain to its end would take a round for each link.
_PRUNING_ROUNDS = 8


class Adjacency:
    """The graphs `first, ..., last - 1`, without the edges at vertices below `min_degree`.

    Vertices are relabelled from 0, by graph and then by decreasing degree. Rings and cliques are
    matched from their smallest vertex, so a hub is a search root once and never an inner vertex.

    Attributes:
        original: Each vertex's global index.
        graph: Each vertex's graph, counted from `first`.
        degree: Each vertex's degree after pruning.
        neighbours: The concatenated, sorted adjacency lists.
        start: The offset of each vertex's list.
    """

    def __init__(self, graphs: Graphs, first: int, last: int, min_degree: int) -> None:
        vertex_ptr = graphs.vertex_ptr[first : last + 1].numpy()
        sizes, count = np.diff(vertex_ptr), int(vertex_ptr[-1] - vertex_ptr[0])
        edges = graphs.edges[int(graphs.edge_ptr[first]) : int(graphs.edge_ptr[last])].numpy()
        endpoints = np.ascontiguousarray(edges.T) - vertex_ptr[0]
        full_degree = np.bincount(endpoints.ravel(), minlength=count)
        endpoints, degree = _prune(endpoints, full_degree, min_degree)

        self.graph = np.repeat(np.arange(len(sizes)), sizes)
        order = np.argsort(self.graph * count - degree, kind="stable")
        # The narrowest dtype, since millions of instances may accumulate before the limit is hit.
        self.original = (order + vertex_ptr[0]).astype(np.min_scalar_type(vertex_ptr[-1]))
        self.degree = degree[order]
        self._full_degree, self._x = full_degree[order], graphs.x
        self._masks: dict[Constraint, np.ndarray] = {}
        self.start = np.cumsum(self.degree) - self.degree
        vertices = np.arange(count)
        new_index = np.empty_like(order)
        new_index[order] = vertices
        endpoints = new_index[endpoints]
        self._edge_keys = np.sort(endpoints * count + endpoints[::-1], axis=None)
        sources = np.repeat(vertices, self.degree)
        self.neighbours = self._edge_keys - sources * count

        # The pair (u, v) has the slot u * stride + v. Pairs within graphs never collide if the
        # stride is the largest graph's size. With a smaller one, a hit needs an exact lookup.
        self._stride = int(min(sizes.max(), _TABLE_BYTES // max(count, 1)))
        self._is_exact = self._stride == sizes.max()
        self._table = np.zeros(count * (self._stride + 1), np.uint8)
        self._table[sources * self._stride + self.neighbours] = ADJACENT
        self._table[vertices * self._stride + vertices] = SAME

    def get_mask(self, constraint: Constraint) -> np.ndarray:
        """Returns `[vertices]`: whether each has the label, and the degree before pruning."""
        if constraint not in self._masks:
            mask = (self._full_degree == constraint.degree) | (constraint.degree < 0)
            if constraint.categories:
                labels = self._x[:, constraint.column].numpy()[self.original]
                mask &= np.isin(labels, constraint.categories)
            self._masks[constraint] = mask
        return self._masks[constraint]

    def get_relations(self, vertices: np.ndarray, others: np.ndarray, anchor: int) -> np.ndarray:
        """Returns whether `vertices[n]` and `others[d, n]` are `NONADJACENT`, `ADJACENT` or `SAME`.

        Each pair must lie in one graph, and `others[anchor]` must be adjacent to `vertices`.
        """
        relation = self._table.take(vertices * self._stride + others)
        if not self._is_exact:
            # Most hits are the anchor or a repeated vertex, which need no binary search.
            same = others == vertices
            relation[anchor] = NONADJACENT
            rows, columns = np.nonzero((relation != NONADJACENT) & ~same)
            is_edge = self._has_edges(others[rows, columns], vertices[columns])
            relation[rows, columns] = np.where(is_edge, ADJACENT, NONADJACENT)
            relation[anchor] = ADJACENT
            np.putmask(relation, same, SAME)
        return relation

    def _has_edges(self, u: np.ndarray, v: np.ndarray) -> np.ndarray:
        keys = u * len(self.degree) + v
        return self._edge_keys.take(self._edge_keys.searchsorted(keys), mode="clip") == keys


def _prune(edges: np.ndarray, degree: np.ndarray, min_degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Peels `[2, edges]` towards the `min_degree`-core. Returns the edges and their degrees."""
    for _ in range(_PRUNING_ROUNDS):
        mask = (degree >= min_degree).take(edges).all(0)
        if mask.all():
            break
        edges = edges.compress(mask, axis=1)
        degree = np.bincount(edges.ravel(), minlength=len(degree))
    return edges, degree
