"""An experiment's table and plot."""

import statistics
from typing import Any

import numpy as np
from matplotlib.ticker import LogLocator, NullLocator, ScalarFormatter

from schur_profiling.experiments.definitions import Experiment
from schur_profiling.harness.report import BLUE, GRAY, Report
from train.artifacts.plots import get_metric_label


def compute_mean_and_std(values: list[float]) -> tuple[float, ...]:
    return (statistics.fmean(values), *([statistics.stdev(values)] if len(values) > 1 else []))


def _format_metric(values: tuple[float, ...]) -> str:
    return " +/- ".join(f"{value:.3f}" for value in values)


def build_report(experiment: Experiment, record: dict[str, Any]) -> Report:
    lines, has_only_paper_folds = [], record["rows"][0]["settings"].get("paper_folds_only")
    unbiased = "Last epoch" if has_only_paper_folds else "Unbiased"
    for row in record["rows"]:
        seeds = row["runs"]
        first, val, test = seeds[0], *([run[key] for run in seeds] for key in ("val", "test"))
        has_folds = "folds" in first
        shows_validation = not has_folds and experiment.split == "test"
        seconds = statistics.median(run["train_seconds"] for run in seeds)
        lines.append(
            {
                "Row": row["label"],
                "Metric": get_metric_label(first["metric"]),
                "Ours": _format_metric(row["ours"]),
                "Paper": _format_metric(row["paper"]),
                "Validation": _format_metric(compute_mean_and_std(val)) if shows_validation else "",
                unbiased: _format_metric(compute_mean_and_std(test)) if has_folds else "",
                "Parameters": f"{first['parameters']:,}",
                "Epochs": str(first["epochs"]),
                "Minutes a seed": f"{seconds / 60:.1f}",
            }
        )
    changed = "".join(f", with --{key} {value}" for key, value in record["changed"].items())
    report = Report(record, f"## {experiment.title}")
    report.add_table(lines, label_count=2)
    report.paragraphs.append(
        f"{record['budget'].capitalize()} budget{changed} (the JSON has the settings); "
        f"seeds: {len(seeds)}. Minutes are of training steps."
    )
    if experiment.curves:
        _plot_curves(report, record["rows"])
    else:
        _plot_metrics(report, experiment.title, record["rows"])
    return report


def _plot_metrics(report: Report, title: str, rows: list[dict[str, Any]]) -> None:
    panel = report.add_plot(7, 1.5 + 0.45 * len(rows), has_heading=False).add_subplot(title=title)
    for key, color, shift in (("ours", BLUE, -0.1), ("paper", GRAY, 0.1)):
        points = [(n + shift, *row[key], 0)[:3] for n, row in enumerate(rows) if row[key]]
        if points:
            positions, means, deviations = zip(*points, strict=True)
            panel.errorbar(means, positions, xerr=deviations, fmt="o", color=color, label=key)
    panel.set_yticks(range(len(rows)), [row["label"] for row in rows])
    panel.set_ylim(len(rows) - 0.5, -0.5)
    panel.legend()


def _plot_curves(report: Report, rows: list[dict[str, Any]]) -> None:
    """Each seed's validation metric against training time, in a panel for each data set."""
    names = list(dict.fromkeys(row["settings"]["data"] for row in rows))
    figure = report.add_plot(4.4 * len(names), 3.3, has_heading=False)
    for panel, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        dataset_rows = [row for row in rows if row["settings"]["data"] == name]
        for index, row in enumerate(dataset_rows):
            for run in row["runs"]:
                values = run["val_by_epoch"]
                minutes = np.linspace(0, run["train_seconds"] / 60, len(values) + 1)[1:]
                [line] = panel.plot(minutes, values, color=f"C{index}", linewidth=0.7)
            line.set_label(f"{run['epochs']} epochs")
        label = f"validation {get_metric_label(run['metric'])}"
        panel.set(title=name, xlabel="minutes of training", ylabel=label, xlim=(0, None))
        if run["metric"] == "mae":  # The first epochs would flatten the rest.
            best = min(min(run["val_by_epoch"]) for row in dataset_rows for run in row["runs"])
            panel.set(yscale="log", ylim=(0.85 * best, 7 * best))
            panel.yaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 6, 8)))
            panel.yaxis.set_major_formatter(ScalarFormatter())
            panel.yaxis.set_minor_locator(NullLocator())
        panel.grid(alpha=0.3)
        panel.legend()
