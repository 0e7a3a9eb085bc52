"""`schur-profile kernels`: each op, forward and backward, against eager and compiled torch."""

import logging
from collections.abc import Sequence
from itertools import groupby, product

from matplotlib.ticker import NullFormatter

from schur_profiling.cases.layer_cases import build_case
from schur_profiling.cases.op_cases import Point, Sampler
from schur_profiling.harness import machine
from schur_profiling.harness.choices import LAYERS, OPS
from schur_profiling.harness.job import Job
from schur_profiling.harness.report import BLUE, ORANGE, Report, Row, format_number
from schur_profiling.harness.timing import MEDIAN_NOTE, time_passes
from train.runtime.environment import RuntimeEnvironment

logger = logging.getLogger(__name__)

# The baselines' peak, in tensors as long as the longest input, and matching's bytes per row.
_TENSORS_AT_ONCE, _INDEX_BYTES = 10, 400
_BASELINE_STYLES = {"eager": (BLUE, "o"), "compiled": (ORANGE, "x")}

CENTRE = Point("rings", 1000, 128)
# One parameter changes at a time. A million instances fit most machines only when they are narrow.
SWEEPS = [
    *(CENTRE._replace(width=width) for width in (16, 32, 64, 128, 256, 512)),
    *(Point("rings", n, width) for n in (1, 100, 10_000, 1_000_000) for width in (16, 128)),
    *(CENTRE._replace(template=name) for name in ("cycle-6", "branched-6", "path-4", "star-4")),
]


def run_benchmark(
    job: Job,
    ops: Sequence[str] = OPS,
    template_names: Sequence[str] = (),
    widths: Sequence[int] = (),
    instances: Sequence[int] = (),
    seconds: float = 0.3,
    compiled: bool | None = None,
) -> Report:
    points = SWEEPS
    if template_names or instances or widths:
        axes = template_names or [CENTRE.template], instances or [CENTRE.instances]
        points = [Point(*values) for values in product(*axes, widths or [CENTRE.width])]
    runtime, device = job.runtime, job.runtime.device
    if compiled is None:
        compiled = device.type == "cuda"
    if compiled:
        machine.set_legacy_precision(runtime)
    samplers = {name: Sampler(job.dataset.graphs, name) for name in {p.template for p in points}}
    rows: list[Row] = []
    for (name, max_instances), group in groupby(sorted(set(points)), lambda point: point[:2]):
        sampler, batch = samplers[name], None
        copies = sampler.count_copies(max_instances)
        instance_count, row_count = int(sampler.counts @ copies), sampler.count_max_rows(copies)
        for point in group:
            row = point._asdict() | {"instances": instance_count, "precision": runtime.precision}
            if reason := get_memory_error(row_count, point.width, ops, runtime):
                rows += ({"op": op} | row | {"skipped": reason} for op in ops)
                continue
            logger.info("%s × %s, width %d", name, f"{instance_count:,}", point.width)
            batch = batch or sampler.build_batch(copies).to(device)
            for op in dict.fromkeys(ops):
                with machine.use_side_stream(device), runtime.use_training_precision():
                    passes = build_case(op, batch, point.width, runtime).build_passes(compiled)
                    # The layers' baselines do not support capture.
                    times = time_passes(passes, seconds, device, capture=op not in LAYERS)
                    del passes
                rows.append({"op": op} | row | {"seconds": times})
    record = {"data": job.dataset.name, "machine": machine.describe(runtime), "cases": rows}
    return _build_report(record)


def get_memory_error(
    rows: int, width: int, ops: Sequence[str], runtime: RuntimeEnvironment
) -> str | None:
    """Returns why `ops` would not fit in memory, if the longest order-1 tensor has `rows` rows."""
    per_row = _TENSORS_AT_ONCE * width * machine.get_matmul_dtype(runtime).itemsize + _INDEX_BYTES
    required = rows * per_row * max(LAYERS.get(op, 1) for op in ops)
    if required > (free := machine.get_free_memory(runtime.device)):
        return f"needs an estimated {required / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free"
    return None


def _build_report(record: Row) -> Report:
    rows = [row | _compute_speed_ups(row) for row in record["cases"]]
    ops = list(dict.fromkeys(row["op"] for row in rows))
    timed = sorted((row for row in rows if "seconds" in row), key=lambda row: ops.index(row["op"]))
    report = Report(record | {"cases": rows}, f"Forward and backward, on {record['data']}")
    report.add_table([_format_row(row) for row in timed], label_count=2)
    slower_count = sum(min(row["speed_ups"].values()) < 1 for row in timed)
    summary = f"Ours is slower in {slower_count} of {len(timed)} cases.", MEDIAN_NOTE
    skipped = (f"Skipped {_format_point(r)}: it {r['skipped']}." for r in rows if "skipped" in r)
    report.add_notes([*(summary if timed else ()), *skipped])
    _plot_speed_ups(report, rows, ops)
    return report


def _compute_speed_ups(row: Row) -> Row:
    medians = {name: times["median"] for name, times in row.get("seconds", {}).items()}
    baselines = [name for name in _BASELINE_STYLES if name in medians]
    return {"speed_ups": {name: medians[name] / medians["ours"] for name in baselines}}


def _format_point(row: Row) -> str:
    return f"{row['template']} × {row['instances']:,}, width {row['width']}"


def _format_row(row: Row) -> dict[str, str]:
    line = {
        "Op": row["op"],
        "Template": row["template"],
        "Instances": f"{row['instances']:,}",
        "Width": str(row["width"]),
    }
    for name, times in row["seconds"].items():
        line[f"{name.title()} (ms)"] = format_number(1e3 * times["median"])
    line["Speed-up"] = f"{min(row['speed_ups'].values()):.2f}"
    if "kernels" in (optimized := row["seconds"]["ours"]):
        line["Our kernels (ms)"] = format_number(1e3 * optimized["kernels"])
        best = min(row["seconds"][name]["kernels"] for name in row["speed_ups"])
        line["Best baseline's kernels (ms)"] = format_number(1e3 * best)
    return line


def _plot_speed_ups(report: Report, rows: list[Row], ops: list[str]) -> None:
    points = list(dict.fromkeys(map(_format_point, rows)))
    figure = report.add_plot(3.5 + 1.9 * len(ops), 2 + 0.25 * len(points))
    figure.supxlabel("How many times faster ours is; left of the line it is slower", fontsize=10)
    panels = figure.subplots(1, len(ops), sharex=True, sharey=True, squeeze=False)[0]
    for axes, op in zip(panels, ops, strict=True):
        op_rows = [(points.index(_format_point(row)), row) for row in rows if row["op"] == op]
        for name, (color, marker) in _BASELINE_STYLES.items():
            values = [(row["speed_ups"][name], y) for y, row in op_rows if name in row["speed_ups"]]
            if values:
                axes.plot(*zip(*values, strict=True), marker, color=color, label=f"than {name}")
        for y in (y for y, row in op_rows if "skipped" in row):
            axes.annotate(" skipped", (1, y), va="center", fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.grid(alpha=0.3)
        axes.set_title(op, fontsize=10)
    first = panels[0]
    first.set_xscale("log", base=2)
    first.set_xlim(min(first.get_xlim()[0], 0.4), max(first.get_xlim()[1], 2.5))
    first.xaxis.set_major_formatter("{x:g}")
    first.xaxis.set_minor_formatter(NullFormatter())
    first.set_yticks(range(len(points)), points, fontsize=9)
    first.set_ylim(len(points) - 0.5, -0.5)
    if first.get_legend_handles_labels()[0]:
        figure.legend(*first.get_legend_handles_labels(), loc="outside lower right", ncols=2)
