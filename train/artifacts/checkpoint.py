"""A run's complete state as one safetensors file."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from schur_triton.io.tensor_file import (
    CorruptFileError,
    read_header,
    read_tensor_file,
    write_tensor_file,
)
from train.errors import UserError

FORMAT_VERSION = 1
METADATA_KEY = "schur_triton_checkpoint"


class Checkpoint(NamedTuple):
    """`values` must be JSON-serializable."""

    tensors: dict[str, Tensor]
    values: dict[str, Any]


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    header = {"format_version": FORMAT_VERSION} | checkpoint.values
    write_tensor_file(path, METADATA_KEY, checkpoint.tensors, header)


def read_checkpoint(path: Path) -> Checkpoint | None:
    if not path.exists():
        return None
    try:
        values = read_header(path, METADATA_KEY)
        if values["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a later release. Upgrade schur-triton.")
        return Checkpoint(*read_tensor_file(path, METADATA_KEY))
    except (CorruptFileError, KeyError) as error:
        raise UserError(
            f"{path} is not a valid checkpoint: {error}. Restore it from a backup, or start "
            f"another run from the best weights with --init-from {path.parent}."
        ) from error


def prefix_keys(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def copy_tensors_(targets: dict[str, Tensor], saved: dict[str, Tensor]) -> None:
    """Copies `saved` in place, since a captured step holds the addresses of `targets`."""
    if invalid := [n for n in targets if n not in saved or saved[n].shape != targets[n].shape]:
        raise UserError(
            f"The checkpoint's {invalid[0]} does not fit the model of the run's settings. Undo any "
            "edit of its settings.toml, or start another run with --init-from."
        )
    for name, tensor in targets.items():
        tensor.copy_(saved[name])
