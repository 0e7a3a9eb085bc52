"""Writes tiny data sets in the layouts of ZINC, OGB and TU."""

import csv
import gzip
import math
import pickle

import torch

SIZES = (8, 4, 4)


def tiny_graph(index):
    """Returns the atom types and the `(i, j, bond type)` of a ring of 3 to 6 with a tail.

    Every fifth graph has its ring opened.
    """
    ring = 3 + index % 4
    size = ring + 1 + index % 3
    bonds = [(i, i + 1, 1 + (index + i) % 3) for i in range(size - 1)]
    if index % 5 != 4:
        bonds.append((0, ring - 1, 1))
    return [(index + i) % 5 for i in range(size)], bonds


def tiny_target(index):
    """Returns a regression label that a model can learn."""
    return len(tiny_graph(index)[0]) / 2 - 3


def write_zinc(root, sizes=SIZES, labels=None, as_lists=True):
    """Writes `root/ZINC/raw` and returns it.

    `sizes` counts the train, val and test graphs; `labels` has a number for each, in that order.
    As in the published files, the pickles hold more molecules than the index files select, in
    another order. They are lists, or with `as_lists=False` dicts by molecule index.
    """
    directory = root / "ZINC" / "raw"
    directory.mkdir(parents=True, exist_ok=True)
    labels = [tiny_target(n) for n in range(sum(sizes))] if labels is None else labels
    for split, indices in zip(("train", "val", "test"), _split_indices(sizes), strict=True):
        records = [
            _build_zinc_record(0, 99.0),
            *(_build_zinc_record(n, labels[n]) for n in indices[::-1]),
        ]
        content = records if as_lists else dict(enumerate(records))
        (directory / f"{split}.pickle").write_bytes(pickle.dumps(content))
        line = ",".join(map(str, range(len(indices), 0, -1)))
        (directory / f"{split}.index").write_bytes(f"{line}\r\n".encode())
    return directory


def write_ogb(root, name="ogbg-molhiv", sizes=SIZES, labels=None):
    """Writes the directory of the OGB set `name` under `root` and returns it.

    `sizes` counts the train, val and test graphs; `labels` has a number or a row of tasks for
    each, in that order, with NaN for a missing label. By default one task alternates 0 and 1.
    """
    directory = root / name.replace("-", "_")
    count = sum(sizes)
    atoms, bonds = zip(*map(tiny_graph, range(count)), strict=True)
    labels = [n % 2 for n in range(count)] if labels is None else labels
    rows = torch.as_tensor(labels, dtype=torch.float64).reshape(count, -1).tolist()
    tables = {
        "raw/num-node-list": [[len(graph)] for graph in atoms],
        "raw/num-edge-list": [[len(graph)] for graph in bonds],
        "raw/node-feat": [[5 + a, 0, 2, 5, 1, 0, 2, 0, 0] for graph in atoms for a in graph],
        "raw/edge": [[i, j] for graph in bonds for i, j, _ in graph],
        "raw/edge-feat": [[kind - 1, 0, 0] for graph in bonds for _, _, kind in graph],
        "raw/graph-label": [["" if math.isnan(y) else y for y in row] for row in rows],
    }
    for split, indices in zip(("train", "valid", "test"), _split_indices(sizes), strict=True):
        tables[f"split/scaffold/{split}"] = [[n] for n in indices]
    for table, content in tables.items():
        write_table(directory / f"{table}.csv.gz", content)
    return directory


def write_tu(root, name="MUTAG", labels=(-1, 1) * 8, tables=("node_labels", "edge_labels")):
    """Writes `root/name/raw`, with a graph for each label, and returns it.

    As in the published files, everything is numbered from 1 and edges have both directions. They
    are listed backwards, since nothing promises their order.
    """
    directory = root / name / "raw"
    directory.mkdir(parents=True, exist_ok=True)
    rows = {"A": [], "graph_indicator": [], "node_labels": [], "edge_labels": []}
    for index in range(len(labels)):
        atoms, bonds = tiny_graph(index)
        offset = len(rows["node_labels"]) + 1
        rows["graph_indicator"] += [index + 1] * len(atoms)
        rows["node_labels"] += [atom + 1 for atom in atoms]
        for i, j, kind in bonds:
            rows["A"][:0] = [f"{offset + i}, {offset + j}", f"{offset + j}, {offset + i}"]
            rows["edge_labels"][:0] = [kind, kind]
    rows["graph_labels"] = labels
    for table in ("A", "graph_indicator", "graph_labels", *tables):
        (directory / f"{name}_{table}.txt").write_text("".join(f"{row}\n" for row in rows[table]))
    return directory


def write_table(path, rows):
    """Writes a gzipped CSV file with no header."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with gzip.open(path, "wt", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def snapshot(directory):
    """Returns what would differ if anything under `directory` were written, added or removed."""
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [directory, *directory.rglob("*")]
    }


def _split_indices(sizes):
    return [part.tolist() for part in torch.arange(sum(sizes)).split(list(sizes))]


def _build_zinc_record(index, label):
    atoms, bonds = tiny_graph(index)
    matrix = torch.zeros(len(atoms), len(atoms), dtype=torch.int8)
    for i, j, kind in bonds:
        matrix[i, j] = matrix[j, i] = kind
    return {
        "num_atom": len(atoms),
        "atom_type": torch.tensor(atoms, dtype=torch.int8),
        "bond_type": matrix,
        "logP_SA_cycle_normalized": torch.tensor([float(label)]),
    }
