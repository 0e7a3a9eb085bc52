"""An experiment: one run, or a run for each seed or fold with their summary."""

import importlib.util
import statistics
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from train.artifacts.run_directory import SUMMARY, RunDirectory, list_subrun_names
from train.config.options import check_model_options
from train.config.settings import Settings, build_settings
from train.config.settings_file import SETTINGS, merge_resumed_settings
from train.config.table_settings import get_table_defaults
from train.data import Dataset
from train.data.benchmarks.tu import resolve_tu_name, with_accuracy_metric
from train.data.folds import PaperScore, compute_paper_score, create_fold_datasets
from train.data.repeats import group_repeats
from train.engine.loop import train
from train.engine.prepare import prepare
from train.engine.result import Result
from train.engine.warm_start import read_inherited_settings
from train.errors import UserError
from train.featurizers.molecules import has_ogb_types
from train.progress import create_progress_bar, log_message
from train.runtime.environment import RuntimeEnvironment, initialize_runtime


@dataclass(frozen=True)
class Summary:
    """Means and sample standard deviations over `runs`, each at its best validation epoch.

    With `paper_folds_only` there is no validation fold, so `val` and `test` are the last epoch's.

    Attributes:
        data: The data set's name.
        metric: The metric's key, such as "mae" or "rocauc".
        val: The mean validation score.
        val_std: Its sample standard deviation.
        test: The mean test score.
        test_std: Its sample standard deviation.
        paper_protocol: With `folds`, the score of the best epoch on the test folds. Otherwise None.
        runs: The result of each seed or fold.
        folder: The directory that contains summary.json and the runs.
    """

    data: str
    metric: str
    val: float
    val_std: float
    test: float
    test_std: float
    paper_protocol: PaperScore | None
    runs: list[Result]
    folder: Path


def run(
    load: Callable[[Settings], Dataset],
    overrides: Mapping[str, Any],
    out: Path | None,
    overwrite: bool = False,
    resume: bool = False,
) -> Result | Summary:
    """Loads a data set and trains on it, as `python -m train` does.

    Args:
        load: Returns the data set. Its `Settings` has the overrides, but no preset applied.
        overrides: Parsed values by field name of `Settings`. The other fields come from the preset.
        out: The output directory, or None for a new one in `runs/`.
        overwrite: Whether to replace a run that is in `out`.
        resume: Whether to continue the run that is in `out`, if there is one.

    Returns:
        A `Summary` if `seeds` or `folds` is set, and otherwise a `Result`.

    Raises:
        UserError: If the settings conflict or do not suit the data, `out` cannot be used, or
            training diverges.
        Stopped: On SIGINT or SIGTERM, after saving a checkpoint.
    """
    directory = RunDirectory(out, overwrite, resume)
    if resume and out and (out / SETTINGS).exists():
        overrides = merge_resumed_settings(out, overrides)
    elif overrides.get("init_from"):
        overrides = read_inherited_settings(overrides["init_from"], overrides) | dict(overrides)
    check_model_options(overrides)
    if overrides.get("tensorboard") and not importlib.util.find_spec("tensorboard"):
        raise UserError("--tensorboard requires its package: pip install tensorboard")
    runtime = initialize_runtime(Settings(**overrides))
    dataset = runtime.distributed.run_main_process_first(lambda: load(Settings(**overrides)))
    values = {"data": dataset.name, **overrides}
    if dataset.source:
        values["data"] = str(dataset.source.path.absolute())  # To be resumed from anywhere.
        if values.get("preset", "default") == "default":
            values = get_table_defaults(len(dataset.splits["train"])) | values
    settings = build_settings(dataset.name, **values)
    if settings.paper_folds_only and not settings.folds:
        raise UserError("--paper-folds-only needs --folds.")
    if settings.seeds or settings.folds:
        return _train_subruns(dataset, settings, runtime, directory)
    return train(dataset, settings, runtime, directory)


def _train_subruns(
    dataset: Dataset, settings: Settings, runtime: RuntimeEnvironment, directory: RunDirectory
) -> Summary:
    context, subruns = runtime.distributed, _plan_subruns(dataset, settings)
    # Reject invalid settings before writing to the directory.
    prepare(*next(iter(subruns.values())), runtime, directory)
    results = {}
    with directory.acquire_lock(dataset.name, settings, context):
        for index, name in enumerate(create_progress_bar(subruns, "runs", "run"), 1):
            log_message(f"{name} (run {index} of {len(subruns)})")
            results[name] = train(*subruns[name], runtime, directory.get_subrun_directory(name))
        papers = [results.pop(name) for name in subruns if name.startswith("paper")]
        curves = [result.val_by_epoch for result in papers]
        last_epochs = [replace(r, val=r.val_by_epoch[-1], test=r.val_by_epoch[-1]) for r in papers]
        runs = list(results.values()) or last_epochs
        val, test = [result.val for result in runs], [result.test for result in runs]
        summary = Summary(
            data=dataset.name,
            metric=runs[0].metric,
            val=statistics.fmean(val),
            val_std=statistics.stdev(val),
            test=statistics.fmean(test),
            test_std=statistics.stdev(test),
            paper_protocol=compute_paper_score(curves, dataset.higher_is_better)
            if curves
            else None,
            runs=runs,
            folder=directory.path,
        )
        if context.is_main_process:
            rows = {r.folder.name: {"val": r.val, "test": r.test} for r in runs}
            directory.write_json(SUMMARY, asdict(summary) | {"runs": rows})
    return summary


def _plan_subruns(dataset: Dataset, settings: Settings) -> dict[str, tuple[Dataset, Settings]]:
    if not settings.folds:
        if len(set(settings.seeds)) < max(len(settings.seeds), 2):
            raise UserError("--seeds takes two or more different seeds, as in --seeds 0 1 2.")
        runs = ((dataset, replace(settings, seed=seed, seeds=())) for seed in settings.seeds)
        return dict(zip(list_subrun_names(settings), runs, strict=True))
    if settings.seeds:
        raise UserError("--seeds conflicts with --folds. Run each --seed separately.")
    if resolve_tu_name(dataset.name, settings.root):
        dataset = with_accuracy_metric(dataset)
    elif dataset.source is None:
        is_ogb = has_ogb_types(dataset.vertex_types, dataset.edge_types)
        groups = group_repeats(dataset.graphs, is_ogb, settings.data_version)
        dataset = replace(dataset, groups=groups)
    papers, unbiased = create_fold_datasets(dataset, settings.folds)
    # The paper's protocol needs every fold's score at every epoch.
    full_length = replace(settings, patience=None)
    subruns = [(fold, full_length) for fold in papers] + [(fold, settings) for fold in unbiased]
    return dict(zip(list_subrun_names(settings), subruns, strict=False))
