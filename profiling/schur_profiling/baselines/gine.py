"""PyTorch Geometric's GINE (Hu et al., 2020): an ordinary GNN of the same width and depth."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINEConv, global_add_pool

from schur_profiling.baselines.model import ColumnEmbedding, MaskedNorm
from schur_profiling.baselines.trainers import BaselineTrainer
from schur_triton import Graphs, ModelConfig


class GINE(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.width
        self.vertex_embedding = ColumnEmbedding(config.vertex_types, width)
        self.edge_embedding = ColumnEmbedding(config.edge_types, width)
        self.convs = nn.ModuleList(
            GINEConv(
                nn.Sequential(*_build_stage(width, 2 * width), *_build_stage(2 * width, width))
            )
            for _ in range(config.depth)
        )
        self.head = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, config.outputs)
        )

    def forward(self, batch: Batch) -> Tensor:
        x, edge_attr = self.vertex_embedding(batch.x), self.edge_embedding(batch.edge_attr)
        for conv in self.convs:
            x = x + conv(x, batch.edge_index, edge_attr)
        return self.head(global_add_pool(x, batch.batch, batch.num_graphs))


class GINETrainer(BaselineTrainer):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.data_list = to_data_list(self.graphs.graphs)

    def load_batches(self, batches: Sequence[Tensor]) -> Iterable[Batch]:
        device, sampler = self.runtime.device, [indices.tolist() for indices in batches]
        loader = DataLoader(self.data_list, batch_sampler=sampler, pin_memory=device.type == "cuda")
        return (batch.to(device, non_blocking=True) for batch in loader)


def to_data_list(graphs: Graphs) -> list[Data]:
    items = []
    bounds = pairwise(graphs.vertex_ptr.tolist()), pairwise(graphs.edge_ptr.tolist())
    for (first, last), edges, y in zip(*bounds, graphs.y, strict=True):
        directed = graphs.edges[slice(*edges)].T - first
        edge_index = torch.cat([directed, directed.flip(0)], 1)
        edge_attr = graphs.edge_attr[slice(*edges)].repeat(2, 1)
        items.append(Data(graphs.x[first:last], edge_index, edge_attr, y[None]))
    return items


def _build_stage(in_channels: int, out_channels: int) -> list[nn.Module]:
    linear = nn.Linear(in_channels, out_channels, bias=False)
    return [linear, MaskedNorm(out_channels), nn.ReLU(inplace=True)]
