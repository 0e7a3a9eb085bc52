"""Matmuls of many rows with a small matrix, through the faster of MKL and oneDNN.

On AMD's CPUs MKL leaves AVX-512 unused, and oneDNN is twice as fast in float32. torch reaches it
through a 1x1 convolution. It compiles for each new shape, and batches differ in size, so it gets
a multiple of `_BLOCK_ROWS` rows and MKL the remainder.
"""

import torch
from torch import Tensor
from torch.nn.functional import conv2d
from torch.nn.grad import conv2d_weight

from schur_kernels.eager import is_eager

_BLOCK_ROWS = 128
# A convolution has no `out`. The result of this many rows is copied while it is in the cache.
_CACHED_ROWS = 1024
# With fewer images, torch on one thread does not dispatch a 1x1 convolution to oneDNN.
_IMAGE_COUNT = 16
# Below this, the extra calls and the copy outweigh the faster arithmetic.
_MIN_CHANNELS = 96


def _is_amd_with_avx512() -> bool:
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("sse4a") and cpu.get("avx512_f"))  # Only AMD has SSE4a.


_ONEDNN_IS_FASTER = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and _is_amd_with_avx512()
)


def matmul(rows: Tensor, matrix: Tensor, total: Tensor | None = None) -> Tensor:
    """Returns `rows @ matrix + total`, in place if `total` is a matrix. Autograd must be off."""
    is_bias = total is not None and total.dim() == 1
    if not (split := _count_onednn_rows(rows, matrix.shape[1])):
        if total is None:
            return rows.mm(matrix)
        return total.addmm(rows, matrix) if is_bias else total.addmm_(rows, matrix)
    if total is not None and is_bias:
        total = total.repeat(len(rows), 1)
    out = rows.new_empty(len(rows), matrix.shape[1]) if total is None else total
    write = Tensor.copy_ if total is None else Tensor.add_
    kernel, size = matrix.t().contiguous()[:, :, None, None], _CACHED_ROWS * torch.get_num_threads()
    for part, result in zip(rows[:split].split(size), out[:split].split(size), strict=True):
        write(_view_as_images(result), conv2d(_view_as_images(part.contiguous()), kernel))
    write(out[split:], rows[split:].mm(matrix))
    return out


def matmul_transposed(left: Tensor, right: Tensor) -> Tensor:
    """Returns `left.T @ right`."""
    if not (split := _count_onednn_rows(left, right.shape[1])):
        return left.t().mm(right)
    shape = left.shape[1], right.shape[1]
    outputs, inputs = (_view_as_images(x[:split].contiguous()) for x in (left, right))
    total = conv2d_weight(inputs, (*shape, 1, 1), outputs).view(shape)
    return total.addmm_(left[split:].t(), right[split:])


def _count_onednn_rows(rows: Tensor, columns: int) -> int:
    if not _ONEDNN_IS_FASTER or not is_eager(rows):
        return 0
    count, channels = rows.shape
    is_large = count >= _CACHED_ROWS and min(channels, columns) >= _MIN_CHANNELS
    is_eligible = is_large and rows.is_cpu and rows.dtype == torch.float32
    return count - count % _BLOCK_ROWS if is_eligible else 0


def _view_as_images(rows: Tensor) -> Tensor:
    """A view of the rows as pixels, with their channels last in memory."""
    return rows.view(_IMAGE_COUNT, -1, 1, rows.shape[1]).permute(0, 3, 1, 2)
