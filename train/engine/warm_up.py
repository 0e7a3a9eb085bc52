"""Compilation and verification of the Triton kernels, before the first step."""

import time
from collections.abc import Sequence

import torch

from train.engine.backend_check import check_auxiliary_kernels
from train.engine.trainer import Trainer
from train.inference.predictor import Predictor
from train.progress import create_progress_bar, log_message


def warm_up_kernels(trainer: Trainer, predictors: Sequence[Predictor]) -> None:
    """Compiles every kernel of the run in parallel, then checks them against the torch backend."""
    from schur_kernels.compilation import compile_kernels
    from schur_kernels.triton_backend.runtime.tables import write_table

    device = trainer.optimizer.weights.device

    def launch_kernels() -> None:
        trainer.launch_kernels()
        for predictor in predictors:
            predictor.launch_kernels()
        write_table([0], device)  # A step launches it only during a capture.

    def show_progress(completed: int, total: int) -> None:
        bar.total = total
        bar.update(completed - bar.n)

    log_message("Compiling the Triton kernels, or loading them from the cache")
    start_time = time.perf_counter()
    with create_progress_bar(None, "compiling", "kernel") as bar:
        kernel_count = compile_kernels(launch_kernels, show_progress)
    check_start = time.perf_counter()
    check_auxiliary_kernels(device, trainer.optimizer.muon.fused_shape)
    try:
        trainer.check_backend()
        outcome = f"checked against the torch backend in {time.perf_counter() - check_start:.1f} s"
    except torch.OutOfMemoryError:
        # The float64 reference takes several times the memory of a training step.
        outcome = "not checked, since the torch backend ran out of memory"
    log_message(f"{kernel_count} kernels ready in {check_start - start_time:.1f} s; {outcome}")
