"""The additional outputs of a run on a table of molecules."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from train.artifacts.prediction_columns import build_prediction_columns, format_cells
from train.artifacts.run_directory import SKIPPED, TEST_PREDICTIONS
from train.artifacts.table_writer import write_table
from train.data import Dataset
from train.errors import UserError
from train.tasks.targets import Target, scores


def write_skipped(directory: Path, dataset: Dataset) -> None:
    if dataset.source and dataset.source.skipped:
        rows = [(str(line), reason) for line, reason in dataset.source.skipped.items()]
        write_table(directory / SKIPPED, [("line", "error"), *rows])


def write_predictions(directory: Path, dataset: Dataset, outputs: Tensor) -> None:
    """`outputs` are those of the test split, or of its first graphs under `--limit`."""
    source, targets = dataset.source, dataset.targets
    if source is None:
        return
    graphs, order = dataset.splits["test"][: len(outputs)].sort()
    outputs, y = outputs[order], dataset.graphs.y[graphs]
    lines = [str(source.lines[graph]) for graph in graphs.tolist()]
    structures = [source.molecules[graph] for graph in graphs.tolist()]
    predicted = build_prediction_columns(targets, outputs[None])
    header = ["line", "molecule", *(target.name for target in targets), *predicted]
    cells = [*map(_format_labels, targets, y.T), *map(format_cells, predicted.values())]
    rows = zip(lines, structures, *cells, strict=True)
    write_table(directory / TEST_PREDICTIONS, [header, *rows])


def score_targets(dataset: Dataset, outputs: Tensor, y: Tensor) -> dict[str, dict[str, Any]]:
    """Returns each named target's test metric, in that target's units."""
    targets = dataset.targets
    pairs = zip(targets, scores(targets, outputs, y) if targets else (), strict=True)
    return {target.name: {"metric": target.metric, "test": score} for target, score in pairs}


def score_without_overlap(dataset: Dataset, outputs: Tensor, y: Tensor) -> dict[str, Any] | None:
    """Returns the number of test molecules that are also in training, and the others' score."""
    overlap = dataset.find_overlap("test")[: len(y)]
    if not overlap.any():
        return None
    try:
        score = None if overlap.all() else dataset.score(outputs[~overlap], y[~overlap])
    except UserError:  # The others are of one class.
        score = None
    return {"rows": int(overlap.sum()), "test_without": score}


def _format_labels(target: Target, labels: Tensor) -> list[str]:
    if target.task == "regression":
        return format_cells(target.add_offset(labels).numpy())
    return ["" if np.isnan(label) else target.classes[int(label)] for label in labels.numpy()]
