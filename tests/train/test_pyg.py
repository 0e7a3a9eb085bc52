"""`train.pyg.fit`, and float features."""

import math
from types import SimpleNamespace

import pytest
import torch

from schur_triton import Graphs, PackedGraphs, load_model, match
from tests.train.tiny_data import tiny_graph
from train.errors import UserError
from train.pyg import fit

SMALL = {"width": 8, "depth": 1, "epochs": 2, "device": "cpu", "plots": False}


def create_graph(index, **changes):
    atoms, bonds = map(torch.tensor, tiny_graph(index))
    fields = {"x": atoms, "edge_attr": bonds[:, 2], "y": torch.tensor([index % 2])} | changes
    return SimpleNamespace(num_nodes=len(atoms), edge_index=bonds[:, :2].T, **fields)


def test_learns_from_float_features_in_any_units(tmp_path):
    from torch_geometric.data import Data

    def create_float_graph(index):
        item, label = create_graph(index), torch.randn(1)
        x = torch.tensor([5000 + 100 * label.item(), 7]).double().expand(item.num_nodes, 2)
        return Data(x, item.edge_index, item.edge_attr.float(), label)

    data = [create_float_graph(index) for index in range(80)]
    options = SMALL | {"epochs": 8, "batch_size": 16, "readout_scale": 1, "plots": True}
    result = fit(data[:60], data[60:70], data[70:], out=tmp_path / "run", **options)
    assert result.metric == "mae"
    assert result.test < 0.5 * result.test_of_mean
    assert (result.folder / "test.png").exists()

    model = load_model(result.folder / "model.safetensors")
    batch = match(Graphs.from_data(data[70:]), model.config.templates)
    assert (model(batch) - batch.graphs.y).abs().mean().item() == pytest.approx(result.test)
    packed = PackedGraphs(batch)
    padded = packed.batch(range(10), packed.capacity_for(10).doubled())
    torch.testing.assert_close(model(padded)[:10], model(batch))


def test_integer_features_or_none_and_binary_labels(tmp_path):
    data = [create_graph(index, edge_attr=None) for index in range(60)]
    summary = fit(data, out=tmp_path / "run", seeds=range(2), rings="3-5", **SMALL)
    config = load_model(summary.runs[1].folder / "model.safetensors").config
    assert (summary.metric, config.vertex_types, config.edge_types) == ("rocauc", (5,), (1,))
    assert len(config.templates) == 3


def test_accuracy_metric_trains_on_class_indices(tmp_path):
    data = [create_graph(0, x=torch.full((4,), n % 3), y=torch.tensor([n % 3])) for n in range(18)]
    options = SMALL | {"epochs": 8, "batch_size": 6, "lr": 0.05, "readout_scale": 1}
    result = fit(data, data[:3], data[:3], metric="accuracy", out=tmp_path / "run", **options)
    assert (result.metric, result.test, result.test_of_mean) == ("accuracy", 1, 1 / 3)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"y": None}, {}, "needs y"),
        ({"y": torch.tensor([2])}, {}, "integers other than 0 and 1"),
        ({"y": torch.tensor([0.5])}, {"metric": "ap"}, "needs labels of 0 and 1"),
        ({"y": torch.tensor([0.5])}, {"metric": "accuracy"}, "its class index"),
        ({"x": torch.full((4,), -1)}, {}, "x holds a negative category"),
        ({"x": torch.full((4,), math.nan)}, {}, "x holds NaN"),
        ({}, {"epoch": 3}, "Did you mean epochs"),
        ({}, {"val": []}, "both val and test"),
        ({}, {"val": [], "test": []}, "Every split needs a graph"),
    ],
)
def test_invalid_arguments_are_reported(tmp_path, changes, options, message):
    with pytest.raises(UserError, match=message):
        fit([create_graph(0, **changes)] * 10, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("option", [{"split": "scaffold"}, {"split_seed": 1}, {"root": "data"}])
def test_unsupported_option_is_rejected(option):
    with pytest.raises(UserError, match=f"it has no {next(iter(option))}"):
        fit([], **option)


def test_node_level_labels_raise_user_error():
    with pytest.raises(UserError, match="y of graph 1"):
        fit([create_graph(n, y=torch.zeros(n)) for n in (2, 3)])


@pytest.mark.parametrize(
    ("metric", "offset", "scale"), [("mae", 0, 1e-9), ("mae", -5000, 1), ("rmse", 0, 1e6)]
)
def test_learns_labels_in_any_units(tmp_path, metric, offset, scale):
    data = [create_graph(index) for index in range(80)]
    for item, value in zip(data, torch.linspace(0, 80, 80).sin(), strict=True):
        item.x, item.y = value.expand(item.num_nodes, 1), offset + scale * value[None]
    options = SMALL | {"epochs": 8, "batch_size": 16, "readout_scale": 1, "metric": metric}
    result = fit(data[:60], data[60:70], data[70:], out=tmp_path / "run", **options)
    assert result.test < 0.5 * result.test_of_mean
