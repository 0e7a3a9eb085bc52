"""CSV and TSV output that a spreadsheet can open safely."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

SEPARATORS = {".csv": ",", ".tsv": "\t"}

_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")
_NUMBER = re.compile(r"\s*[-+](\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*", re.ASCII)


def write_table(path: Path, rows: Iterable[Sequence[str]]) -> None:
    """Streams `rows` into a temporary file, which then replaces `path` atomically."""
    from schur_triton.io.atomic_files import replace_atomically  # Lazily: it imports torch.

    # Without the byte order mark, Excel garbles all but ASCII.
    with (
        replace_atomically(path) as partial,
        partial.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        writer = csv.writer(file, delimiter=SEPARATORS[path.suffix.lower()])
        writer.writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: str) -> str:
    """A spreadsheet would run a cell that starts as a formula does."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
