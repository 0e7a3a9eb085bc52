"""The errors that the command line prints without a traceback."""

import shlex
from argparse import ArgumentTypeError
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class UserError(Exception):
    """An invalid input, option or run directory. The message gives the cause and the fix."""


class Stopped(KeyboardInterrupt):
    """A signal has ended a run, after it saved a checkpoint."""

    def __init__(self, signal: int, run_directory: Path) -> None:
        resume = shlex.join(["--resume", str(run_directory)])
        super().__init__(f"Stopped, with everything saved. Resume with: python -m train {resume}")
        self.signal = signal


@contextmanager
def raise_user_error(prefix: str = "") -> Iterator[None]:
    """Re-raises the block's error for an invalid value as `UserError`, with `prefix` before it."""
    try:
        yield
    except (ValueError, ArgumentTypeError) as error:
        raise UserError(f"{prefix}{error}.") from error
