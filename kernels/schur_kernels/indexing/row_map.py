"""Sparse sums from source rows to target rows, in CSR form."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from schur_kernels.indexing.ragged import get_segment_ids, select_segments

MAX_INDEX = 2**31 - 1


class RowLists(NamedTuple):
    """CSR lists: list `r` is `rows[ptr[r]:ptr[r + 1]]`, in ascending order. Both are int32.

    In a padded batch, `rows` may extend past the last list.
    """

    ptr: Tensor
    rows: Tensor

    @classmethod
    def group(cls, list_ids: Tensor, values: Tensor, num_lists: int) -> "RowLists":
        """Groups `values` by `list_ids`. Both are int64 and in range."""
        keys = torch.add(values, list_ids, alpha=1 << 32)
        if keys.is_cpu:
            keys.numpy().sort()  # Several times faster than torch's, which also returns indices.
        else:
            keys = keys.sort().values
        counts = (list_ids + 1).bincount(minlength=num_lists + 1)
        return cls(counts.cumsum(0, dtype=torch.int32), keys.int())

    @property
    def num_lists(self) -> int:
        return self.ptr.shape[0] - 1


@dataclass(frozen=True, eq=False)
class RowMap:
    """A sum from source rows to target rows, sorted in both directions.

    The forward pass reads `sources`, the backward pass `targets`, so neither needs atomics.

    Attributes:
        sources: for each target row, the source rows that it sums.
        targets: for each source row, the target rows that it is added to.
    """

    sources: RowLists
    targets: RowLists

    @classmethod
    def from_pairs(cls, source: Tensor, target: Tensor, num_sources: int, num_targets: int) -> Self:
        """Builds the map `y[target[i]] += x[source[i]]`. A repeated pair counts each time.

        Args:
            source: integer `[pairs]`, below `num_sources`.
            target: integer `[pairs]`, below `num_targets`.
            num_sources: the number of input rows.
            num_targets: the number of output rows.

        Returns:
            The map, on the device of `source`.

        Raises:
            TypeError: if `source` or `target` is floating-point.
            ValueError: if their shapes differ, an index is out of range, or a count exceeds int32.
        """
        if source.dim() != 1 or source.shape != target.shape:
            raise ValueError(
                f"source and target must be vectors of one length, not {list(source.shape)} "
                f"and {list(target.shape)}"
            )
        _check_rows("source", source, num_sources)
        _check_rows("target", target, num_targets)
        return cls.from_valid_pairs(source.long(), target.long(), num_sources, num_targets)

    @classmethod
    def from_valid_pairs(
        cls, source: Tensor, target: Tensor, num_sources: int, num_targets: int
    ) -> Self:
        """`from_pairs` for int64 pairs that are known to be in range."""
        if max(source.shape[0], num_sources, num_targets) > MAX_INDEX:
            raise ValueError(f"a map holds at most {MAX_INDEX} rows and pairs")
        return cls(
            RowLists.group(target, source, num_targets), RowLists.group(source, target, num_sources)
        )

    @classmethod
    def from_ptr(cls, ptr: Tensor, num_sources: int) -> Self:
        """Builds the map that sums rows `ptr[i]` to `ptr[i + 1]` into row `i`.

        Args:
            ptr: integer `[targets + 1]`.
            num_sources: the number of input rows.

        Returns:
            The map, on the device of `ptr`.

        Raises:
            ValueError: if `ptr` is not a non-decreasing integer vector from 0 to `num_sources`.
        """
        if ptr.dim() != 1 or not len(ptr) or ptr.is_floating_point():
            raise ValueError("ptr must be a vector of integer offsets")
        if (ptr[0] != 0) | (ptr[-1] != num_sources) | (ptr.diff() < 0).any():
            raise ValueError(f"ptr must rise from 0 to the number of rows, {num_sources}")
        return cls.from_valid_ptr(ptr, num_sources)

    @classmethod
    def from_valid_ptr(cls, ptr: Tensor, num_sources: int) -> Self:
        """`from_ptr` with no checks."""
        ptr = ptr.int().contiguous()
        row_indices = torch.arange(num_sources + 1, dtype=torch.int32, device=ptr.device)
        return cls(
            RowLists(ptr, row_indices[:-1]),
            RowLists(row_indices, get_segment_ids(ptr, num_sources)),
        )

    @property
    def num_sources(self) -> int:
        """The number of input rows."""
        return self.targets.num_lists

    @property
    def num_targets(self) -> int:
        """The number of output rows."""
        return self.sources.num_lists

    @property
    def device(self) -> torch.device:
        """The device of the index tensors."""
        return self.sources.ptr.device

    @property
    def T(self) -> "RowMap":
        """The transpose: the same pairs, from targets to sources."""
        return RowMap(self.targets, self.sources)

    def select(self, sources: Tensor, targets: Tensor) -> "RowMap":
        """Returns the map restricted to some rows and reindexed, without sorting again.

        No pair may connect a selected row to an unselected one, and rows in the same list must keep
        their relative order. Selecting complete graphs from a set meets both conditions.

        Args:
            sources: the indices of the selected source rows, in their new order.
            targets: the indices of the selected target rows, in their new order.
        """
        return RowMap(
            _select_lists(self.sources, targets, sources, self.num_sources),
            _select_lists(self.targets, sources, targets, self.num_targets),
        )

    def merge_targets(self, segments: "RowMap") -> "RowMap":
        """Returns this map composed with `segments`, a map from `from_ptr`, without synchronizing.

        The merged lists are not sorted. They are valid for `gather` and `stage`, but not `schur`.
        """
        return RowMap(
            RowLists(self.sources.ptr.index_select(0, segments.sources.ptr), self.sources.rows),
            RowLists(self.targets.ptr, segments.targets.rows.index_select(0, self.targets.rows)),
        )

    def tensors(self) -> list[Tensor]:
        """Returns the four index tensors: those of `sources`, then those of `targets`."""
        return [*self.sources, *self.targets]

    @classmethod
    def from_tensors(cls, tensors: list[Tensor]) -> Self:
        """The inverse of `tensors`, with no checks."""
        return cls(RowLists(*tensors[:2]), RowLists(*tensors[2:]))

    def to(self, device: torch.device | str) -> Self:
        """Returns the same map on `device`."""
        return self.from_tensors([tensor.to(device) for tensor in self.tensors()])


def _check_rows(name: str, rows: Tensor, count: int) -> None:
    if rows.is_floating_point():
        raise TypeError(f"{name} must hold integers, not {rows.dtype}")
    out_of_range = rows[(rows < 0) | (rows >= count)]
    if len(out_of_range):
        raise ValueError(f"{name} holds the row {int(out_of_range[0])}, but there are {count} rows")


def _select_lists(lists: RowLists, list_ids: Tensor, members: Tensor, num_members: int) -> RowLists:
    positions, ptr = select_segments(lists.ptr, list_ids)
    # Only the selected rows are written or read, so the cost is independent of `num_members`.
    new_indices = lists.rows.new_empty(num_members)
    indices = torch.arange(len(members), dtype=torch.int32, device=members.device)
    new_indices.scatter_(0, members.long(), indices)
    return RowLists(ptr.int(), new_indices.index_select(0, lists.rows.index_select(0, positions)))
