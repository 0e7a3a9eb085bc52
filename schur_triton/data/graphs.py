"""Undirected graphs as flat arrays. All input graphs are validated and canonicalised here."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from schur_kernels import RowMap
from schur_kernels.indexing.ragged import compute_offsets


class DirectedEdgeAttrError(ValueError):
    """The two directions of an edge, or two copies of it, have different attributes."""


@dataclass(frozen=True, eq=False)
class Graphs:
    """Simple undirected graphs, with global vertex indices across the set.

    Build one with `from_data`, `from_edge_index`, `from_ptr` or `from_arrays`, which validate their
    input. Edges may come in one direction or both, repeated and in any order. Self-loops are
    dropped. An absent `x` or `edge_attr` becomes a column of zeros.

    Attributes:
        x: `[vertices, features]`.
        edges: `[edges, 2]`, each edge once as `(i, j)` with `i < j`, sorted.
        edge_attr: `[edges, features]`.
        y: `[graphs, targets]`, NaN where a label is missing.
        vertex_ptr: `[graphs + 1]`, the offset of each graph's vertices.
        edge_ptr: `[graphs + 1]`, the offset of each graph's edges.
    """

    x: Tensor
    edges: Tensor
    edge_attr: Tensor
    y: Tensor
    vertex_ptr: Tensor
    edge_ptr: Tensor

    def __len__(self) -> int:
        return self.vertex_ptr.shape[0] - 1

    @property
    def num_vertices(self) -> int:
        """The total number of vertices."""
        return self.x.shape[0]

    @property
    def num_edges(self) -> int:
        """The total number of undirected edges."""
        return self.edges.shape[0]

    def find_edge_rows(self, edge_index: Tensor) -> Tensor:
        """Returns `[columns]`: the row of `edges` for each column of a global `edge_index`."""
        _check_edge_index(edge_index)
        keys = _compute_edge_keys(self.edges.cpu().numpy().T, self.num_vertices)
        ends = edge_index.cpu().long().numpy()
        query_keys = _compute_edge_keys(ends, self.num_vertices)
        edge_rows = keys.searchsorted(query_keys)
        in_range = not ends.size or (ends.min() >= 0 and ends.max() < self.num_vertices)
        if not (in_range and np.array_equal(np.append(keys, -1)[edge_rows], query_keys)):
            raise ValueError("edge_index has a column that is not an edge of these graphs")
        return torch.from_numpy(edge_rows).to(self.edges.device)

    def column_to_edge(self, edge_index: Tensor) -> RowMap:
        """Returns the map from rows in the order of `edge_index` to rows in that of `edges`.

        It sums an edge's two directions and drops self-loops. Its `.T` copies back.

        Args:
            edge_index: `[2, columns]`, with global vertex indices.

        Raises:
            ValueError: If a column is neither a self-loop nor an edge of these graphs.
        """
        columns = (edge_index[0] != edge_index[1]).nonzero()[:, 0]
        edge_rows = self.find_edge_rows(edge_index[:, columns])
        return RowMap.from_pairs(columns, edge_rows, edge_index.shape[1], self.num_edges)

    def to(self, device: torch.device | str) -> Self:
        """Returns the graphs with every tensor on `device`."""
        return type(self)(*(tensor.to(device) for tensor in vars(self).values()))

    @classmethod
    def from_arrays(
        cls,
        num_nodes: Tensor,
        num_edges: Tensor,
        edge_index: Tensor,
        x: Tensor | None = None,
        edge_attr: Tensor | None = None,
        y: Tensor | None = None,
    ) -> Self:
        """Builds a set from the graphs' concatenated arrays.

        Args:
            num_nodes: `[graphs]`, each graph's vertex count.
            num_edges: `[graphs]`, each graph's number of columns in `edge_index`.
            edge_index: `[2, columns]`, with vertex indices local to each graph.
            x: `[vertices]` or `[vertices, features]`.
            edge_attr: `[columns]` or `[columns, features]`.
            y: `[graphs]` or `[graphs, targets]`.

        Returns:
            The graphs, on the CPU.

        Raises:
            TypeError: If `edge_index` is floating-point.
            ValueError: If shapes disagree, an edge has a vertex outside its graph, or two copies of
                an edge differ in `edge_attr`.
        """
        _check_edge_index(edge_index)
        vertex_ptr, num_columns = compute_offsets(num_nodes.cpu().long()), int(num_edges.sum())
        if edge_index.shape[1] != num_columns:
            raise ValueError(f"edge_index has {edge_index.shape[1]} columns, not {num_columns}")
        graph = np.repeat(np.arange(len(num_edges)), num_edges.cpu().long().numpy())
        ends = edge_index.cpu().long().numpy() + vertex_ptr.numpy()[graph]
        return cls._canonicalise(vertex_ptr, ends, graph, x, edge_attr, y)

    @classmethod
    def from_ptr(
        cls,
        edge_index: Tensor,
        ptr: Tensor,
        x: Tensor | None = None,
        edge_attr: Tensor | None = None,
        y: Tensor | None = None,
    ) -> Self:
        """Builds a set from graphs that are concatenated as in a PyG `Batch`.

        Args:
            edge_index: `[2, columns]`, with global vertex indices, in any order.
            ptr: `[graphs + 1]`. Graph `g` has the vertices `range(ptr[g], ptr[g + 1])`.
            x: `[vertices]` or `[vertices, features]`.
            edge_attr: `[columns]` or `[columns, features]`.
            y: `[graphs]` or `[graphs, targets]`.

        Returns:
            The graphs, on the CPU.

        Raises:
            TypeError: If `edge_index` is floating-point.
            ValueError: If `ptr` is not sorted from 0, or as in `from_arrays`.
        """
        _check_edge_index(edge_index)
        ptr, ends = ptr.cpu().long(), edge_index.cpu().long().numpy()
        starts = ptr.numpy()
        if starts.ndim != 1 or len(starts) < 2 or starts[0] or (starts[1:] < starts[:-1]).any():
            raise ValueError("ptr must have shape [graphs + 1], start at 0 and be sorted")
        graph = starts[1:-1].searchsorted(ends[0], "right")
        return cls._canonicalise(ptr, ends, graph, x, edge_attr, y)

    @classmethod
    def _canonicalise(
        cls,
        vertex_ptr: Tensor,
        ends: np.ndarray,
        graph: np.ndarray,
        x: Tensor | None,
        edge_attr: Tensor | None,
        y: Tensor | None,
    ) -> Self:
        """Takes `[2, columns]` of global vertex indices, and each column's graph.

        It runs for each batch of a PyG loader, so it uses NumPy, which has less overhead per call.
        """
        starts, num_graphs = vertex_ptr.numpy(), len(vertex_ptr) - 1
        num_vertices = int(starts[-1])
        x = _as_rows("x", x, num_vertices)
        y = torch.empty(num_graphs, 0) if y is None else _as_rows("y", y, num_graphs).float()

        def format_edge(column: Any) -> str:
            return str(tuple((ends[:, column] - starts[graph[column]]).tolist()))

        low, high = np.minimum(*ends), np.maximum(*ends)
        outside = (low < starts[graph]) | (high >= starts[1:][graph])
        if outside.any():
            column = outside.argmax()
            raise ValueError(
                f"edge_index of graph {graph[column]} has the edge {format_edge(column)}, but that "
                f"graph has {np.diff(starts)[graph[column]]} vertices"
            )

        columns = np.flatnonzero(ends[0] != ends[1])
        keys = _compute_edge_keys(ends, num_vertices)
        columns = columns[keys[columns].argsort(kind="stable")]
        keys = keys[columns]
        is_new = np.ones(len(keys), bool)
        is_new[1:] = keys[1:] != keys[:-1]
        unique_columns = columns[is_new]
        low = low[unique_columns]
        edges = torch.from_numpy(np.stack([low, high[unique_columns]], 1))
        edge_ptr = torch.from_numpy(low.searchsorted(starts))
        if edge_attr is None:
            return cls(x, edges, _as_rows("edge_attr", None, len(edges)), y, vertex_ptr, edge_ptr)

        edge_attr = _as_rows("edge_attr", edge_attr, len(graph))
        repeats = np.flatnonzero(~is_new)
        before, after = (_select_rows(edge_attr, columns[rows]) for rows in (repeats - 1, repeats))
        if not torch.equal(before, after):
            differs = (before != after) & ~(before.isnan() & after.isnan())
            if differs.any():
                column = columns[repeats[int(differs.nonzero()[0, 0])] - 1]
                raise DirectedEdgeAttrError(
                    f"edge_attr of graph {graph[column]} gives the edge {format_edge(column)} two "
                    "different values; edges are undirected"
                )
        return cls(x, edges, _select_rows(edge_attr, unique_columns), y, vertex_ptr, edge_ptr)

    @classmethod
    def from_edge_index(
        cls,
        edge_index: Tensor,
        num_nodes: int,
        x: Tensor | None = None,
        edge_attr: Tensor | None = None,
    ) -> Self:
        """Builds a set of one graph, which need not be connected.

        Args:
            edge_index: `[2, columns]`.
            num_nodes: The vertex count.
            x: `[num_nodes]` or `[num_nodes, features]`.
            edge_attr: `[columns]` or `[columns, features]`.

        Returns:
            The graph, on the CPU.

        Raises:
            TypeError: If `edge_index` is floating-point.
            ValueError: As in `from_arrays`.
        """
        num_edges = torch.tensor(edge_index.shape[-1:])
        return cls.from_arrays(torch.tensor([num_nodes]), num_edges, edge_index, x, edge_attr)

    @classmethod
    def from_data(cls, data_list: Any) -> Self:
        """Builds a set from PyG data, reading `x`, `edge_index`, `edge_attr` and `y`.

        Args:
            data_list: One `Data`, an iterable of them, a `Batch` or a data set.

        Returns:
            The graphs, on the CPU.

        Raises:
            TypeError: If an `edge_index` is floating-point.
            ValueError: If there is no graph, a `Data` holds several graphs, the graphs' features
                differ in width, or as in `from_arrays`.
        """
        if hasattr(data_list, "to_data_list"):
            data_list = data_list.to_data_list()
        items = [data_list] if hasattr(data_list, "stores") else list(data_list)
        if not items:
            raise ValueError("data_list holds no graph")
        if any(getattr(item, "batch", None) is not None and item.batch.any() for item in items):
            raise ValueError(
                "a Data in data_list holds several graphs, by its batch vector; pass it to match "
                "directly, or pass its ptr to Graphs.from_ptr"
            )
        no_edges = torch.empty(2, 0, dtype=torch.long)
        indices = [no_edges if item.edge_index is None else item.edge_index for item in items]
        for edge_index in indices:
            _check_edge_index(edge_index)
        num_nodes = [item.num_nodes for item in items]
        num_edges = [edge_index.shape[1] for edge_index in indices]
        labels = [None if item.y is None else torch.as_tensor(item.y) for item in items]
        return cls.from_arrays(
            torch.tensor(num_nodes),
            torch.tensor(num_edges),
            torch.cat(indices, 1),
            _concat("x", [item.x for item in items], num_nodes),
            _concat("edge_attr", [item.edge_attr for item in items], num_edges),
            _concat("y", [y if y is None else y.reshape(1, -1) for y in labels], [1] * len(items)),
        )


def _check_edge_index(edge_index: Tensor) -> None:
    if edge_index.dim() != 2 or len(edge_index) != 2:
        raise ValueError(f"edge_index must have shape [2, edges], not {list(edge_index.shape)}")
    if edge_index.is_floating_point() and edge_index.numel():
        raise TypeError(f"edge_index must hold integers, not {edge_index.dtype}")


def _compute_edge_keys(ends: np.ndarray, num_vertices: int) -> np.ndarray:
    """Returns a key for each column of `[2, edges]` that sorts in the order of `Graphs.edges`."""
    keys = np.minimum(*ends)
    keys *= num_vertices
    keys += np.maximum(*ends)
    return keys


def _select_rows(values: Tensor, rows: np.ndarray) -> Tensor:
    return values.index_select(0, torch.from_numpy(rows))


def _as_rows(name: str, values: Tensor | None, row_count: int) -> Tensor:
    if values is None:
        return torch.zeros(row_count, 1, dtype=torch.long)
    if len(values) != row_count:
        raise ValueError(f"{name} has {len(values)} rows, not {row_count}")
    values = (values[:, None] if values.dim() == 1 else values).cpu()
    return values if values.is_floating_point() else values.long()


def _concat(name: str, parts: list[Tensor | None], row_counts: list[int]) -> Tensor | None:
    """Concatenates per-graph values. The shape and dtype of a part with no rows are ignored."""
    if all(part is None for part in parts):
        return None
    nonempty: list[Tensor] = []
    for graph, (part, count) in enumerate(zip(parts, row_counts, strict=True)):
        if (actual := 0 if part is None else len(part)) != count:
            raise ValueError(f"{name} of graph {graph} has {actual} rows, not {count}")
        if part is not None and count:
            nonempty.append(part.reshape(count, -1))
            if (columns := nonempty[-1].shape[1]) != (expected := nonempty[0].shape[1]):
                raise ValueError(f"{name} of graph {graph} has {columns} columns, not {expected}")
    if nonempty:
        return torch.cat(nonempty)
    # A set with no bond must still have the columns that a trained model expects.
    return next((p.flatten(1) for p in parts if p is not None and p.dim() > 1), None)
