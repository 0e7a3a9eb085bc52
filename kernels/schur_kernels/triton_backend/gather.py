"""Sums of matrices, each optionally gathered through `RowLists`."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from schur_kernels.gradients import RowTerm
from schur_kernels.indexing.row_map import RowLists
from schur_kernels.triton_backend.epilogues import backpropagate
from schur_kernels.triton_backend.runtime.launch import get_precision, kernel, launch, make_dense
from schur_kernels.triton_backend.runtime.primitives import (
    add_listed_rows,
    load_list_spans,
    load_tile,
    load_valid_mask,
    locate_rows,
    locate_tile,
    store_tile,
)
from schur_kernels.triton_backend.runtime.tiles import Tile, count_blocks, get_tile

# From this mean length on, as in a readout, each list gets a separate program.
_LONG_LIST = 16
_LONG_LIST_TILE = Tile(32, 64, 4)


def gather(x: Tensor, sources: RowLists) -> Tensor:
    if not _has_long_lists(sources):
        return sum_terms([RowTerm(x, sources)])
    x, channels = make_dense(x), x.shape[1]
    out, tile = x.new_empty(sources.num_lists, channels), _LONG_LIST_TILE.fit_to(channels)
    programs = sources.num_lists * count_blocks(channels, tile.columns)
    launch(long_list_kernel, programs, out, x, *sources, C=channels, **tile.get_constants())
    return out


def sum_terms(terms: Sequence[RowTerm]) -> Tensor:
    (values, lists), channels = terms[0], terms[0].values.shape[1]
    out = values.new_empty(lists.num_lists if lists else values.shape[0], channels)
    tile = get_tile("row_sum", out, get_precision(out.dtype)).fit_to(channels)
    pointers, gathered = flatten_terms(terms)
    launch(
        row_sum_kernel,
        count_blocks(out.shape[0], tile.rows) * count_blocks(channels, tile.columns),
        *(out, pointers, out.shape[0]),
        C=channels,
        TERMS=len(terms),
        GATHERED=gathered,
        **tile.get_constants(),
    )
    return out


def flatten_terms(*groups: Sequence[RowTerm]) -> tuple[tuple[Any, ...], int]:
    """Returns the terms' tensors, and a bit for each term that has lists, as kernels take them."""
    pointers, gathered, index = [], 0, 0
    for group in groups:
        terms = [
            RowTerm(gather(t.values, t.lists)) if t.lists and _has_long_lists(t.lists) else t
            for t in group
        ]
        # A fixed order of kinds needs fewer binaries.
        for values, lists in sorted(terms, key=lambda term: term.lists is not None):
            pointers += [make_dense(values), *(lists or ())]
            gathered |= (lists is not None) << index
            index += 1
    return tuple(pointers), gathered


def _has_long_lists(lists: RowLists) -> bool:
    return lists.rows.shape[0] >= _LONG_LIST * lists.num_lists > 0


@triton.constexpr_function
def _count_pointers(gathered: int, term_count: int) -> int:
    return term_count + 2 * (gathered % (1 << term_count)).bit_count()


@triton.jit
def _add_terms(
    total: tl.tensor,
    pointers: tl.tuple,
    rows: tl.tensor,
    row_mask: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
    GATHERED: tl.constexpr,
    FIRST: tl.constexpr,
    STOP: tl.constexpr,
) -> tl.tensor:
    for term in tl.static_range(FIRST, STOP):
        values = pointers[_count_pointers(GATHERED, term)]
        if (GATHERED >> term) & 1:
            start, stop = load_list_spans(
                pointers[_count_pointers(GATHERED, term) + 1], rows, row_mask
            )
            indices = pointers[_count_pointers(GATHERED, term) + 2]
            total = add_listed_rows(
                total, values, indices, start, stop, columns, C, 1, 4 if C % 8 == 0 else 2
            )
        else:
            total += load_tile(values, rows, row_mask, columns, C).to(tl.float32)
    return total


@kernel
def row_sum_kernel(
    output_ptr: tl.tensor,
    term_ptrs: tl.tuple,
    row_count: tl.tensor,
    C: tl.constexpr,
    TERMS: tl.constexpr,
    GATHERED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tile, columns = locate_tile(C, BLOCK_N)
    rows, row_mask = locate_rows(tile, row_count, BLOCK_M)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    total = _add_terms(total, term_ptrs, rows, row_mask, columns, C, GATHERED, 0, TERMS)
    store_tile(output_ptr, rows, row_mask, columns, C, total)


@kernel
def stage_gradient_kernel(
    output_ptr: tl.tensor,
    residual_grad_ptr: tl.tensor,  # None, or receives the sum of the first RESIDUAL_TERMS terms.
    term_ptrs: tl.tuple,
    z_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    uses_batch_statistics: tl.tensor,
    eps: tl.tensor,
    clamp: tl.tensor,
    valid_mask: tl.tensor,
    has_mask: tl.tensor,
    row_count: tl.tensor,
    C: tl.constexpr,
    RESIDUAL_TERMS: tl.constexpr,
    TERMS: tl.constexpr,
    GATHERED: tl.constexpr,
    NORM: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Sums the gradients from a stage's readers, and takes the sum through its ReLU and norm."""
    tile, columns = locate_tile(C, BLOCK_N)
    rows, row_mask = locate_rows(tile, row_count, BLOCK_M)
    z = load_tile(z_ptr, rows, row_mask, columns, C)
    is_valid = load_valid_mask(valid_mask, has_mask, rows, row_mask)
    grad = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if residual_grad_ptr is not None:
        grad = _add_terms(grad, term_ptrs, rows, row_mask, columns, C, GATHERED, 0, RESIDUAL_TERMS)
        store_tile(residual_grad_ptr, rows, row_mask, columns, C, grad)
    grad = _add_terms(grad, term_ptrs, rows, row_mask, columns, C, GATHERED, RESIDUAL_TERMS, TERMS)
    grad = backpropagate(
        grad,
        z,
        (norm_weight_ptr, norm_bias_ptr, statistics_ptr, eps, clamp),
        partials_ptr,
        uses_batch_statistics,
        tile,
        is_valid,
        columns,
        C,
        NORM,
        PRECISION,
    )
    store_tile(output_ptr, rows, row_mask, columns, C, grad)


@kernel
def long_list_kernel(
    output_ptr: tl.tensor,
    x_ptr: tl.tensor,
    offsets: tl.tensor,
    indices: tl.tensor,
    C: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    target, columns = locate_tile(C, BLOCK_N)
    start, stop = tl.load(offsets + target) + tl.arange(0, BLOCK_M), tl.load(offsets + target + 1)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    total = tl.sum(add_listed_rows(total, x_ptr, indices, start, stop, columns, C, BLOCK_M, 2), 0)
    pointers = output_ptr + target.to(tl.int64) * C + columns
    tl.store(pointers, total.to(output_ptr.dtype.element_ty), columns < C)
