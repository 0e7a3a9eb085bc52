"""Runs tasks in parallel worker processes, and suspends all others while one measures time."""

import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

# Time for the GPU to finish the work that suspended processes have queued.
_DRAIN_SECONDS = 0.15
_POLL_SECONDS = 0.2
_LOG_TAIL_CHARACTERS = 4000
# After this fraction of the timeout, a task stops waiting for those in its `after`.
_LATEST_START = 0.8

OnUpdate = Callable[[str, dict[str, Any]], None]


class Channel:
    """A task's connection to the scheduler."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def report(self, **results: Any) -> None:
        self._connection.send(("report", results))

    @contextmanager
    def run_exclusively(self) -> Iterator[None]:
        """Every other task's processes are suspended inside the block."""
        self._connection.send(("acquire", None))
        self._connection.recv()
        try:
            yield
        finally:
            self._connection.send(("release", None))


@dataclass(frozen=True)
class Task:
    """`function` must be picklable. `after` names the tasks that should end before it starts."""

    name: str
    function: Callable[[Channel], None]
    niceness: int = 0
    after: Sequence[str] = ()
    environment: dict[str, str] = field(default_factory=dict)
    exclusive_timeout: float = 45


class _Worker:
    """A process group, so that signals reach the compile workers and test workers in it."""

    def __init__(self, task: Task, log_path: Path) -> None:
        self.task, self.log_path, self.start_time = task, log_path, time.monotonic()
        self.connection, child_connection = Pipe()
        descriptor = child_connection.fileno()
        with log_path.open("wb") as log, child_connection:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", "-m", __name__, str(descriptor)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[descriptor],
                process_group=0,
                env=os.environ | task.environment,
            )
        niceness = os.getpriority(os.PRIO_PROCESS, 0) + task.niceness
        os.setpriority(os.PRIO_PROCESS, self.process.pid, niceness)
        self.connection.send(task.function)

    def send_signal(self, signal_number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal_number)


class Scheduler:
    """Starts tasks in order. `on_update(name, results)` gets each report and each final status."""

    def __init__(self, worker_count: int, log_directory: Path, on_update: OnUpdate) -> None:
        self._worker_count, self._log_directory = worker_count, log_directory
        self._on_update = on_update
        self._workers: list[_Worker] = []

    def run_tasks(self, tasks: Sequence[Task], timeout: float) -> None:
        self._deadline = time.monotonic() + timeout
        latest_start, pending = time.monotonic() + _LATEST_START * timeout, list(tasks)
        try:
            while (pending or self._workers) and time.monotonic() < self._deadline:
                unfinished = {task.name for task in (*pending, *(w.task for w in self._workers))}
                is_late = time.monotonic() > latest_start
                ready = [task for task in pending if is_late or unfinished.isdisjoint(task.after)]
                for task in ready[: self._worker_count - len(self._workers)]:
                    pending.remove(task)
                    log_path = self._log_directory / f"{tasks.index(task)}.log"
                    self._workers.append(_Worker(task, log_path))
                readable = wait([worker.connection for worker in self._workers], _POLL_SECONDS)
                for worker in sorted(self._workers, key=lambda worker: worker.task.niceness):
                    if worker.connection in readable and self._receive(worker) == "acquire":
                        self._grant_exclusive_access(worker)
                        break
        finally:
            for worker in list(self._workers):
                self._stop_worker(worker, "timeout")

    def _receive(self, worker: _Worker) -> str:
        try:
            kind, payload = worker.connection.recv()
        except (EOFError, OSError):
            kind, payload = "exit", "The worker process exited without a result."
        if kind == "report":
            self._on_update(worker.task.name, payload)
        elif kind == "exit":
            self._stop_worker(worker, "failed" if payload else "done", payload)
        return kind

    def _grant_exclusive_access(self, owner: _Worker) -> None:
        others = [worker for worker in self._workers if worker is not owner]
        deadline = min(self._deadline, time.monotonic() + owner.task.exclusive_timeout)
        try:
            for worker in others:
                worker.send_signal(signal.SIGSTOP)
            time.sleep(_DRAIN_SECONDS)
            with suppress(OSError):  # `_receive` reports a worker that has exited.
                owner.connection.send(None)
            while owner.connection.poll(max(deadline - time.monotonic(), 0)):
                if self._receive(owner) in ("release", "exit"):
                    return
            self._stop_worker(owner, "timeout")
        finally:
            for worker in others:
                worker.send_signal(signal.SIGCONT)

    def _stop_worker(self, worker: _Worker, status: str, error: str | None = None) -> None:
        self._workers.remove(worker)
        worker.send_signal(signal.SIGKILL)
        worker.connection.close()
        with suppress(subprocess.TimeoutExpired):  # Freeing a CUDA context can take seconds.
            worker.process.wait(_POLL_SECONDS)
        results = {"status": status, "task_seconds": round(time.monotonic() - worker.start_time)}
        if status != "done":
            log = worker.log_path.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:]
            results |= {"error": error, "log": log}
        self._on_update(worker.task.name, results)


def _run_worker(connection: Connection) -> None:
    error = None
    try:
        connection.recv()(Channel(connection))
    except Exception:
        error = traceback.format_exc()
    connection.send(("exit", error))


if __name__ == "__main__":
    _run_worker(Connection(int(sys.argv[1])))
