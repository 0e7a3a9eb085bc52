"""Muon (Jordan et al., 2024) for many small matrices.

It takes the steps of `torch.optim.Muon`. That class orthogonalises each matrix separately in
bfloat16, which on a CPU takes longer than this model's forward and backward passes.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM = 0.95
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5


class Muon:
    """Steps `[matrices, rows, columns]` stacks by their `grad`, each as one batch.

    With `fused`, one Triton launch in float16 steps all float32 stacks that have a short side.
    """

    def __init__(
        self, stacks: Iterable[Tensor], lr: Tensor, weight_decay: float, fused: bool = False
    ) -> None:
        self.momenta = {stack: stack.new_zeros(stack.shape) for stack in stacks}
        self._lr, self._weight_decay = lr, weight_decay
        self._unfused, self._fused = dict(self.momenta), None
        if fused:
            from schur_kernels.triton_backend.muon import MAX_SHORT_SIDE, FusedMuon

            fusable = [
                (stack, stack.grad, self._unfused.pop(stack))
                for stack in self.momenta
                if stack.grad is not None
                and stack.dtype == torch.float32
                and min(stack.shape[1:]) <= MAX_SHORT_SIDE
            ]
            self._fused = FusedMuon(fusable) if fusable else None

    @property
    def fused_shape(self) -> tuple[int, int] | None:
        """The padded shape that the fused kernel is compiled for, or None if it is not used."""
        return self._fused.padded_shape if self._fused else None

    @torch.no_grad()
    def step(self) -> None:
        if self._fused:
            self._fused.step(self._lr, self._weight_decay, _MOMENTUM, _NEWTON_SCHULZ, _ITERATIONS)
        for stack, momentum in self._unfused.items():
            assert stack.grad is not None
            nesterov = stack.grad.lerp(momentum.lerp_(stack.grad, 1 - _MOMENTUM), _MOMENTUM)
            _, rows, columns = stack.shape
            update = _orthogonalise(nesterov.mT).mT if rows > columns else _orthogonalise(nesterov)
            scale = max(1, rows / columns) ** 0.5
            update.add_(stack, alpha=self._weight_decay / scale)
            stack.addcmul_(update, self._lr, value=-scale)


def _orthogonalise(stack: Tensor) -> Tensor:
    """Moves the singular values of each wide matrix close to 1."""
    linear, cubic, quintic = _NEWTON_SCHULZ
    stack = stack / torch.linalg.matrix_norm(stack, keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = stack @ stack.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        stack = torch.baddbmm(stack, polynomial, stack, beta=linear)
    return stack
