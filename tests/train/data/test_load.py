"""Loading by name, from small generated directories."""

import dataclasses
import math
import pickle
import subprocess
import sys

import pytest
import torch

from tests.train.tiny_data import (
    snapshot,
    tiny_graph,
    tiny_target,
    write_ogb,
    write_table,
    write_zinc,
)
from train.data import load
from train.data.benchmarks import ogb_sets, zinc
from train.errors import UserError

NAN = math.nan
OGB_FILES = [
    *(f"raw/{table}.csv.gz" for table in ogb_sets.TABLES),
    *(f"split/scaffold/{split}.csv.gz" for split in ("train", "valid", "test")),
]
ALL_FILES = [("zinc", file) for file in zinc.FILES] + [("hiv", file) for file in OGB_FILES]
WRITERS = {"zinc": write_zinc, "hiv": write_ogb}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "data"


def assert_tiny_graphs(dataset, first_atom_type, first_bond_type):
    graphs = dataset.graphs
    assert len(graphs) == 16
    assert graphs.x.dtype == graphs.edge_attr.dtype == torch.long
    for index in range(len(graphs)):
        atoms, bonds = tiny_graph(index)
        start, stop = graphs.vertex_ptr[index : index + 2]
        edges = slice(*graphs.edge_ptr[index : index + 2])
        bond_types = graphs.edge_attr[edges, :1] - first_bond_type + 1
        actual = torch.cat([graphs.edges[edges] - start, bond_types], 1)
        assert (graphs.x[start:stop, 0] - first_atom_type).tolist() == atoms
        assert list(map(tuple, actual.tolist())) == sorted(bonds)
    assert {split: indices.tolist() for split, indices in dataset.splits.items()} == {
        "train": list(range(8)),
        "val": [8, 9, 10, 11],
        "test": [12, 13, 14, 15],
    }


@pytest.mark.parametrize("as_lists", [True, False])
def test_zinc_follows_index_file_order(root, as_lists):
    write_zinc(root, as_lists=as_lists)
    dataset = load("ZINC", root)
    assert_tiny_graphs(dataset, first_atom_type=0, first_bond_type=1)
    assert dataset.graphs.y.tolist() == [[tiny_target(index)] for index in range(16)]
    assert (dataset.name, dataset.vertex_types, dataset.edge_types) == ("zinc", (28,), (4,))
    assert dataset.metric == "mae"
    assert not dataset.classification and not dataset.higher_is_better


@pytest.mark.parametrize("name", ["hiv", "HIV", "OGBG-MolHIV"])
def test_hiv_loads_by_every_alias(root, name):
    write_ogb(root)
    dataset = load(name, root)
    assert_tiny_graphs(dataset, first_atom_type=5, first_bond_type=0)
    assert (dataset.name, dataset.metric) == ("ogbg-molhiv", "rocauc")
    assert dataset.vertex_types == (119, 5, 12, 12, 10, 6, 6, 2, 2)
    assert dataset.edge_types == (5, 6, 2)
    assert dataset.classification and dataset.higher_is_better


def test_ogb_split_keeps_its_order(root):
    write_table(write_ogb(root) / "split/scaffold/valid.csv.gz", [[11], [8], [10], [9]])
    assert load("hiv", root).splits["val"].tolist() == [11, 8, 10, 9]


@pytest.mark.parametrize(("name", "tasks"), [("ogbg-molhiv", 1), ("ogbg-molclintox", 2)])
def test_missing_labels_are_nan_in_matching_rows(root, name, tasks):
    labels = (torch.arange(16 * tasks).reshape(16, tasks) % 2).float()
    labels[0] = labels[5, 0] = labels[15] = NAN
    write_ogb(root, name, labels=labels)
    torch.testing.assert_close(load(name, root).graphs.y, labels, equal_nan=True)


@pytest.mark.parametrize("name", ["zync", "ogbg-ppa", ""])
def test_unknown_name_lists_the_choices(name):
    with pytest.raises(UserError, match=r"nci-5k, zinc, zinc-full, hiv, .*ogbg-molpcba"):
        load(name)


def test_mae_masks_missing_labels_and_does_not_broadcast(root):
    write_zinc(root)
    score = load("zinc", root).score
    y = torch.tensor([[1.0], [NAN], [-2.0]])
    assert score(torch.zeros(3, 1), y) == 1.5
    with pytest.raises(ValueError, match="shape"):
        score(torch.zeros(3), y)


@pytest.mark.parametrize(
    ("name", "tasks", "metric", "higher_is_better", "expected"),
    [
        ("ogbg-molhiv", 1, "rocauc", True, 3 / 4),
        ("ogbg-molmuv", 17, "ap", True, (1 + 2 / 3) / 2),
        ("ogbg-molesol", 1, "rmse", False, math.sqrt((0 + 0 + 4 + 4) / 4)),
    ],
)
def test_ogb_metrics(root, name, tasks, metric, higher_is_better, expected):
    write_ogb(root, name, labels=torch.zeros(16, tasks))
    dataset = load(name, root)
    assert (dataset.metric, dataset.higher_is_better) == (metric, higher_is_better)
    assert dataset.classification == (metric != "rmse")
    y = torch.tensor([0, 1, 0, 1, NAN])[:, None].expand(5, tasks)
    prediction = torch.arange(5, dtype=torch.bfloat16)[:, None].expand(5, tasks)
    assert dataset.score(prediction, y) == pytest.approx(expected)


def test_scoring_single_class_split_raises(root):
    write_ogb(root)
    with pytest.raises(UserError, match="only one class"):
        load("hiv", root).score(torch.rand(3, 1), torch.tensor([[0], [NAN], [0]]))


@pytest.mark.parametrize(("name", "module"), [("zinc", zinc), ("hiv", ogb_sets)])
def test_loading_is_silent_read_only_and_cached(root, name, module, monkeypatch, capfd):
    WRITERS[name](root)
    before = snapshot(root)
    cold = load(name, root)
    monkeypatch.setattr(module, "_read_graphs", lambda *_: pytest.fail("parsed again"))
    warm = load(name, root)
    torch.testing.assert_close(dataclasses.asdict(warm.graphs), dataclasses.asdict(cold.graphs))
    torch.testing.assert_close(warm.splits, cold.splits)
    assert snapshot(root) == before
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", WRITERS)
def test_modified_file_invalidates_cache(root, name):
    for label in (0, 1):
        WRITERS[name](root, labels=[label] * 16)
        assert load(name, root).graphs.y.unique().tolist() == [label]


@pytest.mark.parametrize("corruption", ["missing", "truncated", "empty", "html"])
@pytest.mark.parametrize(("name", "file"), ALL_FILES)
def test_corrupt_file_is_reported_and_not_deleted(root, name, file, corruption):
    path = WRITERS[name](root) / file
    load(name, root)  # A cache from before the damage must not hide it.
    content = path.read_bytes()
    corrupt_contents = {
        "truncated": content[: len(content) // 2],
        "empty": b"",
        "html": b"<html>\n",
    }
    if corruption == "missing":
        path.unlink()
    else:
        path.write_bytes(corrupt_contents[corruption])
    before = snapshot(root)
    with pytest.raises(UserError) as raised:
        load(name, root)
    assert str(raised.value).startswith(
        f"{path} {'is missing' if corruption == 'missing' else 'cannot'}"
    )
    assert snapshot(root) == before


@pytest.mark.parametrize(
    ("file", "rows", "reason"),
    [
        ("raw/graph-label", [[0]] * 2, "2 rows, but num-node-list.csv.gz implies 3"),
        ("raw/graph-label", [[0, 1]] * 3, "2 columns, not 1"),
        ("raw/graph-label", [[0], [2], [1]], "the label 2"),
        ("raw/num-node-list", [[4], [-6], [8]], "count -6"),
        ("raw/node-feat", [[119] + [0] * 8] * 18, "category 119"),
        ("raw/edge-feat", [[0, 0, -1]] * 18, "category -1"),
        ("raw/edge", [[0, 4]] * 18, "has 4 vertices"),
        ("split/scaffold/test", [[3]], "graph index 3"),
    ],
)
def test_invalid_ogb_table_is_reported(root, file, rows, reason):
    write_table(write_ogb(root, sizes=(1, 1, 1)) / f"{file}.csv.gz", rows)
    with pytest.raises(UserError, match=f"{file}.csv.gz .*{reason}"):
        load("hiv", root)


@pytest.mark.parametrize(
    ("field", "change", "reason"),
    [
        ("atom_type", lambda atoms: atoms + 28, "atom type"),
        ("atom_type", lambda atoms: atoms[1:], "size"),
        ("bond_type", lambda bonds: bonds * 4, "bond type"),
        ("bond_type", torch.tril, "symmetric"),
    ],
)
def test_invalid_zinc_pickle_is_reported(root, field, change, reason):
    path = write_zinc(root) / "val.pickle"
    records = pickle.loads(path.read_bytes())
    records[1][field] = change(records[1][field])
    path.write_bytes(pickle.dumps(records))
    with pytest.raises(UserError, match=f"val.pickle .*{reason}"):
        load("zinc", root)


@pytest.mark.parametrize("index", ["1,5\n", "1,-1\n"])
def test_out_of_range_zinc_index_is_reported(root, index):
    (write_zinc(root) / "val.index").write_text(index)
    with pytest.raises(UserError, match=r"val\.index"):
        load("zinc", root)


def test_file_as_root_is_rejected(root):
    root.write_text("")
    with pytest.raises(UserError, match="Cannot open the directory"):
        load("hiv", root)


def test_cached_load_skips_ogb_version_check_and_slow_imports(root, tmp_path):
    write_ogb(root)
    load("hiv", root)
    (tmp_path / "outdated.py").write_text(
        "calls = []\ndef check_outdated(*arguments): calls.append(arguments)"
    )
    script = f"""
import importlib, os, sys
sys.path.insert(0, {str(tmp_path)!r})
os.environ.pop("OUTDATED_IGNORE", None)
from train.data import load
from train.featurizers.ogb_import import import_ogb

load("hiv", {str(root)!r})
assert not {{"outdated", "pandas", "sklearn", "torch_geometric", "triton"}} & set(sys.modules)
assert "OUTDATED_IGNORE" not in os.environ

import outdated
import_ogb("ogb.utils")
assert sys.modules["outdated"] is outdated
version = sys.modules["ogb.version"]
assert not outdated.calls and not hasattr(version, "thread")

# Without import_ogb, ogb does call the stub.
importlib.reload(version).thread.join()
assert outdated.calls
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
