"""The norm, the ReLU and the residual on a tile in registers, and their gradient.

A norm's `weight`, `bias`, `statistics` and `clamp` may each be None. `statistics` is float32
`[3, C]`: a BatchNorm's mean, its rstd, and 1 / rows (0 if frozen). Per-row norms need full rows.
"""

import triton
import triton.language as tl

from schur_kernels.triton_backend.runtime.primitives import (
    load_tile,
    load_vector,
    round_operand,
    store_tile,
)


@triton.jit
def normalize(
    z: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    eps: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
    NORM: tl.constexpr,
) -> tl.tuple:
    """Returns the normalised tile, and its factor. Only a BatchNorm reads `mean` and `rstd`."""
    if NORM == "bias":
        factor = tl.full((1, 1), 1.0, tl.float32)
    elif NORM == "layer" or NORM == "rms":
        if NORM == "layer":
            z = tl.where((columns < C)[None, :], z - tl.sum(z, 1)[:, None] / C, 0.0)
        factor = tl.rsqrt(tl.sum(z * z, 1) / C + eps)[:, None]
    else:
        z, factor = z - mean[None, :], rstd[None, :]
    return z * factor, factor


@triton.jit
def apply_affine(
    normalized: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    clamp: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Returns the ReLU's input, and the clamped values that the weight multiplies."""
    if clamp is not None:
        normalized = tl.clamp(normalized, -clamp, clamp, tl.PropagateNan.ALL)
    y = normalized
    if weight is not None:
        y *= load_vector(weight, columns, C)[None, :]
    if bias is not None:
        y += load_vector(bias, columns, C)[None, :]
    return y, normalized


@triton.jit
def store_activation(
    y: tl.tensor,
    update: tl.tensor,
    residual: tl.tensor,
    total: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
) -> None:
    y = tl.where(y < 0, 0.0, y)  # `tl.maximum` would drop a NaN.
    if residual is not None:
        base = load_tile(residual, rows, row_mask, columns, C).to(tl.float32)
        store_tile(total, rows, row_mask, columns, C, base + y)
    store_tile(update, rows, row_mask, columns, C, y)


@triton.jit
def store_statistics(
    statistics: tl.tensor,
    mean: tl.tensor,
    rstd: tl.tensor,
    inverse_count: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    C: tl.constexpr,
) -> None:
    tl.store(statistics + columns, mean, mask)
    tl.store(statistics + C + columns, rstd, mask)
    tl.store(statistics + 2 * C + columns, inverse_count, mask)


@triton.jit
def backpropagate(
    grad: tl.tensor,
    z: tl.tensor,
    norm: tl.tuple,
    partials: tl.tensor,
    uses_batch_statistics: tl.tensor,
    tile: tl.tensor,
    is_valid: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
    NORM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Maps the activation's gradient to that of the norm's input `z`, rounded for later matmuls.

    It stores the tile's partial sums of the weight's and the bias's gradients in `partials`,
    `[tiles, 2, C]`. Batch statistics need those sums first, so for them it stops after the ReLU.
    That is a run-time flag, so that a run's frozen and unfrozen epochs share their binaries.
    """
    weight, bias, statistics, eps, clamp = norm
    mean, rstd = 0.0, 1.0
    if statistics is not None:
        mean, rstd = load_vector(statistics, columns, C), load_vector(statistics + C, columns, C)
    normalized, factor = normalize(z.to(tl.float32), mean, rstd, eps, columns, C, NORM)
    y, clamped = apply_affine(normalized, weight, bias, clamp, columns, C)
    grad = tl.where(y <= 0, 0.0, grad)
    sums = partials + tile.to(tl.int64) * (2 * C) + columns
    tl.store(sums, tl.sum(grad * clamped, 0), columns < C)
    tl.store(sums + C, tl.sum(grad, 0), columns < C)
    if uses_batch_statistics == 0:
        if weight is not None:
            grad *= load_vector(weight, columns, C)[None, :]
        if clamp is not None:
            grad = tl.where(tl.abs(normalized) > clamp, 0.0, grad)
        if NORM == "layer" or NORM == "rms":
            along_z = normalized * (tl.sum(grad * normalized, 1) / C)[:, None]
            if NORM == "layer":
                grad -= (tl.sum(grad, 1) / C)[:, None]
            grad -= along_z
        grad = round_operand(tl.where(is_valid[:, None], grad * factor, 0.0), PRECISION)
    return grad
