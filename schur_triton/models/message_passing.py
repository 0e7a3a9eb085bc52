"""The model's messages to and from instances, as sums along a batch's row maps."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from schur_kernels import Backend, Gathered, RowMap, Rows, linmaps
from schur_triton.data.matched import Level, MatchedGraphs
from schur_triton.models.config import ModelConfig
from schur_triton.nn.map_convs import live_rows

# The level that a message passes through, for each minimum overlap.
OVERLAP_LEVELS: dict[int, Level] = {1: "vertex", 2: "edge"}


class Messages(NamedTuple):
    """u, the edges' messages to the instances, before they are summed into instance rows.

    Attributes:
        source: The rows at the level `OVERLAP_LEVELS[config.overlap]`.
        to_rows: The map from `source` to the instances' rows.
        to_sums: The map from `source` to one row for each instance.
    """

    source: Rows
    to_rows: RowMap
    to_sums: RowMap

    def gather_rows(self) -> Gathered:
        return Gathered(self.source, self.to_rows)

    def gather_sums(self, batch: MatchedGraphs) -> Gathered:
        return Gathered(self.source.gather(self.to_sums), batch.buckets.row_to_whole.T)

    def compute_linmaps(self, batch: MatchedGraphs, backend: Backend) -> Tensor:
        """Returns `gather_sums` and `gather_rows`, concatenated and materialised."""
        return linmaps(self.source.gather(self.to_rows), batch.buckets, backend=backend)


class MessageRouter:
    """One batch's row maps, shared by all blocks. No size depends on which instances overlap.

    Attributes:
        pair_mask: `batch.live.instance` for the states of order 2, if the model has any.
    """

    def __init__(self, batch: MatchedGraphs, config: ModelConfig, backend: Backend) -> None:
        self.batch, self._config, self._backend = batch, config, backend
        self.pair_mask = live_rows(batch, 2) if config.pair_maps != "none" else None
        self._to_rows = {1: batch.vertex_to_instance, 2: batch.edge_to_instance}
        self._to_sums = {
            overlap: row_map.merge_targets(batch.buckets.row_to_whole)
            for overlap, row_map in self._to_rows.items()
            if overlap in (config.overlap, config.instance_overlap)
        }

    def send_from_edges(self, edge: Rows) -> Messages:
        overlap = self._config.overlap
        if overlap == 1:
            edge = Rows(edge.gather(self.batch.vertex_to_edge.T), self._backend)
        return Messages(edge, self._to_rows[overlap], self._to_sums[overlap])

    def send_to_edges(self, instance: Rows) -> list[Tensor] | list[Gathered]:
        """Returns the two linmaps of the instances' rows, summed into the edges."""
        overlap, averages = self._config.overlap, self._config.average_instances
        if overlap == 2 and not averages:
            return self._aggregate(instance, overlap, Gathered)
        sums = self._aggregate(instance, overlap, gather_mean if averages else Rows.gather)
        if overlap == 2:
            return sums
        return [Gathered(part, self.batch.vertex_to_edge) for part in sums]

    def send_between_instances(self, instance: Rows) -> list[Gathered]:
        """Returns the messages between instances: one part of twice the channels, or none."""
        overlap = self._config.instance_overlap
        if not overlap:
            return []
        aggregate = gather_mean if self._config.average_instances else Rows.gather
        shared = torch.cat(self._aggregate(instance, overlap, aggregate), 1)
        return [Gathered(shared, self._to_rows[overlap])]

    def _aggregate[Result](
        self, instance: Rows, overlap: int, aggregate: Callable[[Rows, RowMap], Result]
    ) -> list[Result]:
        sums = Rows(instance.gather(self.batch.buckets.row_to_whole), self._backend)
        to_sums, to_rows = self._to_sums[overlap], self._to_rows[overlap]
        return [aggregate(sums, to_sums.T), aggregate(instance, to_rows.T)]


def gather_mean(rows: Rows, row_map: RowMap) -> Tensor:
    return rows.gather(row_map) / count_sources(row_map)


def count_sources(row_map: RowMap) -> Tensor:
    """Returns each target's number of sources as a column, and 1 for none."""
    return row_map.sources.ptr.diff().clamp(min=1)[:, None]
