"""The GPU check's tasks, most important first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from schur_profiling.cases.op_cases import Point
from schur_profiling.gpu import tasks as gpu_tasks
from schur_profiling.gpu.test_runner import run_tests
from schur_profiling.harness.choices import IMPLEMENTATIONS, OPS
from schur_profiling.harness.scheduler import Task
from train.config.settings import Precision, Settings, build_settings

PARTS = (
    "epochs",
    "tests",
    "compiled",
    "captured",
    "eager",
    "fused-op",
    "ops",
    "table-9",
    "train",
    "backends",
)
FUSED_OP = "gather-schur-scatter"
WARM_UP_TASK = "warm caches"

_PRESETS = {"paper": "schur", "default": "folded"}
_REHEARSAL = {"limit": 4, "width": 8, "depth": 1, "epochs": 4}


@dataclass
class Plan:
    """`epochs` maps each epoch time's label to its tasks' names and their fractions of a run."""

    root: Path | None
    parts: Sequence[str]
    precisions: Sequence[Precision]
    test_paths: Sequence[str]
    worker_count: int
    rehearse: bool
    tasks: list[Task] = field(default_factory=list)
    epochs: dict[str, dict[str, float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for part, task in self._list_tasks():
            if part in self.parts and all(task.name != other.name for other in self.tasks):
                # Each of Inductor's pools would otherwise start a process for every core.
                threads = "4" if part == "compiled" else "1"
                environment = {"TORCHINDUCTOR_COMPILE_THREADS": threads, "OMP_NUM_THREADS": "1"}
                self.tasks.append(replace(task, environment=environment))
        if "train" in self.parts:
            # With the user's environment, and last: it suspends the others until it ends.
            function = partial(gpu_tasks.time_training, self._build_options())
            after = [task.name for task in self.tasks]
            self.tasks.append(Task("train zinc", function, after=after, exclusive_timeout=180))

    def _list_tasks(self) -> Iterator[tuple[str, Task]]:
        for index, precision in enumerate(self.precisions):
            niceness = 8 * index
            for preset, name in _PRESETS.items():
                yield from self._list_epochs("epochs", "zinc", preset, name, precision, niceness)
            if index == 0:
                count = 1 if self.rehearse else self.worker_count
                yield "tests", Task("tests", partial(run_tests, self.test_paths, count), 6)
            for kind in ("compiled", "captured"):
                for preset, model in _PRESETS.items():
                    name = f"{kind}-{model}"
                    yield from self._list_epochs(kind, "zinc", preset, name, precision, niceness)
            yield "fused-op", self._build_op_task(FUSED_OP, precision, niceness + 3)
            if index == 0:
                for data in ("zinc", "nci1"):
                    for name in ("schur", "linmaps"):
                        yield from self._list_epochs("table-9", data, "paper", name, precision, 6)
        # Four epochs compile the kernels of both frozen and unfrozen norms.
        warm_up = partial(gpu_tasks.warm_caches, [*self._build_options(), "--epochs", "4"])
        yield "train", Task(WARM_UP_TASK, warm_up, 3)
        yield from self._list_epochs("eager", "zinc", "paper", "eager-schur", self.precisions[0], 8)
        for precision in self.precisions:
            yield from self._list_epochs("epochs", "zinc", "default", "folded", precision, 8, True)
            for op in OPS:
                if op != FUSED_OP:
                    yield "ops", self._build_op_task(op, precision, 12)
        options = self._build_options() + ["--limit", "512"] * (not self.rehearse)
        options += ["--epochs", "2", "--lr", "0.001", "--batch-size", "64"]
        for precision in dict.fromkeys([*self.precisions, "fp32"]):
            function = partial(gpu_tasks.compare_backends, options, precision)
            yield "backends", Task(f"backends {precision}", function, 12)

    def _list_epochs(
        self,
        part: str,
        data: str,
        preset: str,
        name: str,
        precision: Precision,
        niceness: int,
        force_adam: bool = False,
    ) -> Iterator[tuple[str, Task]]:
        """`Trainer` uses the preset's optimiser unless `force_adam`. The baselines use Adam."""
        implementation = replace(IMPLEMENTATIONS[name], precision=precision)
        settings = self._build_settings(data, preset=preset)
        if force_adam or implementation.kind != "ours":
            settings = replace(settings, optimizer="adam")
        label = f"{data} {preset} {precision} {name}" + "+muon" * (settings.optimizer == "muon")
        profile = part in ("epochs", "compiled") and not force_adam
        phases = implementation.split_phases(settings)
        for phase, fraction in phases:
            task_name = label + (" frozen" if phase.frozen else " unfrozen") * (len(phases) > 1)
            self.epochs.setdefault(label, {})[task_name] = fraction
            function = partial(gpu_tasks.time_epochs, settings, phase, profile)
            yield part, Task(task_name, function, niceness)

    def _build_op_task(self, op: str, precision: Precision, niceness: int) -> Task:
        # A batch of the paper preset holds about 700 rings.
        sizes = [(700, 128), (11_000, 128), (700, 32)] if op == FUSED_OP else [(700, 128)]
        points = [Point("rings", *size) for size in ([(2, 8)] if self.rehearse else sizes)]
        settings = self._build_settings("zinc", precision=precision)
        function = partial(gpu_tasks.time_op, settings, op, points, 0.1)
        return Task(f"op {op} {precision}", function, niceness)

    def _build_settings(self, data: str, **overrides: Any) -> Settings:
        overrides |= _REHEARSAL | {"device": "cpu"} if self.rehearse else {"device": "cuda"}
        if self.rehearse and data == "nci1":
            overrides["limit"] = 400  # NCI1 is sorted by label, and each split needs both classes.
        return build_settings(data, data=data, root=self.root, **overrides)

    def _build_options(self) -> list[str]:
        values: dict[str, Any] = _REHEARSAL | {"device": "cpu"} if self.rehearse else {}
        values = values | ({"root": self.root} if self.root else {})
        return ["zinc", *(f"--{name}={value}" for name, value in values.items())]
