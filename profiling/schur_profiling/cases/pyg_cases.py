"""The layers behind PyG's batching: with `AddInstances`, or a baseline's index attributes."""

from collections.abc import Sequence
from itertools import cycle, islice

import torch
from torch_geometric.data import Batch, Data

from schur_profiling.baselines.gine import to_data_list
from schur_profiling.cases.layer_cases import Indices, Layer
from schur_profiling.cases.op_cases import Case
from schur_triton import AddInstances, Graphs, MatchedGraphs, Template, find_instances, match

# Larger batches repeat these, since the transforms process one graph at a time.
_DISTINCT_GRAPHS = 1000
# PyG adds the vertex offsets to any attribute with "index" in its name.
_ATTRIBUTE = "template{}_index"


def build_data_lists(matched: MatchedGraphs, count: int) -> dict[str, list[Data]]:
    """Returns for each side the same `count` graphs, with their instances stored on them."""
    indices = matched.instance_counts.any(0).nonzero()[: min(count, _DISTINCT_GRAPHS), 0]
    items, templates = to_data_list(matched.select(indices).graphs), matched.templates
    sides = {
        "ours": [*map(AddInstances(templates), items)],
        "eager": [_add_index_attributes(data, templates) for data in items],
    }
    return {side: list(islice(cycle(data_list), count)) for side, data_list in sides.items()}


def build_pyg_case(layer: Layer, batches: dict[str, Batch], templates: Sequence[Template]) -> Case:
    """Each call starts from the side's collated batch, on the host."""
    parameters, batch, device = tuple(layer.module.parameters()), batches["eager"], layer.x.device
    names = [_ATTRIBUTE.format(index) for index in range(len(templates))]

    def run_baseline(x: torch.Tensor) -> torch.Tensor:
        indices = Indices([batch[name].to(device) for name in names], batch.edge_index.to(device))
        return layer.prepare_baseline(indices, False)(x, *parameters)

    def run_layer(x: torch.Tensor) -> torch.Tensor:
        return layer.module(x, match(batches["ours"], templates).to(device))

    return Case(run_layer, run_baseline, [layer.x], parameters)


def _add_index_attributes(data: Data, templates: Sequence[Template]) -> Data:
    instances = enumerate(find_instances(Graphs.from_data(data), templates))
    return Data(**data.to_dict(), **{_ATTRIBUTE.format(i): vertices.T for i, vertices in instances})
