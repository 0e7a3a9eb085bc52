"""An `autograd.Function` path with less overhead than `torch.library`, for untraced calls."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def is_eager(x: Tensor) -> bool:
    """Whether `x` is a plain tensor, outside compilation, tracing, functorch and dispatch modes."""
    return not (
        torch.compiler.is_compiling()
        or type(x) not in (Tensor, nn.Parameter)
        or x.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def build_eager_function(
    name: str,
    run: Callable[..., Tensor],
    save: Callable[[Any, tuple[Any, ...], Tensor], None],
    backward: Callable[[Any, Tensor], tuple[Any, ...]],
) -> Callable[..., Tensor]:
    """Builds a differentiable function from an op's forward, `setup_context` and backward."""

    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = run(*inputs)
        save(ctx, inputs, output)
        # Autograd would forbid changing a view in place.
        return output.detach() if output._is_view() else output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    # `Function.apply` adds only what functorch needs, which `is_eager` has ruled out.
    apply = super(torch.autograd.Function, function).apply
    return lambda *inputs: (apply if torch.is_grad_enabled() else run)(*inputs)
