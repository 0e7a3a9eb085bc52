"""The paper preset against the recorded outputs of the authors' full model."""

import json
import re
from dataclasses import replace

import pytest
import torch
from torch_geometric.data import Data

from schur_triton import Graphs, SchurNet, match
from tests.modes import BACKENDS, DEVICE
from train.config.settings import build_settings
from train.data import Dataset
from train.engine.prepare import build_model_config

RENAMED = {
    "node_embedding": "vertex_embedding",
    "conv_layers": "blocks",
    "edge_node.edge_mlp_0": "edge_from_vertices",
    "edge_node.node_mlp": "vertex_update",
    "edge_cycle.cycle_mlp": "instance_update.mlp",
    "edge_cycle.edge_mlp": "edge_from_instances",
    "edge_mlp": "edge_update",
    "cycle_mlp": "instance_embedding",
    "final_mlp": "head",
    "lin.": "output.",
}


def convert_name(name):
    def convert_stage(parts):
        index, kind = divmod(int(parts[1]), 3)
        return f".{('linears', 'norms')[kind]}.{index}.{parts[2]}"

    for old, new in RENAMED.items():
        name = name.replace(old, new)
    return re.sub(r"\.(\d)\.(\w+)$", convert_stage, name)


def convert_weights(model, reference):
    weights = {
        convert_name(k): torch.tensor(v) for k, v in reference.items() if "autobahns" not in k
    }
    for layer, block in enumerate(model.blocks):
        rings = (f"conv_layers.{layer}.edge_cycle.cycle_autobahns.{k}.w" for k in range(6))
        name = f"blocks.{layer}.instance_update.schur"
        weights[f"{name}.weight"] = torch.cat([torch.tensor(reference[ring]) for ring in rings])
        weights[f"{name}.bias"] = torch.zeros_like(block.instance_update.schur.bias)
    return weights


@pytest.mark.parametrize("backend", BACKENDS)
def test_paper_preset_matches_the_authors_outputs(shared, backend):
    golden = json.loads((shared / "golden" / "whole_model.json").read_text())
    keys = "x", "edge_index", "edge_attr"
    graphs = Graphs.from_data(
        Data(y=0.0, **{key: torch.tensor(graph[key]) for key in keys}) for graph in golden["graphs"]
    )
    dataset = Dataset("zinc", graphs, {}, (28,), (4,), "mae", None)
    config = replace(build_model_config(dataset, build_settings("zinc", "paper")), width=4, depth=2)
    model = SchurNet(config, backend)
    model.load_state_dict(convert_weights(model, golden["weights"]))
    batch = match(graphs, config.templates).to(DEVICE)
    for mode in ("eval", "train"):
        actual = model.to(DEVICE).train(mode == "train")(batch).cpu()[:, 0]
        torch.testing.assert_close(
            actual, torch.tensor(golden[f"output_{mode}"]), rtol=0, atol=1e-5
        )
