"""A safetensors file with a JSON header and a checksum, which the format itself lacks."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from schur_triton.io.atomic_files import replace_atomically

# Stored inside the single metadata entry, since safetensors writes several in a random order.
_CHECKSUM_KEY = "crc32"


class CorruptFileError(ValueError):
    """The file is truncated, has another format, or fails its checksum."""


def write_tensor_file(
    path: Path, metadata_key: str, tensors: Mapping[str, Tensor], header: dict[str, Any]
) -> None:
    """Writes the file atomically. `header` must be JSON-serialisable."""
    host_tensors, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.cpu().contiguous()
        # safetensors rejects views of one storage, such as flattened or tied weights.
        storage = tensor.untyped_storage().data_ptr()
        host_tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    header = header | {_CHECKSUM_KEY: _compute_checksum(host_tensors, header)}
    with replace_atomically(path) as temporary:
        # safetensors creates files with mode 0600; restore the mode that the umask gives.
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            safetensors.torch.save_file(host_tensors, temporary, {metadata_key: json.dumps(header)})
        except safetensors.SafetensorError as error:
            raise OSError(f"{path} cannot be written: {error}") from error
        temporary.chmod(mode)


def read_header(path: str | os.PathLike[str], metadata_key: str) -> dict[str, Any]:
    """Returns the header without verifying it."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {})[metadata_key])
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise CorruptFileError("its header cannot be read") from error


def read_tensor_file(
    path: str | os.PathLike[str], metadata_key: str
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the tensors and the header, verified unless the file predates checksums."""
    # One read, since a running job may replace the file between two.
    content = Path(path).read_bytes()
    try:
        tensors = safetensors.torch.load(content)
        index = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        header = json.loads(index["__metadata__"][metadata_key])
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise CorruptFileError("its header cannot be read") from error
    if _CHECKSUM_KEY in header and header[_CHECKSUM_KEY] != _compute_checksum(tensors, header):
        raise CorruptFileError("its content does not match its checksum")
    return tensors, header


def _compute_checksum(tensors: Mapping[str, Tensor], header: dict[str, Any]) -> int:
    content = {key: value for key, value in header.items() if key != _CHECKSUM_KEY}
    checksum = zlib.crc32(json.dumps(content).encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if count := tensor.numel():
            # A contiguous tensor may still have any stride in a dimension of size 1.
            flat = tensor.detach().as_strided((count,), (1,))
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum
