"""Graphs with their instances in buckets and their overlap maps: a data set or a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from schur_kernels import Buckets, RowMap, Spectra
from schur_kernels.indexing.ragged import compute_offsets, expand_ranges, select_segments
from schur_triton.data.graphs import Graphs
from schur_triton.data.overlaps import MAPS
from schur_triton.templates.spectra import get_spectra
from schur_triton.templates.template import Template

Level = Literal["vertex", "edge", "instance"]

# Single molecules have few distinct layouts, and building one is a sixth of matching one.
_MAX_CACHED_INSTANCES = 16


class RowMasks(NamedTuple):
    """The masks of a padded batch, true for rows that are not padding. None if unpadded.

    Attributes:
        vertex: `[vertices]`.
        edge: `[edges]`.
        instance: `[instance rows]`.
        graph: `[graphs]`.
    """

    vertex: Tensor | None = None
    edge: Tensor | None = None
    instance: Tensor | None = None
    graph: Tensor | None = None

    def to(self, device: torch.device | str) -> "RowMasks":
        return RowMasks(*(mask if mask is None else mask.to(device) for mask in self))


@dataclass(frozen=True, eq=False)
class MatchedGraphs:
    """The result of `match`, and the batch that layers take.

    An instance has a row for each of its vertices, in template order. The rows of one template form
    one bucket, in which instances are sorted by graph. Each map's `.T` is its transpose.

    Attributes:
        graphs: The graphs and their features.
        templates: The matched templates, in bucket order.
        buckets: The layout of the instance rows.
        instance_counts: `[templates, graphs]`.
        vertex_to_edge: Maps both endpoints of an edge to it.
        vertex_to_instance: Maps a vertex to its row in each instance that contains it.
        edge_to_instance: Maps an edge to its two rows in each instance that contains it.
        vertex_to_graph: Maps a vertex to its graph, for the readout.
        feature_ranges: The minimum and maximum of each column of "x" and "edge_attr". They stay on
            the host, so that a model can check them with no device synchronisation.
        live: The masks `vertex`, `edge`, `instance` and `graph`, true for rows that are not
            padding. Each is None in an unpadded batch.
    """

    graphs: Graphs
    templates: tuple[Template, ...]
    buckets: Buckets
    instance_counts: Tensor
    vertex_to_edge: RowMap
    vertex_to_instance: RowMap
    edge_to_instance: RowMap
    vertex_to_graph: RowMap
    feature_ranges: dict[str, list[tuple[float, float]]]
    live: RowMasks

    @cached_property
    def _row_offsets(self) -> Tensor:
        """`[templates, graphs]`: the offset of each graph's rows in each bucket."""
        counts = _count_rows(self.templates, self.instance_counts)
        return compute_offsets(counts.flatten())[:-1].view(counts.shape)

    def __len__(self) -> int:
        return len(self.graphs)

    def instances(self, template: Template) -> Tensor:
        """Returns the global vertex indices of a template's instances.

        Args:
            template: One of `templates`.

        Returns:
            `[instances, template.num_vertices]` in int64.

        Raises:
            ValueError: If the batch is padded, or was not matched with `template`.
        """
        self.check_unpadded()
        index = self.templates.index(template)
        first, last = self.buckets.row_ptr[index : index + 2].tolist()
        vertices = self.vertex_to_instance.sources.rows[first:last]
        return vertices.long().view(-1, template.num_vertices)

    def to_instance(self, level: Level) -> RowMap | None:
        """Returns the map from the rows of `level` to instance rows, or None for "instance"."""
        return {"vertex": self.vertex_to_instance, "edge": self.edge_to_instance}.get(level)

    def select(self, indices: Tensor | Sequence[int]) -> "MatchedGraphs":
        """Returns a batch of the selected graphs, without matching again.

        Args:
            indices: Distinct graph indices, or a boolean mask `[graphs]`.

        Raises:
            IndexError: If an index is out of range, or the mask has another shape.
            ValueError: If an index repeats, or the batch is padded.
        """
        self.check_unpadded()
        graphs = self.graphs
        selected = validate_graph_indices(indices, len(self), self.buckets.device)
        vertices, vertex_ptr = select_segments(graphs.vertex_ptr, selected)
        edges, edge_ptr = select_segments(graphs.edge_ptr, selected)
        counts = self.instance_counts[:, selected]
        row_counts = _count_rows(self.templates, counts)
        rows, _ = expand_ranges(self._row_offsets[:, selected].flatten(), row_counts.flatten())
        vertex_to_edge = self.vertex_to_edge.select(vertices, edges)
        endpoints = vertex_to_edge.sources.rows.long().view(-1, 2)
        # On a CPU, `index_select` is several times faster than indexing.
        x, edge_attr = graphs.x.index_select(0, vertices), graphs.edge_attr.index_select(0, edges)
        return assemble_batch(
            Graphs(x, endpoints, edge_attr, graphs.y[selected], vertex_ptr, edge_ptr),
            self.templates,
            counts,
            vertex_to_edge,
            self.vertex_to_instance.select(vertices, rows),
            self.edge_to_instance.select(edges, rows),
        )

    def check_unpadded(self) -> None:
        """Raises `ValueError` if the batch is padded."""
        if self.live.graph is not None:
            raise ValueError("batch is padded; use the unpadded batch")

    def to(self, device: torch.device | str) -> "MatchedGraphs":
        """Returns the batch with every tensor on `device`."""
        if torch.device(device) == self.buckets.device:
            return self
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        moved = {name: part.to(device) for name, part in parts.items() if hasattr(part, "to")}
        return replace(self, **moved)


def validate_graph_indices(
    indices: Tensor | Sequence[int], count: int, device: torch.device | str
) -> Tensor:
    """Validates indices or a mask over `count` graphs, and returns int64 indices."""
    indices = torch.as_tensor(indices, device=device)
    if indices.dtype == torch.bool:
        if indices.shape != (count,):
            raise IndexError(f"a mask needs {count} entries, not {list(indices.shape)}")
        return indices.nonzero()[:, 0]
    selected = indices.long()
    if selected.dim() != 1 or ((selected != indices) | (selected < 0) | (selected >= count)).any():
        raise IndexError(f"indices must be a list of graph indices below {count}")
    if len(selected.unique()) != len(selected):
        raise ValueError("indices must not contain duplicates")
    return selected


def check_level(name: str, level: Level) -> None:
    if level not in get_args(Level):
        raise ValueError(f"{name} must be one of {get_args(Level)}, not {level!r}")


def check_batch(batch: MatchedGraphs, templates: tuple[Template, ...] | None = None) -> None:
    if not isinstance(batch, MatchedGraphs):
        raise TypeError(f"batch must come from match(), not be a {type(batch).__name__}")
    if templates is not None and templates != batch.templates:
        raise ValueError(f"batch was matched with {batch.templates}, but {templates} is needed")


def _count_rows(templates: tuple[Template, ...], instance_counts: Tensor) -> Tensor:
    return instance_counts * instance_counts.new_tensor([[t.num_vertices] for t in templates])


def assemble_batch(
    graphs: Graphs, templates: tuple[Template, ...], counts: Tensor, *maps: RowMap
) -> MatchedGraphs:
    """Builds an unpadded batch from `counts`, `[templates, graphs]`, and the maps of `MAPS`."""
    totals = tuple(counts.sum(1).tolist())
    build_buckets = _get_cached_buckets if sum(totals) <= _MAX_CACHED_INSTANCES else Buckets
    return MatchedGraphs(
        graphs=graphs,
        templates=templates,
        buckets=build_buckets(get_spectra(templates), totals, counts.device),
        instance_counts=counts,
        **dict(zip(MAPS, maps, strict=True)),
        vertex_to_graph=RowMap.from_valid_ptr(graphs.vertex_ptr, graphs.num_vertices),
        feature_ranges={name: _get_ranges(getattr(graphs, name)) for name in ("x", "edge_attr")},
        live=RowMasks(),
    )


@lru_cache(maxsize=256)
def _get_cached_buckets(spectra: Spectra, counts: tuple[int, ...], device: torch.device) -> Buckets:
    # Cached buckets outlive the caller's inference mode.
    with torch.inference_mode(False):
        return Buckets(spectra, counts, device)


def _get_ranges(features: Tensor) -> list[tuple[float, float]]:
    if not features.shape[0]:
        return [(0, 0)] * features.shape[1]
    return list(zip(features.amin(0).tolist(), features.amax(0).tolist(), strict=True))
