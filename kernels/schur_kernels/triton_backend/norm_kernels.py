"""The norms that need a second pass: batch statistics, and rows wider than a matmul's tile.

The first pass leaves partial sums for each tile of rows. Each program of the second adds up those
of its columns, in a fixed order, so programs never wait for one another.
"""

import triton
import triton.language as tl

from schur_kernels.triton_backend.epilogues import (
    apply_affine,
    normalize,
    store_activation,
    store_statistics,
)
from schur_kernels.triton_backend.runtime.launch import kernel
from schur_kernels.triton_backend.runtime.primitives import (
    load_tile,
    load_valid_mask,
    load_vector,
    locate_rows,
    locate_tile,
    mask_if,
    round_operand,
    store_tile,
)

_PARTIALS = tl.constexpr(128)


@triton.jit
def store_moments(
    z: tl.tensor,
    is_valid: tl.tensor,
    moments: tl.tensor,  # [tiles, 2, C]: the mean, and the sum of squared deviations from it
    counts: tl.tensor,  # [1 + tiles]: a copy of `batch_count`, then each tile's valid rows
    batch_count: tl.tensor,
    tile: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Padding rows must be zero. Plain sums of squares would cancel for a large mean."""
    count = tl.sum(is_valid.to(tl.float32))
    mean = tl.sum(z, 0) / tl.maximum(count, 1.0)
    deviations = tl.where(is_valid[:, None], z - mean[None, :], 0.0)
    pointers = moments + tile.to(tl.int64) * (2 * C) + columns
    tl.store(pointers, mean, columns < C)
    tl.store(pointers + C, tl.sum(deviations * deviations, 0), columns < C)
    if tl.program_id(0) % ((C + BLOCK_N - 1) // BLOCK_N) == 0:
        tl.store(counts + 1 + tile, count)
    # The second pass reads this copy, while one of its programs increments the original.
    if tl.program_id(0) == 0:
        tl.store(counts, tl.load(batch_count).to(tl.float32))


@triton.jit
def _load_partials(
    partials: tl.tensor,
    tiles: tl.tensor,
    tile_count: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    mask = tiles < tile_count
    first = load_tile(partials, 2 * tiles, mask, columns, C)
    return first, load_tile(partials + C, 2 * tiles, mask, columns, C)


@triton.jit
def _merge_moments(
    moments: tl.tensor,
    counts: tl.tensor,
    tile_count: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Returns the count, the mean and the squared deviations of all tiles (Chan et al., 1979)."""
    count = tl.zeros((), tl.float32)
    mean, squares = tl.zeros(columns.shape, tl.float32), tl.zeros(columns.shape, tl.float32)
    for first in tl.range(0, tile_count, _PARTIALS, num_stages=1):
        tiles = first + tl.arange(0, _PARTIALS)
        weights = tl.load(counts + 1 + tiles, tiles < tile_count, other=0.0)
        means, within = _load_partials(moments, tiles, tile_count, columns, C)
        new_count = count + tl.sum(weights)
        shift = tl.sum(weights[:, None] * (means - mean[None, :]), 0) / tl.maximum(new_count, 1.0)
        mean += shift
        between = means - mean[None, :]
        squares += count * shift * shift + tl.sum(within + weights[:, None] * between * between, 0)
        count = new_count
    return count, mean, squares


@kernel
def batch_norm_kernel(
    z_ptr: tl.tensor,  # [rows, C], as are the next three
    update_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    total_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    running_mean_ptr: tl.tensor,
    running_var_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    batch_count: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,  # Negative for a cumulative average.
    partial_count: tl.tensor,
    row_count: tl.tensor,
    C: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tile, columns = locate_tile(C, BLOCK_N)
    rows, row_mask = locate_rows(tile, row_count, BLOCK_M)
    column_mask = columns < C
    z = load_tile(z_ptr, rows, row_mask, columns, C)
    count, mean, squares = _merge_moments(moments_ptr, counts_ptr, partial_count, columns, C)
    # With two rows or more, only the first tile accesses the running statistics.
    has_rows = count > 1
    mask = mask_if((count <= 1) | (tile == 0), column_mask)
    running_mean = tl.load(running_mean_ptr + columns, mask, other=0.0).to(tl.float32)
    running_var = tl.load(running_var_ptr + columns, mask, other=1.0).to(tl.float32)
    divisor = tl.maximum(count, 2.0)
    mean = tl.where(has_rows, mean, running_mean)
    variance = tl.where(has_rows, squares / divisor, running_var)
    rstd = tl.rsqrt(tl.where(column_mask, variance, 1.0) + eps)
    normalized, _ = normalize(z.to(tl.float32), mean, rstd, eps, columns, C, "batch")
    y, _ = apply_affine(normalized, weight_ptr, bias_ptr, None, columns, C)
    store_activation(y, update_ptr, residual_ptr, total_ptr, rows, row_mask, columns, C)
    if tile == 0:
        inverse_count = tl.where(has_rows, 1.0 / divisor, 0.0)
        store_statistics(statistics_ptr, mean, rstd, inverse_count, columns, column_mask, C)
        rate = tl.where(momentum < 0, 1.0 / (tl.load(counts_ptr) + 1.0), momentum)
        running_mean = (1.0 - rate) * running_mean + rate * mean
        running_var = (1.0 - rate) * running_var + rate * squares / (divisor - 1.0)
        new_batch_count = tl.load(batch_count, tl.program_id(0) == 0, other=0) + 1
        tl.debug_barrier()
        mask = mask_if(has_rows, column_mask)
        dtype: tl.constexpr = running_mean_ptr.dtype.element_ty
        tl.store(running_mean_ptr + columns, running_mean.to(dtype), mask)
        tl.store(running_var_ptr + columns, running_var.to(dtype), mask)
        tl.store(batch_count, new_batch_count, has_rows & (tl.program_id(0) == 0))


@kernel
def batch_norm_backward_kernel(
    z_grad_ptr: tl.tensor,
    grad_ptr: tl.tensor,  # After the ReLU's gradient.
    z_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    weight_grad_ptr: tl.tensor,
    bias_grad_ptr: tl.tensor,
    valid_mask: tl.tensor,
    has_mask: tl.tensor,
    partial_count: tl.tensor,
    row_count: tl.tensor,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tile, columns = locate_tile(C, BLOCK_N)
    rows, row_mask = locate_rows(tile, row_count, BLOCK_M)
    grad = load_tile(grad_ptr, rows, row_mask, columns, C)
    z = load_tile(z_ptr, rows, row_mask, columns, C)
    is_valid = load_valid_mask(valid_mask, has_mask, rows, row_mask)
    mean, rstd = (
        load_vector(statistics_ptr, columns, C),
        load_vector(statistics_ptr + C, columns, C),
    )
    inverse_count = load_vector(statistics_ptr + 2 * C, columns, C)
    scale = load_vector(weight_ptr, columns, C) * rstd
    weight_grad, bias_grad = tl.zeros((BLOCK_N,), tl.float32), tl.zeros((BLOCK_N,), tl.float32)
    for first in tl.range(0, partial_count, _PARTIALS, num_stages=1):
        partials = _load_partials(
            partials_ptr, first + tl.arange(0, _PARTIALS), partial_count, columns, C
        )
        weight_grad += tl.sum(partials[0], 0)
        bias_grad += tl.sum(partials[1], 0)
    slope = (rstd * weight_grad * inverse_count)[None, :]
    centered = grad.to(tl.float32) - (bias_grad * inverse_count)[None, :]
    z_grad = (centered - (z.to(tl.float32) - mean[None, :]) * slope) * scale[None, :]
    z_grad = round_operand(tl.where(is_valid[:, None], z_grad, 0.0), PRECISION)
    store_tile(z_grad_ptr, rows, row_mask, columns, C, z_grad)
    mask = mask_if(tile == 0, columns < C)
    tl.store(weight_grad_ptr + columns, weight_grad.to(weight_grad_ptr.dtype.element_ty), mask)
    tl.store(bias_grad_ptr + columns, bias_grad.to(bias_grad_ptr.dtype.element_ty), mask)


@kernel
def row_norm_kernel(
    z_ptr: tl.tensor,
    update_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    total_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    eps: tl.tensor,
    row_count: tl.tensor,
    C: tl.constexpr,
    NORM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tile, columns = locate_tile(C, BLOCK_N)
    rows, row_mask = locate_rows(tile, row_count, BLOCK_M)
    z = load_tile(z_ptr, rows, row_mask, columns, C).to(tl.float32)
    normalized, _ = normalize(z, 0.0, 1.0, eps, columns, C, NORM)
    y, _ = apply_affine(normalized, weight_ptr, bias_ptr, None, columns, C)
    store_activation(y, update_ptr, residual_ptr, total_ptr, rows, row_mask, columns, C)
