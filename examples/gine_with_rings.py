"""A GINE from PyG with a Schur layer on rings. The lines that add it are marked `# Schur`.

The task is to count the 6-rings of graphs in which every vertex has three neighbours. Message
passing cannot distinguish those graphs.
"""

import networkx as nx
import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GINEConv, global_add_pool
from torch_geometric.utils import from_networkx

from schur_triton import AddInstances, SchurConv, Template, match  # Schur

RINGS = [Template.cycle(5), Template.cycle(6)]  # Schur


class Net(nn.Module):
    def __init__(self, width: int = 16, depth: int = 2) -> None:
        super().__init__()
        self.atoms, self.bonds = nn.Embedding(1, width), nn.Embedding(1, width)
        self.convs = nn.ModuleList(GINEConv(nn.Linear(width, width)) for _ in range(depth))
        self.rings = nn.ModuleList(SchurConv(width, width, RINGS) for _ in range(depth))  # Schur
        self.output = nn.Linear(width, 1)

    def forward(self, data: Batch) -> Tensor:
        matched = match(data, RINGS)  # Schur
        x, edge_attr = self.atoms(data.x), self.bonds(data.edge_attr)
        for layer, conv in enumerate(self.convs):
            x = conv(x, data.edge_index, edge_attr).relu()
            x = x + self.rings[layer](x, matched)  # Schur
        return self.output(global_add_pool(x, data.batch) / 10)[:, 0]


def build_cubic_graph(seed: int) -> Data:
    graph = nx.random_regular_graph(3, 14, seed)
    data = from_networkx(graph)
    data.x = torch.zeros(data.num_nodes, dtype=torch.long)
    data.edge_attr = torch.zeros(data.num_edges, dtype=torch.long)
    data.y = float(sum(len(ring) == 6 for ring in nx.chordless_cycles(graph, 6)))
    return data


def main() -> float:
    """Returns the test error, as a fraction of the best constant prediction's."""
    torch.manual_seed(0)
    transform = AddInstances(RINGS)  # Schur. A PyG data set takes it as `pre_transform`.
    graphs = [transform(build_cubic_graph(seed)) for seed in range(120)]
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(20):
        for data in DataLoader(graphs[:96], batch_size=16, shuffle=True):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(data), data.y).backward()
            optimizer.step()

    test = Batch.from_data_list(graphs[96:])
    error = (model(test).detach() - test.y).abs().mean()
    constant = (test.y.median() - test.y).abs().mean()
    print(f"Test MAE {error:.2f}. Message passing alone cannot get below {constant:.2f}.")
    return float(error / constant)


if __name__ == "__main__":
    main()
