"""Finds a data set's raw files, and downloads them if there are none."""

import logging
import shutil
import tempfile
import urllib.request
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from schur_triton.io.cache import get_cache_directory
from train.data.raw_files import check_readable, summarize_error
from train.errors import UserError

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Download:
    """One file of a published data set.

    Attributes:
        url: The download URL.
        local_copy: The path under the root at which a user may provide the file instead.
        unpack: Takes the file and the data set's new directory. Raises if the file is invalid.
    """

    url: str
    local_copy: str
    unpack: Callable[[Path, Path], None]


def resolve_root(root: Path | None) -> Path:
    return get_cache_directory() / "data" if root is None else Path(root).expanduser()


def raw_folder(
    root: Path | None, name: str, files: Iterable[str], downloads: Callable[[], Sequence[Download]]
) -> Path:
    """Locates a data set's raw files, and downloads them if its directory is absent or empty.

    Args:
        root: The data root. None, or a read-only root without the data set, selects the cache.
        name: The data set's directory, relative to `root`.
        files: The required files, relative to that directory.
        downloads: Returns the files to download.

    Returns:
        The data set's directory. A non-empty one is never written to.

    Raises:
        UserError: If a download fails, or one of `files` cannot be read.
    """
    root = resolve_root(root)
    for base in (root, resolve_root(None)):
        directory = base / name
        if _has_entries(directory):
            break
        try:
            base.mkdir(parents=True, exist_ok=True)
            staging = tempfile.TemporaryDirectory(dir=base, prefix=".partial-")
        except OSError as error:
            write_error = error
            continue
        with staging:
            _install_downloads(downloads(), root, Path(staging.name), directory)
        break
    else:
        raise UserError(
            f"{root / name} has no data, and no download can be saved: "
            f"{summarize_error(write_error)}. Set --root or SCHUR_CACHE to a writable directory."
        )
    for file in files:
        check_readable(directory / file)
    return directory


def unzip(archive: Path, directory: Path, files: Iterable[str]) -> None:
    """Extracts the archive's directory of the same name, which must hold `files`."""
    with zipfile.ZipFile(archive) as members:
        for file in files:
            if f"{archive.stem}/{file}" not in members.namelist():
                raise ValueError(f"it holds no {archive.stem}/{file}")
        members.extractall(directory.parent)
    (directory.parent / archive.stem).rename(directory)


def _has_entries(directory: Path) -> bool:
    try:
        return any(directory.iterdir())
    except FileNotFoundError:
        return False
    except OSError as error:
        raise UserError(f"Cannot open the directory {directory}: {error.strerror}.") from error


def _install_downloads(
    downloads: Sequence[Download], root: Path, staging: Path, directory: Path
) -> None:
    """Assembles the data set in `staging`, and renames it to `directory` atomically."""
    assembled = staging / "assembled"
    for download in downloads:
        local_copy = root / download.local_copy
        is_local = local_copy.is_file()
        try:
            file = local_copy if is_local else _fetch_file(download.url, staging / local_copy.name)
            download.unpack(file, assembled)
        except Exception as error:  # Sockets, HTTP, zip and zlib have no narrower base class.
            action = f"unpack {local_copy}" if is_local else f"download {local_copy.name}"
            raise UserError(
                f"Could not {action}: {summarize_error(error)}. Put a valid copy of "
                f"{download.url} at {local_copy}, or the unpacked data set in {directory}."
            ) from error
    try:
        directory.parent.mkdir(exist_ok=True)
        assembled.rename(directory)
    except OSError as error:
        if not _has_entries(directory):  # Otherwise a concurrent process created it.
            raise UserError(f"Could not create {directory}: {error.strerror}.") from error


def _fetch_file(url: str, path: Path) -> Path:
    logger.info("Downloading %s", url)
    with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
        size = int(response.headers.get("Content-Length", 0))
        with tqdm.wrapattr(
            response, "read", total=size or None, desc=path.name, disable=None, leave=False
        ) as source:
            shutil.copyfileobj(source, file)
        if file.tell() < size:
            raise OSError(f"the transfer stopped after {file.tell()} of {size} bytes")
    return path
