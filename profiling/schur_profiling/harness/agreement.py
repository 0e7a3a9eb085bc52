"""Checks that implementations of an op agree in each element of the output and the gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

Op = Callable[..., Tensor]

# As a fraction of the largest magnitude in the expected tensor.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.bfloat16: 2.5e-2}
_TF32_TOLERANCE = 8e-3
# In multiples of the eager baseline's error against float64.
_ROUNDING_ALLOWANCE = 4


class _Float64Mode(TorchFunctionMode):
    """Upcasts the arguments of every torch function, including the tensors that an op holds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(
            Tensor, lambda x: x.double() if x.is_floating_point() else x, (args, kwargs or {})
        )
        return func(*args, **kwargs)


def check_agreement(
    ops: dict[str, Op], inputs: Sequence[Tensor], parameters: Sequence[Tensor] = ()
) -> Tensor:
    """Raises `RuntimeError` unless each op matches `ops["eager"]`. Returns an output gradient.

    A mismatch may be rounding in a long or ill-conditioned sum, so it is checked again against
    a float64 reference.
    """
    leaves, tolerance = [*inputs, *parameters], _get_tolerance(inputs[0])
    grad_output, results = _run_passes(ops, inputs, leaves)
    if not _find_mismatch(results, results["eager"], tolerance):
        return grad_output
    del results

    def run_in_float64(*arguments: Tensor) -> Tensor:
        with _Float64Mode():
            return ops["eager"](*(argument.double() for argument in arguments))

    _, results = _run_passes(ops | {"float64": run_in_float64}, inputs, leaves)
    expected = results.pop("float64")
    if mismatch := _find_mismatch(results, expected, tolerance):
        raise RuntimeError(mismatch)
    return grad_output


def _run_passes(
    ops: dict[str, Op], inputs: Sequence[Tensor], leaves: Sequence[Tensor]
) -> tuple[Tensor, dict[str, list[Tensor]]]:
    """Returns the output gradient, and each op's output followed by its gradients."""
    outputs = {name: op(*inputs) for name, op in ops.items()}
    eager = outputs["eager"]
    grad_output = torch.randn_like(eager)
    for name, output in outputs.items():
        if output.shape != eager.shape:
            raise RuntimeError(f"{name} has output shape {output.shape}, expected {eager.shape}")
        # Rounding can flip a ReLU whose input is near 0, which changes gradients discontinuously.
        grad_output.masked_fill_((output == 0) != (eager == 0), 0)
    return grad_output, {
        name: [output.detach(), *torch.autograd.grad(output, leaves, grad_output.to(output.dtype))]
        for name, output in outputs.items()
    }


def _find_mismatch(
    results: dict[str, list[Tensor]], expected: Sequence[Tensor], tolerance: float
) -> str | None:
    for index, reference in enumerate(expected):
        errors = {name: _get_max_abs(actual[index] - reference) for name, actual in results.items()}
        limit = tolerance * _get_max_abs(reference) + _ROUNDING_ALLOWANCE * errors["eager"]
        for name, error in errors.items():
            if not error <= limit:
                tensor = f"gradient {index - 1}" if index else "the output"
                return (
                    f"{name} differs from the eager baseline: an element of {tensor} "
                    f"differs by {error:.3g}, and the tolerance is {limit:.3g}"
                )
    return None


def _get_max_abs(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def _get_tolerance(x: Tensor) -> float:
    is_cuda_float32 = x.is_cuda and x.dtype == torch.float32
    if is_cuda_float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return _TF32_TOLERANCE
    return _TOLERANCES[x.dtype]
