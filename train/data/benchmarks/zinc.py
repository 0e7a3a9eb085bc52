"""ZINC-12k and the full ZINC, from the raw files of PyTorch Geometric's `ZINC`."""

import logging
import pickle
import shutil
from functools import partial
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from tqdm.utils import CallbackIOWrapper

from schur_triton.data.graphs import Graphs
from train.data.dataset import Dataset, SplitGraphs, cached_graphs
from train.data.download import Download, raw_folder, unzip
from train.data.raw_files import check_range, reading
from train.data.splits import SPLITS, split_in_order
from train.errors import UserError
from train.progress import create_progress_bar

logger = logging.getLogger(__name__)

# Copied from PyG's `ZINC`, which takes seconds to import.
URL = "https://www.dropbox.com/s/feo9qle74kg48gy/molecules.zip?dl=1"
INDEX_URL = (
    "https://raw.githubusercontent.com/graphdeeplearning/benchmarking-gnns/master/data/molecules/"
    "{}.index"
)

ATOM_TYPES = (28,)
BOND_TYPES = (4,)  # Single, double and triple are 1 to 3.
PICKLES = [f"{split}.pickle" for split in SPLITS]
FILES = [*PICKLES, *(f"{split}.index" for split in SPLITS)]


def load_zinc(root: Path | None, full: bool = False) -> Dataset:
    name, files = ("zinc-full", PICKLES) if full else ("zinc", FILES)
    directory = raw_folder(root, "ZINC/raw", files, _list_downloads)
    paths = [directory / file for file in files]
    graphs, splits = cached_graphs(f"{name}-v1", paths, partial(_read_graphs, directory, full))
    return Dataset(name, graphs, splits, ATOM_TYPES, BOND_TYPES, metric="mae")


def _list_downloads() -> list[Download]:
    archive = Download(URL, "ZINC/molecules.zip", partial(unzip, files=PICKLES))
    indices = [Download(INDEX_URL.format(key), f"ZINC/{key}.index", _copy_index) for key in SPLITS]
    return [archive, *indices]


def _copy_index(path: Path, directory: Path) -> None:
    _parse_index(path)
    shutil.copyfile(path, directory / path.name)


def _parse_index(path: Path) -> list[int]:
    text = path.read_text()
    indices = [index.strip() for index in text.split(",")]
    # The trailing newline is the only evidence that the file is not truncated.
    if not text.endswith("\n") or not all(map(str.isdecimal, indices)):
        raise ValueError("it is not a complete line of molecule indices")
    return [int(index) for index in indices]


def _read_graphs(directory: Path, full: bool) -> SplitGraphs:
    logger.info("Reading %s into the cache", directory)
    splits = [_read_split(directory, split, full) for split in SPLITS]
    graphs = Graphs.from_data(chain(*splits))
    return graphs, split_in_order(torch.arange(len(graphs)), [len(split) for split in splits])


def _read_split(directory: Path, split: str, full: bool) -> list[SimpleNamespace]:
    index_path, pickle_path = directory / f"{split}.index", directory / f"{split}.pickle"
    with reading(index_path):
        indices = [] if full else _parse_index(index_path)
    with reading(pickle_path), pickle_path.open("rb") as file:
        size = pickle_path.stat().st_size
        with create_progress_bar(None, pickle_path.name, "B", total=size, unit_scale=True) as bar:
            # A list, or a dict by molecule index.
            records = pickle.load(CallbackIOWrapper(bar.update, file))
    if full and isinstance(records, dict) and records.keys() != set(range(len(records))):
        raise UserError(
            f"{pickle_path} holds only {len(records):,} of its molecules. zinc-full needs the "
            "published files: choose another --root to have them downloaded."
        )
    with reading(pickle_path):
        try:
            selected = [records[index] for index in (range(len(records)) if full else indices)]
        except LookupError:
            raise ValueError(f"it lacks a molecule that {index_path.name} lists") from None
        molecules = list(map(_convert_record, create_progress_bar(selected, split, "molecule")))
        check_range(torch.cat([item.x for item in molecules]), "atom type", ATOM_TYPES)
        check_range(torch.cat([item.edge_attr for item in molecules]), "bond type", BOND_TYPES)
    return molecules


def _convert_record(record: dict[str, Any]) -> SimpleNamespace:
    """Returns the fields of a PyG `Data`, which would take seconds to import."""
    atoms, bonds = record["atom_type"].long().flatten(), record["bond_type"].long()
    if len(bonds) != len(atoms) or not bonds.equal(bonds.T):
        raise ValueError("a bond matrix is not symmetric, or not of its molecule's size")
    edge_index = bonds.triu().nonzero().T
    edge_attr, y = bonds[*edge_index], record["logP_SA_cycle_normalized"].reshape(1)
    return SimpleNamespace(
        num_nodes=len(atoms), x=atoms, edge_index=edge_index, edge_attr=edge_attr, y=y
    )
