"""The layout of an order-1 tensor: one contiguous bucket of rows for each template."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from schur_kernels.indexing.row_map import MAX_INDEX, RowMap
from schur_kernels.maps import CHUNK_ROWS
from schur_kernels.spectra import Spectra


class BucketStart(NamedTuple):
    """A row of `Buckets.table`: the bucket's offset along each axis."""

    row: int
    instance: int
    chunk: int
    vertex: int
    eigenspace: int
    orbit: int


class Buckets:
    """The row layout of a batch: one contiguous bucket of instances for each template.

    An instance's rows are in the order of its template's vertices.

    Args:
        spectra: the templates.
        counts: the number of instances of each template.
        device: the device of the index tensors.

    Attributes:
        num_rows: the total number of rows.
        table: int32 `[templates + 1, 6]`, a `BucketStart` a row. The kernels read the layout here.
        row_to_whole: the `RowMap` that sums each instance's rows into one row.

    Raises:
        ValueError: if `counts` is not one non-negative count for each template, or if there are
            more than 2^31 - 65 rows.
    """

    def __init__(
        self, spectra: Spectra, counts: Sequence[int], device: torch.device | str = "cpu"
    ) -> None:
        if len(counts) != len(spectra.sizes) or min(counts) < 0:
            raise ValueError(
                f"counts must give the instances of each of {len(spectra.sizes)} templates, "
                f"not {list(counts)}"
            )
        self.spectra = spectra
        self.counts = tuple(int(count) for count in counts)
        rows = [count * size for count, size in zip(self.counts, spectra.sizes, strict=True)]
        self.num_rows = sum(rows)
        if self.num_rows > MAX_INDEX - CHUNK_ROWS:
            raise ValueError(f"buckets hold at most {MAX_INDEX - CHUNK_ROWS} rows")
        lengths = (
            rows,
            self.counts,
            count_chunks(spectra.sizes, self.counts),
            spectra.sizes,
            spectra.eigenspace_counts,
            spectra.orbit_counts,
        )
        starts = list(zip(*(accumulate(axis, initial=0) for axis in lengths), strict=True))
        self.table = torch.tensor(starts, dtype=torch.int32, device=device)
        self.constants = spectra.tensors(self.device)
        device = self.device
        first_rows = [
            torch.arange(start[0], start[0] + length, size, dtype=torch.int32, device=device)
            for start, length, size in zip(starts, rows, spectra.sizes, strict=False)
            if length
        ]
        ptr = torch.cat([*first_rows, self.row_ptr[-1:]])
        self.row_to_whole = RowMap.from_valid_ptr(ptr, self.num_rows)

    @property
    def device(self) -> torch.device:
        """The device of the index tensors."""
        return self.table.device

    @property
    def row_ptr(self) -> torch.Tensor:
        """int32 `[templates + 1]`: the row offsets of the buckets."""
        return self.table[:, BucketStart._fields.index("row")]

    def to(self, device: torch.device | str) -> "Buckets":
        """Returns the same layout on `device`."""
        return Buckets(self.spectra, self.counts, device)


def count_chunks(sizes: Sequence[int], counts: Sequence[int]) -> list[int]:
    """Returns the number of kernel chunks in each bucket."""
    capacities = (max(CHUNK_ROWS // size, 1) for size in sizes)
    return [-(-count // capacity) for count, capacity in zip(counts, capacities, strict=True)]


def count_rows(sizes: Sequence[int], counts: Sequence[int]) -> int:
    """Returns the total rows of `counts[t]` instances with `sizes[t]` rows each."""
    return sum([size * count for size, count in zip(sizes, counts, strict=True)])
