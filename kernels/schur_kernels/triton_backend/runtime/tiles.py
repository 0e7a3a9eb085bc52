"""Every kernel's tile: the defaults, and those that `schur-profile tune` selected for a GPU."""

import json
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import triton


def count_blocks(size: int, block: int) -> int:
    """`triton.cdiv`, without the microseconds that its wrapper costs."""
    return -(-size // block)


def round_up_to_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


class Tile(NamedTuple):
    """A program's block of the result, and for a matmul its step along the inner dimension."""

    rows: int
    columns: int
    warps: int
    inner: int = 0
    stages: int = 1

    def fit_to(self, column_count: int, inner_size: int = 0) -> "Tile":
        """Shrinks the tile to a narrow problem. `tl.dot` takes no side under 16."""
        columns, inner = (
            min(side, max(round_up_to_power_of_2(size), 16))
            for side, size in ((self.columns, column_count), (self.inner, inner_size))
        )
        return Tile(self.rows, columns, self.warps, inner, self.stages)

    def get_constants(self) -> dict[str, int]:
        sides = {"BLOCK_M": self.rows, "BLOCK_N": self.columns}
        inner = {"BLOCK_K": self.inner} if self.inner else {}
        return sides | inner | {"num_warps": self.warps, "num_stages": self.stages}


ARITHMETICS = "16-bit", "tf32", "float32"
# A tile for each arithmetic, or one for all. A Schur tile's rows are always `CHUNK_ROWS`.
DEFAULT_TILES = {
    "linear": (Tile(64, 128, 4, 64, 3), Tile(64, 128, 4, 32, 3), Tile(64, 64, 8, 16, 3)),
    "fused_gradient": (Tile(64, 64, 4, 64, 3), Tile(64, 64, 4, 32, 3), Tile(64, 64, 8, 16, 3)),
    "schur": (Tile(64, 64, 4, 64, 2), Tile(64, 64, 4, 32, 2), Tile(64, 64, 8, 16, 2)),
    "weight_gradient": (Tile(128, 128, 8, 64, 3), Tile(128, 128, 8, 32, 3), Tile(64, 64, 4, 16, 3)),
    "batch_norm": (Tile(128, 32, 8),) * 3,
    "row_sum": (Tile(16, 128, 4),) * 3,
    "stage_gradient": (Tile(64, 32, 8),) * 3,
}

Tiles = dict[str, dict[str, Tile]]  # By arithmetic, then by kernel.


def get_arithmetic(dtype: torch.dtype, precision: str) -> str:
    return "16-bit" if dtype.itemsize == 2 else "tf32" if precision == "tf32" else "float32"


def get_tile(name: str, x: torch.Tensor, precision: str) -> Tile:
    return load_tiles(x.device)[get_arithmetic(x.dtype, precision)][name]


@cache
def load_tiles(device: torch.device) -> Tiles:
    """Returns the device's table. Changes to it apply to later launches."""
    tiles = {
        arithmetic: {name: row[index] for name, row in DEFAULT_TILES.items()}
        for index, arithmetic in enumerate(ARITHMETICS)
    }
    if device.type == "cuda" and (path := get_tiles_path(device)).exists():
        try:
            for arithmetic, tuned in json.loads(path.read_text()).items():
                tiles[arithmetic] |= {name: Tile(*values) for name, values in tuned.items()}
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"{path} is not a table of tiles; delete it") from error
    return tiles


def get_tiles_path(device: torch.device) -> Path:
    """Tuned tiles are valid for one GPU model and one compiler, so they are in Triton's cache."""
    gpu_name = re.sub(r"\W+", "-", torch.cuda.get_device_name(device))
    return Path(triton.knobs.cache.dir, f"schur-tiles-1-{gpu_name}-{triton.__version__}.json")
