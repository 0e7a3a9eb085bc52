"""A run's learning curves, and its test predictions against the labels."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from schur_triton.io.atomic_files import write_atomically
from train.artifacts.run_directory import Epoch
from train.data import Dataset
from train.tasks.metrics import get_metric_label
from train.tasks.targets import split_by_target

_MAX_TARGETS = 12
_COLUMNS = 4
# For names in Chinese, Japanese or Korean, which matplotlib's default font lacks.
_FALLBACK_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "Microsoft YaHei", "Arial Unicode MS")


def draw_curves(path: Path, epochs: Sequence[Epoch], best_epoch: int, dataset: Dataset) -> None:
    metric = get_metric_label(dataset.metric)
    labels = {"train_loss": "training loss", "val": f"validation {metric}"}
    with _open_figure(path, len(labels), dataset.name) as panels:
        for panel, (key, label) in zip(panels, labels.items(), strict=True):
            values = [epoch[key] for epoch in epochs]
            panel.plot(range(1, len(values) + 1), values)
            panel.plot(best_epoch, values[best_epoch - 1], "o", label=f"kept: epoch {best_epoch}")
            is_wide = max(values) > 10 * min(values) > 0
            panel.set(xlabel="epoch", ylabel=label, yscale="log" if is_wide else "linear")
            panel.xaxis.get_major_locator().set_params(integer=True)
        panel.legend()


def draw_test(path: Path, prediction: Tensor, y: Tensor, dataset: Dataset) -> None:
    """A parity plot, a ROC curve or a confusion matrix for each of the first few targets."""
    targets, title = dataset.described_targets, f"{dataset.name}, test split"
    with _open_figure(path, min(len(targets), _MAX_TARGETS), title) as panels:
        columns = zip(panels, split_by_target(targets, prediction), y.T, strict=False)
        for panel, (target, outputs), labels in columns:
            mask = ~labels.isnan()
            if target.task == "multiclass":
                _draw_confusion(panel, outputs[mask].argmax(1), labels[mask], target.classes)
            else:
                draw = _draw_roc if target.task == "binary" else _draw_parity
                draw(panel, *map(target.add_offset, (outputs[mask, 0], labels[mask])))
            panel.set_title(target.name, parse_math=False)


def _draw_confusion(panel: Any, predicted: Tensor, y: Tensor, classes: Sequence[str]) -> None:
    count = len(classes)
    table = (y.long() * count + predicted).bincount(minlength=count**2).view(count, count)
    panel.figure.colorbar(panel.imshow(table.T.numpy(), cmap="Blues", origin="lower"))
    panel.set_xticks(range(count), classes, rotation=90, parse_math=False)
    panel.set_yticks(range(count), classes, parse_math=False)
    panel.set(xlabel="label", ylabel="prediction")


def _draw_parity(panel: Any, prediction: Tensor, y: Tensor) -> None:
    panel.scatter(y.numpy(), prediction.numpy(), s=8, alpha=0.6, linewidths=0)
    centre = float(y.mean().nan_to_num())
    panel.axline((centre, centre), slope=1, color="grey", linewidth=1)
    panel.set(xlabel="label", ylabel="prediction")


def _draw_roc(panel: Any, prediction: Tensor, y: Tensor) -> None:
    from sklearn.metrics import auc, roc_curve

    panel.plot([0, 1], [0, 1], color="grey", linewidth=1)
    panel.set(xlabel="false positive rate", ylabel="true positive rate")
    if len(y.unique()) == 2:
        fpr, tpr, _ = roc_curve(y.numpy(), prediction.numpy())
        panel.plot(fpr, tpr, label=f"area {auc(fpr, tpr):.3f}")
        panel.legend(loc="lower right")


@contextmanager
def _open_figure(path: Path, count: int, title: str) -> Iterator[list[Any]]:
    from matplotlib import rc_context, rcParams
    from matplotlib.figure import Figure
    from matplotlib.font_manager import fontManager

    rows, columns = math.ceil(count / _COLUMNS), min(count, _COLUMNS)
    installed = [name for name in _FALLBACK_FONTS if name in fontManager.get_font_names()]
    fonts = [*rcParams["font.family"], *installed]
    with rc_context({"font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure = Figure((4.2 * columns, 3.8 * rows), layout="constrained")
        figure.suptitle(title, parse_math=False)
        yield [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
        figure.savefig(image := io.BytesIO(), format="png")
    write_atomically(path, image.getvalue())
