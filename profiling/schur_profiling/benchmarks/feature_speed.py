"""`schur-profile features`: every interface on unusual inputs, against a baseline."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from schur_profiling.cases.command_cases import list_command_features
from schur_profiling.cases.feature_cases import list_library_features
from schur_profiling.cases.feature_inputs import build_input
from schur_profiling.harness import machine
from schur_profiling.harness.choices import INPUTS
from schur_profiling.harness.job import Job
from schur_profiling.harness.report import Report, Row, format_number
from schur_profiling.harness.timing import MEDIAN_NOTE, time_interleaved

logger = logging.getLogger(__name__)


def run_benchmark(
    job: Job, inputs: Sequence[str] = tuple(INPUTS), scale: float = 1.0, seconds: float = 0.2
) -> Report:
    rows = []
    for name in dict.fromkeys(inputs):
        # The smaller size comes first, and so warms up the larger.
        sizes = [scale] if name.startswith("one-molecule") else [scale / 10, scale]
        *tenth, full = ([*_time_features(name, size, job, seconds)] for size in sizes)
        for row, small in zip(full, tenth[0] if tenth else [], strict=False):
            row["growth"] = {side: row[side] / small[side] for side in ("ours", "plain")}
        rows += full
    return _build_report({"scale": scale, "machine": machine.describe(job.runtime), "cases": rows})


def _time_features(name: str, scale: float, job: Job, seconds: float) -> Iterator[Row]:
    runtime = job.runtime
    with tempfile.TemporaryDirectory() as directory, runtime.use_training_precision():
        if name == "file":
            features = list_command_features(scale, runtime, Path(directory))
        else:
            inputs = build_input(name, scale, job.root)
            features = list_library_features(inputs, runtime, Path(directory))
        for feature in features:
            logger.info("%s × %g: %s", name, scale, feature.name)
            sides = {"ours": feature.optimized, "plain": feature.baseline}
            times = time_interleaved(sides, seconds, runtime.device)
            row: Row = {"input": name, "feature": feature.name, "ours": times["ours"]["median"]}
            fraction = feature.baseline_fraction
            yield row | {"plain": times["plain"]["median"] / fraction, "plain_share": fraction}
            del feature, sides


def _build_report(record: Row) -> Report:
    rows: list[Row] = record["cases"]
    lines = [
        {
            "Input": row["input"],
            "Feature": row["feature"],
            "Ours (ms)": format_number(1e3 * row["ours"]),
            "Plain (ms)": format_number(1e3 * row["plain"]) + "*" * (row["plain_share"] < 1),
            "Speed-up": f"{row['plain'] / row['ours']:,.2f}",
            "Growth, ours / plain": " / ".join(f"{g:.1f}" for g in row.get("growth", {}).values()),
        }
        for row in rows
    ]
    worst = min(rows, key=lambda row: row["plain"] / row["ours"])
    notes = [
        *(f"{name}: {INPUTS[name]}." for name in dict.fromkeys(row["input"] for row in rows)),
        *[f"All sizes are multiplied by {record['scale']:g}."] * (record["scale"] != 1),
        "An asterisk marks networkx's time on a sample, scaled up by the number of edges.",
        "Growth is the time over that at a tenth of the size.",
        MEDIAN_NOTE,
        f"The worst case is {worst['feature']} on {worst['input']}: "
        f"{worst['ours'] / worst['plain']:.2f} times the baseline's time.",
    ]
    report = Report(record)
    report.add_table(lines, label_count=2)
    report.add_notes(notes)
    return report
