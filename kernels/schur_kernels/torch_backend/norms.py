"""Each kind of norm of the stage, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from schur_kernels.torch_backend import batch_norm

_layer_norm_backward = torch.ops.aten.native_layer_norm_backward.default


def forward(x: Tensor, norm: Any, mask: Tensor | None) -> tuple[Tensor, list[Any]]:
    """Returns the result, and the tensors that `backward` needs. A bias is already in `x`."""
    if norm.kind == "bias":
        return x, []
    if not norm.is_per_row and norm.clamp is None:
        return batch_norm.forward(x, norm, mask)
    dtype = torch.promote_types(x.dtype, torch.float32)
    values, gamma = x.to(dtype), norm.weight.to(dtype)
    beta: Any = None if norm.bias is None else norm.bias.to(dtype)
    if norm.kind == "layer":
        out, *statistics = torch.native_layer_norm(values, gamma.shape, gamma, beta, norm.eps)
        return out.to(x.dtype), [x, gamma, beta, *statistics]
    if norm.kind == "rms":
        squares = torch.linalg.vector_norm(values, dim=1, keepdim=True).square_()
        rstd = squares.div_(x.shape[1]).add_(norm.eps).rsqrt_()
        return (values * rstd).mul_(gamma).to(x.dtype), [
            x,
            gamma,
            None,
            torch.zeros_like(rstd),
            rstd,
        ]
    mean, rstd, scale, _ = batch_norm.compute_frozen_affine(norm, dtype)
    normalized = (values - mean).mul_(rstd).clamp_(-norm.clamp, norm.clamp)
    return torch.addcmul(beta, normalized, gamma).to(x.dtype), [normalized, scale]


def backward(
    grad: Tensor, norm: Any, saved: Sequence[Any]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Returns the gradients of the input, the weight and the bias. It may overwrite `grad`."""
    if norm.kind == "bias":
        return grad, None, grad.sum(0, dtype=norm.bias.dtype)
    if not norm.is_per_row and norm.clamp is None:
        return batch_norm.backward(grad, saved)
    values = grad.to(saved[1].dtype)
    if norm.clamp is not None:
        normalized, scale = saved
        x_grad = (values * scale).masked_fill_(normalized.abs() >= norm.clamp, 0)
        return x_grad.to(grad.dtype), (values * normalized).sum(0), values.sum(0)
    x, gamma, beta, mean, rstd = saved
    x_grad, gamma_grad, beta_grad = _layer_norm_backward(
        values,
        x.to(values.dtype),
        gamma.shape,
        mean,
        rstd,
        gamma,
        beta,
        [True, True, beta is not None],
    )
    if norm.kind == "rms":
        # This is a LayerNorm with a mean of zero, so the gradient through the mean is added back.
        x_grad.addcmul_(values.mv(gamma)[:, None], rstd, value=1 / x.shape[1])
    return x_grad.to(grad.dtype), gamma_grad, beta_grad
