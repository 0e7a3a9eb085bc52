"""The GPU check's record, which is rewritten and printed as each result arrives."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from schur_profiling.gpu.plan import WARM_UP_TASK, Plan
from schur_triton.io.atomic_files import write_atomically

FORMAT_VERSION = 2
_PRINTED_KERNELS, _PRINTED_FAILURES = 10, 12


class Record:
    def __init__(self, path: Path, header: dict[str, Any], plan: Plan) -> None:
        self._path, self._header, self._plan = path, header, plan
        self._start_time = time.monotonic()
        self._printed: set[str] = set()
        self.tasks: dict[str, dict[str, Any]] = {t.name: {"status": "pending"} for t in plan.tasks}
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    @property
    def passed(self) -> bool:
        return all(t["status"] == "done" and t.get("passed", True) for t in self.tasks.values())

    def update_task(self, name: str, results: dict[str, Any]) -> None:
        self.tasks[name] |= results
        if "wall_seconds" in results:  # Near the timeout, the run does not wait for its warm-up.
            self.tasks[name]["warm_caches"] = self.tasks[WARM_UP_TASK]["status"] == "done"
        self._write()
        for line in (*_format_task(name, self.tasks[name]), *self._format_ratios()):
            if line not in self._printed:
                self._printed.add(line)
                print(f"{time.monotonic() - self._start_time:3.0f}s {line}", flush=True)

    def print_summary(self) -> None:
        lines = [f"{label}: {seconds:.4f} s" for label, seconds in self._average_epochs().items()]
        lines += self._format_ratios()
        if tests := self.tasks.get("tests"):
            lines.append(f"tests {tests['status']}: {tests.get('counts', {})}")
        for status in ("failed", "timeout", "pending"):
            if names := [name for name, task in self.tasks.items() if task["status"] == status]:
                lines.append(f"{status}: {', '.join(names)}")
        verdict = "Passed" if self.passed else "FAILED or incomplete"
        print("", *lines, f"{verdict}. The record is {self._path}.", sep="\n", flush=True)

    def _average_epochs(self) -> dict[str, float]:
        """Returns the seconds of a mean epoch, for each label whose phases are all measured."""
        return {
            label: sum(self.tasks[n]["epoch_seconds"]["median"] * w for n, w in fractions.items())
            for label, fractions in self._plan.epochs.items()
            if all("epoch_seconds" in self.tasks.get(name, ()) for name in fractions)
        }

    def _compute_ratios(self) -> dict[str, float]:
        epochs, ratios = self._average_epochs(), {}
        for label, seconds in epochs.items():
            prefix, name = label.rsplit(" ", 1)
            model = name.partition("-")[2]
            for other in ["linmaps"] if name == "schur" else [model, f"{model}+muon"]:
                if f"{prefix} {other}" in epochs:
                    ratios[f"{label} / {other}"] = seconds / epochs[f"{prefix} {other}"]
        return ratios

    def _format_ratios(self) -> list[str]:
        return [f"{label}: {ratio:.3f}" for label, ratio in self._compute_ratios().items()]

    def _write(self) -> None:
        content = {"format_version": FORMAT_VERSION} | self._header
        content |= {
            "passed": self.passed,
            "seconds": round(time.monotonic() - self._start_time),
            "epoch_seconds": self._average_epochs(),
            "ratios": self._compute_ratios(),
            "tasks": self.tasks,
        }
        write_atomically(self._path, (json.dumps(content, indent=1) + "\n").encode())


def _get_exception_text(traceback: str) -> str:
    """Returns, on one line, what follows the last stack frame."""
    lines = traceback.rpartition('\n  File "')[2].splitlines()
    return " ".join(line for line in lines[1:] or lines if not line.startswith(" "))


def _format_task(name: str, task: dict[str, Any]) -> Iterator[str]:
    if "epoch_seconds" in task:
        yield f"{name}: {task['epoch_seconds']['median']:.4f} s/epoch, loss {task['loss']:.3g}"
    if kernels := task.get("kernels"):
        rows = [{key: sum(kernel[key] for kernel in kernels) for key in ("seconds", "launches")}]
        rows += [] if "compiled" in name else kernels[:_PRINTED_KERNELS]
        yield f"{name}, device time per step:" + "".join(
            f"\n  {1e6 * row['seconds']:6.0f} us {row['launches']:5.0f}x "
            + str(row.get("name", "all"))[:36]
            for row in rows
        )
    for label, clocks in task.get("cases", {}).items():
        for clock, seconds in clocks.items():
            times = ", ".join(f"{side} {1e6 * value:.0f}" for side, value in seconds.items())
            best = min(value for side, value in seconds.items() if side != "ours")
            yield f"{name} {label}, {clock} us: {times}; {best / seconds['ours']:.2f}x"
    for test, failure in list(task.get("failures", {}).items())[:_PRINTED_FAILURES]:
        yield f"FAILED {test}: {' '.join(failure['message'].split())[:150]}"
    if "exit_status" in task:
        yield f"{name}: {task['counts']}, exit status {task['exit_status']}"
    if "wall_seconds" in task:
        yield (
            f"{name}: {task['wall_seconds']:.1f} s for {task['epoch_count']} epochs, "
            f"{task['step_seconds']:.1f} s in steps, test {task['test']:.4f}, "
            f"{'warm' if task['warm_caches'] else 'NOT warm'} caches"
        )
    if "losses" in task:
        last = ", ".join(f"{side} {losses[-1]:.4f}" for side, losses in task["losses"].items())
        yield f"{name}: {'passed' if task['passed'] else 'FAILED'}; {last}"
    if task["status"] == "failed":
        yield f"FAILED {name}: {_get_exception_text(task['error'])[:250]}"
