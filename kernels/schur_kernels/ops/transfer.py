"""P-tensor message passing: a plan's gathers, with the weights between or after them."""

import torch
from torch import Tensor

from schur_kernels.backend import Backend
from schur_kernels.indexing.transfer_plan import Section, TransferPlan
from schur_kernels.ops.checks import check_device, check_rows, check_shape, check_weight
from schur_kernels.ops.gather import gather


def transfer(
    x: Tensor,
    plan: TransferPlan,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """Applies all the plan's maps `M` (Schur Nets, Appendix E), and sums over the sources.

    Args:
        x: `[source rows, in_channels]`.
        plan: from `TransferPlan.between` or `TransferPlan.within`.
        weight: `[plan.num_maps, in_channels, out_channels]`.
        bias: `[out_channels]`, for all rows. It needs a weight.
        backend: "auto", "triton" or "torch"; see `resolve_backend`.

    Returns:
        `Σ_n M_n x weight[n] + bias`, as `[target rows, out_channels]`. With no weight, the `M_n x`
        concatenated, as `[target rows, plan.num_maps * in_channels]`.

    Raises:
        TypeError: if `x` is not floating-point, or `weight` or `bias` has another dtype.
        ValueError: if shapes or devices do not match, or `bias` or `plan` needs a missing `weight`.
    """
    _check_arguments(x, plan, weight, bias)
    for step in plan.inward:
        x = gather(x, step, backend=backend)
    if plan.divisor is not None:
        x = (x / plan.divisor).to(x.dtype)
    if plan.sections and weight is not None:
        x = _apply_weights(x, weight, plan.sections)
    for step in plan.outward:
        x = gather(x, step, backend=backend)
    if plan.sections:
        return x if bias is None else x + bias.to(x.dtype)
    x = x.view(x.shape[0] // plan.num_maps, plan.num_maps * x.shape[1])
    if weight is None:
        return x
    return x @ weight.flatten(0, 1) if bias is None else torch.addmm(bias, x, weight.flatten(0, 1))


def _apply_weights(reduced: Tensor, weight: Tensor, sections: tuple[Section, ...]) -> Tensor:
    """Maps each item's reductions to its broadcasts, with one matmul for each section."""
    _, in_channels, out_channels = weight.shape
    parts, weights = [reduced], [weight]
    if len(sections) > 1:
        parts = list(reduced.split([s.items * s.reductions for s in sections]))
        weights = list(weight.split([s.reductions * s.broadcasts for s in sections]))
    results = []
    for (items, reductions, broadcasts), part, stack in zip(sections, parts, weights, strict=True):
        blocks = stack.unflatten(0, (reductions, broadcasts)).transpose(1, 2)
        matrix = blocks.reshape(reductions * in_channels, broadcasts * out_channels)
        result = part.view(items, reductions * in_channels) @ matrix
        results.append(result.view(items * broadcasts, out_channels))
    return torch.cat(results) if len(results) > 1 else results[0]


def _check_arguments(
    x: Tensor, plan: TransferPlan, weight: Tensor | None, bias: Tensor | None
) -> None:
    check_rows(x, plan.inward[0].num_sources, "plan")
    check_device("plan", plan.inward[0].device, x)
    if weight is None:
        if plan.weighted or bias is not None:
            raise ValueError("weight is missing, but a bias or a weighted plan needs it")
        return
    check_weight(weight, plan.num_maps, x)
    if bias is not None:
        check_shape("bias", bias, weight.shape[2:])
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_device(name, parameter.device, x)
            if parameter.dtype != x.dtype and not torch.is_autocast_enabled(x.device.type):
                raise TypeError(f"{name} is {parameter.dtype}, but x is {x.dtype}")
