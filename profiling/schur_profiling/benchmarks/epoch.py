"""`schur-profile epoch`: times the implementations' training in alternating turns."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from schur_profiling.baselines.model import check_implemented
from schur_profiling.baselines.trainers import BaselineTrainer
from schur_profiling.benchmarks.epoch_report import build_report
from schur_profiling.benchmarks.runner import COUNTED_STEPS, Runner
from schur_profiling.cases.training import TrainingCase
from schur_profiling.harness import machine
from schur_profiling.harness.choices import BASELINE_KINDS, IMPLEMENTATIONS, Implementation
from schur_profiling.harness.flops import count_flops
from schur_profiling.harness.job import Job
from schur_profiling.harness.launches import LaunchCounter, count_step
from schur_profiling.harness.report import Report, Row
from schur_profiling.harness.worker import Call, start_worker
from train.engine.prepare import build_model_config
from train.errors import UserError
from train.runtime.environment import RuntimeEnvironment

logger = logging.getLogger(__name__)

_CAPTURED_KINDS = ("captured", "compiled")


def run_benchmark(
    job: Job,
    contenders: Sequence[str] | None = None,
    rounds: int | None = None,
    steps: int | None = None,
    turn: int | None = None,
) -> Report:
    on_cpu = job.runtime.device.type == "cpu"
    entries = _list_entries(job, contenders)
    # Baselines always use Adam: torch's Muon would slow them more than their models do.
    training = TrainingCase.from_dataset(job.dataset, job.settings)
    training = training.with_settings(optimizer=job.overrides.get("optimizer", "adam"))
    steps, rounds = steps or training.steps_per_epoch, rounds or (3 if on_cpu else 15)
    turn = min(turn or (2 if on_cpu else steps), steps)
    training = training.with_min_steps((1 + rounds) * steps + 2 * COUNTED_STEPS)
    logger.info("%s", training)

    # The label, variant and result of each phase. `rows` refers to the same results.
    phases: list[tuple[str, Implementation, Row]] = []
    rows: list[Row] = []
    for name, implementation in entries:
        fields = {key: value for key, value in asdict(implementation).items() if key != "frozen"}
        rows.append({"name": name} | fields | {"phases": []})
        for phase, fraction in implementation.split_phases(job.settings):
            result: Row = {"frozen": phase.frozen, "share": fraction}
            phases.append((name + " with frozen norms" * phase.frozen, phase, result))
            rows[-1]["phases"].append(result)
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "training.pt")
        torch.save(training, path)
        calls = []
        for name, phase, result in phases:
            logger.info("Warming up %s in %s", name, phase.precision)
            call = stack.enter_context(start_worker(name, Runner))
            result["set_up_seconds"] = call("set_up", phase, path, torch.get_num_threads())
            result["first_round_seconds"] = call("warm_up", steps)
            calls.append(call)
        times = time_turns(calls, rounds, steps, turn)
        for (_, _, result), call, seconds in zip(phases, calls, times, strict=True):
            result |= {"round_seconds": seconds} | call("finish")

    logger.info("Counting arithmetic and launches")
    for _, phase, result in phases:
        result["flops_per_step"] = _count_step_flops(training, phase)
        if job.runtime.device.type != "cuda" and phase.kind not in _CAPTURED_KINDS:
            result |= _count_launches(training, phase)
    runtimes = {row["precision"]: replace(job.runtime, precision=row["precision"]) for row in rows}
    record = training.to_record() | {
        "machine": machine.describe(job.runtime),
        "matmul_limits": {p: machine.measure_matmul_limit(r) for p, r in runtimes.items()},
        "steps_per_round": steps,
        "steps_per_turn": turn,
        "extrapolated": steps != training.steps_per_epoch,
        "contenders": [row | merge_phases(row["phases"]) for row in rows],
    }
    return build_report(str(training), record)


def merge_phases(phases: Sequence[Row]) -> Row:
    """Returns the metrics of a mean epoch, weighting each phase by its "share" of the epochs."""

    def average(values: Sequence[float]) -> float:
        return sum(phase["share"] * value for phase, value in zip(phases, values, strict=True))

    reducers: dict[str, Callable[[Any], Any]] = {
        "round_seconds": lambda rounds: [average(times) for times in zip(*rounds, strict=True)],
        "peak_bytes": lambda peaks: max(filter(None, peaks), default=None),
        "loss_is_finite": all,
        "late_preparations": sum,
        "set_up_seconds": max,
        "first_round_seconds": sum,
    }
    keys = [key for key in phases[0] if key not in ("frozen", "share")]
    return {key: reducers.get(key, average)([phase[key] for phase in phases]) for key in keys}


def time_turns(calls: Sequence[Call], rounds: int, steps: int, turn: int) -> list[list[float]]:
    """Returns each worker's seconds in each round. The order reverses after every turn."""
    seconds = [[0.0] * rounds for _ in calls]
    order = list(zip(calls, seconds, strict=True))
    for index in range(rounds):
        logger.info("Round %d of %d", index + 1, rounds)
        for first_step in range(0, steps, turn):
            for call, round_seconds in order:
                round_seconds[index] += call("time_steps", min(turn, steps - first_step))
            order.reverse()
    return seconds


def _list_entries(job: Job, names: Sequence[str] | None) -> list[tuple[str, Implementation]]:
    """Returns the implementations in the job's precision, and the eager ones in float32 too."""
    if names and ("folded" in job.overrides or job.overrides.get("layer") == "linmaps"):
        raise UserError("--contenders chooses the layers, so omit --layer linmaps and --folded.")
    entries = []
    for name in dict.fromkeys(names or _list_default_names(job)):
        implementation = IMPLEMENTATIONS[name]
        config = build_model_config(job.dataset, implementation.apply_to(job.settings))
        if implementation.kind in BASELINE_KINDS:
            check_implemented(config)
        precisions = [job.runtime.precision]
        if implementation.kind == "eager" and "fp32" not in precisions:
            precisions.append("fp32")
        entries += [(name, replace(implementation, precision=p)) for p in precisions]
    return entries


def _list_default_names(job: Job) -> list[str]:
    layer = "schur" if job.settings.folded else job.overrides.get("layer")
    if layer in ("complete", "eigenvalue"):
        layer = "schur"
    excluded = {f"{kind}-folded" for kind in BASELINE_KINDS}
    if job.settings.folded:
        excluded = {"schur", "captured-schur", "compiled-schur"}
    if job.settings.schur_at == "mlp":
        excluded.add("folded")
    # Without a GPU there is nothing to capture, and compilation takes minutes.
    excluded_kinds = () if job.runtime.device.type == "cuda" else _CAPTURED_KINDS
    return [
        name
        for name, entry in IMPLEMENTATIONS.items()
        if name not in excluded and entry.kind not in excluded_kinds
        if layer in (None, entry.layer) or entry.kind == "gine"
    ]


def _count_step_flops(training: TrainingCase, implementation: Implementation) -> int:
    """Counts the first step in torch on the CPU: padding and Triton's extra work are excluded."""
    if implementation.kind in _CAPTURED_KINDS:
        implementation = replace(implementation, kind="eager")
    runtime = RuntimeEnvironment(machine.CPU, "torch", "fp32")
    trainer = training.build_trainer(implementation, runtime)
    batches = trainer.draw_batches()[:1]
    return count_flops(lambda: trainer.run_epoch(batches))


def _count_launches(training: TrainingCase, implementation: Implementation) -> Row:
    """Counts a step's GPU launches and synchronisations, on the CPU."""
    if implementation.kind == "ours":
        settings = implementation.apply_to(training.settings)
        counts = count_step(training.dataset, training.graphs, settings)
        return {
            "launches": counts.ours + counts.torch_launches,
            "triton_launches": counts.ours,
            "synchronisations": counts.synchronisations,
        }
    runtime = RuntimeEnvironment(machine.CPU, "torch", implementation.precision or "fp32")
    baseline = training.build_trainer(implementation, runtime)
    assert isinstance(baseline, BaselineTrainer)
    [batch] = baseline.load_batches(baseline.draw_batches()[:1])
    baseline.train_step(batch)  # Creates the optimiser's state.
    with LaunchCounter() as counter:
        baseline.train_step(batch)
    return {"launches": counter.torch_launches}
