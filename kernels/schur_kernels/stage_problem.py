"""One Linear-norm-ReLU stage, as both backends take it."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from schur_kernels.indexing.row_map import RowMap

# "batch" is a BatchNorm with batch statistics, "frozen" one with running statistics.
NormKind = Literal["bias", "batch", "frozen", "layer", "rms"]


class Part(NamedTuple):
    """The rows `data`, summed through `row_map` if there is one."""

    data: Tensor
    row_map: RowMap | None = None
    weighted: bool = True  # If not, the rows are added to the matmul's result.

    @property
    def num_targets(self) -> int:
        return self.row_map.num_targets if self.row_map else self.data.shape[0]


class Norm(NamedTuple):
    """A norm's tensors and settings, under torch's names. Those that it lacks are None."""

    kind: NormKind
    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    num_batches_tracked: Tensor | None = None
    eps: float = 0.0
    momentum: float | None = None
    clamp: float | None = None  # Bounds the normalised values. Only "frozen" has one.

    @property
    def is_per_row(self) -> bool:
        return self.kind in ("layer", "rms")


class StageOutputs(NamedTuple):
    """The kernels' output buffers. All but the first may be None."""

    update: Tensor
    total: Tensor | None  # With a residual.
    z: Tensor | None  # The norm's input, for a backward pass.
    statistics: Tensor | None  # With a BatchNorm.


def check_first_derivative() -> None:
    """Raises under `create_graph`: the backward pass is not differentiable and would give zero."""
    if torch.is_grad_enabled():
        raise NotImplementedError("schur_kernels.stage has no second derivative")
