"""The stage in torch, with a backward pass that works in place on its intermediate buffers.

At small widths a call into torch costs as much as a pass over the rows, so calls are few.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from schur_kernels.eager import is_eager
from schur_kernels.spans import span
from schur_kernels.stage_problem import Norm, Part, check_first_derivative
from schur_kernels.torch_backend import batch_norm, linear, norms
from schur_kernels.torch_backend.gather import gather

_relu_backward = torch.ops.aten.threshold_backward.default


class _Settings(NamedTuple):
    routes: list[linear.Route]
    norm: Norm
    mask: Tensor | None
    # Whether a frozen BatchNorm is folded into the weight and a bias.
    is_folded: bool


def stage(
    parts: Sequence[Part], weight: Tensor, norm: Norm, mask: Tensor | None, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the activation, and that plus `residual`. A part that is not weighted comes last."""
    out_channels, in_channels = weight.shape
    routes = [linear.select_route(part, out_channels) for part in parts]
    rows = [part.data for part in parts]
    # Folding makes passes over the weight instead of the rows. 16 bits would round it too much.
    is_folded = norm.kind == "frozen" and rows[0].itemsize >= 4
    is_folded = is_folded and parts[0].num_targets > in_channels
    if not torch.is_grad_enabled():
        update = _infer(_Settings(routes, norm, mask, is_folded), weight, rows)
    else:
        # The gradient of a clamp needs the normalised values.
        settings = _Settings(routes, norm, mask, is_folded and norm.clamp is None)
        apply = _apply_eagerly if is_eager(weight) else _Stage.apply
        update = apply(settings, weight, norm.weight, norm.bias, *rows)
    return update, update if residual is None else residual + update


def _infer(settings: _Settings, weight: Tensor, rows: Sequence[Tensor]) -> Tensor:
    """The forward pass where no backward pass follows."""
    norm = settings.norm
    total = _apply_linear(settings, weight, rows)[0]
    if norm.kind != "frozen":
        return norms.forward(total, norm, settings.mask)[0].relu_()
    return batch_norm.clamp_and_relu_(
        total if settings.is_folded else batch_norm.infer(total, norm), norm
    )


def _apply_linear(
    settings: _Settings, weight: Tensor, rows: Sequence[Tensor]
) -> tuple[Tensor, list[Any], list[Tensor]]:
    """Applies the Linear, and the norm too if it is folded or a bias.

    Returns the result; the weight as applied, then any folding's tensors; and the left operands.
    """
    routes, norm, mask, is_folded = settings
    operands, addend = linear.gather_operands(routes, rows)
    if weight.dtype != rows[0].dtype:
        weight = weight.to(rows[0].dtype)
    saved: list[Any] = [weight]
    bias = norm.bias if norm.kind == "bias" else None
    if is_folded:
        mean, rstd, scale, bias = batch_norm.compute_frozen_affine(norm, weight.dtype)
        saved = [(weight.t() * scale).t(), weight, mean, rstd, scale, addend]
    # Padding is zeroed before the bias is added, and a float32 bias is not rounded to 16 bits.
    is_bias_first = bias is not None and mask is None and bias.dtype == weight.dtype
    total = bias if is_bias_first else None
    if is_folded and addend is not None:
        total = addend * scale if total is None else torch.addcmul(total, addend, scale)
    total = linear.sum_matmuls(routes, operands, saved[0], total)
    if addend is not None and not is_folded:
        total.add_(addend)
    if mask is not None:
        total.masked_fill_(~mask[:, None], 0)
    return total if bias is None or is_bias_first else total.add_(bias), saved, operands


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _Settings, *inputs: Any) -> Tensor:
        weight, _, _, *rows = inputs
        out, saved, operands = _apply_linear(settings, weight, rows)
        if not settings.is_folded:
            out, norm_saved = norms.forward(out, settings.norm, settings.mask)
            saved += norm_saved
        ctx.settings, ctx.operand_count = settings, len(operands)
        ctx.save_for_backward(out.relu_(), settings.mask, *operands, *saved)
        # Compiled by torch 2.11, a result that was changed in place gets a gradient of zero.
        return out.clone() if torch.compiler.is_compiling() else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_first_derivative()
        if torch.is_autocast_enabled(grad.device.type):
            with torch.autocast(grad.device.type, enabled=False):
                return _Stage.backward(ctx, grad)
        routes, norm, _, is_folded = ctx.settings
        out, mask, *rest = ctx.saved_tensors
        operands, (weight, *saved) = rest[: ctx.operand_count], rest[ctx.operand_count :]
        with span("stage backward"):
            grad = _relu_backward(grad, out, 0).contiguous()
            if is_folded:
                beta_grad = grad.sum(0)
            else:
                grad, gamma_grad, beta_grad = norms.backward(grad, norm, saved)
            if mask is not None:
                grad.masked_fill_(~mask[:, None], 0)
            weight_grad, row_grads = linear.compute_gradients(routes, operands, weight, grad)
            if is_folded:
                gamma_grad = _unfold_gradients_(weight_grad, grad, beta_grad, saved)
            if not (last := routes[-1]).weighted:
                row_grads.append(gather(grad, last.before.targets) if last.before else grad)
        return None, weight_grad, gamma_grad, beta_grad, *row_grads


# `Function.apply` adds only what functorch needs, which `is_eager` rules out.
_apply_eagerly: Any = super(torch.autograd.Function, _Stage).apply


def _unfold_gradients_(weight_grad: Tensor, grad: Tensor, beta_grad: Tensor, saved: Any) -> Tensor:
    """Returns gamma's gradient, and scales the others to those of `weight` and `addend`.

    The column sums of `grad * (x @ weight.T)` are the row sums of `weight * (grad.T @ x)`. So
    the matmul's result need not be stored, and nothing divides by gamma, which may be zero.
    """
    weight, mean, rstd, scale, addend = saved
    sums = (weight_grad * weight).sum(1)
    weight_grad.t().mul_(scale)
    if addend is not None:
        sums.add_((grad * addend).sum(0))
        grad.mul_(scale)
    return sums.addcmul_(mean, beta_grad, value=-1).mul_(rstd)
