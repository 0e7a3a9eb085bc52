"""The two linear maps from order 1 to order 1 that commute with every permutation."""

from typing import Any

import torch
from torch import Tensor

from schur_kernels.backend import Backend, resolve_backend
from schur_kernels.buckets import Buckets
from schur_kernels.eager import build_eager_function, is_eager
from schur_kernels.ops.checks import check_device, check_rows
from schur_kernels.spans import span
from schur_kernels.torch_backend import linmaps as torch_backend


def linmaps(x: Tensor, buckets: Buckets, *, backend: Backend = "auto") -> Tensor:
    """Concatenates each instance's sum to each of its rows: `y[S, v] = (Σ_u x[S, u] | x[S, v])`.

    The linmap from order 1 to order 0 is `readout`.

    Args:
        x: `[buckets.num_rows, channels]`.
        buckets: the layout of the rows.
        backend: "auto", "triton" or "torch"; see `resolve_backend`.

    Returns:
        `[buckets.num_rows, 2 * channels]`.

    Raises:
        TypeError: if `x` is not floating-point.
        ValueError: if the shape or the device of `x` does not match `buckets`.
    """
    check_rows(x, buckets.num_rows, "buckets")
    check_device("buckets", buckets.device, x)
    backend = resolve_backend(backend, x.device, x.dtype)
    sizes, counts = list(buckets.spectra.sizes), list(buckets.counts)
    with span("linmaps"):
        return _apply(x, buckets.table, sizes, counts, False, backend)


def _apply(x: Tensor, *arguments: Any) -> Tensor:
    return _eager(x, *arguments) if is_eager(x) else _linmaps(x, *arguments)


def _run(
    x: Tensor, table: Tensor, sizes: list[int], counts: list[int], adjoint: bool, backend: str
) -> Tensor:
    out = _allocate_output(x, table, sizes, counts, adjoint, backend)
    if backend == "triton":
        from schur_kernels.triton_backend import linmaps as triton_backend

        triton_backend.linmaps(x, out, table, sum(counts), adjoint)
    else:
        torch_backend.linmaps(x, out, sizes, counts, adjoint)
    return out


def _allocate_output(
    x: Tensor, table: Tensor, sizes: list[int], counts: list[int], adjoint: bool, backend: str
) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] // 2 if adjoint else x.shape[1] * 2)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, *ctx.layout, ctx.adjoint, ctx.backend = inputs


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    with span("linmaps backward"):
        return _apply(grad, *ctx.layout, not ctx.adjoint, ctx.backend), *[None] * 5


_eager = build_eager_function("Linmaps", _run, _save, _backward)
_linmaps = torch.library.custom_op("schur_kernels::linmaps", _run, mutates_args=())
_linmaps.register_fake(_allocate_output)
_linmaps.register_autograd(_backward, setup_context=_save)
