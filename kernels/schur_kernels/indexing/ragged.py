"""Ragged arrays, stored as one flat tensor and the offsets `ptr` of its segments."""

import torch
from torch import Tensor


def compute_offsets(lengths: Tensor) -> Tensor:
    """Returns `[0, lengths[0], lengths[0] + lengths[1], ...]`."""
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def expand_ranges(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the ranges `[start, start + length)` concatenated, and their offsets."""
    ptr = compute_offsets(lengths)
    shift = (starts - ptr[:-1]).index_select(0, torch.repeat_interleave(lengths))
    return shift.add_(torch.arange(len(shift), device=shift.device)), ptr


def select_segments(ptr: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the flat positions of the segments `indices`, in that order, and their offsets."""
    starts = ptr.index_select(0, indices)
    return expand_ranges(starts, ptr[1:].index_select(0, indices).sub_(starts))


def get_segment_ids(ptr: Tensor, total: int) -> Tensor:
    """Returns the segment index of each of the `total` flat positions."""
    return torch.repeat_interleave(ptr.diff(), output_size=total)
