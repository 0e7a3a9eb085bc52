"""Problem tables for the kernels that process many tensors in one launch."""

from collections.abc import Sequence
from itertools import chain

import torch
import triton.language as tl
from torch import Tensor

from schur_kernels.triton_backend.runtime.launch import kernel, launch
from schur_kernels.triton_backend.runtime.tiles import count_blocks

# A kernel's arguments may take 4 kB.
_WORDS_PER_LAUNCH = 448
# Triton specialises on the integers in a tuple. Odd ones of this size share a specialisation.
_TAG = tl.constexpr(1 << 62)


def upload_table(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Returns `rows` flattened, as int64 on `device`, without synchronizing."""
    words = list(chain.from_iterable(rows))
    if device.type != "cuda":
        return torch.tensor(words, device=device)
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            return write_table(words, device)
    return torch.tensor(words, device="cpu").pin_memory().to(device, non_blocking=True)


def write_table(words: list[int], device: torch.device) -> Tensor:
    """Passes the words as kernel arguments. A CUDA graph keeps those, but not host memory."""
    size = count_blocks(len(words), _WORDS_PER_LAUNCH) * _WORDS_PER_LAUNCH
    table = torch.empty(size, dtype=torch.int64, device=device)
    tagged = [_TAG.value + 2 * word + 1 for word in words + [0] * (size - len(words))]
    for first in range(0, size, _WORDS_PER_LAUNCH):
        arguments = table[first:], tuple(tagged[first : first + _WORDS_PER_LAUNCH])
        launch(write_table_kernel, 1, *arguments, num_warps=1)
    return table[: len(words)]


@kernel
def write_table_kernel(table_ptr: tl.tensor, words: tl.tuple) -> None:
    for index in tl.static_range(len(words)):
        tl.store(table_ptr + index, (words[index] - _TAG) >> 1)


def get_offset(tensor: Tensor, base: Tensor) -> int:
    """Returns the distance in elements from `base` to `tensor`, which has the same dtype."""
    return (tensor.data_ptr() - base.data_ptr()) // base.itemsize


def compute_alignment(rows: Sequence[Sequence[int]], base: Tensor) -> int:
    """Returns the elements in 16 bytes if that divides each of these offsets and sizes, or 1."""
    alignment = 16 // base.itemsize
    is_aligned = not any(value % alignment for row in rows for value in row)
    return alignment if is_aligned and base.data_ptr() % 16 == 0 else 1
