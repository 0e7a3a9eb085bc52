"""The experiments in `experiments.toml`, as rows of the trainer's settings. It imports no torch."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train.config.settings_file import validate_settings

BUDGETS = ("reduced", "full")

_FILE = Path(__file__).with_name("experiments.toml")


@dataclass(frozen=True)
class Row:
    """`paper` is the paper's mean and deviation, or as many of the two as it gives."""

    label: str
    settings: dict[str, Any]
    paper: tuple[float, ...]


@dataclass(frozen=True)
class Experiment:
    """`split` names the split that the paper reports: "test" or "val".

    With `curves`, the plot shows the validation metric against training time.
    """

    title: str
    split: str
    rows: list[Row]
    curves: bool


def read_titles() -> dict[str, str]:
    return {name: entry["title"] for name, entry in _read_definitions()["experiments"].items()}


def read_experiment(name: str, budget: str) -> Experiment:
    """A row's settings override its experiment's, which override the budget's."""
    content = _read_definitions()
    entry, rows = content["experiments"][name], []
    for row in entry["rows"]:
        local = entry.get("settings", {}) | entry.get(budget, {}) | row["settings"]
        by_data = content["budgets"][budget]
        shared: dict[str, Any] = {}
        if entry.get("budgeted", True):
            for group in (
                "all",
                "tu" if local["data"] in content["tu_sets"] else "",
                local["data"],
            ):
                shared |= by_data.get(group, {})
        settings = validate_settings(shared | local, f"{_FILE.name}, {name}")
        rows.append(Row(row["label"], settings, tuple(row.get("paper", ()))))
    return Experiment(entry["title"], entry.get("split", "test"), rows, entry.get("curves", False))


def _read_definitions() -> dict[str, Any]:
    return tomllib.loads(_FILE.read_text("utf-8"))
