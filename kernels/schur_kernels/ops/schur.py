"""The Schur map, with an optional gather before it and an optional scatter after it."""

import copy
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from schur_kernels.backend import Backend, resolve_backend
from schur_kernels.buckets import Buckets, count_rows
from schur_kernels.eager import build_eager_function, is_eager
from schur_kernels.gradients import resolve, separate_storages
from schur_kernels.indexing.row_map import RowMap
from schur_kernels.maps import InstanceMaps
from schur_kernels.ops import checks
from schur_kernels.ops.weight_group import can_defer, find_weight
from schur_kernels.schur_problem import SchurProblem
from schur_kernels.spans import span
from schur_kernels.torch_backend import schur as torch_backend


def schur(
    x: Tensor,
    buckets: Buckets,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    maps: InstanceMaps | None = None,
    gather: RowMap | None = None,
    scatter: RowMap | None = None,
    deterministic: bool = True,
    backend: Backend = "auto",
) -> Tensor:
    """Applies `Y = Σ_b P_b T W_b + bias` to each instance T (Schur Nets, equation 9).

    `P_b` projects onto the b-th eigenspace of the instance's template. With Triton, the gather,
    the map over all buckets and the scatter are one kernel.

    Args:
        x: `[buckets.num_rows, in_channels]`, or the source rows of `gather`.
        buckets: the layout of the instances' rows.
        weight: `[eigenspaces, in_channels, out_channels]`, in template order.
        bias: `[orbits, out_channels]`, in template order. It is added before the scatter.
        maps: maps that replace the projectors `P_b`, for the same templates. They set the
            number of weights and orbits, and the rows of an instance before and after.
        gather: sums rows of `x` into the instances' rows.
        scatter: sums the instances' rows into the result's.
        deterministic: if false, scatters use atomic adds, whose order varies from run to run.
        backend: "auto", "triton" or "torch"; see `resolve_backend`.

    Returns:
        `[buckets.num_rows, out_channels]`, or the target rows of `scatter`.

    Raises:
        TypeError: if `x` is not floating-point, or `weight` or `bias` has another dtype.
        ValueError: if the arguments' shapes or devices do not match.
        NotImplementedError: for forward-mode AD and for second derivatives.
    """
    maps = buckets.spectra if maps is None else maps
    _check_layout(x, buckets, maps, gather, scatter)
    x = checks.autocast(x)
    backend = resolve_backend(backend, x.device, x.dtype)
    _check_parameters(x, maps, weight, bias)
    (weight, packed), (bias, _) = find_weight(weight), find_weight(bias)
    # `pack_weights` converts them, in a group or not: a checkpoint is recomputed outside its group.
    if backend != "triton" or maps is not buckets.spectra or not is_eager(x):
        weight, packed = checks.autocast(weight), None
        bias = None if bias is None else checks.autocast(bias)
    table, constants = buckets.table, buckets.constants
    if maps is not buckets.spectra:
        constants = maps.tensors(x.device)
        if backend == "triton":
            table = torch.cat([table[:, : -constants.starts.shape[1]], constants.starts], 1)
            weight = weight.repeat(len(maps.factors), 1, 1) if maps.shared else weight
    sizes = buckets.spectra.sizes, maps.flat_shapes, maps.ranks, maps.orbit_counts, buckets.counts
    problem = SchurProblem(table, constants, gather, scatter, *sizes, deterministic)
    with span("schur"):
        if is_eager(x):
            problem.saved_operands = (
                [] if weight.requires_grad and torch.is_grad_enabled() else None
            )
            problem.packed, problem.bias_dtype = packed, None if bias is None else bias.dtype
            problem.converted_operators = maps.converted_operators
            return _eager(x, weight, bias, backend, problem)
        return _schur(x, weight, bias, backend, *problem.as_op_arguments())


def _check_layout(
    x: Tensor, buckets: Buckets, maps: InstanceMaps, gather: RowMap | None, scatter: RowMap | None
) -> None:
    rows = out_rows = buckets.num_rows
    if maps is not buckets.spectra:
        if len(maps.in_sizes) != len(buckets.counts):
            raise ValueError(
                f"maps has {len(maps.in_sizes)} templates, but buckets has {len(buckets.counts)}"
            )
        rows = count_rows(maps.in_sizes, buckets.counts)
        out_rows = count_rows(maps.out_sizes, buckets.counts)
    checks.check_device("buckets", buckets.device, x)
    if gather:
        checks.check_rows(x, gather.num_sources, "gather")
        checks.check_device("gather", gather.device, x)
        if gather.num_targets != rows:
            raise ValueError(f"gather outputs {gather.num_targets} rows, but buckets has {rows}")
    else:
        checks.check_rows(x, rows, "buckets")
    if scatter:
        checks.check_device("scatter", scatter.device, x)
        if scatter.num_sources != out_rows:
            raise ValueError(
                f"scatter takes {scatter.num_sources} rows, but buckets has {out_rows}"
            )


def _check_parameters(x: Tensor, maps: InstanceMaps, weight: Tensor, bias: Tensor | None) -> None:
    checks.check_weight(weight, maps.num_weights, x)
    if bias is not None:
        checks.check_shape("bias", bias, (maps.num_orbits, weight.shape[2]))
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            checks.check_device(name, parameter.device, x)
            checks.check_no_tangent(name, parameter)
            if checks.get_autocast_dtype(parameter) != x.dtype:
                raise TypeError(f"{name} is {parameter.dtype}, but x is {x.dtype}")


def _select_implementation(backend: str, problem: SchurProblem) -> ModuleType:
    if backend == "triton":
        from schur_kernels.triton_backend import multi_pass_schur, schur

        return schur if problem.fits_chunks else multi_pass_schur
    return torch_backend


def _run(
    x: Tensor, weight: Tensor, bias: Tensor | None, backend: str, problem: SchurProblem
) -> Tensor:
    return _select_implementation(backend, problem).forward(x, weight, bias, problem)


# The arguments of `SchurProblem.from_op_arguments`.
_PROBLEM = (
    "Tensor[] layout, Tensor[] gather, Tensor[] scatter, "
    "int[] sizes, int[] shapes, int[] ranks, int[] orbit_counts, "
    "SymInt[] counts, bool deterministic"
)


@torch.library.custom_op(
    "schur_kernels::schur",
    mutates_args=(),
    schema=f"(Tensor x, Tensor weight, Tensor? bias, str backend, {_PROBLEM}) -> Tensor",
)
def _schur(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str, *problem: Any) -> Tensor:
    return _run(x, weight, bias, backend, SchurProblem.from_op_arguments(*problem))


@_schur.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str, *problem: Any) -> Tensor:
    return x.new_empty(SchurProblem.from_op_arguments(*problem).num_outputs, weight.shape[2])


@torch.library.custom_op(
    "schur_kernels::schur_backward",
    mutates_args=(),
    schema=f"(Tensor grad, Tensor x, Tensor weight, bool[] needs, str backend, {_PROBLEM}) "
    "-> Tensor[]",
)
def _schur_backward(
    grad: Tensor, x: Tensor, weight: Tensor, needs: list[bool], backend: str, *problem: Any
) -> list[Tensor]:
    """Returns those gradients of x, weight and bias for which `needs` is true."""
    parsed = SchurProblem.from_op_arguments(*problem)
    grads = resolve(
        _select_implementation(backend, parsed).backward(grad, x, weight, needs, parsed)
    )
    return separate_storages(grads)


@_schur_backward.register_fake
def _(
    grad: Tensor, x: Tensor, weight: Tensor, needs: list[bool], backend: str, *problem: Any
) -> list[Tensor]:
    num_orbits = SchurProblem.from_op_arguments(*problem).num_orbits
    shapes = x.shape, weight.shape, (num_orbits, weight.shape[2])
    return [x.new_empty(shape) for shape, needed in zip(shapes, needs, strict=True) if needed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, ctx.backend, ctx.problem = inputs
    ctx.needs = [x.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad]
    ctx.defers = [can_defer(tensor) for tensor in (x, weight, bias)]
    # Saved through autograd, so that it frees them after its pass and checkpointing applies.
    operands, ctx.problem.saved_operands = ctx.problem.saved_operands or [], None
    ctx.save_for_backward(x, weight, *operands)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    problem = copy.copy(ctx.problem)
    x, weight, *problem.saved_operands = ctx.saved_tensors
    arguments = grad, x, weight, ctx.needs
    with span("schur backward"):
        # With gradients enabled a second derivative may follow, which the registered op rejects.
        if is_eager(grad) and not torch.is_grad_enabled():
            computed = iter(
                _select_implementation(ctx.backend, problem).backward(*arguments, problem)
            )
        else:
            computed = iter(_schur_backward(*arguments, ctx.backend, *problem.as_op_arguments()))
        grads = [next(computed) if needed else None for needed in ctx.needs]
        return *resolve(grads, ctx.defers), None, None


def _save_op(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save(ctx, (*inputs[:4], SchurProblem.from_op_arguments(*inputs[4:])), output)
    # torch expects a list of gradients for each list of tensors.
    ctx.unused = [[None] * len(tensors) for tensors in inputs[4:7]] + [None] * len(inputs[7:])


def _backward_op(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return *_backward(ctx, grad)[:4], *ctx.unused


def _reject_second_derivative(ctx: Any, *grads: Any) -> NoReturn:
    raise NotImplementedError("schur_kernels.schur has no second derivative")


_eager = build_eager_function("Schur", _run, _save, _backward)
_schur.register_autograd(_backward_op, setup_context=_save_op)
_schur_backward.register_autograd(_reject_second_derivative)
