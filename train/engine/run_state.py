"""A run's progress: its history, its best model, its checkpoints and its logs."""

import copy
import math
import signal
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict

import torch
from torch import Tensor

from schur_triton import save_model
from train.artifacts import checkpoint
from train.artifacts.plots import draw_curves
from train.artifacts.run_directory import CHECKPOINT, CURVES, MODEL, TASK, Epoch, RunDirectory
from train.artifacts.table_report import write_skipped
from train.artifacts.task_file import RunTask
from train.artifacts.tensorboard import open_tensorboard
from train.config.settings import Settings
from train.data import Dataset
from train.distributed.checkpoint_trigger import CheckpointTrigger
from train.engine.trainer import Trainer
from train.errors import Stopped, UserError
from train.formatting import format_metric
from train.progress import create_progress_bar, log_message
from train.signals import handle_signals

# On a GPU, writing the model can take longer than an epoch.
_SECONDS_BETWEEN_MODELS = 5


class RunState:
    """The finished epochs, the model of the best one, and the trainer's position in the next."""

    def __init__(
        self, trainer: Trainer, dataset: Dataset, settings: Settings, directory: RunDirectory
    ) -> None:
        self.trainer, self.dataset, self.settings = trainer, dataset, settings
        self.directory, self._context = directory, trainer.runtime.distributed
        self._is_main = self._context.is_main_process
        self.epochs: list[Epoch] = []
        self.best_epoch, self.best_model = 0, copy.deepcopy(trainer.model)
        self._checksum = _compute_checksum(dataset)
        self._best_tensors = checkpoint.prefix_keys("best", self.best_model.state_dict())
        # `_foreach_copy_` takes a launch for each tensor unless all have one dtype.
        self._copies: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for name, source in trainer.model.state_dict().items():
            destinations, sources = self._copies.setdefault(source.dtype, ([], []))
            destinations.append(self._best_tensors[f"best.{name}"])
            sources.append(source)
        self._written_epoch, self._written_at = 0, -math.inf

    @property
    def best_val(self) -> float:
        return self.epochs[self.best_epoch - 1]["val"]

    def restore(self) -> None:
        """Resets the trainer and the directory to the checkpoint, or without one to the start."""
        if saved := self._context.run_on_main_process(self._read_checkpoint):
            self.trainer.load_checkpoint(saved)
            checkpoint.copy_tensors_(self._best_tensors, saved.tensors)
            self.epochs, self.best_epoch = saved.values["epochs"], saved.values["best_epoch"]
        self._context.run_on_main_process(lambda: self.directory.restore_history(self.epochs))
        self._write_model()

    def write_task(self, task: RunTask, trained_rows: dict[str, list[int]]) -> None:
        """Writes task.json, and the list of the table's skipped rows."""
        if self._is_main:
            self.directory.write_json(TASK, asdict(task) | {"trained_rows": trained_rows})
            write_skipped(self.directory.path, self.dataset)

    @contextmanager
    def track_progress(self) -> Iterator[Callable[[], None]]:
        """Yields the callback for each step, which saves a checkpoint whenever one is due.

        In the block, SIGINT and SIGTERM are deferred to a checkpoint. Its end saves one too.
        """
        settings, trainer = self.settings, self.trainer
        trigger = CheckpointTrigger(settings.checkpoint_seconds, self._context)
        total, initial = trainer.steps * settings.epochs, trainer.optimizer.steps_done
        log_path = self.directory.path if settings.tensorboard and self._is_main else None

        def after_step() -> None:
            bar.update()
            if trigger.is_due():
                self._save_checkpoint(trigger)

        with (
            handle_signals(trigger.record_signal, signal.SIGINT, signal.SIGTERM),
            create_progress_bar(None, "training", "step", total=total, initial=initial) as bar,
            open_tensorboard(log_path, self.epochs) as self._log_to_tensorboard,
        ):
            if initial:
                log_message(f"Resumed after step {initial:,} of {total:,}")
            yield after_step
            trigger.synchronize_trigger()
            self._save_checkpoint(trigger)

    def record_epoch(self, **metrics: float) -> None:
        """Logs a row of metrics.jsonl, and copies the model if its `val` is the best so far."""
        self.epochs.append(row := {"epoch": len(self.epochs) + 1} | metrics)
        sign = -1 if self.dataset.higher_is_better else 1
        if not self.best_epoch or sign * row["val"] < sign * self.best_val:
            self.best_epoch = len(self.epochs)
            for destinations, sources in self._copies.values():
                torch._foreach_copy_(destinations, sources)
        if self._is_main:
            self.directory.log_epoch(row)
        if time.monotonic() > self._written_at + _SECONDS_BETWEEN_MODELS:
            self._write_model()
        self._log_to_tensorboard(row)
        scores = f"loss {format_metric(row['train_loss'])}, validation {format_metric(row['val'])}"
        log_message(f"epoch {row['epoch']}: {scores}, {row['train_seconds']:.2f} s")

    def check_finite(self, values: Tensor, description: str) -> None:
        """Saves the best model and raises `UserError`, unless all `values` are finite."""
        if not values.isfinite().all():
            self._write_model()
            path = self.directory.path / MODEL
            hint = f" The best weights so far are in {path}." if self.best_epoch else ""
            raise UserError(f"{description} is not finite. Try a lower --lr.{hint}")

    def _write_model(self) -> None:
        if self._is_main and self._written_epoch != self.best_epoch:
            with self._report_write_errors():
                save_model(self.best_model, self.directory.path / MODEL)
            self._written_epoch, self._written_at = self.best_epoch, time.monotonic()

    def _save_checkpoint(self, trigger: CheckpointTrigger) -> None:
        self.check_finite(self.trainer.reduce_loss(), f"The loss of epoch {len(self.epochs) + 1}")
        state = self.trainer.get_checkpoint()
        state.tensors.update(self._best_tensors)
        state.values.update(epochs=self.epochs, best_epoch=self.best_epoch, checksum=self._checksum)

        def write_files() -> None:
            with self._report_write_errors():
                checkpoint.write_checkpoint(self.directory.path / CHECKPOINT, state)
            self._write_model()

        self._context.run_on_main_process(write_files)
        if trigger.signal:
            raise Stopped(trigger.signal, self.directory.root)
        if self.settings.plots and self._is_main and self.epochs:
            draw_curves(self.directory.path / CURVES, self.epochs, self.best_epoch, self.dataset)
        trigger.reset_timer()

    def _read_checkpoint(self) -> checkpoint.Checkpoint | None:
        saved = checkpoint.read_checkpoint(self.directory.path / CHECKPOINT)
        if saved and saved.values["checksum"] != self._checksum:
            raise UserError(
                f"{self.directory.path} was started on other data, or other splits. Resume it on "
                f"those, or start another run with --init-from {self.directory.path}."
            )
        return saved

    @contextmanager
    def _report_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Cannot save in {self.directory.path}: {error.strerror or error}. Existing files "
                f"are intact. Fix the write error, then run with --resume {self.directory.root}."
            ) from error


def _compute_checksum(dataset: Dataset) -> int:
    checksum = 0
    for tensor in (*vars(dataset.graphs).values(), *dataset.splits.values()):
        checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return checksum
