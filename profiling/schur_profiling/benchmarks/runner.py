"""Trains one implementation, in a dedicated process."""

import importlib
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._dynamo.utils import counters

from schur_profiling.cases.training import TrainingCase, cycle_batches
from schur_profiling.harness import machine
from schur_profiling.harness.choices import Implementation
from train.runtime.environment import initialize_runtime

COUNTED_STEPS = 4


class Runner:
    """Call `set_up`, `warm_up`, `time_steps` for each turn, and `finish`."""

    def set_up(self, implementation: Implementation, saved_training: Path, threads: int) -> float:
        """Returns the seconds that it takes to build the model, its optimiser and its data."""
        torch.set_num_threads(threads)
        if implementation.kind == "gine":  # Importing counts neither as time nor as memory.
            importlib.import_module("schur_profiling.baselines.gine")
        self.host_memory = machine.get_peak_memory(machine.CPU)
        return self.build_trainer(implementation, torch.load(saved_training, weights_only=False))

    def build_trainer(self, implementation: Implementation, training: TrainingCase) -> float:
        runtime = initialize_runtime(implementation.apply_to(training.settings))
        if implementation.kind == "compiled":
            machine.set_legacy_precision(runtime)
        self.device, self.backend = runtime.device, runtime.backend
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)
        build = partial(training.build_trainer, implementation, runtime)
        self.trainer, seconds = machine.time_call(build, self.device)
        self.batches = cycle_batches(self.trainer)
        self.late_compilations = 0
        return seconds

    def warm_up(self, steps: int) -> float:
        return machine.measure_seconds(lambda: self._train(steps), self.device)

    def time_steps(self, steps: int) -> float:
        with self._count_compilations():
            return machine.measure_seconds(lambda: self._train(steps), self.device)

    def finish(self) -> dict[str, Any]:
        peak = machine.get_peak_memory(self.device)
        if self.device.type == "cpu" and peak and self.host_memory:
            # A peak that was reached before the training does not measure the training.
            peak = peak - self.host_memory if peak > self.host_memory else None
        results = {
            "peak_bytes": peak,
            "late_preparations": self.late_compilations,
            "loss_is_finite": bool(self.loss.isfinite()),
        }
        return results | (self._count_on_gpu() if self.device.type == "cuda" else {})

    def _train(self, steps: int) -> None:
        self.loss = self.trainer.run_epoch(list(islice(self.batches, steps)))

    def _count_on_gpu(self) -> dict[str, float]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            self._train(COUNTED_STEPS)
            torch.cuda.set_sync_debug_mode("default")
        synchronisations = sum("called a synchronizing" in str(w.message) for w in caught)
        kernels = machine.profile_kernels(lambda: self._train(COUNTED_STEPS), self.device)
        return {
            "launches": len(kernels) / COUNTED_STEPS,
            "synchronisations": synchronisations / COUNTED_STEPS,
            "device_seconds_per_step": sum(seconds for _, seconds in kernels) / COUNTED_STEPS,
        }

    @contextmanager
    def _count_compilations(self) -> Iterator[None]:
        """Counts what torch.compile and Triton compile, and the CUDA graphs that are captured."""
        graphs = counters["stats"]["unique_graphs"]
        spies = []
        with ExitStack() as stack:
            if self.device.type == "cuda":
                capture = torch.cuda.CUDAGraph.capture_begin
                spy = mock.patch.object(
                    torch.cuda.CUDAGraph, "capture_begin", autospec=True, side_effect=capture
                )
                spies.append(stack.enter_context(spy))
            if self.backend == "triton":
                from triton import knobs

                spies.append(mock.Mock(return_value=None))
                stack.enter_context(knobs.runtime.scope())
                knobs.runtime.jit_post_compile_hook = spies[-1]
            yield
        compiled = counters["stats"]["unique_graphs"] - graphs
        self.late_compilations += compiled + sum(spy.call_count for spy in spies)
