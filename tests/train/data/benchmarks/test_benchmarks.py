"""The real benchmark data against its published statistics."""

import subprocess
import sys

import pytest
import torch

from tests.train.tiny_data import snapshot, write_ogb, write_tu
from train.data import load
from train.data.benchmarks import tu, zinc


def load_shared_dataset(name, shared, directory):
    # `load` would download a missing directory.
    if not any((shared / "data" / directory).glob("raw/*")):
        pytest.skip(f"SCHUR_SHARED has no data/{directory}")
    before = snapshot(shared / "data" / directory)
    dataset = load(name, shared / "data")
    assert snapshot(shared / "data" / directory) == before
    return dataset


def test_zinc_matches_published_statistics(shared):
    dataset = load_shared_dataset("zinc", shared, "ZINC")
    graphs = dataset.graphs
    for split, sizes, mean, deviation in [
        ("train", (10000, 231664, 498558), 0.0153, 2.0108),
        ("val", (1000, 23083, 49692), 0.0315, 1.9846),
        ("test", (1000, 23117, 49720), 0.0124, 2.0170),
    ]:
        indices = dataset.splits[split]
        vertices, edges = graphs.vertex_ptr.diff()[indices], graphs.edge_ptr.diff()[indices]
        assert (len(indices), vertices.sum(), 2 * edges.sum()) == sizes
        assert float(graphs.y[indices].mean()) == pytest.approx(mean, abs=1e-4)
        assert float(graphs.y[indices].std()) == pytest.approx(deviation, abs=2e-3)
    assert (graphs.vertex_ptr[1], graphs.edge_ptr[1]) == (29, 32)
    assert float(graphs.y[0]) == pytest.approx(0.8350, abs=1e-4)
    assert graphs.edge_attr.unique().tolist() == [1, 2, 3]


def test_molhiv_matches_published_statistics_cold_and_cached(shared):
    for _ in range(2):
        dataset = load_shared_dataset("hiv", shared, "ogbg_molhiv")
        graphs, splits = dataset.graphs, dataset.splits.values()
        assert (len(graphs), graphs.num_vertices, graphs.num_edges) == (41127, 1049163, 1129688)
        assert [len(indices) for indices in splits] == [32901, 4113, 4113]
        assert [graphs.y[indices].sum() for indices in splits] == [1232, 81, 130]


def test_moltox21_matches_published_statistics(shared):
    dataset = load_shared_dataset("ogbg-moltox21", shared, "ogbg_moltox21")
    graphs = dataset.graphs
    assert (graphs.y.shape, graphs.num_vertices, graphs.num_edges) == ((7831, 12), 145459, 151095)
    assert [len(indices) for indices in dataset.splits.values()] == [6264, 783, 784]
    assert graphs.y[0].isnan().nonzero()[:, 0].tolist() == [3, 4]
    y = graphs.y[dataset.splits["val"]]
    assert dataset.score(torch.nan_to_num(y, nan=0.5), y) == 1


@pytest.mark.parametrize(
    ("name", "classes", "vertices", "edges", "types"),
    [
        ("MUTAG", [63, 125], 3371, 3721, (7, 4)),
        ("PTC_MR", [192, 152], 4915, 5054, (18, 4)),
        ("NCI1", [2053, 2057], 122747, 132753, (37, 1)),
        ("PROTEINS", [663, 450], 43471, 81044, (3, 1)),
        ("IMDB-BINARY", [500, 500], 19773, 96531, (1, 1)),
    ],
)
def test_tu_datasets_match_published_statistics(shared, name, classes, vertices, edges, types):
    dataset = load_shared_dataset(name.lower(), shared, name)
    graphs = dataset.graphs
    assert graphs.y[:, 0].long().bincount().tolist() == classes
    assert (graphs.num_vertices, graphs.num_edges) == (vertices, edges)
    assert (*dataset.vertex_types, *dataset.edge_types) == types


def test_download_urls_match_pyg():
    from torch_geometric.datasets import ZINC, TUDataset

    assert (ZINC.url, ZINC.split_url, TUDataset.url) == (zinc.URL, zinc.INDEX_URL, tu.URL)


def test_loading_and_scoring_do_not_import_pyg(tmp_path):
    write_ogb(tmp_path)
    write_tu(tmp_path, labels=[0, 1] * 10)
    script = f"""
import sys
from train.data import load
from train.data.benchmarks import zinc
for dataset in (load(name, {str(tmp_path)!r}) for name in ("hiv", "mutag")):
    assert dataset.score(dataset.graphs.y, dataset.graphs.y) == 1
assert zinc._list_downloads()
assert "torch_geometric" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
