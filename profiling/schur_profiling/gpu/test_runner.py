"""The GPU check's test task, and the pytest plugin that its workers load."""

import os
from collections import Counter
from collections.abc import Generator, Sequence
from typing import Any

import pytest
import torch

from schur_profiling.harness.scheduler import Channel

_TRACEBACK_CHARACTERS = 3000
_REPORT_INTERVAL = 50


def run_tests(paths: Sequence[str], worker_count: int, channel: Channel) -> None:
    reporter = _Reporter(channel)
    options = ["-q", "--tb=short", "-p", __name__, "-p", "no:cacheprovider"]
    options += ["-n", str(worker_count), "--dist=worksteal", "--continue-on-collection-errors"]
    status = pytest.main([*options, *paths], [reporter])
    channel.report(counts=dict(reporter.counts), passed=status == 0, exit_status=int(status))


class _Reporter:
    """Reports each failure at once, so that it survives a timeout."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.counts: Counter[str] = Counter()
        self._failures: dict[str, dict[str, str]] = {}

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.nodeid in self._failures or (report.passed and report.when != "call"):
            return
        self.counts[report.outcome] += 1
        if report.failed:
            text, crash = report.longreprtext, getattr(report.longrepr, "reprcrash", None)
            message = crash.message if crash else text.strip().rpartition("\n")[2]
            self._failures[report.nodeid] = {
                "message": message[:_TRACEBACK_CHARACTERS],
                "traceback": text[-_TRACEBACK_CHARACTERS:],
            }
            self._channel.report(counts=dict(self.counts), failures=self._failures, passed=False)
        elif self.counts.total() % _REPORT_INTERVAL == 0:
            self._channel.report(counts=dict(self.counts))

    def pytest_collectreport(self, report: Any) -> None:
        self.pytest_runtest_logreport(report)


def _skip_without_rdkit(report: Any) -> Any:
    """CUDA images often lack RDKit, which only builds the inputs of some tests."""
    if report.failed and "No module named 'rdkit'" in report.longreprtext:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, "needs rdkit")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, Any, Any]:
    return _skip_without_rdkit((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, Any, Any]:
    return _skip_without_rdkit((yield))


def pytest_runtest_logfinish() -> None:
    """A CUDA fault would fail every later test of this worker. Exiting makes xdist replace it."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
