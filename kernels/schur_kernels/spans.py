"""Named time spans for profilers. With no listener, a span does nothing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

Listener = Callable[[str], AbstractContextManager[Any]]

_listeners: list[Listener] = []


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Registers a listener for the spans inside the `with` block.

    Args:
        listener: takes a span's name and returns the context manager to enter for its duration,
            as `nvtx.annotate` does.
    """
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def span(name: str) -> AbstractContextManager[Any]:
    """Returns a context manager that reports the span `name` to all listeners."""
    return _notify_listeners(name) if _listeners else nullcontext()


@contextmanager
def _notify_listeners(name: str) -> Iterator[None]:
    with ExitStack() as stack:
        for listener in _listeners:
            stack.enter_context(listener(name))
        yield
