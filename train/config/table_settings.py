"""The defaults for user-supplied tables, and checks of their options."""

from pathlib import Path
from typing import Any

from train.config.settings import Settings, list_setting_names
from train.errors import UserError

MAX_INSTANCES = 20_000

TABLE_OPTIONS = list_setting_names("your own molecules")

# The keys are minimum numbers of training molecules.
_SIZE_FIELDS = ("width", "depth", "epochs", "batch_size")
_BY_SIZE = {
    0: (32, 2, 100, 32),
    500: (32, 2, 60, 64),
    3_000: (32, 3, 50, 64),
    20_000: (48, 3, 30, 128),
    200_000: (64, 4, 10, 256),
}


def is_table(data: str) -> bool:
    """Returns whether `data` has a file extension, which no benchmark's name has."""
    return bool(Path(data).suffix)


def get_table_defaults(molecule_count: int) -> dict[str, Any]:
    """Returns where the default preset differs on a table of this training size."""
    sizes = _BY_SIZE[max(minimum for minimum in _BY_SIZE if minimum <= molecule_count)]
    fixed = {"average_instances": True, "max_instances": MAX_INSTANCES}
    return dict(zip(_SIZE_FIELDS, sizes, strict=True)) | fixed


def reject_table_options(data: str, settings: Settings) -> None:
    for field in TABLE_OPTIONS:
        if (value := getattr(settings, field)) and value != getattr(Settings, field):
            option = f"--{field.replace('_', '-')}"
            raise UserError(
                f"{option} is for a file of molecules, and the data is {data}. Name the file "
                "first, with its extension: python -m train my.csv --target logp"
            )


def check_table_options(settings: Settings) -> None:
    if settings.split_column and (settings.split == "scaffold" or settings.folds):
        option = "--split scaffold" if settings.split == "scaffold" else "--folds"
        raise UserError(f"{option} conflicts with --split-column: both define the split.")
