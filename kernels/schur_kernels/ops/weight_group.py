"""A scope in which Triton's ops share the launches that pack weights and compute their gradients.

All weights pass through one autograd node, so its backward pass runs after that of every op. The
ops return `DeferredGradient`s to it, and it computes them together.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from schur_kernels.backend import Backend, resolve_backend
from schur_kernels.eager import is_eager
from schur_kernels.gradients import resolve
from schur_kernels.ops.checks import get_autocast_dtype
from schur_kernels.spans import span


class _Member(NamedTuple):
    source: Tensor  # Prevents reuse of its id, which is this member's key.
    alias: Tensor
    packed: Any  # A `PackedWeight`, or None for a vector.


_members: ContextVar[dict[int, _Member] | None] = ContextVar("weight group", default=None)


def group_weights(
    get_weights: Callable[[], Iterable[Tensor]], x: Tensor, backend: Backend = "auto"
) -> AbstractContextManager[None]:
    """Makes the `stage` and `schur` calls in the block share launches, if Triton runs them.

    The weights are converted in one launch, and their gradients are computed in one. Each stage
    sums its readers' gradients in the kernel that applies its ReLU's gradient.

    Args:
        get_weights: returns the weights, norm parameters and biases that the calls will take.
            They must not change inside the block. Any other weight takes separate launches.
        x: any tensor with the calls' dtype and device.
        backend: the calls' backend; see `resolve_backend`.

    Returns:
        A context manager. On the torch backend and under `torch.compile` it does nothing.

    Raises:
        ValueError: if `backend` is unknown or cannot run.
    """
    if not is_eager(x) or resolve_backend(backend, x.device, x.dtype) != "triton":
        return nullcontext()
    return _open_group([w for w in get_weights() if w.device == x.device], get_autocast_dtype(x))


@contextmanager
def _open_group(weights: list[Tensor], dtype: torch.dtype) -> Iterator[None]:
    from schur_kernels.triton_backend.weights import pack_weights

    weights = list({id(weight): weight for weight in weights}.values())
    with span("weights"):
        packed = iter(pack_weights([w.detach() for w in weights if w.dim() > 1], dtype))
    trainable = [w for w in weights if w.requires_grad and torch.is_grad_enabled()]
    joined = _Join.apply(*trainable) if trainable else ()
    aliases = dict(zip(map(id, trainable), joined, strict=True))
    members = {
        id(w): _Member(w, aliases.get(id(w), w), next(packed) if w.dim() > 1 else None)
        for w in weights
    }
    token = _members.set(members)
    try:
        yield
    finally:
        _members.reset(token)


class _Join(torch.autograd.Function):
    """The identity. Its backward pass computes the deferred gradients of all its inputs."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        accept_deferred_gradients(ctx)
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        with span("deferred gradients"):
            return tuple(resolve(grads))


def is_grouping() -> bool:
    return not torch.compiler.is_compiling() and _members.get() is not None


def find_weight(weight: Any) -> tuple[Any, Any]:
    """Returns the tensor to pass to autograd instead of `weight`, and its packed form or None."""
    member = (_members.get() or {}).get(id(weight)) if is_grouping() else None
    return (weight, None) if member is None else (member.alias, member.packed)


def accept_deferred_gradients(ctx: Any) -> None:
    ctx.accepts_deferred = True
    ctx.set_materialize_grads(False)


def can_defer(tensor: Tensor | None) -> bool:
    """Whether an op in a group may return a `DeferredGradient` for this input."""
    if tensor is None or not is_grouping():
        return False
    return getattr(tensor.grad_fn, "accepts_deferred", False)


def join_gradients(x: Tensor) -> Tensor:
    """Returns `x`. In a group, the gradients of the result's readers are summed in one launch."""
    if not is_grouping() or not x.requires_grad or not torch.is_grad_enabled() or can_defer(x):
        return x
    return _Join.apply(x)[0]
