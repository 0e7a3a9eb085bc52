import os
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from schur_profiling.harness.scheduler import Scheduler, Task


def wait_until(condition):
    while not condition():
        time.sleep(0.01)


def run_concurrently(directory, channel):
    (directory / "pid.tmp").write_text(str(os.getpid()))
    (directory / "pid.tmp").rename(directory / "pid")
    wait_until((directory / "released").exists)


def observe_suspension(directory, channel):
    wait_until((directory / "pid").exists)
    other = psutil.Process(int((directory / "pid").read_text()))
    with channel.run_exclusively():
        wait_until(lambda: other.status() == psutil.STATUS_STOPPED)
    (directory / "released").touch()


def raise_exclusively(channel):
    channel.report(partial_result=1)
    with channel.run_exclusively():
        raise ValueError("expected message")


def exit_exclusively(channel):
    with channel.run_exclusively():
        os._exit(3)


def hang_exclusively(channel):
    with channel.run_exclusively():
        time.sleep(600)


@pytest.fixture
def run_tasks(tmp_path, monkeypatch):
    """Runs the tasks, and returns their merged results by name."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)

    def run_tasks(tasks, timeout=300):
        results = {task.name: {} for task in tasks}
        scheduler = Scheduler(4, tmp_path, lambda name, update: results[name].update(update))
        scheduler.run_tasks(tasks, timeout)
        return results

    return run_tasks


def test_other_tasks_are_suspended_and_resumed(run_tasks, tmp_path):
    functions = run_concurrently, observe_suspension
    results = run_tasks([Task(f.__name__, partial(f, tmp_path)) for f in functions])
    assert [result["status"] for result in results.values()] == ["done", "done"]


def test_task_failures_are_isolated(run_tasks):
    results = run_tasks(
        [
            Task("exit", exit_exclusively),
            Task("hang", hang_exclusively, exclusive_timeout=0.2),
            Task("raise", raise_exclusively, after=["exit", "hang"]),
        ]
    )
    assert [result["status"] for result in results.values()] == ["failed", "timeout", "failed"]
    assert "ValueError: expected message" in results["raise"]["error"]
    assert results["raise"]["partial_result"] == 1


def test_the_timeout_stops_running_tasks(run_tasks):
    assert run_tasks([Task("hang", hang_exclusively)], timeout=0.3)["hang"]["status"] == "timeout"
