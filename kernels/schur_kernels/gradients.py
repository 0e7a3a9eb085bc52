"""Deferred gradients: symbolic sums of terms, so that one launch can compute several."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from schur_kernels.indexing.row_map import RowLists


class RowTerm(NamedTuple):
    """`values`, or with `lists`, its gather."""

    values: Tensor
    lists: RowLists | None = None


class MatmulTerm(NamedTuple):
    """`values @ weight.T`."""

    values: Tensor
    weight: Tensor
    precision: str


class OuterProduct(NamedTuple):
    """`left.T @ right`: `height` rows of a weight's gradient, from element `offset` on.

    In TF32, `left` is rounded already.
    """

    left: Tensor
    right: Tensor
    offset: int
    height: int


class WeightTerm(NamedTuple):
    """Blocks that tile a weight's gradient, viewed as `[-1, shape[-1]]`."""

    blocks: list[OuterProduct]
    precision: str


class ColumnSumTerm(NamedTuple):
    """`partials.sum(0)`."""

    partials: Tensor


Term = RowTerm | MatmulTerm | WeightTerm | ColumnSumTerm


class Gradient(NamedTuple):
    """The sum of `terms`."""

    terms: list[Term]
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def describe(cls, like: Tensor, term: Term) -> "Gradient":
        return cls([term], like.shape, like.dtype, like.device)


class DeferredGradient(Tensor):
    """Carries a `Gradient` through autograd. `add` merges terms; other ops materialize it."""

    gradient: Gradient
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, gradient: Gradient) -> "DeferredGradient":
        _, shape, dtype, device = gradient
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.gradient = gradient
        # A hook or `autograd.grad` may retain it after the optimiser updates its terms' weights.
        reference = weakref.ref(tensor)

        def compute_if_referenced() -> None:
            if (retained := reference()) is not None:
                retained.compute_tensor()

        torch.autograd.Variable._execution_engine.queue_callback(compute_if_referenced)
        return tensor

    def __init__(self, gradient: Gradient) -> None:
        pass

    def compute_tensor(self) -> Tensor:
        """Computes the terms once, so that in-place ops on the result persist."""
        [tensor] = resolve([self])
        self.gradient = describe_gradient(tensor)
        return tensor

    def numpy(self, *, force: bool = False) -> Any:
        return self.compute_tensor().numpy(force=force)

    def tolist(self) -> Any:
        return self.compute_tensor().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.compute_tensor().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.compute_tensor().clone()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        is_sum = op is torch.ops.aten.add.Tensor and not kwargs and _have_same_layout(*args)
        if is_sum and torch._C._current_graph_task_id() != -1:  # In a backward pass.
            first, second = map(describe_gradient, args)
            return cls(first._replace(terms=first.terms + second.terms))
        args, kwargs = tree_map_only(cls, cls.compute_tensor, (args, kwargs or {}))
        return op(*args, **kwargs)


def _have_same_layout(first: Any, second: Any) -> bool:
    return isinstance(second, Tensor) and (first.shape, first.dtype) == (second.shape, second.dtype)


def describe_gradient(grad: Tensor) -> Gradient:
    if isinstance(grad, DeferredGradient):
        return grad.gradient
    return Gradient.describe(grad, RowTerm(grad))


def resolve(grads: Sequence[Gradient | Tensor | None], defers: Sequence[bool] = ()) -> list[Any]:
    """Returns a tensor for each gradient: a `DeferredGradient` where `defers` is true.

    The others are computed, with one launch for all weights and one for all column sums.
    """
    results: list[Any] = [g.gradient if isinstance(g, DeferredGradient) else g for g in grads]
    for index, is_deferred in enumerate(defers):
        if is_deferred and isinstance(results[index], Gradient):
            results[index] = DeferredGradient(results[index])
    if indices := [index for index, grad in enumerate(results) if isinstance(grad, Gradient)]:
        from schur_kernels.triton_backend.gradients import compute_gradients

        computed = compute_gradients([results[index] for index in indices])
        for index, tensor in zip(indices, computed, strict=True):
            results[index] = tensor
    return results


def separate_storages(grads: Sequence[Tensor]) -> list[Tensor]:
    """Copies the slices of a launch's buffer: a registered op's results must not share memory."""
    return [g if 0 < g.nbytes == g.untyped_storage().nbytes() else g.clone() for g in grads]
