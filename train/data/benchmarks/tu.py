"""TUDataset's sets of classified graphs (Morris et al., 2020), from its text files."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from schur_kernels.indexing.ragged import compute_offsets
from schur_triton.data.graphs import Graphs
from train.data.dataset import Dataset, SplitGraphs, cached_graphs
from train.data.download import Download, raw_folder, resolve_root, unzip
from train.data.raw_files import check_range, check_readable, count_categories, read_csv, reading
from train.data.splits import split_by_classes
from train.errors import UserError

# Copied from PyG's `TUDataset`, which takes seconds to import.
URL = "https://www.chrsmrrs.com/graphkerneldatasets"
PREFIX = "tu:"
TABLES = ("A", "graph_indicator", "graph_labels")
LABEL_TABLES = ("node_labels", "edge_labels")
# The label tables that each set is published with, so that a missing file is an error.
TU_SETS = {
    "MUTAG": LABEL_TABLES,
    "PTC_MR": LABEL_TABLES,
    "NCI1": ("node_labels",),
    "PROTEINS": ("node_labels",),
    "IMDB-BINARY": (),
}


def resolve_tu_name(name: str, root: Path | None) -> str | None:
    """Returns the canonical name if the set is in `TU_SETS` or `root`, or has `PREFIX`."""
    has_prefix = name.lower().startswith(PREFIX)
    bare_name = name[len(PREFIX) :] if has_prefix else name
    indicator_paths = sorted(resolve_root(root).glob("*/raw/*_graph_indicator.txt"))
    for candidate in (*TU_SETS, *(path.parents[1].name for path in indicator_paths)):
        if candidate.lower() == bare_name.lower():
            return candidate
    return bare_name if has_prefix and re.fullmatch(r"\w[\w-]*", bare_name, re.ASCII) else None


def load_tu(name: str, root: Path | None) -> Dataset:
    files = {table: f"{name}_{table}.txt" for table in (*TABLES, *LABEL_TABLES)}
    required_files = [files[table] for table in (*TABLES, *TU_SETS.get(name, ()))]
    archive = Download(f"{URL}/{name}.zip", f"{name}.zip", partial(unzip, files=required_files))
    directory = raw_folder(root, f"{name}/raw", required_files, lambda: [archive])
    paths = {key: directory / file for key, file in files.items() if (directory / file).exists()}
    for path in paths.values():
        check_readable(path)
    key: list[Path | str] = [*paths, *paths.values()]
    graphs, splits = cached_graphs(f"tu-{name}-v1", key, partial(_read_graphs, name, paths))
    types = count_categories(graphs.x), count_categories(graphs.edge_attr)
    dataset = Dataset(name, graphs, splits, *types, metric="rocauc")
    return dataset if graphs.y.max() == 1 else dataset.with_class_indices()


def with_accuracy_metric(dataset: Dataset) -> Dataset:
    """Switches the metric to accuracy, in which cross-validation on TU sets is published."""
    return dataset if dataset.metric == "accuracy" else replace(dataset, metric="binary_accuracy")


def _read_graphs(name: str, paths: dict[str, Path]) -> SplitGraphs:
    def read_categories(table: str, row_count: int, source: Path) -> Tensor | None:
        if table not in paths:
            return None
        values = read_csv(paths[table], expected_rows=(row_count, source))
        return torch.stack([column.unique(return_inverse=True)[1] for column in values.T], 1)

    indicator_path, edge_path = paths["graph_indicator"], paths["A"]
    vertex_graphs = read_csv(indicator_path, 1)[:, 0] - 1
    with reading(indicator_path):
        graph_indices, num_nodes = vertex_graphs.unique_consecutive(return_counts=True)
        if not graph_indices.equal(torch.arange(len(graph_indices))):
            raise ValueError("its graph indices do not rise from 1 in steps of 1")
    labels = read_csv(paths["graph_labels"], 1, (len(num_nodes), indicator_path))
    classes, y = labels[:, 0].unique(return_inverse=True)
    if len(classes) < 2:
        raise UserError(f"All graphs of {name} are of one class.")
    x = read_categories("node_labels", len(vertex_graphs), indicator_path)
    edges = read_csv(edge_path, 2) - 1
    with reading(edge_path):
        check_range(edges, "zero-based vertex index", [len(vertex_graphs)])
        if not torch.equal(*vertex_graphs[edges].T):
            raise ValueError("it has an edge between two graphs")
    edge_graphs, order = vertex_graphs[edges[:, 0]].sort(stable=True)
    edge_index = edges[order].T - compute_offsets(num_nodes)[edge_graphs]
    edge_attr = read_categories("edge_labels", len(edges), edge_path)
    edge_attr = None if edge_attr is None else edge_attr[order]
    num_edges = edge_graphs.bincount(minlength=len(num_nodes))
    with reading(paths.get("edge_labels", edge_path)):
        graphs = Graphs.from_arrays(num_nodes, num_edges, edge_index, x, edge_attr, y)
    return graphs, split_by_classes(y)
