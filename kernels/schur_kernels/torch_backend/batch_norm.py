"""The torch backend's BatchNorm: for any number of rows, with or without padding."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# From this many elements on, in-place passes are faster than `native_batch_norm`.
_MIN_IN_PLACE_ELEMENTS = 1 << 18

_native_backward = torch.ops.aten.native_batch_norm_backward.default


def forward(x: Tensor, norm: Any, mask: Tensor | None) -> tuple[Tensor, list[Any]]:
    """Returns the result, and the tensors for `backward`. Rows outside `mask` must be zero."""
    kind, gamma, beta, running_mean, running_var, batch_count, eps, momentum, _ = norm
    training = kind == "batch"
    (rows, channels), dtype = x.shape, torch.promote_types(x.dtype, torch.float32)
    if training and mask is not None:
        mean, variance, inverse_count = _compute_masked_statistics(x.to(dtype), norm, mask)
    elif training and rows > 1:
        batch_count.add_(1)
        momentum = 1 / float(batch_count) if momentum is None else momentum
        if rows * channels < _MIN_IN_PLACE_ELEMENTS or x.itemsize < 4 or not x.is_cpu:
            out, *statistics = torch.native_batch_norm(
                x, gamma, beta, running_mean, running_var, True, momentum, eps
            )
            return out, [x, gamma, *statistics, None]
        mean, variance = torch.batch_norm_update_stats(x, running_mean, running_var, momentum)
        inverse_count = x.new_full((), 1 / rows)
    else:
        mean, variance = _read_running_statistics(norm, dtype)
        inverse_count = mean.new_zeros(())
    rstd, scale, shift = _compute_affine(norm, mean, variance)
    return torch.addcmul(shift, x, scale).to(x.dtype), [x, scale, mean, rstd, inverse_count]


def infer(x: Tensor, norm: Any) -> Tensor:
    """Applies the running statistics, with no clamp, where no backward pass follows."""
    tensors = norm.weight, norm.bias, norm.running_mean, norm.running_var
    return torch.batch_norm(x, *tensors, False, 0.0, norm.eps, False)


def clamp_and_relu_(out: Tensor, norm: Any) -> Tensor:
    """Applies `norm.clamp` and the ReLU to the norm's result, in one pass."""
    if norm.clamp is None or norm.clamp == math.inf:
        return out.relu_()
    radius = norm.weight.abs().mul_(norm.clamp)
    return out.clamp_((norm.bias - radius).relu_(), (norm.bias + radius).relu_())


def compute_frozen_affine(norm: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the running mean and rstd, and the norm's scale and shift with them."""
    mean, variance = _read_running_statistics(norm, dtype)
    return mean, *_compute_affine(norm, mean, variance)


def _read_running_statistics(norm: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    # The mean is copied, since the module may update it before the backward pass.
    return norm.running_mean.to(dtype, copy=True), norm.running_var.to(dtype)


def _compute_affine(norm: Any, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rstd = (variance + norm.eps).rsqrt_()
    scale = norm.weight * rstd
    return rstd, scale, torch.addcmul(norm.bias, mean, scale, value=-1)


def backward(grad: Tensor, saved: Sequence[Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of x, the weight and the bias. It may overwrite `grad`.

    `inverse_count` is 1 / rows, or 0 for running statistics. If None, `scale` is the weight.
    """
    x, scale, mean, rstd, inverse_count = saved
    if not x.shape[0]:
        return grad, torch.zeros_like(scale), torch.zeros_like(scale)
    output_mask = [inverse_count is None, True, True]
    x_grad, gamma_grad, beta_grad = _native_backward(
        grad, x, scale, None, None, mean, rstd, True, 0.0, output_mask
    )
    if inverse_count is not None:
        step = scale * -inverse_count
        slope = gamma_grad * rstd * step
        offset = torch.addcmul(beta_grad * step, slope, mean, value=-1)
        x_grad = torch.addcmul(offset, grad, scale, out=grad).addcmul_(x, slope)
    return x_grad, gamma_grad, beta_grad


def _compute_masked_statistics(x: Tensor, norm: Any, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The count stays on the device, so that a captured graph is valid for every batch."""
    count = mask.sum()
    has_rows, divisor = count > 1, count.clamp(min=2).to(x.dtype)
    mean = torch.where(has_rows, x.sum(0) / divisor, norm.running_mean)
    squares = (x - mean).mul_(mask[:, None]).square_().sum(0)
    variance = torch.where(has_rows, squares / divisor, norm.running_var)
    batch_count = norm.num_batches_tracked.add_(has_rows)
    rate = has_rows.to(norm.running_mean.dtype)
    rate = rate / batch_count.clamp(min=1) if norm.momentum is None else rate * norm.momentum
    norm.running_mean.lerp_(mean.to(rate.dtype), rate)
    norm.running_var.lerp_((squares / (divisor - 1)).to(rate.dtype), rate)
    return mean, variance, has_rows / divisor
