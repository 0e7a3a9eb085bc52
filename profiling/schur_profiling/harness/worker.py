"""An object in a new process, which shares no allocator, cache or peak memory with others.

Unlike a `ProcessPoolExecutor`'s, the process reports its exit status and exits with its parent.
"""

import multiprocessing
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from train.errors import UserError

Call = Callable[..., Any]

_EXIT_TIMEOUT = 20


@contextmanager
def start_worker(name: str, factory: type) -> Iterator[Call]:
    """Yields `call(method, *arguments)` for a new `factory()`. The process ends with the block."""
    context = multiprocessing.get_context("spawn")
    connection, child_connection = context.Pipe()
    process = context.Process(target=_serve_calls, args=(factory, child_connection))
    process.start()
    child_connection.close()

    def call(method: str, *arguments: Any) -> Any:
        try:
            connection.send((method, arguments))
            result, error = connection.recv()
        except (EOFError, OSError):
            process.join()
            raise UserError(
                f"The process of {name} ended with status {process.exitcode}. If memory ran out, "
                "name fewer --contenders."
            ) from None
        if error is not None:
            raise error
        return result

    try:
        yield call
        connection.close()
        process.join(_EXIT_TIMEOUT)  # A normal exit lets torch.compile's workers clean up.
    finally:
        connection.close()
        process.terminate()
        process.join()


def _serve_calls(factory: type, connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    instance = factory()
    reply: tuple[Any, Exception | None]
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = connection.recv()
            try:
                reply = getattr(instance, method)(*arguments), None
            except (UserError, MemoryError) as error:
                reply = None, error
            except Exception:  # As text, since not every exception survives pickling.
                reply = None, RuntimeError(traceback.format_exc())
            connection.send(reply)
