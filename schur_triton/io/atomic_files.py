"""Atomic writes: after a crash, a path holds either the old file or the complete new one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which replaces `path` on success."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as directory:
        temporary_path = Path(directory) / path.name
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
