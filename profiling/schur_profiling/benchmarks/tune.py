"""Times other tiles in a training step on this GPU, and stores those that are faster."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from schur_kernels.compilation import compile_kernels
from schur_kernels.triton_backend.runtime.tiles import (
    Tile,
    get_arithmetic,
    get_tiles_path,
    load_tiles,
)
from schur_profiling.cases.training import TrainingCase
from schur_profiling.harness.choices import IMPLEMENTATIONS
from schur_profiling.harness.job import Job
from schur_profiling.harness.machine import describe, get_matmul_dtype, measure_seconds
from schur_profiling.harness.report import Report, format_number
from schur_triton.io.atomic_files import write_atomically
from train.errors import UserError
from train.progress import create_progress_bar

# A matmul's inner step is in bytes here, so that one list serves every type.
_LINEAR = [(64, 64, 4, 128, 4), (64, 128, 4, 128, 4), (128, 64, 8, 128, 4), (128, 128, 8, 128, 4)]
_CANDIDATES: dict[str, list[tuple[int, ...]]] = {
    "linear": [*_LINEAR, (64, 64, 4, 256, 3)],
    "fused_gradient": [_LINEAR[0], _LINEAR[2], (64, 128, 8, 128, 4), (64, 64, 4, 256, 3)],
    "schur": [(64, 64, 4, 256, 2), (64, 128, 4, 128, 2), (64, 32, 4, 256, 3), (64, 64, 4, 128, 3)],
    "weight_gradient": [(128, 128, 8, 128, 4), (128, 64, 4, 128, 4), (64, 64, 4, 128, 4)],
    "batch_norm": [(256, 16, 8), (128, 16, 4), (256, 32, 8), (64, 32, 4), (64, 16, 4)],
    "row_sum": [(8, 128, 4), (4, 128, 4), (16, 64, 4), (32, 128, 8)],
    "stage_gradient": [(64, 32, 4), (32, 32, 4), (32, 64, 8), (64, 64, 8)],
}
# A smaller gain is within the timings' noise.
_MIN_GAIN = 0.005
_TIMED_STEPS, _REPEATS = 16, 5


def list_candidates(element_size: int) -> list[tuple[str, Tile]]:
    tiles = [(name, Tile(*values)) for name, rows in _CANDIDATES.items() for values in rows]
    return [(name, tile._replace(inner=tile.inner // element_size)) for name, tile in tiles]


def choose_tiles(
    tiles: dict[str, Tile], candidates: list[tuple[str, Tile]], time_step: Callable[[], float]
) -> list[dict[str, Any]]:
    """Tries each candidate in turn, and keeps it in `tiles` if it is faster. Returns the trials."""
    best = time_step()
    trials: list[dict[str, Any]] = [{"kernel": "", "tile": None, "seconds": best, "kept": False}]
    for name, candidate in create_progress_bar(candidates, "timing", "tile"):
        previous, tiles[name] = tiles[name], candidate
        try:
            seconds = time_step()
        except OutOfResources:  # More shared memory or registers than this GPU has.
            seconds = math.inf
        if is_faster := seconds < best * (1 - _MIN_GAIN):
            best = seconds
        else:
            tiles[name] = previous
        measured = seconds if math.isfinite(seconds) else None
        trials.append({"kernel": name, "tile": candidate, "seconds": measured, "kept": is_faster})
    return trials


def run_benchmark(job: Job) -> Report:
    runtime = job.runtime
    if runtime.device.type != "cuda" or runtime.backend != "triton":
        raise UserError(f"tune needs a GPU that runs the Triton kernels, not {runtime}.")
    training = TrainingCase.from_dataset(job.dataset, job.settings)
    device = torch.empty(0, device=runtime.device).device
    implementation = IMPLEMENTATIONS["folded" if job.settings.folded else "schur"]
    # The phase that most of a run is spent in.
    phase, _ = max(implementation.split_phases(job.settings), key=lambda pair: pair[1])
    phase = replace(phase, precision=runtime.precision)
    dtype = get_matmul_dtype(runtime)
    arithmetic = get_arithmetic(dtype, runtime.precision)
    tiles, candidates = load_tiles(device)[arithmetic], list_candidates(dtype.itemsize)
    build_trainer: Any = partial(training.with_settings(epochs=4).build_trainer, phase, runtime)

    def launch_candidates() -> None:
        trainer, initial = build_trainer(), dict(tiles)
        for name, candidate in candidates:
            tiles[name] = candidate
            trainer.launch_kernels()
            tiles.update(initial)

    def time_step() -> float:
        trainer = build_trainer()
        compile_kernels(trainer.launch_kernels)
        batches = trainer.draw_batches()[:_TIMED_STEPS]
        run_steps = partial(trainer.run_epoch, batches)
        return min(measure_seconds(run_steps, device) for _ in range(_REPEATS)) / len(batches)

    compile_kernels(launch_candidates)
    trials = choose_tiles(tiles, candidates, time_step)
    path = get_tiles_path(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    stored = json.loads(path.read_text()) if path.exists() else {}
    write_atomically(path, json.dumps(stored | {arithmetic: tiles}, indent=1).encode())
    rows = [
        {
            "Kernel": trial["kernel"] or "(before)",
            "Rows, columns, warps, inner, stages": ", ".join(map(str, trial["tile"] or ())),
            "Step (ms)": format_number(trial["seconds"] * 1e3)
            if trial["seconds"]
            else "does not fit",
            "Kept": "yes" * trial["kept"],
        }
        for trial in trials
    ]
    record = training.to_record() | {"machine": describe(runtime), "trials": trials}
    report = Report(record, str(training))
    report.add_table(rows, label_count=2)
    report.paragraphs.append(f"Tiles are in {path}.")
    return report
