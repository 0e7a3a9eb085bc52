"""The Triton stage under autograd, and as `torch.library` ops for tracing.

The forward op updates running statistics. torch allows no autograd rule for a mutating op, and
compiles none that returns a list, so the op takes its output buffers as arguments.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from schur_kernels.eager import is_eager
from schur_kernels.gradients import describe_gradient, resolve, separate_storages
from schur_kernels.indexing.row_map import MAX_INDEX
from schur_kernels.ops.gather import gather
from schur_kernels.ops.weight_group import (
    accept_deferred_gradients,
    can_defer,
    find_weight,
    is_grouping,
)
from schur_kernels.spans import span
from schur_kernels.stage_problem import Norm, Part, StageOutputs, check_first_derivative

# The kernels round the row count up to a multiple of the tile's, in 32 bits.
_MAX_ROWS = MAX_INDEX - 64


def stage(
    parts: Sequence[Part], weight: Tensor, norm: Norm, mask: Tensor | None, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the activation, and that plus `residual`. A part that is not weighted comes last."""
    if (row_count := parts[0].num_targets) > _MAX_ROWS:
        raise ValueError(f"backend 'triton' takes up to {_MAX_ROWS} rows, not {row_count}")
    inputs = [gather(x, row_map, backend="triton") if row_map else x for x, row_map, _ in parts]
    addend = None if parts[-1].weighted else inputs.pop()
    if any([x.shape[1] != inputs[0].shape[1] for x in inputs]):  # noqa: C419 (torch.compile)
        inputs = [torch.cat(inputs, 1)]
    weight, packed = find_weight(weight)
    tensors = [weight, find_weight(norm.weight)[0], find_weight(norm.bias)[0], addend, residual]
    tensors += inputs
    saves = torch.is_grad_enabled() and any([t is not None and t.requires_grad for t in tensors])  # noqa: C419
    defers = [can_defer(tensor) for tensor in tensors]
    outputs = _Stage.apply((norm, mask, packed, saves, defers), *tensors)
    return outputs[0], outputs[-1]


class _Stage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, *tensors: Any) -> tuple[Tensor, ...]:
        norm, mask, packed, saves, ctx.defers = settings
        weight, gamma, beta, addend, residual, *inputs = tensors
        x, shape = inputs[0], (inputs[0].shape[0], weight.shape[0])
        update = x.new_empty(shape)
        total = None if residual is None else x.new_empty(shape)
        z = x.new_empty(shape) if saves else None
        running = [] if norm.running_mean is None else [*norm[3:6]]
        statistics = x.new_empty(3, shape[1], dtype=torch.float32) if running else None
        ctx.settings = norm.kind, norm.eps, norm.momentum, norm.clamp
        arguments = update, total, z, statistics, running, mask, weight, gamma, beta, addend
        if is_eager(x):
            ctx.packed = _run_forward(*arguments, residual, inputs, *ctx.settings, packed=packed)
            if is_grouping():
                accept_deferred_gradients(ctx)
        else:
            ctx.packed = None
            _forward_op(*arguments, residual, inputs, *ctx.settings)
        ctx.has_addend = addend is not None
        ctx.save_for_backward(z, statistics, mask, weight, gamma, beta, *inputs)
        return (update,) if total is None else (update, total)

    @staticmethod
    def backward(ctx: Any, update_grad: Any, total_grad: Any = None) -> tuple[Tensor | None, ...]:
        check_first_derivative()
        z, statistics, mask, weight, gamma, beta, *inputs = ctx.saved_tensors
        arguments = update_grad, total_grad, z, statistics, mask, weight, gamma, beta, inputs
        grads: list[Any] = [None] * (5 + len(inputs))
        with span("stage backward"):
            if ctx.packed is None:
                computed = iter(_backward_op(*arguments, *ctx.settings))
                present = weight, gamma, beta, z, None, *inputs
                grads = [None if tensor is None else next(computed) for tensor in present]
                grads[3:5] = grads[3] if ctx.has_addend else None, total_grad
            elif update_grad is not None or total_grad is not None:
                needs = ctx.needs_input_grad[1:]
                grads = _run_backward(*arguments, *ctx.settings, ctx.packed, any(needs[5:]))
                grads = [g if needed else None for g, needed in zip(grads, needs, strict=True)]
                grads = resolve(grads, ctx.defers)
        return None, *grads


def _run_forward(*arguments: Any, packed: Any = None) -> Any:
    """Takes the arguments of `_forward_op`, and returns the `PackedWeight` that it used."""
    from schur_kernels.triton_backend import stage as triton_backend
    from schur_kernels.triton_backend.weights import pack_weight

    outputs, (running, mask, weight, gamma, beta, addend, residual) = arguments[:4], arguments[4:11]
    inputs, kind, *settings = arguments[11:]
    packed = pack_weight(weight, inputs[0].dtype, packed)
    contiguous = [tensor.contiguous() for tensor in running]
    norm = Norm(kind, gamma, beta, *(contiguous or [None] * 3), *settings)
    triton_backend.forward(inputs, packed, addend, residual, norm, mask, StageOutputs(*outputs))
    for original, updated in zip(running, contiguous, strict=True):
        if original is not updated:
            original.copy_(updated)
    return packed


def _run_backward(*arguments: Any) -> list[Any]:
    """Takes the arguments of `_backward_op`, a `PackedWeight`, and `needs_inputs`."""
    from schur_kernels.triton_backend import stage as triton_backend

    grads = [None if grad is None else describe_gradient(grad) for grad in arguments[:2]]
    z, statistics, mask, weight, gamma, beta, inputs, kind, eps, _, clamp = arguments[2:-2]
    norm = Norm(kind, gamma, beta, eps=eps, clamp=clamp)
    saved = triton_backend.SavedStage(z, statistics, norm, mask)
    packed, needs_inputs = arguments[-2:]
    return triton_backend.backward(grads[0], grads[1], inputs, weight, packed, saved, needs_inputs)


_PARAMETERS = "Tensor? mask, Tensor weight, Tensor? gamma, Tensor? beta"
_SETTINGS = "str kind, float eps, float? momentum, float? clamp"


@torch.library.custom_op(
    "schur_kernels::stage",
    mutates_args=("update", "total", "z", "statistics", "running"),
    schema="(Tensor(a!) update, Tensor(b!)? total, Tensor(c!)? z, Tensor(d!)? statistics, "
    f"Tensor(e!)[] running, {_PARAMETERS}, Tensor? addend, Tensor? residual, Tensor[] inputs, "
    f"{_SETTINGS}) -> ()",
)
def _forward_op(*arguments: Any) -> None:
    _run_forward(*arguments)


@torch.library.custom_op(
    "schur_kernels::stage_backward",
    mutates_args=(),
    schema="(Tensor update_grad, Tensor? total_grad, Tensor z, Tensor? statistics, "
    f"{_PARAMETERS}, Tensor[] inputs, {_SETTINGS}) -> Tensor[]",
)
def _backward_op(*arguments: Any) -> list[Tensor]:
    """Returns the gradients of the weight, gamma and beta if present, z, and the inputs."""
    from schur_kernels.triton_backend.weights import pack_weight

    grads = _run_backward(*arguments, pack_weight(arguments[5], arguments[2].dtype), True)
    del grads[4]
    return separate_storages([grad for grad in resolve(grads) if grad is not None])


@_backward_op.register_fake
def _(*arguments: Any) -> list[Tensor]:
    tensors = *arguments[5:8], arguments[2], *arguments[8]
    return [tensor.new_empty(tensor.shape) for tensor in tensors if tensor is not None]
