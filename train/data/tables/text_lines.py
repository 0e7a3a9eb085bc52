"""A text file, gzipped or not, as lines of bounded length and as delimited cells."""

import csv
import gzip
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from train.data.raw_files import summarize_error
from train.errors import UserError

MAX_LINE_LENGTH = 1_000_000

# A line's number, and its cells.
Line = tuple[int, list[str]]


def open_file(path: Path, mode: str, **options: Any) -> IO[Any]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    try:
        with open_file(path, "rt", encoding=encoding) as file:
            lines = iter(partial(file.readline, MAX_LINE_LENGTH + 1), "")
            for line_number, line in enumerate(lines, 1):
                if "\0" in line:
                    raise UnicodeError("it holds a null character")
                if len(line) > MAX_LINE_LENGTH:
                    raise UserError(
                        f"{path}, line {line_number}: the line is longer than the limit of "
                        f"{MAX_LINE_LENGTH:,} characters."
                    )
                yield line.removeprefix("\ufeff")
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding} text. Name its encoding: --encoding utf-16 for a "
            "spreadsheet's 'Unicode text', --encoding cp1252 for a plain Western Windows file."
        ) from error
    except LookupError as error:
        raise UserError(f"--encoding {encoding} is not a known text encoding.") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is not a complete gzip file: {summarize_error(error)}.") from error


def split_cells(
    path: Path, lines: Iterable[str], separator: str, start: int, strict: bool
) -> Iterator[Line]:
    """Parses `lines` as CSV. `start` is the line number of the first."""
    csv.field_size_limit(MAX_LINE_LENGTH)
    lines = (_convert_escapes(line, separator) if '\\"' in line else line for line in lines)
    reader, line_number = csv.reader(lines, delimiter=separator, strict=strict), start
    try:
        for cells in reader:
            yield line_number, cells
            line_number = start + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line_number}: a quotation mark is unclosed or misplaced ({error})."
        ) from error


def _convert_escapes(line: str, separator: str) -> str:
    """Some programs put a backslash before a quotation mark inside a cell, where CSV doubles it."""
    for candidate in (line, line.replace('\\"', '""')):
        try:
            next(csv.reader([candidate], delimiter=separator, strict=True))
        except csv.Error:
            continue
        return candidate
    return line
