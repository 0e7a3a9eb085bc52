"""The row-wise parts of the model."""

from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn

from schur_kernels import Backend, Rows, stage
from schur_kernels.ops.stage import Input
from schur_triton.models.config import ModelConfig, Update


class EpsilonAdd(nn.Module):
    """GIN's update: `(1 + eps) * state` is added to the last `width` channels of the messages."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, self.eps = width, nn.Parameter(torch.zeros(1))

    def forward(self, state: Tensor, messages: Tensor) -> Tensor:
        last = torch.addcmul(messages[:, -self.width :], 1 + self.eps, state)
        return torch.cat([messages[:, : -self.width], last.to(messages.dtype)], 1)

    def expand_weight(self, weight: Tensor) -> Tensor:
        """Converts the next Linear's weight to the equivalent one on `cat([state, messages])`."""
        return torch.cat([(1 + self.eps) * weight[:, -self.width :], weight], 1)


def build_combiner(update: Update, width: int) -> EpsilonAdd | None:
    return EpsilonAdd(width) if update == "add" else None


def build_norm(config: ModelConfig, width: int) -> nn.Module:
    norm_class = {"batch": nn.BatchNorm1d, "layer": nn.LayerNorm, "rms": nn.RMSNorm}[config.norm]
    return norm_class(width, eps=1e-5)


class MLP(nn.Module):
    """A sequence of Linear, `config.norm` and ReLU through `widths`.

    With `combine`, the first input part is added to the last. `widths[0]` still counts both.
    """

    def __init__(
        self,
        *widths: int,
        config: ModelConfig,
        norm: bool = True,
        combine: EpsilonAdd | None = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self.backend, self.combine, self.clamp = backend, combine, config.norm_clamp
        if combine is not None:
            widths = (widths[0] - combine.width, *widths[1:])
        self.linears = nn.ModuleList(nn.Linear(*pair, bias=not norm) for pair in pairwise(widths))
        self.norms = nn.ModuleList(build_norm(config, width) for width in widths[1:] if norm)

    def forward(
        self,
        *parts: Input,
        mask: Tensor | None = None,
        first_weight: Tensor | None = None,
        add: Input | None = None,
        residual: Rows | None = None,
    ) -> Rows:
        """Applies the MLP to the concatenation of `parts`. `mask` is false for padding rows.

        `first_weight` replaces the first Linear's weight, and `add` is added to that Linear's
        output. `residual` is added to the result.
        """
        linears: list[Any] = [*self.linears]
        norms: list[Any] = [*self.norms] or [linear.bias for linear in linears]
        if first_weight is None and self.combine is not None:
            first_weight = self.get_first_weight()
        for linear, norm in zip(linears, norms, strict=True):
            rows = stage(
                parts,
                linear.weight if first_weight is None else first_weight,
                norm,
                add=add,
                residual=residual if linear is linears[-1] else None,
                live=mask,
                clamp=None if self.training else self.clamp,
                backend=self.backend,
            )
            parts, first_weight, add = (rows,), None, None
        return rows

    def get_first_weight(self) -> Tensor:
        """Returns the first Linear's weight for the concatenation of all parts."""
        weight = cast(nn.Linear, self.linears[0]).weight
        return weight if self.combine is None else self.combine.expand_weight(weight)
