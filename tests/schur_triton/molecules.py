"""Small batches of molecules, and models whose weights are all far from their initial values."""

import torch
from rdkit import Chem
from torch_geometric.data import Data

from schur_triton import Graphs, ModelConfig, SchurNet, Template, match
from tests.modes import DEVICE

RINGS = tuple(map(Template.cycle, range(3, 9)))
BRANCHED = (*RINGS[2:4], Template.branched_ring(6, [0]))
LABELLED = (RINGS[3], Template.from_smiles("n1ccccc1", elements={"C": 6, "N": 7}))
CUBANE, BICYCLE, NAPHTHALENE = "C12C3C4C1C5C2C3C45", "C1CC2CCC1CC2", "c1ccc2ccccc2c1"
MIXED = [CUBANE, "CCO", "C1CC1c1ccncc1", "[Na+]", "O=C1CCC2CC12", NAPHTHALENE, "C"]
# The model that trains on ZINC by default.
LIGHT = {"layer": "eigenvalue", "folded": True, "wiring": "chain", "readout": "additive"}


def molecule(smiles):
    mol = Chem.MolFromSmiles(smiles)
    bonds = [(b.GetBeginAtomIdx(), b.GetEndAtomIdx(), int(b.GetBondType())) for b in mol.GetBonds()]
    columns = torch.tensor(bonds, dtype=torch.long).view(-1, 3).T
    x = torch.tensor([[atom.GetAtomicNum()] for atom in mol.GetAtoms()])
    return Data(x=x, edge_index=columns[:2], edge_attr=columns[2])


def permute_vertices(data):
    new_index, order = torch.randperm(data.num_nodes), torch.randperm(data.num_edges)
    return Data(
        x=data.x[new_index.argsort()],
        edge_index=new_index[data.edge_index[:, order]],
        edge_attr=data.edge_attr[order],
    )


def build_batch(items, templates=RINGS):
    data = [molecule(item) if isinstance(item, str) else item for item in items]
    return match(Graphs.from_data(data), templates).to(DEVICE)


def new_model(backend="auto", **settings):
    config = ModelConfig((20,), (13,), **{"width": 8, "depth": 2, "schur_channels": 2} | settings)
    return SchurNet(config, backend).to(DEVICE)


def build_noisy_model(**settings):
    """In float64, with random biases and updated norm statistics."""
    model = new_model(**settings).double()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
        for _ in range(2):
            model(build_batch(MIXED, model.config.templates))
    return model.eval()


def trained_model(**settings):
    model = new_model(**settings)
    batch = build_batch(MIXED, model.config.templates)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    y = torch.randn(len(batch), 1, device=DEVICE)
    for _ in range(15):
        optimizer.zero_grad()
        (model(batch) - y).square().mean().backward()
        optimizer.step()
    return model.eval()
