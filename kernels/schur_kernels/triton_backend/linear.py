"""A stage's matmuls: pipelined loops with no other work, each followed by its epilogue."""

import triton
import triton.language as tl

from schur_kernels.triton_backend.epilogues import (
    apply_affine,
    backpropagate,
    normalize,
    store_activation,
    store_statistics,
)
from schur_kernels.triton_backend.norm_kernels import store_moments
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


@triton.jit
def _multiply(
    inputs: tl.tuple,
    weight: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    columns: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    STRIDE_K: tl.constexpr,
    STRIDE_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
    ROUND_INPUTS: tl.constexpr,
) -> tl.tensor:
    """Returns a tile of `cat(inputs, 1) @ weight.T`. Each input has K columns."""
    STEPS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for step in range(STEPS * len(inputs)):
        part, inner = step // STEPS, step % STEPS * BLOCK_K + tl.arange(0, BLOCK_K)
        source = inputs[0]
        for index in tl.static_range(1, len(inputs)):
            source = tl.where(part == index, inputs[index], source)
        x = load_tile(source, rows, row_mask, inner, K)
        pointers = weight + (part * K + inner).to(tl.int64)[:, None] * STRIDE_K
        pointers += columns.to(tl.int64)[None, :] * STRIDE_N
        w = tl.load(pointers, (inner < K)[:, None] & (columns < N)[None, :], other=0.0)
        if ROUND_INPUTS:
            x = round_operand(x, PRECISION)
        total = tl.dot(x, w, total, PRECISION)
    return total


@kernel
def linear_kernel(
    weight_ptr: tl.tensor,  # [N, parts * K]
    input_ptrs: tl.tuple,  # [rows, K] each
    addend_ptr: tl.tensor,  # [rows, N], as are the next four. Each may be None.
    z_ptr: tl.tensor,
    update_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    total_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    running_mean_ptr: tl.tensor,
    running_var_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    moments_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    batch_count: tl.tensor,
    eps: tl.tensor,
    clamp: tl.tensor,
    valid_mask: tl.tensor,
    has_mask: tl.tensor,
    row_count: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    STRIDE_K: tl.constexpr,
    STRIDE_N: tl.constexpr,
    NORM: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """`z = cat(inputs) @ weight.T + addend`; then z's moments, or else the rest of the stage."""
    tile, columns = locate_tile(N, BLOCK_N)
    rows, row_mask = locate_rows(tile, row_count, BLOCK_M)
    is_valid = load_valid_mask(valid_mask, has_mask, rows, row_mask)
    z = _multiply(
        input_ptrs,
        weight_ptr,
        rows,
        row_mask,
        columns,
        K,
        N,
        STRIDE_K,
        STRIDE_N,
        BLOCK_K,
        PRECISION,
        True,
    )
    if addend_ptr is not None:
        z += load_tile(addend_ptr, rows, row_mask, columns, N).to(tl.float32)
    z = tl.where(is_valid[:, None] & (columns < N)[None, :], z, 0.0)
    # Rounded as it is stored, so that the backward pass computes the same ReLU mask.
    z = z.to(weight_ptr.dtype.element_ty).to(tl.float32)
    if z_ptr is not None:
        store_tile(z_ptr, rows, row_mask, columns, N, z)
    if moments_ptr is not None:
        store_moments(z, is_valid, moments_ptr, counts_ptr, batch_count, tile, columns, N, BLOCK_N)
    if update_ptr is not None:
        mean, rstd = 0.0, 1.0
        if NORM == "frozen":
            mean = load_vector(running_mean_ptr, columns, N)
            variance = tl.where(columns < N, load_vector(running_var_ptr, columns, N), 1.0)
            rstd = tl.rsqrt(variance + eps)
            mask = mask_if(tile == 0, columns < N)
            store_statistics(statistics_ptr, mean, rstd, 0.0, columns, mask, N)
        normalized, _ = normalize(z, mean, rstd, eps, columns, N, NORM)
        y, _ = apply_affine(normalized, norm_weight_ptr, norm_bias_ptr, clamp, columns, N)
        store_activation(y, update_ptr, residual_ptr, total_ptr, rows, row_mask, columns, N)


@kernel
def linear_backward_kernel(
    output_ptr: tl.tensor,  # [PARTS, part_rows, N]
    grad_ptr: tl.tensor,  # [rows, K], rounded for the matmul
    weight_ptr: tl.tensor,  # [PARTS * N, K]
    z_ptr: tl.tensor,  # None, or with one part, the `z` of the stage that produced it.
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
    part_blocks: tl.tensor,  # part_rows / 16
    K: tl.constexpr,
    N: tl.constexpr,
    PARTS: tl.constexpr,
    STRIDE_K: tl.constexpr,
    STRIDE_N: tl.constexpr,
    NORM: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The gradient of each of a stage's inputs, then that of the previous stage's ReLU and norm."""
    task, columns = locate_tile(N, BLOCK_N)
    tile, part = task // PARTS, (task % PARTS).to(tl.int64)
    rows, row_mask = locate_rows(tile, row_count, BLOCK_M)
    weight = weight_ptr + part * (N * STRIDE_N)
    grad = _multiply(
        (grad_ptr,),
        weight,
        rows,
        row_mask,
        columns,
        K,
        N,
        STRIDE_K,
        STRIDE_N,
        BLOCK_K,
        PRECISION,
        False,
    )
    if z_ptr is not None:
        z = load_tile(z_ptr, rows, row_mask, columns, N)
        is_valid = load_valid_mask(valid_mask, has_mask, rows, row_mask)
        grad = backpropagate(
            grad,
            z,
            (norm_weight_ptr, norm_bias_ptr, statistics_ptr, eps, clamp),
            partials_ptr,
            uses_batch_statistics,
            tile,
            is_valid,
            columns,
            N,
            NORM,
            PRECISION,
        )
    store_tile(output_ptr + part * part_blocks * (16 * N), rows, row_mask, columns, N, grad)
