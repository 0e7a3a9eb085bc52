"""A file of molecules as a header and a stream of rows of text."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from train.data.tables.sdf_file import read_records
from train.data.tables.text_lines import Line, read_lines, split_cells
from train.data.tables.workbook import list_sheets, read_sheet
from train.errors import UserError
from train.featurizers.structures import Notation, is_valid_smiles, quote_text

logger = logging.getLogger(__name__)

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
SMILES_SUFFIXES = (".smi", ".smiles", ".cxsmiles")
SDF_SUFFIXES = (".sdf", ".sd")
SEPARATORS = ",;\t|"
HEADER_LINES = 50

# The limit on consecutive empty rows in a one-column table, where each is an empty SMILES.
MAX_EMPTY_ROWS = 10_000

# The standard names, and then those with a qualifier, such as "Ligand SMILES".
_SMILES_NAMES = (
    re.compile(r"((canonical|isomeric)[ _-]?|cx)?smiles([ _-]?string)?|smi"),
    re.compile(r"(\w+[ .-]){0,2}\w*smiles"),
)
# A SMILES with its CXSMILES extension, and the rest of the line.
_EXTENDED_SMILES = re.compile(r"\s*(\S+ \|[^|]*\|)(?:\s+(.*))?")
_COMMA_SEPARATED = re.compile(r"\s*[^\s,]+,")
_DECIMAL_COMMA = re.compile(r"(^|,) *[-+]?\d+,\d")

TextReader = Callable[[], Iterator[str]]
LineReader = Callable[[], Iterable[Line]]


class SmilesColumnError(UserError):
    """The table has no SMILES column, or more than one."""


class Row(NamedTuple):
    """A row with a cell for each column.

    `structure` is its SMILES or molblock. `error` is its mismatch with the header, or "".
    """

    line: int
    cells: list[str]
    structure: str
    error: str = ""


@dataclass(frozen=True)
class Table:
    """An open table. Each call of `rows` reads the file again, and skips empty rows.

    In a table of one column, an empty row among the others is an empty SMILES, and stays.
    """

    path: Path
    columns: list[str]
    rows: Callable[[], Iterator[Row]]
    notation: Notation = "smiles"
    separator: str = ""

    def column(self, name: str) -> int:
        """Returns the index of the column `name`. Case is ignored unless that is ambiguous."""
        matches = _find_columns(self.columns, name)
        if len(matches) == 1:
            return matches[0]
        problem = f"{len(matches)} columns" if matches else "no column"
        raise UserError(f"{self.path} has {problem} named {name!r}: {_format_cells(self.columns)}.")


def open_table(path: Path, smiles_column: str | None = None, encoding: str | None = None) -> Table:
    """Reads the header of a CSV, TSV, xlsx, SDF or SMILES file, which may be gzipped."""
    if not path.is_file():
        raise UserError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    text = partial(read_lines, path, encoding or "utf-8")
    if suffix in SDF_SUFFIXES:
        return _open_sdf(path, text)
    if suffix in SMILES_SUFFIXES:
        return _open_smi(path, text, smiles_column)
    if suffix == ".xlsx":
        sheets = {name: partial(read_sheet, path, name) for name in list_sheets(path)}
        return _open_xlsx(path, sheets, smiles_column)
    if suffix in TEXT_SUFFIXES:
        return _open_delimited(path, text, smiles_column)
    suffixes = ", ".join([*TEXT_SUFFIXES, ".xlsx", *SDF_SUFFIXES, *SMILES_SUFFIXES])
    raise UserError(f"{path} has an unsupported format. Save it as one of {suffixes}.")


def _open_delimited(path: Path, text: TextReader, smiles_column: str | None) -> Table:
    """The separator is the one under which a line near the top is a header."""
    head = list(islice(text(), HEADER_LINES))
    candidates = {key: list(split_cells(path, head, key, 1, strict=False)) for key in SEPARATORS}
    separator, (start, names) = _find_header(path, candidates, smiles_column)

    def iterate_lines() -> Iterator[Line]:
        cells = split_cells(path, islice(text(), start - 1, None), separator, start, strict=True)
        return _check_multiline_cells(path, cells, separator, len(names))

    # A cell past the last name is then an error, as an unquoted decimal comma must be.
    names = _trim_cells(names) if separator == "," else names
    return _build_table(path, (start, names), iterate_lines, smiles_column, separator)


def _check_multiline_cells(
    path: Path, lines: Iterable[Line], separator: str, column_count: int
) -> Iterator[Line]:
    """Two stray quotation marks in one column, such as ditto marks, join the rows between them."""
    for number, cells in lines:
        for cell in (cell for cell in cells if "\n" in cell):
            has_full_rows = cell.count(separator) == cell.count("\n") * (column_count - 1)
            fields = cell.replace("\n", separator).split(separator)
            if has_full_rows and any(map(is_valid_smiles, fields)):
                last = number + cell.count("\n")
                raise UserError(
                    f"{path}, line {number}: a quotation mark opens a cell that spans the rows "
                    f"up to line {last}. Replace ditto marks and other stray quotation marks."
                )
        yield number, cells


def _open_smi(path: Path, text: TextReader, smiles_column: str | None) -> Table:
    def iterate_text() -> Iterator[tuple[int, str]]:
        for number, line in enumerate(text(), 1):
            if line.strip() and not line.startswith("#"):
                yield number, line.rstrip()

    def iterate_lines(separator: str | None, splits: int) -> Iterator[Line]:
        return (
            (number, _split_smi_line(line, separator, splits)) for number, line in iterate_text()
        )

    number, first = next(iterate_text(), (0, ""))
    separator = "\t" if "\t" in first else "," if _COMMA_SEPARATED.match(first) else None
    if _find_smiles_columns(names := first.split(separator), smiles_column, _SMILES_NAMES[:1]):
        body = partial(iterate_lines, separator, -1 if separator else len(names) - 1)
        return _build_table(path, (number, names), body, smiles_column)
    has_names = any(len(line.split()) > 1 for _, line in islice(iterate_text(), HEADER_LINES))

    def iterate_headerless() -> Iterator[Line]:
        for number, line in iterate_text():
            cells = _split_smi_line(line, "," if _COMMA_SEPARATED.match(line) else None, 1)
            # Otherwise the name of a molecule with no atoms, such as "CO", is parsed as its SMILES.
            is_name = has_names and len(cells) == 1 and line[0].isspace()
            yield number, ["", *cells] if is_name else cells

    return _build_table(path, (0, ["smiles", "name"]), iterate_headerless, smiles_column)


def _split_smi_line(line: str, separator: str | None, splits: int) -> list[str]:
    """The space before a CXSMILES extension separates nothing."""
    if separator is None and (matches := _EXTENDED_SMILES.fullmatch(line)):
        return [matches[1], *(matches[2] or "").split(None, splits - 1)] if splits else [line]
    return line.split(separator, splits)


def _open_xlsx(path: Path, sheets: Mapping[str, LineReader], smiles_column: str | None) -> Table:
    heads = {name: list(islice(lines(), HEADER_LINES)) for name, lines in sheets.items()}
    matching = list(dict.fromkeys(name for name, _ in _list_headers(heads, smiles_column)))
    if len(matching) > 1:
        logger.warning(
            "%s: reading the sheet %r, not %s", path, matching[0], _format_cells(matching[1:])
        )
    name = (matching or list(heads))[0]
    _, (start, names) = _find_header(path, {name: heads[name]}, smiles_column)
    names += [""] * (max(len(_trim_cells(cells)) for _, cells in sheets[name]()) - len(names))
    return _build_table(path, (start, names), sheets[name], smiles_column)


def _find_header(
    path: Path, candidates: dict[str, list[Line]], smiles_column: str | None
) -> tuple[str, Line]:
    """Returns the first widest line that names a SMILES column, with its key in `candidates`."""
    lines = [
        (key, line) for key, head in candidates.items() for line in head if _trim_cells(line[1])
    ]
    if not lines:
        raise UserError(f"{path} is empty.")
    if not (headers := _list_headers(candidates, smiles_column)):
        start, cells = _guess_header(lines)
        raise SmilesColumnError(
            f"{path} has no column named {smiles_column or 'smiles'!r}; line {start} holds "
            f"{_format_cells(cells)}. It needs a header, and --smiles-column takes any name."
        )
    key, (start, cells) = max(headers, key=lambda header: len(_trim_cells(header[1][1])))
    if skipped := sum(other == key and number < start for other, (number, _) in lines):
        logger.warning("%s: the header is line %d; skipping %d above it", path, start, skipped)
    return key, (start, cells)


def _list_headers(candidates: Mapping[str, list[Line]], name: str | None) -> list[tuple[str, Line]]:
    """A title can end in "SMILES" too, so qualified names count only if no standard one occurs."""
    lines = [(key, line) for key, head in candidates.items() for line in head]
    headers = [pair for pair in lines if _find_smiles_columns(pair[1][1], name, _SMILES_NAMES[:1])]
    return headers or [pair for pair in lines if _find_smiles_columns(pair[1][1], name)]


def _guess_header(lines: Sequence[tuple[str, Line]]) -> Line:
    """Returns the first line of the most frequent cell count, preferring counts above one."""
    counts = Counter((key, len(cells)) for key, (_, cells) in lines)
    best_shape = max(counts, key=lambda shape: (shape[1] > 1, counts[shape], shape[1]))
    return next(line for key, line in lines if (key, len(line[1])) == best_shape)


def _build_table(
    path: Path, header: Line, lines: LineReader, smiles_column: str | None, separator: str = ""
) -> Table:
    start, columns = header[0], [name.strip() for name in header[1]]
    matches, width = _find_smiles_columns(columns, smiles_column), len(columns)
    if len(matches) != 1:
        raise SmilesColumnError(
            f"{path} has {len(matches)} SMILES columns among {_format_cells(columns)}. "
            "Name one with --smiles-column."
        )

    def iterate_rows() -> Iterator[Row]:
        empty_lines: list[int] = []
        first_width = 0
        for number, raw_cells in lines():
            if number <= start:
                continue
            if not (cells := _trim_cells(raw_cells)):
                empty_lines += [number] * (width == 1 and len(empty_lines) <= MAX_EMPTY_ROWS)
                continue
            if len(empty_lines) > MAX_EMPTY_ROWS:
                raise UserError(
                    f"{path}, line {empty_lines[0]}: more than {MAX_EMPTY_ROWS:,} empty rows are "
                    "between two molecules. Delete them."
                )
            # PubChem describes its columns in rows under the header.
            if columns[0] == "PUBCHEM_RESULT_TAG" and cells[0].startswith("RESULT_"):
                continue
            yield from (Row(empty_line, [""], "") for empty_line in empty_lines)
            empty_lines, error, first_width = [], "", first_width or max(len(raw_cells), width)
            # An unquoted decimal comma shifts the last cell, possibly empty, past the header.
            is_longer = separator == "," and len(cells) <= width <= first_width < len(raw_cells)
            if is_longer and _DECIMAL_COMMA.search(",".join(raw_cells)):
                cells = raw_cells
            if len(cells) > width:
                error = f"the row has {len(cells)} cells, but the header has {width}"
                cells = [*cells[: width - 1], (separator or " ").join(cells[width - 1 :])]
            cells += [""] * (width - len(cells))
            yield Row(number, cells, "" if error else cells[matches[0]], error)

    return Table(path, columns, iterate_rows, separator=separator)


def _open_sdf(path: Path, text: TextReader) -> Table:
    names = list(
        dict.fromkeys(name for record in read_records(path, text()) for name in record.fields)
    )

    def iterate_rows() -> Iterator[Row]:
        for start, block, fields, error in read_records(path, text()):
            cells = [block.partition("\n")[0].strip(), *(fields.get(name, "") for name in names)]
            yield Row(start, cells, "" if error else block, error)

    return Table(path, ["title", *names], iterate_rows, "molblock")


def _find_smiles_columns(
    cells: Sequence[str], name: str | None, patterns: Sequence[re.Pattern[str]] = _SMILES_NAMES
) -> list[int]:
    """Without `name`, returns the columns that match the first of `patterns` that any matches."""
    matches = _find_columns(cells, name or "smiles")
    for pattern in () if name else patterns:
        matches = matches or [
            n for n, cell in enumerate(cells) if pattern.fullmatch(_normalize(cell))
        ]
    return matches


def _find_columns(cells: Sequence[str], name: str) -> list[int]:
    exact = [index for index, cell in enumerate(cells) if cell == name]
    return exact or [
        index for index, cell in enumerate(cells) if _normalize(cell) == _normalize(name)
    ]


def _normalize(name: str) -> str:
    return " ".join(name.casefold().split())


def _trim_cells(cells: list[str]) -> list[str]:
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return cells[:count]


def _format_cells(cells: Sequence[str]) -> str:
    return ", ".join(map(quote_text, cells[:30])) + ", ..." * (len(cells) > 30)
