"""The metric registry of benchmarks, tables and `train.pyg.fit`. A new metric is one entry."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, l1_loss, mse_loss

from train.config.settings import Task


@dataclass(frozen=True)
class Metric:
    """An evaluation metric, and the training loss that goes with it.

    Attributes:
        label: The display name, for logs and plots.
        task: The task that it evaluates, or None if the targets may differ in task.
        higher_is_better: The direction for model selection and the learning rate schedule.
        function: Maps one target's float64 outputs, `[graphs]` or `[graphs, classes]`, and its
            non-missing labels, `[graphs]`, to a score. None evaluates the training loss instead.
        loss: The elementwise loss, called as `loss(prediction, y, reduction="none")`.
        minimum_distinct_labels: The score of a target with fewer distinct labels is undefined.
        is_micro_averaged: Whether `function` takes all columns of `(prediction, y)` at once,
            missing labels included. Otherwise the targets' scores are averaged.
    """

    label: str
    task: Task | None
    higher_is_better: bool
    function: Callable[[Tensor, Tensor], float] | None
    loss: Callable[..., Tensor]
    minimum_distinct_labels: int = 1
    is_micro_averaged: bool = False


def mean_absolute_error(prediction: Tensor, y: Tensor) -> float:
    """Computes the mean absolute error over the non-missing labels.

    Args:
        prediction: Model outputs, `[graphs, tasks]`.
        y: Labels, `[graphs, tasks]`. NaN is a missing label.

    Returns:
        The error, accumulated in float64. It is NaN if every label is missing.

    Raises:
        ValueError: If the shapes differ.
    """
    if prediction.shape != y.shape:
        raise ValueError(f"prediction has shape {list(prediction.shape)}, not {list(y.shape)}")
    errors = prediction.detach().cpu().double() - y.cpu()
    return float(errors[~y.cpu().isnan()].abs().mean())


def _compute_rmse(outputs: Tensor, labels: Tensor) -> float:
    return float((outputs - labels).square().mean().sqrt())


def _compute_accuracy(logits: Tensor, labels: Tensor) -> float:
    classes = logits > 0 if logits.ndim == 1 else logits.argmax(1)
    return float((classes == labels).double().mean())


def _call_sklearn(function_name: str, outputs: Tensor, labels: Tensor) -> float:
    from sklearn import metrics  # The import is slow, and regressions do not need it.

    return float(getattr(metrics, function_name)(labels.numpy(), outputs.numpy()))


def _compute_ce_loss(prediction: Tensor, y: Tensor, reduction: str) -> Tensor:
    return cross_entropy(prediction, y[:, 0].long(), reduction=reduction)[:, None]


_compute_roc_auc = partial(_call_sklearn, "roc_auc_score")
_compute_ap = partial(_call_sklearn, "average_precision_score")
_bce_loss = binary_cross_entropy_with_logits

# The keys are stored in result.json. "rmse", "rocauc" and "ap" agree with OGB's evaluator.
METRIC_REGISTRY: dict[str, Metric] = {
    "mae": Metric("MAE", "regression", False, mean_absolute_error, l1_loss, is_micro_averaged=True),
    "rmse": Metric("RMSE", "regression", False, _compute_rmse, mse_loss),
    "rocauc": Metric("ROC-AUC", "binary", True, _compute_roc_auc, _bce_loss, 2),
    "ap": Metric("AP", "binary", True, _compute_ap, _bce_loss, 2),
    "accuracy": Metric("accuracy", "multiclass", True, _compute_accuracy, _compute_ce_loss, 2),
    "binary_accuracy": Metric("accuracy", "binary", True, _compute_accuracy, _bce_loss),
    "loss": Metric("loss", None, False, None, mse_loss),
}

DEFAULT_METRICS = {"regression": "rmse", "binary": "rocauc", "multiclass": "accuracy"}


def get_metric_label(metric: str) -> str:
    return METRIC_REGISTRY[metric].label
