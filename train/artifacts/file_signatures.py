"""Tests of whether the trainer wrote a file. Its name alone does not show that."""

import json
from contextlib import suppress
from pathlib import Path

from schur_triton.io.tensor_file import CorruptFileError, read_header
from train.config.settings_file import HEADER


def is_run_settings(path: Path) -> bool:
    return _read_first_line(path).strip() == HEADER.strip()


def is_run_metrics(path: Path) -> bool:
    """The file is empty until the first epoch ends."""
    line = _read_first_line(path)
    return not line or _has_keys(line, "epoch", "train_loss", "val", "train_seconds")


def is_run_result(path: Path) -> bool:
    return _has_keys(path.read_bytes(), "format_version", "metric")


def has_tensor_header(metadata_key: str, path: Path) -> bool:
    with suppress(CorruptFileError):
        return bool(read_header(path, metadata_key))
    return False


def _read_first_line(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.readline(10_000)


def _has_keys(text: str | bytes, *keys: str) -> bool:
    with suppress(ValueError):
        content = json.loads(text)
        return isinstance(content, dict) and all(key in content for key in keys)
    return False
