"""From the outputs of one model or several to named columns."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from train.tasks.targets import Target, split_by_target

Columns = dict[str, np.ndarray]


def build_prediction_columns(targets: Sequence[Target], outputs: Tensor) -> Columns:
    """Takes `[models, molecules, outputs]`. Models are averaged as numbers or probabilities."""
    columns = {}
    for target, output in split_by_target(targets, outputs):
        values = target.values(output).numpy()
        mean = values.mean(0)
        top_class = np.arange(len(mean)), mean.argmax(1)
        if target.task == "multiclass":
            columns[f"{target.name}_pred"] = np.array(target.classes, object)[top_class[1]]
            names = (f"{target.name}_prob_{name}" for name in target.classes)
            columns |= zip(names, mean.T, strict=True)
        else:
            columns[f"{target.name}_pred"] = mean[:, 0]
        if len(values) > 1:
            columns[f"{target.name}_std"] = values.std(0, ddof=1)[top_class]
    return columns


def format_cells(column: np.ndarray) -> list[str]:
    values = column.tolist()
    if column.dtype == object:
        return values
    digits = 15 if column.dtype == np.float64 else 7
    return ["" if math.isnan(value) else f"{value:.{digits}g}" for value in values]
