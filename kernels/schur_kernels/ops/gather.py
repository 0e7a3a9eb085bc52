"""Sums of rows by destination: overlap gathers and the readout."""

from typing import Any

import torch
from torch import Tensor

from schur_kernels.backend import Backend, resolve_backend
from schur_kernels.eager import build_eager_function, is_eager
from schur_kernels.gradients import DeferredGradient, Gradient, RowTerm
from schur_kernels.indexing.row_map import RowMap
from schur_kernels.ops.checks import check_device, check_rows
from schur_kernels.ops.weight_group import can_defer
from schur_kernels.spans import span
from schur_kernels.torch_backend import gather as torch_backend


def gather(x: Tensor, row_map: RowMap, *, backend: Backend = "auto") -> Tensor:
    """Sums source rows into target rows, in a fixed order.

    Args:
        x: `[row_map.num_sources, channels]`.
        row_map: from `overlap_map` or `RowMap.from_pairs`. `row_map.T` is its adjoint.
        backend: "auto", "triton" or "torch"; see `resolve_backend`.

    Returns:
        `[row_map.num_targets, channels]`.

    Raises:
        TypeError: if `x` is not floating-point.
        ValueError: if the shape or the device of `x` does not match `row_map`.
    """
    check_rows(x, row_map.num_sources, "row_map")
    check_device("row_map", row_map.device, x)
    with span("gather"):
        return _apply(x, row_map, resolve_backend(backend, x.device, x.dtype))


def readout(x: Tensor, ptr: Tensor, *, backend: Backend = "auto") -> Tensor:
    """Sums rows `ptr[i]` to `ptr[i + 1]` of `x` into row `i`: each graph's, or each instance's.

    Checking `ptr` synchronizes with a GPU. To check it once, build `RowMap.from_ptr(ptr, len(x))`
    and call `gather`.

    Args:
        x: `[rows, channels]`.
        ptr: integer `[segments + 1]`, non-decreasing from 0 to `rows`.
        backend: "auto", "triton" or "torch"; see `resolve_backend`.

    Returns:
        `[segments, channels]`.

    Raises:
        TypeError: if `x` is not floating-point.
        ValueError: if `ptr` is invalid, or on another device than `x`.
    """
    check_device("ptr", ptr.device, x)
    return gather(x, RowMap.from_ptr(ptr, x.shape[0]), backend=backend)


def _apply(x: Tensor, row_map: RowMap, backend: str) -> Tensor:
    return _eager(x, row_map, backend) if is_eager(x) else _gather(x, *row_map.tensors(), backend)


def _run(x: Tensor, row_map: RowMap, backend: str) -> Tensor:
    if backend == "triton":
        from schur_kernels.triton_backend import gather as triton_backend

        return triton_backend.gather(x, row_map.sources)
    return torch_backend.gather(x, row_map.sources)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.row_map, ctx.backend = inputs
    ctx.defers = ctx.backend == "triton" and can_defer(x)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    unused = [None] * (len(ctx.needs_input_grad) - 1)
    if ctx.defers and is_eager(grad) and not torch.is_grad_enabled():
        shape = torch.Size((ctx.row_map.num_sources, grad.shape[1]))
        term = RowTerm(grad, ctx.row_map.targets)
        return DeferredGradient(Gradient([term], shape, grad.dtype, grad.device)), *unused
    with span("gather backward"):
        return _apply(grad, ctx.row_map.T, ctx.backend), *unused


_eager = build_eager_function("Gather", _run, _save, _backward)


@torch.library.custom_op("schur_kernels::gather", mutates_args=())
def _gather(
    x: Tensor,
    source_ptr: Tensor,
    source_rows: Tensor,
    target_ptr: Tensor,
    target_rows: Tensor,
    backend: str,
) -> Tensor:
    return _run(x, RowMap.from_tensors([source_ptr, source_rows, target_ptr, target_rows]), backend)


@_gather.register_fake
def _(x: Tensor, source_ptr: Tensor, *_: Any) -> Tensor:
    return x.new_empty(source_ptr.shape[0] - 1, x.shape[1])


def _save_tensors(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, *tensors, backend = inputs
    _save(ctx, (x, RowMap.from_tensors(tensors), backend), output)


_gather.register_autograd(_backward, setup_context=_save_tensors)
