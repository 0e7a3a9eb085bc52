"""The GPU check's measurements. Each runs in a worker process, and compiles before it times."""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from schur_profiling.benchmarks.runner import Runner
from schur_profiling.cases.layer_cases import build_case
from schur_profiling.cases.op_cases import Point, Sampler
from schur_profiling.cases.training import TrainingCase
from schur_profiling.harness import machine
from schur_profiling.harness.choices import Implementation
from schur_profiling.harness.scheduler import Channel
from schur_profiling.harness.timing import summarize_samples, time_interleaved
from train.artifacts.run_directory import METRICS, RESULT
from train.config.settings import Settings
from train.data import load
from train.engine.trainer import Trainer
from train.runtime.environment import initialize_runtime

# Training amplifies rounding, so the runs are short and the backends may differ by this fraction.
LOSS_TOLERANCE = {"fp32": 0.02, "tf32": 0.05, "bf16": 0.1}

_MIN_EPOCHS, _MAX_EPOCHS, _EPOCH_BUDGET_SECONDS = 3, 9, 0.8
_PROFILED_STEPS = 8


def time_epochs(
    settings: Settings, implementation: Implementation, profile: bool, channel: Channel
) -> None:
    """With `profile`, it then reports the device time of each kernel in a step."""
    dataset = load(settings.data, settings.root)
    runtime = initialize_runtime(implementation.apply_to(settings))
    training = TrainingCase.from_dataset(dataset, settings)
    steps, runner = training.steps_per_epoch, Runner()
    runner.build_trainer(implementation, training.with_min_steps((3 + _MAX_EPOCHS) * steps))
    if isinstance(runner.trainer, Trainer) and runtime.backend == "triton":
        from schur_kernels.compilation import compile_kernels  # Imports Triton.

        compile_kernels(runner.trainer.launch_kernels)
    warm_up_seconds = runner.warm_up(_PROFILED_STEPS)
    runner.warm_up(-_PROFILED_STEPS % steps or steps)  # To the end of an epoch.
    samples: list[float] = []
    with channel.run_exclusively():
        while len(samples) < (_MAX_EPOCHS if sum(samples) < _EPOCH_BUDGET_SECONDS else _MIN_EPOCHS):
            samples.append(runner.time_steps(steps))
    channel.report(
        epoch_seconds=summarize_samples(samples),
        samples=samples,
        steps_per_epoch=steps,
        backend=runtime.backend,
        optimizer=settings.optimizer,
        loss=float(runner.loss),
        passed=bool(runner.loss.isfinite()),
        warm_up_seconds=warm_up_seconds,
        late_compilations=runner.late_compilations,
    )
    if profile:
        # The profiler's first start takes seconds, and may slow later launches.
        machine.profile_kernels(lambda: None, runtime.device)
        with channel.run_exclusively():
            events = machine.profile_kernels(
                lambda: runner.time_steps(_PROFILED_STEPS), runtime.device
            )
        channel.report(kernels=summarize_kernels(events, _PROFILED_STEPS))


def summarize_kernels(events: Sequence[tuple[str, float]], step_count: int) -> list[dict[str, Any]]:
    """Returns each kernel's launches and seconds per step, by descending time."""
    durations = defaultdict(list)
    for name, seconds in events:
        durations[name].append(seconds)
    return [
        {
            "name": name[:200],
            "launches": len(times) / step_count,
            "seconds": sum(times) / step_count,
        }
        for name, times in sorted(durations.items(), key=lambda item: -sum(item[1]))
    ]


def time_op(
    settings: Settings, op: str, points: Sequence[Point], seconds: float, channel: Channel
) -> None:
    runtime = initialize_runtime(settings)
    machine.set_legacy_precision(runtime)
    device, on_gpu = runtime.device, runtime.device.type == "cuda"
    sampler, cases = Sampler(load(settings.data, settings.root).graphs, points[0].template), {}
    with machine.use_side_stream(device), runtime.use_training_precision():
        for point in points:
            batch = sampler.build_batch(sampler.count_copies(point.instances)).to(device)
            passes = build_case(op, batch, point.width, runtime).build_passes(compiled=on_gpu)
            label = f"{sum(batch.buckets.counts)} x {point.width}"
            with channel.run_exclusively():
                wall = time_interleaved(passes, seconds, device)
            cases[label] = {"wall": {name: times["median"] for name, times in wall.items()}}
            channel.report(cases=cases)
            if on_gpu:
                timers = {name: machine.capture_timer(call) for name, call in passes.items()}
                with channel.run_exclusively():
                    cases[label]["replay"] = {name: timer() for name, timer in timers.items()}
                channel.report(cases=cases)
                del timers


def run_training(options: Sequence[str]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Runs `python -m train`, and returns its epochs' metrics and its result."""
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "run")
        subprocess.run([sys.executable, "-m", "train", *options, "--out", output], check=True)
        epochs = [json.loads(line) for line in (output / METRICS).read_text().splitlines()]
        return epochs, json.loads((output / RESULT).read_text())


def warm_caches(options: Sequence[str], channel: Channel) -> None:
    channel.report(epoch_count=len(run_training(options)[0]))


def time_training(options: Sequence[str], channel: Channel) -> None:
    with channel.run_exclusively():
        (epochs, result), seconds = machine.time_call(lambda: run_training(options))
    channel.report(
        wall_seconds=seconds,
        step_seconds=sum(epoch["train_seconds"] for epoch in epochs),
        epoch_count=len(epochs),
        **{key: result[key] for key in ("val", "test", "backend", "precision")},
    )


def compare_backends(options: Sequence[str], precision: str, channel: Channel) -> None:
    """Trains with each backend from one seed, and with Triton twice, which must repeat exactly."""
    losses = {}
    for name in ("torch", "triton", "triton again"):
        epochs, _ = run_training([*options, "--backend", name.split()[0], "--precision", precision])
        losses[name] = [epoch["train_loss"] for epoch in epochs]
    tolerance = LOSS_TOLERANCE[precision]
    pairs = zip(losses["triton"], losses["torch"], strict=True)
    agree = all(abs(actual / expected - 1) <= tolerance for actual, expected in pairs)
    channel.report(losses=losses, passed=agree and losses["triton"] == losses["triton again"])
