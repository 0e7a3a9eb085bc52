"""Prediction targets: a named quantity or class for each column of `y`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from train.config.settings import Task
from train.tasks.metrics import DEFAULT_METRICS, METRIC_REGISTRY


@dataclass(frozen=True)
class Target:
    """One column of `y`. It has one model output, or a logit per class if it is multi-class.

    Attributes:
        name: The column's name.
        task: "regression", "binary" or "multiclass".
        classes: The names of the labels 0, 1 and so on.
        mean: The mean of a regression's training labels.
        scale: Their standard deviation.
        offset: Subtracted from the labels in float64, and added to the model's output likewise.
    """

    name: str
    task: Task
    classes: tuple[str, ...] = ()
    mean: float = 0.0
    scale: float = 1.0
    offset: float = 0.0

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.task == "multiclass" else 1

    @property
    def metric(self) -> str:
        """The default metric of its task."""
        return DEFAULT_METRICS[self.task]

    def values(self, output: Tensor) -> Tensor:
        """Converts the target's model outputs to values in the column's units, or probabilities."""
        if self.task == "multiclass":
            return output.softmax(-1)
        return output.sigmoid() if self.task == "binary" else self.add_offset(output)

    def add_offset(self, values: Tensor) -> Tensor:
        """Returns a regression's outputs or labels in the column's units."""
        return values.double() + self.offset if self.offset else values

    def fit_constant_output(self, y: Tensor) -> Tensor:
        """Returns the constant outputs that fit the labels `y`, `[graphs]`, best."""
        labels = y[~y.isnan()]
        if self.task == "multiclass":
            return labels.long().bincount(minlength=self.outputs).clamp(min=0.5).log()
        mean = labels.mean(0, keepdim=True).nan_to_num(self.mean)
        return mean.logit(1e-6) if self.task == "binary" else mean

    def compute_score(self, output: Tensor, y: Tensor, metric_name: str) -> float | None:
        """Returns the metric over the non-missing labels, or None if it is undefined for them."""
        metric, mask = METRIC_REGISTRY[metric_name], ~y.isnan()
        if metric.function is None or len(y[mask].unique()) < metric.minimum_distinct_labels:
            return None
        return metric.function(output[mask].double().squeeze(1), y[mask])


def split_by_target(targets: Sequence[Target], outputs: Tensor) -> Iterator[tuple[Target, Tensor]]:
    """Pairs each target with its slice of the last dimension."""
    return zip(targets, outputs.split([target.outputs for target in targets], -1), strict=True)


def scores(
    targets: Sequence[Target], outputs: Tensor, y: Tensor, metric: str | None = None
) -> list[float | None]:
    """Returns each target's score by `metric`, which defaults to that of the target's task."""
    return [
        target.compute_score(output, labels, metric or target.metric)
        for (target, output), labels in zip(split_by_target(targets, outputs), y.T, strict=True)
    ]


def get_output_scaling(targets: Sequence[Target]) -> dict[str, Any]:
    """Returns the fields of `ModelConfig` that put its outputs in the targets' units."""
    means = tuple(target.mean for target in targets for _ in range(target.outputs))
    scales = tuple(target.scale for target in targets for _ in range(target.outputs))
    return {"output_mean": means, "output_scale": scales}


def create_default_targets(data: str, metric: str, count: int) -> tuple[Target, ...]:
    """Returns `count` targets, named after the benchmark `data`."""
    name = data.removeprefix("ogbg-")
    names = [name] if count == 1 else [f"{name}_{index}" for index in range(count)]
    if METRIC_REGISTRY[metric].task == "regression":
        return tuple(Target(name, "regression") for name in names)
    return tuple(Target(name, "binary", ("0", "1")) for name in names)
