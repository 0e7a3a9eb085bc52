"""A command's results: Markdown tables, a JSON record and a plot."""

import io
import json
import math
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tabulate import tabulate

from schur_triton.io.atomic_files import write_atomically
from train.errors import UserError

FORMAT_VERSION = 1
BLUE, GRAY, ORANGE = "#0072b2", "#999999", "#e69f00"

Row = dict[str, Any]


class Report:
    """A JSON `record`, Markdown paragraphs, an optional plot, and other `files` by suffix."""

    def __init__(self, record: Row, title: str = "") -> None:
        machine = _format_machine(record["machine"]) if "machine" in record else ""
        self.record, self.paragraphs = record, [f"{title}\n{machine}".strip()]
        self.plot: Figure | None = None
        self.files: dict[str, bytes] = {}

    def add_table(self, rows: Sequence[dict[str, str]], label_count: int = 1) -> None:
        """Omits empty columns, and left-aligns the first `label_count`. No rows add no table."""
        if rows:
            columns = {key: cells for key in rows[0] if any(cells := [row[key] for row in rows])}
            align = ["left" if index < label_count else "right" for index in range(len(columns))]
            table = tabulate(columns, "keys", "pipe", disable_numparse=True, colalign=align)
            self.paragraphs.append(table)

    def add_notes(self, notes: Iterable[str]) -> None:
        """Adds a list of the distinct `notes`."""
        self.paragraphs.append("\n".join(f"- {note}" for note in dict.fromkeys(notes)))

    def add_plot(self, width: float, height: float, has_heading: bool = True) -> Figure:
        self.plot = Figure((width, height), layout="constrained")
        if has_heading:
            self.plot.suptitle(self.paragraphs[0], fontsize=10)
        return self.plot


class ReportWriter:
    """Writes `out/<command>.*`. The constructor validates `out`, before the benchmark runs."""

    def __init__(self, command: str, out: Path | None, overwrite: bool) -> None:
        default = Path("runs", f"profile-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
        self.command, self.directory = command, out or default
        existing = next(path for path in (self.directory, *self.directory.parents) if path.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise UserError(f"{existing} is not a writable directory. Choose another --out.")
        if (record := self.directory / f"{command}.json").exists() and not overwrite:
            raise UserError(f"{record} exists. Choose another --out, or add --overwrite.")

    def write(self, report: Report) -> None:
        text = "\n\n".join(report.paragraphs) + "\n"
        print(text)
        record = json.dumps({"format_version": FORMAT_VERSION} | report.record, indent=1) + "\n"
        files = {"md": text.encode(), "json": record.encode()}
        if report.plot:
            png = io.BytesIO()
            report.plot.savefig(png, format="png", dpi=110)
            files["png"] = png.getvalue()
        files |= report.files
        self.directory.mkdir(parents=True, exist_ok=True)
        for suffix, content in files.items():
            write_atomically(self.directory / f"{self.command}.{suffix}", content)
        names = ", ".join(f"{self.command}.{suffix}" for suffix in files)
        print(f"Saved in {self.directory}: {names}")


def format_number(value: float | None) -> str:
    """Returns at least three significant digits, with no exponent."""
    if value is None:
        return ""
    decimals = max(2 - math.floor(math.log10(value)), 0) if value else 0
    return f"{value:,.{decimals}f}"


def _format_machine(machine: Row) -> str:
    threads = f", threads: {machine['threads']}" if machine["device_type"] == "cpu" else ""
    device = f"{machine['device']}{threads}; torch {machine['versions']['torch']}"
    return f"{device}; {machine['backend']} backend, {machine['precision']}"
