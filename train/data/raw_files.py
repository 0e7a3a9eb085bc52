"""Reading and validation of raw data files, with errors that name the file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from train.errors import UserError


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Converts any exception in the block into a `UserError` that names `path`."""
    try:
        yield
    except Exception as error:  # A corrupt pickle can raise any exception.
        problem = "is missing" if not path.exists() else f"cannot be read: {summarize_error(error)}"
        raise UserError(
            f"{path} {problem}. Replace it with a valid copy, or move the data set's directory "
            "away to download it again."
        ) from error


def check_readable(path: Path) -> None:
    with reading(path):
        path.open("rb").close()


def read_csv(
    path: Path,
    column_count: int | None = None,
    expected_rows: tuple[int, Path] | None = None,
    bounds: tuple[str, Sequence[int]] | None = None,
    dtype: str = "int64",
) -> Tensor:
    """Reads and validates a numeric table with no header.

    Args:
        path: The file, which may be gzipped.
        column_count: The expected number of columns.
        expected_rows: The expected number of rows, and the file that implies it.
        bounds: The `name` and `limits` for `check_range`.
        dtype: The numpy type of the values.

    Returns:
        The values, `[rows, columns]`.

    Raises:
        UserError: If the file cannot be read or fails a check.
    """
    import pandas

    with reading(path):
        values = torch.from_numpy(pandas.read_csv(path, header=None, dtype=dtype).to_numpy().copy())
        if column_count not in (None, values.shape[1]):
            raise ValueError(f"it has {values.shape[1]} columns, not {column_count}")
        row_count, source = expected_rows or (len(values), path)
        if len(values) != row_count:
            raise ValueError(f"it has {len(values)} rows, but {source.name} implies {row_count}")
        if bounds:
            check_range(values, *bounds)
    return values


def summarize_error(error: Exception) -> str:
    """Returns the first line of the error's message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")[:200]


def check_range(values: Tensor, name: str, limits: Sequence[int]) -> None:
    """Raises `ValueError` unless `0 <= values < limits`, with a limit for each column."""
    is_outside = (values < 0) | (values >= torch.tensor(limits))
    if is_outside.any():
        raise ValueError(f"the {name} {int(values[is_outside][0])} is out of range")


def count_categories(features: Tensor) -> tuple[int, ...]:
    return tuple(int(column.max()) + 1 if len(column) else 1 for column in features.T)
