import pytest
import torch
from torch_geometric import transforms
from torch_geometric.data import Batch, Data, HeteroData, InMemoryDataset
from torch_geometric.loader import DataLoader

from schur_triton import AddInstances, Graphs, Template, match
from schur_triton.matching import search
from tests.modes import DEVICE
from tests.schur_triton.molecules import MIXED, RINGS, molecule, trained_model

TEMPLATES = (*RINGS, Template.star(4), Template.from_smiles("n1ccccc1", {"C": 6, "N": 7}))


class Molecules(InMemoryDataset):
    processed_file_names = "molecules.pt"

    def __init__(self, root, transform=None, pre_transform=None):
        super().__init__(str(root), transform, pre_transform)
        torch.serialization.add_safe_globals([Data])
        torch.load(self.processed_paths[0], weights_only=True)
        self.load(self.processed_paths[0])

    def process(self):
        self.save(
            list(map(self.pre_transform or Data.clone, build_molecules())), self.processed_paths[0]
        )


def build_molecules():
    return [molecule(smiles) for smiles in MIXED]


def list_tensors(batch):
    maps = batch.vertex_to_edge, batch.vertex_to_instance, batch.edge_to_instance
    rows = [row_map.tensors() for row_map in (*maps, batch.vertex_to_graph)]
    return [*vars(batch.graphs).values(), batch.instance_counts, batch.buckets.table, *rows]


def assert_matches_graphs_input(actual, data):
    expected = match(Graphs.from_data(data), actual.templates)
    torch.testing.assert_close(
        list_tensors(actual.to("cpu")), list_tensors(expected), rtol=0, atol=0
    )


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("role", ["pre_transform", "transform"])
def test_loader_batches_reuse_stored_instances(tmp_path, monkeypatch, role, workers):
    dataset = Molecules(tmp_path, **{role: AddInstances(TEMPLATES)})
    # The last batch is one atom.
    batches = list(DataLoader(dataset, batch_size=3, num_workers=workers))
    with monkeypatch.context() as patch:
        patch.delattr(search, "find_instances")
        actual = [match(data, TEMPLATES) for data in batches]
    assert list(map(len, actual)) == [3, 3, 1]
    for pair in zip(actual, batches, strict=True):
        assert_matches_graphs_input(*pair)


def test_data_with_no_stored_instances_and_edges_in_any_order():
    data = Batch.from_data_list(build_molecules())
    shuffled, order = data.clone(), torch.randperm(data.num_edges)
    shuffled.edge_index, shuffled.edge_attr = data.edge_index[:, order], data.edge_attr[order]
    assert_matches_graphs_input(match(shuffled, TEMPLATES), data)
    for one in (build_molecules()[0], Data(num_nodes=2)):
        assert_matches_graphs_input(match(one, TEMPLATES), one)


def test_model_accepts_a_matched_pyg_batch():
    model = trained_model()
    data = Batch.from_data_list(list(map(AddInstances(RINGS), build_molecules()))).to(DEVICE)
    expected = model(match(Graphs.from_data(build_molecules()), RINGS).to(DEVICE))
    assert torch.equal(model(match(data, RINGS)), expected)


def test_later_transforms_preserve_stored_instances():
    # Benzene has as many rows of instances as it has atoms and bonds.
    benzene, rings = molecule("c1ccccc1"), [Template.cycle(6)]
    benzene.edge_attr = benzene.edge_attr.float()
    steps = AddInstances(rings), transforms.ToUndirected(), transforms.VirtualNode()
    data = transforms.Compose(steps)(benzene)
    assert match(data, rings).instances(rings[0]).sort().values.tolist() == [[0, 1, 2, 3, 4, 5]]
    assert "schur_instances" not in benzene


def test_stored_format_is_stable():
    """Processed data sets on disk hold this `repr`, these keys and this layout."""
    ring = Template.branched_ring(3, [0], exact=True)
    transform = AddInstances([Template.cycle(3), Template.path(2).where([6, 7]), ring])
    assert repr(transform) == (
        "AddInstances([Template.cycle(3), Template.path(2).where(labels=[6, 7]), "
        "Template.branched_ring(3, [0]).where(degrees=[3, 2, 2, None])])"
    )
    stored = {
        "counts_4110bc0828305751": torch.tensor([[1, 1, 1]]),
        "vertices_4110bc0828305751": torch.tensor([0, 1, 2, 2, 3, 2, 0, 1, 3], dtype=torch.int32),
    }
    torch.testing.assert_close(transform(molecule("C1CC1N")).schur_instances, stored)


def test_stale_instances_are_never_used():
    data = AddInstances([Template.cycle(5)])(molecule("c1ccccc1"))
    with pytest.warns(UserWarning, match="those of other templates"):
        assert match(data, [Template.cycle(6)]).buckets.counts == (1,)
    data = AddInstances(RINGS)(data)
    data.edge_index, data.edge_attr = data.edge_index[:, 1:], data.edge_attr[1:]
    with pytest.raises(ValueError, match="apply AddInstances after every transform"):
        match(data, RINGS)


def test_directed_edge_attr_is_accepted_with_edge_attr_false():
    data = transforms.ToUndirected()(molecule("C1CC1"))
    data.x, data.y = torch.randn(3, 4, requires_grad=True), torch.arange(3)
    data.edge_attr = torch.randn(6, 2)
    data = AddInstances(RINGS)(data)
    with pytest.raises(ValueError, match=r"two different values.*edge_attr=False"):
        match(data, RINGS)
    assert match(data, RINGS, edge_attr=False).buckets.counts[0] == 1


def test_invalid_input_is_rejected():
    data = Batch.from_data_list(build_molecules())
    with pytest.raises(ValueError, match="AddInstances takes one graph"):
        AddInstances(RINGS)(data)
    data.edge_index[1, 0] = 8
    with pytest.raises(ValueError, match=r"graph 0 has the edge \(0, 8\), but .* 8 vertices"):
        match(data, RINGS)
    for other in (build_molecules(), HeteroData()):
        with pytest.raises(TypeError, match="must be Graphs, or a PyG Data or Batch"):
            match(other, RINGS)
    with pytest.raises(ValueError, match="need an edge_index"):
        match(Data(adj_t=torch.eye(2).to_sparse(), num_nodes=2), RINGS)


def test_graph_boundaries_come_from_batch_where_ptr_is_absent_or_stale():
    pair = Batch.from_data_list([molecule("c1ccccc1"), molecule("C1CCCC1")])
    without_ptr = Data(x=pair.x, edge_index=pair.edge_index, batch=pair.batch)
    for data, expected in (
        (Batch.from_data_list([pair, pair]), [0, 6, 11, 17, 22]),
        (without_ptr, [0, 6, 11]),
        (pair.subgraph(torch.arange(11) != 0), [0, 5, 10]),
    ):
        assert match(data, RINGS).graphs.vertex_ptr.tolist() == expected
    with pytest.raises(ValueError, match="holds several graphs"):
        Graphs.from_data(without_ptr)
    without_ptr.batch = pair.batch.flip(0)
    with pytest.raises(ValueError, match="sorted from 0, to give a ptr"):
        match(without_ptr, RINGS)
