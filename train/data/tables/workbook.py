"""The sheets of an xlsx workbook as rows of text."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, time
from pathlib import Path
from typing import Any

from train.data.raw_files import summarize_error
from train.data.tables.text_lines import Line, open_file
from train.errors import UserError

# A number format that shows an identifier: zero padding, after an optional literal prefix.
_IDENTIFIER_FORMAT = re.compile(r'((?:"[^"]*"|\\.|-)*)(0+)')


def list_sheets(path: Path) -> list[str]:
    with _open_workbook(path) as book:
        return book.sheetnames


def read_sheet(path: Path, name: str) -> Iterator[Line]:
    with _open_workbook(path) as book:
        sheet = book[name]
        if not hasattr(sheet, "iter_rows"):
            return  # A chart.
        # Some programs write a wrong size, at which openpyxl would stop.
        sheet.reset_dimensions()
        for row_number, cells in enumerate(sheet.iter_rows(), 1):
            yield row_number, list(map(_format_cell, cells))


def _format_cell(cell: Any) -> str:
    """Other number formats are ignored, since they would round a label or add its unit."""
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    is_natural = type(value) is int and value >= 0
    if is_natural and (match := _IDENTIFIER_FORMAT.fullmatch(cell.number_format or "")):
        prefix, digits = re.sub(r'["\\]', "", match[1]), f"{value:0{len(match[2])}}"
        return prefix + digits if prefix[:1].isalpha() else digits
    return "" if value is None else str(value)


@contextmanager
def _open_workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    with open_file(path, "rb") as file:
        try:
            # It warns of styles and extensions that have no bearing on the values.
            with warnings.catch_warnings(action="ignore"):
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            yield book
        except Exception as error:  # A damaged archive can raise anything.
            raise UserError(
                f"{path} is not a valid xlsx workbook: {summarize_error(error)}."
            ) from error
