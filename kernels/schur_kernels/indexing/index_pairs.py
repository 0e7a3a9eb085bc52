"""Row maps during planning: unsorted index pairs, which can be concatenated and composed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from schur_kernels.indexing.ragged import expand_ranges
from schur_kernels.indexing.row_map import RowLists, RowMap

# One more call of `gather` costs about as much as summing this many rows.
_CALL_COST_IN_ROWS = 2000


class IndexPairs(NamedTuple):
    """`y[target[i]] += x[source[i]]`."""

    source: Tensor
    target: Tensor
    num_sources: int
    num_targets: int

    @classmethod
    def concatenate(
        cls, parts: list[tuple[Tensor, Tensor]], num_sources: int, num_targets: int
    ) -> "IndexPairs":
        source, target = map(torch.cat, zip(*parts, strict=True))
        return cls(source, target, num_sources, num_targets)

    @property
    def T(self) -> "IndexPairs":
        return IndexPairs(self.target, self.source, self.num_targets, self.num_sources)


def build_row_maps(steps: Sequence[IndexPairs]) -> tuple[RowMap, ...]:
    """Returns row maps equivalent to `steps`, composing neighbours where that costs less."""
    composed = [steps[0]]
    for step in steps[1:]:
        first = composed[-1]
        in_degrees = first.target.bincount(minlength=first.num_targets)
        separate_cost = (
            len(first.source) + len(step.source) + 2 * first.num_targets + _CALL_COST_IN_ROWS
        )
        lengths = in_degrees.index_select(0, step.source)
        if int(lengths.sum()) > separate_cost:
            composed.append(step)
            continue
        ptr, sources = RowLists.group(first.target, first.source, first.num_targets)
        positions, _ = expand_ranges(ptr.index_select(0, step.source), lengths)
        source, target = sources.index_select(0, positions), step.target.repeat_interleave(lengths)
        composed[-1] = IndexPairs(source.long(), target, first.num_sources, step.num_targets)
    return tuple(RowMap.from_valid_pairs(*step) for step in composed)
