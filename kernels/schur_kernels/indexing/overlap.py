"""The row maps of P-tensor message passing between overlapping vertex sets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

from schur_kernels.indexing.ragged import compute_offsets, expand_ranges, get_segment_ids
from schur_kernels.indexing.row_map import RowMap

# Rows that share a vertex are paired in chunks of about this size, which bounds the memory.
_PAIRS_PER_CHUNK = 1 << 22


@dataclass(frozen=True, eq=False)
class Domains:
    """Ordered vertex sets: the d-th is `vertices[ptr[d]:ptr[d + 1]]`.

    A tensor of order 0 has a row for each domain; one of order 1, a row for each of `vertices`;
    one of order k, a row for each k-tuple of a domain's vertices, in row-major order.

    Attributes:
        vertices: integer `[sum of the domains' sizes]`.
        ptr: integer `[domains + 1]`, offsets into `vertices`.
    """

    vertices: Tensor
    ptr: Tensor

    @classmethod
    def from_buckets(cls, buckets: Sequence[Tensor]) -> Self:
        """Concatenates buckets of equally sized domains.

        Args:
            buckets: vertex indices, `[domains, size]` each. The size may differ between buckets.

        Returns:
            The domains, in the order of `buckets`.
        """
        sizes = [bucket.new_full(bucket.shape[:1], bucket.shape[1]) for bucket in buckets]
        vertices = torch.cat([bucket.flatten() for bucket in buckets])
        return cls(vertices.long(), compute_offsets(torch.cat(sizes)))

    def __len__(self) -> int:
        return len(self.ptr) - 1

    def num_rows(self, order: int) -> int:
        """Returns the number of rows of a tensor of this `order` on the domains."""
        if order > 1:
            return int((self.ptr.diff().long() ** order).sum())
        return len(self.vertices) if order else len(self)

    def get_domain_ids(self) -> Tensor:
        """Returns the domain index of each element of `vertices`."""
        return get_segment_ids(self.ptr, len(self.vertices))


def overlap_map(
    source: Domains, target: Domains, source_order: int, target_order: int, min_overlap: int = 1
) -> RowMap:
    """Builds the `RowMap` of message passing from domains S to the domains T that they overlap.

    With I their shared vertices, S adds to T as follows.

    - 0 to 0: `y[T] += x[S]`.
    - 0 to 1: `y[T, v] += x[S]` for v in I.
    - 1 to 0: `y[T] += x[S, u]` for u in I.
    - 1 to 1: two target rows for each `(T, v)`: the sum of `x[S, u]` over u in I, then `x[S, v]`.
      `gather(x, map).view(-1, 2 * channels)` concatenates them.

    Args:
        source: the domains S.
        target: the domains T.
        source_order: the order of the input, 0 or 1.
        target_order: the order of the output, 0 or 1.
        min_overlap: the minimum size of I.

    Returns:
        The map for `gather`, from `source.num_rows(source_order)` rows.

    Raises:
        ValueError: if an order is not 0 or 1, or `min_overlap` is below 1.
    """
    if source_order not in (0, 1) or target_order not in (0, 1):
        raise ValueError(f"orders must be 0 or 1, not {source_order} and {target_order}")
    source_domain, target_domain = source.get_domain_ids(), target.get_domain_ids()
    pairs = [source.vertices.new_empty(2, 0, dtype=torch.long)]
    for source_row, target_row, ptr in iterate_intersections(source, target, min_overlap):
        match source_order, target_order:
            case 0, 0:
                first = ptr[:-1]
                pair = source_domain[source_row[first]], target_domain[target_row[first]]
            case 0, 1:
                pair = source_domain[source_row], target_row
            case 1, 0:
                pair = source_row, target_domain[target_row]
            case _:
                group = get_segment_ids(ptr, len(source_row))
                sizes = ptr.diff()[group]
                shared = source_row[expand_ranges(ptr[group], sizes)[0]]
                pairs.append(torch.stack([shared, 2 * target_row.repeat_interleave(sizes)]))
                pair = source_row, 2 * target_row + 1
        pairs.append(torch.stack(pair))
    sources, targets = torch.cat(pairs, 1)
    num_targets = target.num_rows(target_order) * (2 if source_order and target_order else 1)
    return RowMap.from_pairs(sources, targets, source.num_rows(source_order), num_targets)


def iterate_intersections(
    source: Domains, target: Domains, min_overlap: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields, in chunks, the intersections that have at least `min_overlap` vertices.

    A chunk holds their indices in `source.vertices` and `target.vertices`, and each pair's offset.
    """
    if min_overlap < 1:
        raise ValueError(f"min_overlap must be at least 1, not {min_overlap}")
    source_domain, target_domain = source.get_domain_ids(), target.get_domain_ids()
    for source_row, target_row in _iterate_row_pairs(source, target):
        keys, order = (target_domain[target_row] * len(source) + source_domain[source_row]).sort()
        overlap = keys.unique_consecutive(return_counts=True)[1]
        is_selected = overlap >= min_overlap
        selected, ptr = expand_ranges(
            compute_offsets(overlap)[:-1][is_selected], overlap[is_selected]
        )
        yield source_row[order[selected]], target_row[order[selected]], ptr


def _iterate_row_pairs(source: Domains, target: Domains) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields the (source row, target row) pairs with equal vertices. No chunk splits a target."""
    vertices, rows = source.vertices.sort()
    starts = torch.searchsorted(vertices, target.vertices)
    counts = torch.searchsorted(vertices, target.vertices, right=True) - starts
    chunk_ids = compute_offsets(counts)[target.ptr[:-1]] // _PAIRS_PER_CHUNK
    bounds = target.ptr[compute_offsets(chunk_ids.unique_consecutive(return_counts=True)[1])]
    for first, last in pairwise(bounds.tolist()):
        positions, ptr = expand_ranges(starts[first:last], counts[first:last])
        yield rows[positions], first + get_segment_ids(ptr, len(positions))
