"""Runs an experiment's rows with the trainer."""

import hashlib
import json
import statistics
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from schur_profiling.experiments.definitions import read_experiment
from schur_profiling.experiments.report import build_report, compute_mean_and_std
from schur_profiling.harness import machine
from schur_profiling.harness.report import ReportWriter
from train.artifacts.run_directory import METRICS
from train.config.settings import Settings, build_settings
from train.config.settings_file import SETTINGS, read_settings
from train.data import load
from train.errors import UserError
from train.experiment import Summary, run
from train.progress import log_message
from train.runtime.environment import initialize_runtime


def reproduce(name: str, budget: str, runs: int, rows: str, out: Path, **overrides: Any) -> None:
    """`overrides` holds settings that replace every row's."""
    experiment = read_experiment(name, budget)
    selected_rows = [row for row in experiment.rows if rows.lower() in row.label.lower()]
    if not selected_rows:
        labels = "; ".join(row.label for row in experiment.rows)
        raise UserError(f"No row of {name} has {rows!r} in its label. They are: {labels}.")
    changed = {key: overrides[key] for key in ("epochs", "limit") if key in overrides}
    # A partial run must not replace the complete table's files.
    stem = f"{name}-{budget}" + "-partial" * bool(changed or rows)
    writer, runtime = ReportWriter(stem, out, True), initialize_runtime(Settings(**overrides))
    records = []
    for row in selected_rows:
        settings, seeds = row.settings | overrides, []
        for seed in range(runs):
            log_message(f"{row.label}, seed {seed}")
            seeds.append(_train_seed(settings | {"seed": seed}, out, experiment.curves))
        records.append({"label": row.label, "paper": row.paper, "settings": row.settings})
        records[-1] |= _summarize_seeds(seeds, experiment.split) | {"runs": seeds}
    record = {"budget": budget, "changed": changed, "machine": machine.describe(runtime)}
    if runtime.distributed.is_main_process:
        writer.write(build_report(experiment, record | {"rows": records}))


def _train_seed(overrides: dict[str, Any], out: Path, curves: bool) -> dict[str, Any]:
    directory = _find_run_directory(build_settings(overrides["data"], **overrides), out)
    result = run(lambda s: load(s.data, s.root), overrides, directory, resume=True)
    parts = result.runs if isinstance(result, Summary) else [result]
    lines = [line for file in directory.rglob(METRICS) for line in file.read_text().splitlines()]
    record = {
        "folder": directory.name,
        "metric": result.metric,
        "val": result.val,
        "test": result.test,
        "parameters": parts[0].parameters,
        "epochs": parts[0].settings.epochs,
        "train_seconds": round(sum(json.loads(line)["train_seconds"] for line in lines), 1),
    }
    if curves:
        record["val_by_epoch"] = [round(value, 4) for value in parts[0].val_by_epoch]
    if isinstance(result, Summary) and result.paper_protocol:
        return record | {"folds": asdict(result.paper_protocol)}
    return record


def _find_run_directory(settings: Settings, out: Path) -> Path:
    """Finds a run with equivalent settings, so that equal rows of two tables are trained once."""
    normalized = _normalize_settings(settings)
    for file in sorted(out.glob(f"{settings.data}-*/{SETTINGS}")):
        stored = build_settings(str(settings.data), **read_settings(file))
        if _normalize_settings(stored) == normalized:
            return file.parent
    return out / f"{settings.data}-{hashlib.sha256(repr(normalized).encode()).hexdigest()[:10]}"


def _normalize_settings(settings: Settings) -> Settings:
    return replace(settings, root=None, device="auto", plots=False)


def _summarize_seeds(seeds: list[dict[str, Any]], split: str) -> dict[str, Any]:
    """As in the paper, a deviation is over the folds if there are any, and else over the seeds."""
    if "folds" in seeds[0]:
        means, deviations = ([seed["folds"][key] for seed in seeds] for key in ("mean", "std"))
        return {"ours": (statistics.fmean(means), statistics.fmean(deviations))}
    return {"ours": compute_mean_and_std([seed[split] for seed in seeds])}
