"""The records of an SDF. RDKit's reader drops invalid records, and has no line numbers."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from train.errors import UserError

MAX_RECORD_LENGTH = 10_000_000

_FIELD = re.compile(r"^>[^<\n]*<(.*)>.*\n((?:.+\n?)*)", re.MULTILINE)
_COUNTS_LINE = re.compile(r"^[ \d]{6}.*V[23]000\s*$", re.MULTILINE)
# The lines above the counts line. Any of them may be blank.
_HEADER_LINE_COUNT = 3


class Record(NamedTuple):
    line: int
    molblock: str
    fields: dict[str, str]
    error: str


def read_records(path: Path, lines: Iterable[str]) -> Iterator[Record]:
    for start, text in _split_records(path, lines):
        # Some programs write a blank line after each delimiter.
        if counts := _COUNTS_LINE.search(text):
            extra = text.count("\n", 0, counts.start()) - _HEADER_LINE_COUNT
            if extra > 0 and text.startswith("\n" * extra):
                start, text = start + extra, text[extra:]
        block, end, rest = text.partition("\nM  END")
        fields = {name: value.strip() for name, value in _FIELD.findall(rest)}
        error = "the record has no $$$$ after it" if "\nM  END" in rest else ""
        yield Record(start, f"{block}{end}\n", fields, error)


def _split_records(path: Path, lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    start, length, blank_count = 1, 0, 0
    record: list[str] = []
    for line_number, line in enumerate(lines, 1):
        if line.startswith("$$$$"):
            yield start, "".join(record)
            start, length, blank_count, record = line_number + 1, 0, 0, []
            continue
        blank_count = 0 if line.strip() else blank_count + 1
        if blank_count > _HEADER_LINE_COUNT:
            start += len(record) == _HEADER_LINE_COUNT
            continue
        record.append("\n" if blank_count else line)
        if (length := length + len(line)) > MAX_RECORD_LENGTH:
            raise UserError(
                f"{path}, line {start}: the record has no $$$$ within the limit of "
                f"{MAX_RECORD_LENGTH:,} characters."
            )
    if rest := "".join(record).rstrip():
        yield start, rest
