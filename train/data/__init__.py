"""Benchmark data sets, loaded by name, and tables of molecules."""

from pathlib import Path

from train.config.settings import Settings
from train.config.table_settings import is_table, reject_table_options
from train.data.benchmarks.nci import NCI_NAME, load_nci
from train.data.benchmarks.ogb_sets import load_ogb, read_ogb_metadata
from train.data.benchmarks.tu import PREFIX, TU_SETS, load_tu, resolve_tu_name
from train.data.benchmarks.zinc import load_zinc
from train.data.dataset import Dataset
from train.errors import UserError

__all__ = ["Dataset", "load"]

ALIASES = {"hiv": "ogbg-molhiv"}


def load(name: str | None, root: Path | None = None, settings: Settings | None = None) -> Dataset:
    """Loads a benchmark by name, or a table of molecules by path.

    Args:
        name: A benchmark's name, in any letter case, or a path with a table's suffix, such as
            `.csv`. None selects the NCI molecules that RDKit ships.
        root: The directory of the raw files, by default `data/` in the cache. Missing files are
            downloaded.
        settings: The table options, such as `target` and `split`, and `data_version`.

    Returns:
        The graphs with their splits and metric.

    Raises:
        UserError: If the name is unknown, a download fails, a file is invalid, or `settings` has
            table options for a benchmark.
    """
    settings = settings or Settings()
    if name and is_table(name):
        from train.data.tables.table import load_table  # Imports RDKit, which is slow.

        return load_table(Path(name).expanduser(), settings)
    reject_table_options(name or NCI_NAME, settings)
    key = NCI_NAME if name is None else ALIASES.get(name.lower(), name.lower())
    if key == NCI_NAME:
        return load_nci(settings.data_version)
    if key in ("zinc", "zinc-full"):
        return load_zinc(root, full=key == "zinc-full")
    if key in read_ogb_metadata():
        return load_ogb(key, root)
    if name and (tu_set := resolve_tu_name(name, root)):
        return load_tu(tu_set, root)
    choices = [NCI_NAME, "zinc", "zinc-full", *ALIASES, *sorted(read_ogb_metadata()), *TU_SETS]
    raise UserError(
        f"There is no data set named {name!r}. Choose from: {', '.join(choices)}, "
        f"or {PREFIX}NAME for another TU set. A file of molecules needs its suffix, such as .csv."
    )
