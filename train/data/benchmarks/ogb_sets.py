"""OGB's molecule sets, read from its raw files."""

import csv
from functools import cache, partial
from importlib import resources
from pathlib import Path

from schur_triton.data.graphs import Graphs
from train.data.dataset import Dataset, SplitGraphs, cached_graphs
from train.data.download import Download, raw_folder, unzip
from train.data.raw_files import read_csv, reading
from train.data.splits import SPLITS
from train.featurizers.molecules import get_atom_types, get_bond_types
from train.featurizers.ogb_import import import_ogb

TABLES = ("num-node-list", "num-edge-list", "edge", "node-feat", "edge-feat", "graph-label")


@cache
def read_ogb_metadata() -> dict[str, dict[str, str]]:
    """Returns ogb's description of each `ogbg-mol*` set, by name."""
    master = resources.files(import_ogb()) / "graphproppred" / "master.csv"
    fields, *columns = zip(*csv.reader(master.read_text().splitlines()), strict=True)
    return {
        column[0]: dict(zip(fields[1:], column[1:], strict=True))
        for column in columns
        if column[0].startswith("ogbg-mol")
    }


def load_ogb(name: str, root: Path | None) -> Dataset:
    metadata = read_ogb_metadata()[name]
    files = {table: f"raw/{table}.csv.gz" for table in TABLES}
    for split, ogb_split in zip(SPLITS, ("train", "valid", "test"), strict=True):
        files[split] = f"split/{metadata['split']}/{ogb_split}.csv.gz"
    unpack = partial(unzip, files=files.values())
    archive = Download(metadata["url"], f"{metadata['download_name']}.zip", unpack)
    directory = raw_folder(root, name.replace("-", "_"), files.values(), lambda: [archive])
    paths = {table: directory / file for table, file in files.items()}
    key = [*paths.values(), import_ogb().__version__]
    graphs, splits = cached_graphs(f"{name}-v1", key, partial(_read_graphs, paths, metadata))
    return Dataset(
        name, graphs, splits, get_atom_types(), get_bond_types(), metadata["eval metric"]
    )


def _read_graphs(paths: dict[str, Path], metadata: dict[str, str]) -> SplitGraphs:
    count_bounds = "count", [2**31]
    num_nodes = read_csv(paths["num-node-list"], 1, bounds=count_bounds)[:, 0]
    graph_rows = len(num_nodes), paths["num-node-list"]
    num_edges = read_csv(paths["num-edge-list"], 1, graph_rows, count_bounds)[:, 0]
    node_rows = int(num_nodes.sum()), paths["num-node-list"]
    edge_rows = int(num_edges.sum()), paths["num-edge-list"]
    x = read_csv(
        paths["node-feat"], len(get_atom_types()), node_rows, ("category", get_atom_types())
    )
    bonds = read_csv(
        paths["edge-feat"], len(get_bond_types()), edge_rows, ("category", get_bond_types())
    )
    y = read_csv(paths["graph-label"], int(metadata["num tasks"]), graph_rows, dtype="float32")
    is_binary = metadata["task type"] == "binary classification"
    with reading(paths["graph-label"]):
        is_invalid = (y != 0) & (y != 1) & ~y.isnan() if is_binary else y.isinf()
        if is_invalid.any():
            raise ValueError(f"it holds the label {float(y[is_invalid][0])}")
    edges = read_csv(paths["edge"], 2, edge_rows)
    with reading(paths["edge"]):
        graphs = Graphs.from_arrays(num_nodes, num_edges, edges.T, x, bonds, y)
    bounds = "graph index", [len(graphs)]
    return graphs, {split: read_csv(paths[split], 1, bounds=bounds)[:, 0] for split in SPLITS}
