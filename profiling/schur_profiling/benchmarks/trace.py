"""`schur-profile trace`: where the time of a training step goes."""

import tempfile
import time
import timeit
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import nvtx
from matplotlib.axes import Axes
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from schur_kernels.spans import listening, span
from schur_profiling.cases.training import TrainingCase, cycle_batches
from schur_profiling.harness import machine
from schur_profiling.harness.choices import Implementation
from schur_profiling.harness.job import Job
from schur_profiling.harness.report import BLUE, ORANGE, Report, format_number
from schur_profiling.harness.span_times import Event, SpanTime, sum_span_times

Recording = tuple[list[Event], dict[str, bytes]]

_WARM_UP_STEPS = 4
_IDLE_SPANS = 10_000


def run_benchmark(
    job: Job, steps: int = 5, replay: bool = False, nvtx_only: bool = False
) -> Report:
    settings, runtime = job.settings, replace(job.runtime, uses_cuda_graphs=replay)
    on_gpu = runtime.device.type == "cuda"
    training = TrainingCase.from_dataset(job.dataset, settings)
    training = training.with_min_steps(_WARM_UP_STEPS + 2 * steps)
    implementation = Implementation("ours", settings.layer, settings.folded)
    trainer = training.build_trainer(implementation, runtime)
    batches = cycle_batches(trainer)
    trainer.run_epoch(list(islice(batches, _WARM_UP_STEPS)))
    run_steps = partial(trainer.run_epoch, list(islice(batches, steps)))
    time_steps = partial(machine.measure_seconds, run_steps, runtime.device)
    untraced = time_steps()
    with listening(nvtx.annotate):
        events, files = _time_spans(time_steps) if nvtx_only else _profile_spans(time_steps, on_gpu)
    totals = sum_span_times(events)
    record: dict[str, Any] = training.to_record() | {
        "machine": machine.describe(runtime),
        "steps": steps,
        "replay": replay,
        "untraced_seconds": untraced,
        "idle_span_seconds": timeit.timeit(_enter_idle_span, number=_IDLE_SPANS) / _IDLE_SPANS,
        "spans": [asdict(total) for total in totals],
    }
    report = Report(record, str(training))
    report.files = files
    total_seconds = sum(total.own for total in totals)
    report.add_table([_format_row(total, steps, total_seconds) for total in totals])
    idle = record["idle_span_seconds"] * sum(total.calls for total in totals)
    notes = (
        f"Times are for one step: the mean of {steps}. Own time excludes inner ranges.",
        f"Untraced, a step took {format_number(1e3 * untraced / steps)} ms. "
        f"With no listener its ranges cost an estimated {format_number(1e3 * idle / steps)} ms.",
    )
    report.add_notes(notes)
    _plot_spans(report.add_plot(9, 1.6 + 0.2 * len(totals)).subplots(), totals, steps)
    return report


def _enter_idle_span() -> None:
    with span("idle"):
        pass


def _profile_spans(time_steps: machine.Action, on_gpu: bool) -> Recording:
    names = set()

    def record_span(name: str) -> Any:
        names.add(name)
        return record_function(name)

    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with profile(activities=activities) as profiler, listening(record_span):
        time_steps()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trace.json")
        profiler.export_chrome_trace(str(path))
        files = {"chrome.json": path.read_bytes()}
    events = [
        Event(
            event.name if event.name in names else None,
            event.time_range.start / 1e6,
            event.time_range.end / 1e6,
            sum(kernel.duration for kernel in event.kernels if kernel.name not in names) / 1e6,
        )
        for event in profiler.events()
        if event.device_type == DeviceType.CPU
    ]
    return events, files


def _time_spans(time_steps: machine.Action) -> Recording:
    """Records only host times, since nsys and torch.profiler cannot both profile a GPU."""
    events = []

    @contextmanager
    def time_span(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        events.append(Event(name, start, time.perf_counter()))

    with listening(time_span):
        time_steps()
    return events, {}


def _format_label(total: SpanTime) -> str:
    return ". " * (len(total.path) - 1) + total.path[-1]


def _format_row(total: SpanTime, steps: int, total_seconds: float) -> dict[str, str]:
    return {
        "Range": _format_label(total),
        "Calls": f"{total.calls / steps:.3g}",
        "Host (ms)": f"{1e3 * total.host / steps:.2f}",
        "Share": f"{total.host / total_seconds:.1%}",
        "Own (ms)": f"{1e3 * total.own / steps:.2f}",
        "GPU (ms)": f"{1e3 * total.device / steps:.3f}" if total.device else "",
    }


def _plot_spans(axes: Axes, totals: list[SpanTime], steps: int) -> None:
    positions = range(len(totals))
    for field, label, style in (
        ("host", "host", {"color": BLUE, "alpha": 0.3}),
        ("own", "host, outside inner ranges", {"color": BLUE}),
        ("device", "GPU", {"color": ORANGE, "height": 0.3}),
    ):
        if any(values := [1e3 * getattr(total, field) / steps for total in totals]):
            axes.barh(positions, values, label=label, **style)
    labels = [_format_label(total) for total in totals]
    width = max(map(len, labels))
    axes.set_yticks(positions, [label.ljust(width) for label in labels], family="monospace", size=8)
    axes.set_ylim(len(totals) - 0.5, -0.5)
    axes.set_xlabel("Milliseconds a step")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right")
