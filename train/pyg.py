"""Training on any PyTorch Geometric data set, from Python."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from schur_triton import Graphs
from train import experiment
from train.config.settings import Settings
from train.config.settings_file import validate_settings
from train.config.table_settings import TABLE_OPTIONS
from train.data.dataset import Dataset, split_in_order
from train.data.raw_files import count_categories
from train.data.repeats import group_repeats
from train.data.splits import split_by_groups
from train.engine.loop import Result
from train.errors import UserError
from train.progress import create_progress_bar
from train.tasks.metrics import METRIC_REGISTRY

_METRICS = tuple(name for name in METRIC_REGISTRY if name not in ("binary_accuracy", "loss"))
_UNIT_RANGE = 10


def fit(
    train: Iterable[Any],
    val: Iterable[Any] | None = None,
    test: Iterable[Any] | None = None,
    *,
    metric: str | None = None,
    name: str = "pyg",
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    **settings: Any,
) -> Result | experiment.Summary:
    """Trains on PyG data as `python -m train` does, and writes the same run directory.

    Args:
        train: `Data` objects with a label, or a row of `tasks` labels, in `y`. NaN is a missing
            label. In `x`, `[vertices, features]`, and `edge_attr`, `[edges, features]`, integers
            are categories and floats are continuous values.
        val: The validation graphs. Without `val` and `test`, `train` is split 80/10/10,
            independently of the seed, with the duplicates of a graph in one split.
        test: The test graphs.
        metric: A key of `train.tasks.metrics.METRIC_REGISTRY`, except "loss" and
            "binary_accuracy". "accuracy" takes class indices from 0. The
            default is "rocauc" if every label is 0 or 1, and "mae" for other floats.
        name: The data set's name, for messages and the default output directory.
        out: The output directory.
        overwrite: Whether to replace a run in `out`.
        resume: Whether to continue the run in `out` from its checkpoint.
        **settings: The command's options, such as `epochs=20` or `rings="3-8"`.

    Returns:
        The run's `Result`, or with `seeds` or `folds` a `Summary` of the runs.

    Raises:
        UserError: If the graphs, the labels, `metric` or a setting is invalid, or a split is empty.
    """
    if (val is None) != (test is None):
        raise UserError("Give both val and test, or neither.")
    inputs = [train] if val is None or test is None else [train, val, test]
    overrides = validate_settings(
        {k: value for k, value in settings.items() if value is not None}, "fit"
    )
    if unsupported := [key for key in ("data", "root", *TABLE_OPTIONS) if key in overrides]:
        raise UserError(f"fit takes graphs and splits as arguments, so it has no {unsupported[0]}.")
    output_directory = None if out is None else Path(out).expanduser()
    load_dataset = partial(_build_dataset, inputs, metric, name)
    return experiment.run(load_dataset, overrides, output_directory, overwrite, resume)


def _build_dataset(
    inputs: list[Iterable[Any]], metric: str | None, name: str, settings: Settings
) -> Dataset:
    split_items = [list(create_progress_bar(split, "reading", "graph")) for split in inputs]
    items = [item for split in split_items for item in split]
    try:
        graphs = Graphs.from_data(items)
    except ValueError as error:
        raise UserError(f"{error}.") from error
    if not graphs.y.numel() or graphs.y.isinf().any():
        raise UserError("Every graph needs y: finite labels, or NaN for a missing one.")
    metric = _resolve_metric(metric, graphs.y, torch.as_tensor(items[0].y).is_floating_point())
    types = _count_types("x", graphs.x), _count_types("edge_attr", graphs.edge_attr)
    if len(inputs) == 1:
        splits = split_by_groups(group_repeats(graphs, False, settings.data_version))
    else:
        splits = split_in_order(torch.arange(len(items)), [*map(len, split_items)])
    if not all(sizes := [*map(len, splits.values())]):
        raise UserError(f"Every split needs a graph (duplicates stay together); sizes: {sizes}.")
    dataset = Dataset(name, graphs, splits, *types, metric)
    task = METRIC_REGISTRY[metric].task
    if task == "regression" and settings.data_version > 1:
        dataset = _scale_targets(dataset)
    return dataset.with_class_indices(metric) if task == "multiclass" else dataset


def _scale_targets(dataset: Dataset) -> Dataset:
    """Standardises the labels inside the model, unless all columns are of the order of 1."""
    targets = list(dataset.described_targets)
    for index, column in enumerate(dataset.graphs.y[dataset.splits["train"]].double().T):
        if len(labels := column[~column.isnan()]):
            mean, scale = float(labels.mean()), float(labels.std(correction=0)) or 1.0
            targets[index] = replace(targets[index], mean=mean, scale=scale)
    magnitude = max(max(abs(target.mean), target.scale, 1 / target.scale) for target in targets)
    return dataset if magnitude <= _UNIT_RANGE else replace(dataset, targets=tuple(targets))


def _resolve_metric(metric: str | None, y: Tensor, has_float_labels: bool) -> str:
    is_binary = bool(((y == 0) | (y == 1) | y.isnan()).all())
    if metric is None and not is_binary and not has_float_labels:
        raise UserError(
            "y holds integers other than 0 and 1. If they are quantities, give metric='mae'. If "
            "they are classes, give metric='accuracy'."
        )
    if metric is not None and metric not in _METRICS:
        raise UserError(f"metric must be one of {_METRICS}, not {metric!r}.")
    task = METRIC_REGISTRY[metric].task if metric else None
    if task == "binary" and not is_binary:
        raise UserError(f"metric={metric!r} needs labels of 0 and 1.")
    if task == "multiclass" and (y.shape[1] > 1 or (y < 0).any() or y.nan_to_num().frac().any()):
        raise UserError(f"metric={metric!r} needs one label per graph: its class index, from 0.")
    return metric or ("rocauc" if is_binary else "mae")


def _count_types(name: str, features: Tensor) -> tuple[int, ...]:
    if features.is_floating_point():
        if not features.isfinite().all():
            raise UserError(f"{name} holds NaN or infinity.")
        return ()
    if (features < 0).any():
        raise UserError(f"{name} holds a negative category. For quantities, use {name}.float().")
    return count_categories(features)
