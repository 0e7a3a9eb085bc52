"""Per-step inputs that a CUDA graph reads by itself, so that a replay needs no copy."""

from collections.abc import Iterator

import torch
from torch import Tensor

from schur_triton.data.padding import copy_to_device

# Rows for each upload.
_ROW_COUNT = 1024


class DeviceTable:
    """Rows at a fixed device address, and a device-side cursor into them."""

    def __init__(self, column_count: int, dtype: torch.dtype, device: torch.device) -> None:
        self._rows = torch.zeros(_ROW_COUNT, column_count, dtype=dtype, device=device)
        self.cursor = torch.zeros(1, dtype=torch.long, device=device)

    def upload_rows(self, rows: Tensor) -> Iterator[int]:
        """Yields each row's index, for which the caller must run or replay `read_row` once."""
        for start in range(0, len(rows), len(self._rows)):
            chunk = rows[start : start + len(self._rows)]
            self._rows[: len(chunk)].copy_(copy_to_device(chunk, self._rows.device))
            self.cursor.zero_()
            yield from range(start, start + len(chunk))

    def read_row(self) -> Tensor:
        """Returns the row at the cursor, and advances the cursor."""
        row = self._rows.index_select(0, self.cursor)[0]
        self.cursor.add_(1)
        return row
