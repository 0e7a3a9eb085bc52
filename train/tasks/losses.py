"""Training losses, masked where labels are missing."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from train.tasks.metrics import METRIC_REGISTRY
from train.tasks.targets import Target


def compute_loss(metric: str, prediction: Tensor, y: Tensor) -> Tensor:
    """Returns the mean of the loss of `metric` over the non-missing labels, or 0 without any."""
    return _compute_masked_mean(_compute_elementwise_loss(metric, prediction, y), y)


def build_loss(
    metric: str, targets: Sequence[Target], device: torch.device | str = "cpu"
) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns the loss of `(prediction, y)`, `[graphs, outputs]` and `[graphs, tasks]`.

    With `targets`, each takes the loss of its task, and errors are divided by its `scale`.
    """
    if not targets:
        return partial(compute_loss, metric)
    # Adjacent single-output targets of one task are computed in the same kernel launches.
    groups = [
        list(group)
        for _, group in groupby(targets, lambda t: t.name if t.task == "multiclass" else (t.task,))
    ]
    widths = [sum(target.outputs for target in group) for group in groups]
    label_scale = torch.tensor([target.scale for target in targets], device=device)
    output_scale = torch.tensor([t.scale for t in targets for _ in range(t.outputs)], device=device)
    task = METRIC_REGISTRY[metric].task
    metrics = [metric if group[0].task == task else group[0].metric for group in groups]

    def compute_scaled_loss(prediction: Tensor, y: Tensor) -> Tensor:
        outputs = (prediction / output_scale).split(widths, 1)
        labels = (y / label_scale).split(list(map(len, groups)), 1)
        losses = map(_compute_elementwise_loss, metrics, outputs, labels)
        return _compute_masked_mean(torch.cat(list(losses), 1), y)

    return compute_scaled_loss


def _compute_elementwise_loss(metric: str, prediction: Tensor, y: Tensor) -> Tensor:
    return METRIC_REGISTRY[metric].loss(prediction.float(), y.nan_to_num(), reduction="none")


def _compute_masked_mean(losses: Tensor, y: Tensor) -> Tensor:
    mask = ~y.isnan()
    return torch.sum(losses * mask) / mask.sum().clamp(min=1)
