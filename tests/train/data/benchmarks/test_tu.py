"""TU sets, from small generated directories."""

import pytest
import torch

from tests.train.tiny_data import snapshot, tiny_graph, write_tu
from train.data import load
from train.data.benchmarks import tu
from train.errors import UserError

TABLES = [*tu.TABLES, *tu.LABEL_TABLES]


@pytest.mark.parametrize("name", ["MUTAG", "mutag", "TU:Mutag"])
def test_graphs_and_labels_match_raw_files(tmp_path, name):
    write_tu(tmp_path)
    dataset = load(name, tmp_path)
    graphs = dataset.graphs
    for index in range(16):
        atoms, bonds = tiny_graph(index)
        start, stop = graphs.vertex_ptr[index : index + 2]
        edges = slice(*graphs.edge_ptr[index : index + 2])
        actual = torch.cat([graphs.edges[edges] - start, graphs.edge_attr[edges] + 1], 1)
        assert graphs.x[start:stop, 0].tolist() == atoms
        assert list(map(tuple, actual.tolist())) == sorted(bonds)
    assert graphs.y.tolist() == [[0], [1]] * 8
    assert (dataset.name, dataset.vertex_types, dataset.edge_types) == ("MUTAG", (5,), (3,))
    assert dataset.score(torch.arange(4.0)[:, None], graphs.y[:4]) == 3 / 4


def test_local_dataset_needs_no_label_tables_or_prefix(tmp_path):
    write_tu(tmp_path, "My-Set", tables=())
    dataset = load("my-set", tmp_path)
    assert (dataset.name, dataset.vertex_types, dataset.edge_types) == ("My-Set", (1,), (1,))


def test_splits_are_stratified_shuffled_and_fixed(tmp_path, monkeypatch):
    write_tu(tmp_path, labels=[1] * 30 + [2] * 70)
    dataset = load("mutag", tmp_path)
    y, splits = dataset.graphs.y[:, 0].long(), dataset.splits
    assert [y[split].bincount().tolist() for split in splits.values()] == [[24, 56], [3, 7], [3, 7]]
    assert torch.cat(list(splits.values())).sort().values.tolist() == list(range(100))
    assert y[splits["train"][:10]].unique().tolist() == [0, 1]
    monkeypatch.setenv("SCHUR_CACHE", str(tmp_path / "another cache"))
    torch.testing.assert_close(load("mutag", tmp_path).splits, splits)


def test_cache_tracks_raw_files_without_modifying_them(tmp_path, monkeypatch):
    directory = write_tu(tmp_path, "OTHER")
    assert load("other", tmp_path).edge_types == (3,)
    (directory / "OTHER_edge_labels.txt").unlink()
    before = snapshot(directory.parent)
    assert load("other", tmp_path).edge_types == (1,)
    monkeypatch.setattr(tu, "_read_graphs", lambda *_: pytest.fail("parsed again"))
    load("other", tmp_path)
    assert snapshot(directory.parent) == before


@pytest.mark.parametrize("content", [None, "", "<html>\n"])
@pytest.mark.parametrize("table", TABLES)
def test_corrupt_file_is_reported(tmp_path, table, content):
    path = write_tu(tmp_path) / f"MUTAG_{table}.txt"
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(UserError) as raised:
        load("mutag", tmp_path)
    assert str(raised.value).startswith(f"{path} {'is missing' if content is None else 'cannot'}")


@pytest.mark.parametrize(
    ("table", "first_line", "reason"),
    [
        ("A", "1, 999\n", "998 is out of range"),
        ("A", "1, 20\n", "between two graphs"),
        ("graph_indicator", "2\n", "do not rise from 1"),
        ("graph_labels", "", "15 rows, but .* implies 16"),
        ("node_labels", "", "rows, but MUTAG_graph_indicator"),
        ("edge_labels", "", "rows, but MUTAG_A"),
        ("edge_labels", "9\n", "two different values"),
    ],
)
def test_invalid_content_is_reported(tmp_path, table, first_line, reason):
    path = write_tu(tmp_path) / f"MUTAG_{table}.txt"
    path.write_text(first_line + path.read_text().partition("\n")[2])
    with pytest.raises(UserError, match=f"{path.name} .*{reason}"):
        load("mutag", tmp_path)


def test_multiclass_dataset_uses_accuracy(tmp_path):
    write_tu(tmp_path, "ENZYMES", labels=[1, 2, 3] * 4)
    dataset = load("enzymes", tmp_path)
    y = dataset.graphs.y[dataset.splits["val"]]
    assert (dataset.metric, dataset.outputs) == ("accuracy", 3)
    assert sorted(y[:, 0].tolist()) == [0, 1, 2]
    assert dataset.score(torch.eye(3)[y[:, 0].long()], y) == 1


@pytest.mark.parametrize("name", ["tu:", "tu:../MUTAG"])
def test_empty_or_path_name_after_prefix_is_rejected(tmp_path, name):
    with pytest.raises(UserError, match="no data set named"):
        load(name, tmp_path)
