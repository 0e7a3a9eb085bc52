"""Computes deferred gradients: all weights' in one launch, and all column sums in another."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from statistics import median

import torch
import triton.language as tl
from torch import Tensor

from schur_kernels.gradients import ColumnSumTerm, Gradient, MatmulTerm, RowTerm, WeightTerm
from schur_kernels.triton_backend.gather import gather, sum_terms
from schur_kernels.triton_backend.runtime import tables
from schur_kernels.triton_backend.runtime.launch import kernel, launch
from schur_kernels.triton_backend.runtime.primitives import find_entry, round_operand
from schur_kernels.triton_backend.runtime.tiles import count_blocks, get_tile
from schur_kernels.triton_backend.stage import MAX_PARTIALS, convert_to_row_terms

# Rows are split until there is work for this many programs, about two for each multiprocessor,
# or until a program has only a few steps left.
_TARGET_PROGRAMS = 256
_MIN_ROWS_PER_SPLIT = 256
_SUMMED_COLUMNS = 32


def compute_gradients(gradients: Sequence[Gradient]) -> list[Tensor]:
    summands: list[list[Tensor]] = [[] for _ in gradients]
    outer_products, column_sums = defaultdict(list), []
    for index, gradient in enumerate(gradients):
        row_terms = [term for term in gradient.terms if isinstance(term, RowTerm | MatmulTerm)]
        if row_terms:
            summands[index].append(_sum_rows(gradient._replace(terms=[*row_terms])))
        for term in gradient.terms:
            if isinstance(term, WeightTerm):
                key = term.blocks[0].left.dtype, term.precision
                outer_products[key].append((index, term, gradient.shape))
            elif isinstance(term, ColumnSumTerm):
                column_sums.append((index, term.partials))
    for group in outer_products.values():
        indices, terms, shapes = zip(*group, strict=True)
        for index, result in zip(indices, _sum_outer_products(terms, shapes), strict=True):
            summands[index].append(result)
    if column_sums:
        indices, partials = zip(*column_sums, strict=True)
        for index, result in zip(indices, _sum_columns(partials), strict=True):
            summands[index].append(result)
    return [reduce(torch.add, s).to(g.dtype) for s, g in zip(summands, gradients, strict=True)]


def _sum_rows(gradient: Gradient) -> Tensor:
    terms = convert_to_row_terms(gradient)
    if len(terms) == 1:
        values, lists = terms[0]
        return values if lists is None else gather(values, lists)
    # Terms from native torch ops may have any shape.
    is_matrix = len(gradient.shape) == 2
    return sum_terms(terms) if is_matrix else reduce(torch.add, (term[0] for term in terms))


def _sum_outer_products(terms: Sequence[WeightTerm], shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Returns each term in float32. Their operands have one type, and rows with unit stride."""
    sizes = [count_blocks(shape.numel(), 16) * 16 for shape in shapes]
    *starts, total_size = accumulate(sizes, initial=0)
    blocks = [
        (block, start + block.offset, shape[-1])
        for term, start, shape in zip(terms, starts, shapes, strict=True)
        for block in term.blocks
    ]
    # The longest programs start first.
    blocks.sort(key=lambda entry: -entry[0].left.shape[0])
    base, precision = blocks[0][0].left, terms[0].precision
    tile = get_tile("weight_gradient", base, precision)
    # By the median, since a few wide problems should not make all tiles mostly padding.
    if median(block.right.shape[1] for block, *_ in blocks) <= 64:
        tile = tile._replace(rows=64, columns=min(tile.columns, 64), warps=4)
    entries, counts, work, program_count = [], [], 0, 0
    for (left, right, _, height), offset, stride in blocks:
        row_count = left.shape[0]
        operands = [
            value
            for x in (left, right)
            for value in (tables.get_offset(x, base) if row_count else 0, x.stride(0), x.shape[1])
        ]
        entries.append((*operands, offset, stride))
        counts.append((program_count, row_count, height))
        tile_count = count_blocks(right.shape[1], tile.rows) * count_blocks(height, tile.columns)
        program_count, work = program_count + tile_count, work + tile_count * row_count
    longest = base.shape[0]
    splits = max(min(_TARGET_PROGRAMS * longest // max(work, 1), longest // _MIN_ROWS_PER_SPLIT), 1)
    out = base.new_empty(splits, total_size, dtype=torch.float32)
    align = tables.compute_alignment(entries, base)
    rows = [(*c, *(v // align for v in entry)) for c, entry in zip(counts, entries, strict=True)]
    launch(
        weight_gradient_kernel,
        program_count * splits,
        *(base, out, tables.upload_table(rows, base.device), len(rows), splits, total_size // 16),
        ALIGN=align,
        PRECISION=precision,
        **tile.get_constants(),
    )
    flat = out[0] if splits == 1 else out.sum(0)
    return [
        flat[s : s + shape.numel()].view(shape) for s, shape in zip(starts, shapes, strict=True)
    ]


@kernel
def weight_gradient_kernel(
    input_ptr: tl.tensor,
    output_ptr: tl.tensor,  # [splits, 16 * split_blocks]
    table_ptr: tl.tensor,
    problem_count: tl.tensor,
    splits: tl.tensor,
    split_blocks: tl.tensor,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program computes a tile of one problem's `left.T @ right`, over one split of its rows.

    A row of the table is the problem's first task, its rows and its height. Then, in units of
    ALIGN: the offset, stride and width of `left` and of `right`, the result's offset and stride.
    """
    task, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    entry = table_ptr + 11 * find_entry(table_ptr, problem_count, task, 11)
    task -= tl.load(entry).to(tl.int32)
    left_stride, left_width = tl.load(entry + 4) * ALIGN, tl.load(entry + 5).to(tl.int32) * ALIGN
    right_stride, right_width = tl.load(entry + 7) * ALIGN, tl.load(entry + 8).to(tl.int32) * ALIGN
    column_blocks = tl.cdiv(right_width, BLOCK_M)
    rows = task // column_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    columns = task % column_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    inner_size = tl.load(entry + 1)
    split_size = tl.cdiv(inner_size, splits * BLOCK_K) * BLOCK_K
    first, inner = split * split_size, tl.arange(0, BLOCK_K)
    length = tl.minimum(inner_size - first, split_size).to(tl.int32)
    left = input_ptr + tl.load(entry + 3) * ALIGN + first * left_stride
    left += inner[:, None] * left_stride + rows[None, :]
    right = input_ptr + tl.load(entry + 6) * ALIGN + first * right_stride
    right += inner[None, :] * right_stride + columns[:, None]
    # The transpose, since only a matmul's first operand can pass through registers for rounding.
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(0, length, BLOCK_K):
        mask = inner < length - step
        a = tl.load(right, (columns < right_width)[:, None] & mask[None, :], other=0.0)
        b = tl.load(left, mask[:, None] & (rows < left_width)[None, :], other=0.0)
        total = tl.dot(round_operand(a, PRECISION), b, total, PRECISION)
        left += BLOCK_K * left_stride
        right += BLOCK_K * right_stride
    output = output_ptr + split.to(tl.int64) * split_blocks * 16 + tl.load(entry + 9) * ALIGN
    pointers = output + rows[None, :] * (tl.load(entry + 10) * ALIGN) + columns[:, None]
    mask = (columns < right_width)[:, None] & (rows < tl.load(entry + 2))[None, :]
    tl.store(pointers, total, mask)


def _sum_columns(matrices: Sequence[Tensor]) -> list[Tensor]:
    """The matrices are float32, with rows of unit stride."""
    # A program sums all rows of its columns, which would not scale.
    matrices = [m.sum(0, keepdim=True) if m.shape[0] > MAX_PARTIALS else m for m in matrices]
    widths, base = [matrix.shape[1] for matrix in matrices], matrices[0]
    *starts, program_count = accumulate(
        (count_blocks(w, _SUMMED_COLUMNS) for w in widths), initial=0
    )
    out = base.new_empty(program_count * _SUMMED_COLUMNS)
    rows = [
        (start, tables.get_offset(matrix, base), matrix.stride(0), *matrix.shape)
        for start, matrix in zip(starts, matrices, strict=True)
    ]
    table = tables.upload_table(rows, base.device)
    launch(column_sum_kernel, program_count, out, base, table, len(rows), BLOCK_N=_SUMMED_COLUMNS)
    return [out[s * _SUMMED_COLUMNS :][:width] for s, width in zip(starts, widths, strict=True)]


@kernel
def column_sum_kernel(
    output_ptr: tl.tensor,
    base: tl.tensor,
    table_ptr: tl.tensor,  # A matrix's first program, offset, stride, rows and columns.
    matrix_count: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> None:
    program, lanes = tl.program_id(0), tl.arange(0, BLOCK_N)
    entry = table_ptr + 5 * find_entry(table_ptr, matrix_count, program, 5)
    columns = (program - tl.load(entry)) * BLOCK_N + lanes
    matrix, stride = base + tl.load(entry + 1), tl.load(entry + 2)
    row_count, column_mask = tl.load(entry + 3).to(tl.int32), columns < tl.load(entry + 4)
    total = tl.zeros((64, BLOCK_N), tl.float32)
    for first in range(0, row_count, 64):
        rows = (first + tl.arange(0, 64))[:, None]
        mask = (rows < row_count) & column_mask[None, :]
        total += tl.load(matrix + rows * stride + columns[None, :], mask, other=0.0)
    tl.store(output_ptr + program * BLOCK_N + lanes, tl.sum(total, 0))
