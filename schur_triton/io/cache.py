"""Tensors cached on disk, keyed by the content and the settings that they were made from."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import platformdirs
import safetensors.torch
from torch import Tensor

from schur_triton.io.tensor_file import CorruptFileError, read_tensor_file, write_tensor_file

logger = logging.getLogger(__name__)

_METADATA_KEY = "schur_triton_cache"


def get_cache_directory() -> Path:
    """Returns `$SCHUR_CACHE`, or else the user's cache directory for this project."""
    return Path(os.environ.get("SCHUR_CACHE") or platformdirs.user_cache_path("schur-triton"))


def load_or_build(
    name: str, key: Iterable[Tensor | Path | str], build: Callable[[], dict[str, Tensor]]
) -> dict[str, Tensor]:
    """Returns `build()`, from disk if it was built before from the same `key`.

    A path in `key` stands for the file's content. Put a version in `name`, and increment it when
    `build` changes.
    """
    digest = hashlib.sha256()
    for part in key:
        digest.update(_hash_key_part(part))
    path = get_cache_directory() / f"{name}-{digest.hexdigest()[:32]}.safetensors"
    try:
        return read_tensor_file(path, _METADATA_KEY)[0]
    except (OSError, CorruptFileError):
        pass  # Missing or corrupt.
    tensors = {label: tensor.contiguous() for label, tensor in build().items()}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_tensor_file(path, _METADATA_KEY, tensors, {})
    except OSError as error:
        logger.warning("Not cached: %s. Set SCHUR_CACHE to a writable directory.", error)
    return tensors


def _hash_key_part(part: Tensor | Path | str) -> bytes:
    if isinstance(part, Path):
        with part.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    if isinstance(part, str):
        return hashlib.sha256(part.encode()).digest()
    return hashlib.sha256(safetensors.torch.save({"": part.contiguous()})).digest()
