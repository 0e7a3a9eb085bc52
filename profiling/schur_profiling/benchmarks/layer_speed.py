"""`schur-profile layers`: each layer and transfer against eager torch, also behind PyG."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import product

from torch_geometric.data import Batch

from schur_profiling.benchmarks.kernel_speed import get_memory_error
from schur_profiling.cases.layer_cases import build_case, build_layer
from schur_profiling.cases.op_cases import match_template
from schur_profiling.cases.pyg_cases import build_data_lists, build_pyg_case
from schur_profiling.harness import machine
from schur_profiling.harness.choices import LAYERS, PATHS
from schur_profiling.harness.job import Job
from schur_profiling.harness.report import Report, Row, format_number
from schur_profiling.harness.timing import MEDIAN_NOTE, time_passes
from schur_triton import match

logger = logging.getLogger(__name__)

# Molecules and width. Many molecules fit most machines only when they are narrow.
POINTS = (1, 128), (256, 128), (100_000, 4)


def run_benchmark(
    job: Job,
    layers: Sequence[str] = tuple(LAYERS),
    paths: Sequence[str] = PATHS,
    template_name: str = "rings",
    molecules: Sequence[int] = (),
    widths: Sequence[int] = (),
    seconds: float = 0.3,
) -> Report:
    points = list(POINTS)
    if molecules or widths:
        points = sorted(set(product(molecules or [256], widths or [128])))
    matched = match_template(job.dataset.graphs, template_name)
    runtime, templates = job.runtime, matched.templates
    lists, rows = build_data_lists(matched, points[-1][0]), []
    for count, width in points:
        # Collation is the same for all layers and can take seconds, so it is timed separately.
        batches, collating = {}, {}
        for side, items in lists.items():
            collate = partial(Batch.from_data_list, items[:count])
            batches[side], collating[side] = machine.time_call(collate, seconds=seconds)
        for name, path in product(dict.fromkeys(layers), dict.fromkeys(paths)):
            row: Row = {"molecules": count, "width": width, "layer": name, "path": path}
            rows.append(row)
            # Rebuilt for each case, so that no layer's plan stays in memory.
            batch = match(batches["ours"], templates).to(runtime.device)
            row_count = max(batch.buckets.num_rows, batch.graphs.num_edges)
            if reason := get_memory_error(row_count, width, [name], runtime):
                row["skipped"] = reason
                continue
            logger.info("%s × %s, width %d, %s", name, f"{len(batch):,}", width, path)
            if is_pyg := path == "pyg":
                case = build_pyg_case(build_layer(name, batch, width, runtime), batches, templates)
                row["collating"] = collating
            else:
                case = build_case(name, batch, width, runtime)
            with runtime.use_training_precision():
                times = time_passes(case.build_passes(), seconds, runtime.device)
            total = {side: times[side]["median"] + is_pyg * collating[side] for side in times}
            row |= {"seconds": times, "total": total, "speed_up": total["eager"] / total["ours"]}
            del case
    record = {"data": job.dataset.name, "template": template_name}
    return _build_report(record | {"machine": machine.describe(runtime), "cases": rows})


def _build_report(record: Row) -> Report:
    rows: list[Row] = record["cases"]
    report = Report(record, f"Forward and backward, on {record['data']} with {record['template']}")
    titles = {"ops": "With the indices ready", "pyg": "From a list of PyG's Data"}
    for path in dict.fromkeys(row["path"] for row in rows):
        lines: dict[str, dict[str, str]] = {}
        for row in (row for row in rows if row["path"] == path):
            line = lines.setdefault(row["layer"], {"Layer": row["layer"]})
            line[_format_point(row)] = "skipped" if "skipped" in row else _format_cell(row)
        report.paragraphs.append(f"{titles[path]}:")
        report.add_table(list(lines.values()))
    timed = [row for row in rows if "speed_up" in row]
    notes = [
        "Each cell is our milliseconds, and how many times faster than eager torch that is.",
        f"Ours is slower in {sum(row['speed_up'] < 1 for row in timed)} of {len(timed)} cases.",
        MEDIAN_NOTE,
    ]
    for row in rows:
        if "collating" in row:
            times = (f"{format_number(1e3 * t)} ms ({key})" for key, t in row["collating"].items())
            notes.append(f"Collating {_format_point(row)} takes {' and '.join(times)}.")
        if "skipped" in row:
            notes.append(f"Skipped {row['layer']} at {_format_point(row)}: it {row['skipped']}.")
    report.add_notes(notes)
    return report


def _format_point(row: Row) -> str:
    return f"{row['molecules']:,} × width {row['width']}"


def _format_cell(row: Row) -> str:
    return f"{format_number(1e3 * row['total']['ours'])} ({row['speed_up']:.2f}x)"
