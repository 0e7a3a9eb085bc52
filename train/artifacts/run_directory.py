"""The output directory of a run: its file names, its lock, and checks before writing."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from schur_triton.io.atomic_files import write_atomically
from schur_triton.models import serialization
from train.artifacts import checkpoint, file_signatures
from train.config.settings import Settings
from train.config.settings_file import FORMAT_VERSION, SETTINGS, format_settings
from train.distributed.context import DistributedContext
from train.errors import UserError

METRICS, RESULT, MODEL = "metrics.jsonl", "result.json", "model.safetensors"
CHECKPOINT, SUMMARY, EVENTS = "checkpoint.safetensors", "summary.json", "tensorboard"
CURVES, TEST_PLOT = "curves.png", "test.png"
TASK, SKIPPED, TEST_PREDICTIONS = "task.json", "skipped.csv", "test_predictions.csv"

_SIGNATURES: dict[str, Callable[[Path], bool]] = {
    CHECKPOINT: partial(file_signatures.has_tensor_header, checkpoint.METADATA_KEY),
    RESULT: file_signatures.is_run_result,
    MODEL: partial(file_signatures.has_tensor_header, serialization.METADATA_KEY),
    METRICS: file_signatures.is_run_metrics,
    SETTINGS: file_signatures.is_run_settings,
}
# In the order of deletion: the files that identify a run are last.
_OUTPUT_NAMES = (CURVES, TEST_PLOT, TASK, SKIPPED, TEST_PREDICTIONS, SUMMARY, *_SIGNATURES)
_LOCK = ".lock"
_SUBRUN_PATTERNS = ("seed-[0-9]*/", "fold-[0-9]*/", "paper-fold-[0-9]*/")

Epoch = dict[str, float]


class RunDirectory:
    """The directory `out`, or a new one in `runs/`. Nothing is written before `acquire_lock`."""

    path: Path

    def __init__(self, out: Path | None, overwrite: bool = False, resume: bool = False) -> None:
        if resume and (out is None or overwrite):
            raise UserError("--resume needs a run directory, and conflicts with --overwrite.")
        self._out, self._overwrite, self._resume = out, overwrite, resume
        self._parent: RunDirectory | None = None
        self._reject_existing_run()

    @contextmanager
    def acquire_lock(self, data: str, settings: Settings, ranks: DistributedContext) -> Iterator:
        """Creates and locks the directory for the block. `data` names a default one."""
        self._settings = settings
        with ExitStack() as stack:
            self.path = ranks.run_on_main_process(lambda: self._create_path(data, settings, stack))
            yield

    def get_subrun_directory(self, name: str) -> "RunDirectory":
        """Returns the directory of one seed or fold, which resumes if it has a checkpoint."""
        subrun = RunDirectory(None)
        subrun._out, subrun._resume, subrun._parent = self.path / name, True, self
        return subrun

    @property
    def root(self) -> Path:
        """The directory to pass to `--resume`."""
        return (self._parent or self).path

    @property
    def checkpoint_directory(self) -> Path | None:
        """The directory that the run resumes from, if any. Unlike `path`, it needs no lock."""
        has_checkpoint = self._out is not None and (self._out / CHECKPOINT).exists()
        return self._out if self._resume and has_checkpoint else None

    def log_epoch(self, epoch: Epoch) -> None:
        (self.path / RESULT).unlink(missing_ok=True)  # It is stale if a finished run resumes.
        with (self.path / METRICS).open("a", encoding="utf-8") as file:
            file.write(_format_json_lines([epoch]))

    def restore_history(self, epochs: Iterable[Epoch]) -> None:
        """Rewrites the settings and the metrics. Call it once the checkpoint is validated."""
        for directory in filter(None, (self._parent, self)):
            directory._write_settings(directory.path)
        write_atomically(self.path / METRICS, _format_json_lines(epochs).encode())

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION} | content, indent=2, default=str)
        write_atomically(self.path / name, f"{text}\n".encode())

    def _create_path(self, data: str, settings: Settings, stack: ExitStack) -> Path:
        # Microseconds, since one process may start two runs in a second.
        path = self._out or Path("runs", f"{data}-{datetime.now():%Y%m%d-%H%M%S-%f}-{os.getpid()}")
        if self._overwrite and settings.init_from:
            source = settings.init_from.resolve()
            if source.is_relative_to(path.resolve()):
                raise UserError(f"--overwrite would delete --init-from {source}. Change --out.")
        path.mkdir(parents=True, exist_ok=self._out is not None)
        try:
            stack.enter_context(FileLock(path / _LOCK, blocking=False))
        except Timeout:
            raise UserError(f"Another process is training in {path}.") from None
        # Subdirectories named like seeds or folds are independent runs, unless this one made them.
        had_subruns = (path / SETTINGS).exists() and not (path / METRICS).exists()
        patterns = _SUBRUN_PATTERNS if had_subruns or settings.seeds or settings.folds else ()
        subruns = sorted(subrun for pattern in patterns for subrun in path.glob(pattern))
        input_file = Path(settings.data or "")
        for output in (parent / name for parent in (path, *subruns) for name in _OUTPUT_NAMES):
            if input_file.is_file() and output.exists() and output.samefile(input_file):
                raise UserError(f"The run would replace its input {output}. Choose another --out.")
        for directory in (path, *(path / name for name in list_subrun_names(settings))):
            _reject_foreign_files(directory)
        if self._overwrite:
            _delete_run(path, filter(_contains_run, subruns))
        elif not self._resume:
            self._reject_existing_run()
        if not had_subruns and (existing := [*filter(_contains_run, subruns)]):
            raise UserError(f"{existing[0]} holds a run. Choose another --out, or add --overwrite.")
        for temporary_directory in path.glob(".partial-*"):
            shutil.rmtree(temporary_directory)
        if not (path / SETTINGS).exists():
            self._write_settings(path)
        return path

    def _write_settings(self, path: Path) -> None:
        # No settings file can repeat a single fold.
        if not (self._parent and self._settings.folds):
            write_atomically(path / SETTINGS, format_settings(self._settings).encode())

    def _reject_existing_run(self) -> None:
        if (out := self._out) is None:
            return
        if out.exists() and not out.is_dir():
            raise UserError(f"--out {out} is a file, not a directory.")
        _reject_foreign_files(out)
        has_run = _contains_run(out)
        if has_run and self._resume and not (out / SETTINGS).exists():
            raise UserError(
                f"{out} has no {SETTINGS}, so it cannot be resumed. It is one fold of a run, or of "
                f"format 1. To start from its weights, use --init-from {out}."
            )
        if has_run and not (self._overwrite or self._resume):
            raise UserError(
                f"{out} holds a run. Choose another --out, or add --resume or --overwrite."
            )


def _format_json_lines(epochs: Iterable[Epoch]) -> str:
    return "".join(json.dumps(epoch) + "\n" for epoch in epochs)


def list_subrun_names(settings: Settings) -> list[str]:
    """Returns the subdirectories that `--seeds` or `--folds` trains in, in that order."""
    prefixes = ["paper-fold"] if settings.paper_folds_only else ["paper-fold", "fold"]
    folds = [f"{prefix}-{k}" for prefix in prefixes for k in range(1, settings.folds + 1)]
    return folds or [f"seed-{seed}" for seed in settings.seeds]


def _contains_run(directory: Path) -> bool:
    files = ((directory / name, matches) for name, matches in _SIGNATURES.items())
    return any(path.is_file() and matches(path) for path, matches in files)


def _reject_foreign_files(directory: Path) -> None:
    existing = [path for name in _OUTPUT_NAMES if (path := directory / name).exists()]
    if existing and not _contains_run(directory):
        raise UserError(
            f"The run would replace {existing[0]}, which is not part of a run. Choose another "
            "--out, or move that file."
        )


def _delete_run(path: Path, subruns: Iterable[Path] = ()) -> None:
    """Deletes only the files that runs write."""
    for events in path.glob(f"{EVENTS}/events.out.tfevents.*"):
        events.unlink()
    for subrun in subruns:
        _delete_run(subrun)
        (subrun / _LOCK).unlink(missing_ok=True)
        with suppress(OSError):  # It contains other files.
            subrun.rmdir()
    for name in _OUTPUT_NAMES:
        (path / name).unlink(missing_ok=True)
