"""Converts weights to the dtype and the layouts that matmuls read, all in one launch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from schur_kernels.triton_backend.runtime import tables
from schur_kernels.triton_backend.runtime.launch import get_precision, kernel, launch, make_dense
from schur_kernels.triton_backend.runtime.primitives import find_entry, round_operand
from schur_kernels.triton_backend.runtime.tiles import count_blocks

_BLOCK = 64


class PackedWeight(NamedTuple):
    """A matrix, or a stack of them, and its transpose."""

    values: Tensor
    transposed: Tensor
    precision: str


def pack_weight(weight: Tensor, dtype: torch.dtype, packed: Any = None) -> PackedWeight:
    """Returns `packed` if it has `dtype` and the current precision, or else packs `weight`."""
    if packed is None or (packed.values.dtype, packed.precision) != (dtype, get_precision(dtype)):
        [packed] = pack_weights([weight.detach()], dtype)
    return packed


def pack_weights(weights: Sequence[Tensor], dtype: torch.dtype) -> list[PackedWeight]:
    """In TF32 both layouts are rounded copies: Hopper's tensor cores cannot transpose that type."""
    precision = get_precision(dtype)
    packed, by_dtype = {}, defaultdict(list)
    for index, weight in enumerate(weights):
        if (weight.dtype == dtype and precision == "ieee") or not weight.numel():
            weight = make_dense(weight.to(dtype))
            packed[index] = PackedWeight(weight, weight.mT, precision)
        else:
            by_dtype[weight.dtype].append(index)
    for indices in by_dtype.values():
        copies = _copy_weights([weights[index] for index in indices], dtype, precision)
        packed.update(zip(indices, copies, strict=True))
    return [packed[index] for index in range(len(weights))]


def _copy_weights(weights: list[Tensor], dtype: torch.dtype, precision: str) -> list[PackedWeight]:
    sources = [w if w.dim() == 2 and w.stride(1) == 1 else w.contiguous() for w in weights]
    # Each copy starts on 128 bytes or more.
    sizes = [count_blocks(source.numel(), 64) * 64 for source in sources]
    target = sources[0].new_empty(2 * sum(sizes), dtype=dtype)
    packed, starts, entries, program_count, offset = [], [], [], 0, 0
    for source, size in zip(sources, sizes, strict=True):
        *stack, height, width = source.shape
        copies = (target[first : first + source.numel()] for first in (offset, offset + size))
        values, transposed = next(copies).view(source.shape), next(copies)
        packed.append(PackedWeight(values, transposed.view(*stack, width, height), precision))
        stride = source.stride(0) if source.dim() == 2 else width
        entries.append((tables.get_offset(source, sources[0]), stride, height, width, offset, size))
        starts.append(program_count)
        tile_count = count_blocks(height, _BLOCK) * count_blocks(width, _BLOCK)
        program_count += tile_count * (stack[0] if stack else 1)
        offset += 2 * size
    align = min(tables.compute_alignment(entries, base) for base in (target, sources[0]))
    rows = [(s, *(v // align for v in entry)) for s, entry in zip(starts, entries, strict=True)]
    launch(
        pack_weights_kernel,
        program_count,
        *(target, sources[0], tables.upload_table(rows, target.device), len(rows)),
        BLOCK=_BLOCK,
        ALIGN=align,
        PRECISION=precision,
        num_warps=8,
    )
    return packed


@kernel
def pack_weights_kernel(
    target_ptr: tl.tensor,
    source_ptr: tl.tensor,
    table_ptr: tl.tensor,  # First program; then in units of ALIGN, the entries of `_copy_weights`.
    weight_count: tl.tensor,
    BLOCK: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    entry = table_ptr + 7 * find_entry(table_ptr, weight_count, tl.program_id(0), 7)
    task = tl.program_id(0) - tl.load(entry).to(tl.int32)
    source, stride = source_ptr + tl.load(entry + 1) * ALIGN, tl.load(entry + 2) * ALIGN
    height, width = tl.load(entry + 3).to(tl.int32) * ALIGN, tl.load(entry + 4).to(tl.int32) * ALIGN
    row_blocks, column_blocks = tl.cdiv(height, BLOCK), tl.cdiv(width, BLOCK)
    matrix = (task // (row_blocks * column_blocks)).to(tl.int64)
    rows = (task // column_blocks % row_blocks * BLOCK + tl.arange(0, BLOCK))[:, None]
    columns = (task % column_blocks * BLOCK + tl.arange(0, BLOCK))[None, :]
    mask = (rows < height) & (columns < width)
    tile = tl.load(source + (matrix * height + rows) * stride + columns, mask, other=0.0)
    tile = round_operand(tile.to(target_ptr.dtype.element_ty), PRECISION)
    target = target_ptr + tl.load(entry + 5) * ALIGN
    tl.store(target + (matrix * height + rows) * width + columns, tile, mask)
    transposed = target + tl.load(entry + 6) * ALIGN
    tl.store(transposed + (matrix * width + columns) * height + rows, tile, mask)
