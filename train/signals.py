"""Temporary signal handlers."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def handle_signals(handler: Callable[..., object], *signal_numbers: int) -> Iterator[None]:
    """Installs `handler` for the block. Python allows that in the main thread only."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signum in signal_numbers:
                stack.callback(signal.signal, signum, signal.signal(signum, handler))
        yield
