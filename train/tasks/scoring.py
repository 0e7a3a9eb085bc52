"""Evaluation of a split: metric selection, and aggregation over the targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from train.errors import UserError
from train.tasks.losses import build_loss
from train.tasks.metrics import METRIC_REGISTRY
from train.tasks.targets import Target, scores


def select_metric(targets: Sequence[Target]) -> str:
    """Returns the default metric of `targets`, or "loss" if their scores differ in unit."""
    tasks = {target.task for target in targets}
    if len(tasks) > 1 or (tasks == {"regression"} and len(targets) > 1):
        return "loss"
    return targets[0].metric


@dataclass(frozen=True)
class Scorer:
    """Evaluates a registered metric. Without `targets`, each column of `y` has one output."""

    metric: str = ""
    targets: Sequence[Target] = ()

    def __call__(self, prediction: Tensor, y: Tensor) -> float:
        """Scores `prediction`, `[graphs, outputs]`, against `y`, `[graphs, tasks]`.

        Raises:
            UserError: If the metric is undefined for every target.
        """
        metric = METRIC_REGISTRY[self.metric]
        if metric.function is None:
            return float(build_loss(self.metric, self.targets)(prediction, y))
        if metric.is_micro_averaged:
            return metric.function(prediction, y)
        targets = self.targets or [Target("", "regression")] * y.shape[1]
        target_scores = scores(targets, prediction.detach().cpu(), y.cpu(), self.metric)
        if defined_scores := [score for score in target_scores if score is not None]:
            return fmean(defined_scores)
        problem = "no label" if metric.task == "regression" else "only one class"
        raise UserError(
            f"{self.metric} is undefined: these {len(y)} graphs hold {problem}. "
            "Use more graphs, or another split."
        )
