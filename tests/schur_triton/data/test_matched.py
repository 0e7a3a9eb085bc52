import networkx as nx
import pytest
import torch
from torch_geometric.data import Batch

from schur_kernels import Domains, gather, overlap_map
from schur_triton import Graphs, Template, match
from schur_triton.io.cache import get_cache_directory
from schur_triton.matching import search
from tests.schur_triton.molecules import MIXED, RINGS, build_batch, molecule

TEMPLATES = (*RINGS, Template(nx.star_graph(3)), Template(nx.path_graph(1)))
MAPS = ["vertex_to_edge", "vertex_to_instance", "edge_to_instance", "vertex_to_graph"]


def to_lists(row_map):
    return [tensor.tolist() for tensor in row_map.tensors()]


def get_contents(batch):
    graphs = [tensor.tolist() for tensor in vars(batch.graphs).values()]
    maps = [to_lists(getattr(batch, name)) for name in MAPS]
    return graphs, maps, batch.buckets.table.tolist(), batch.feature_ranges


def build_graphs(smiles):
    return Graphs.from_data(map(molecule, smiles))


@pytest.mark.parametrize("in_threads", [False, True])
def test_maps_equal_the_general_overlap_maps(in_threads, monkeypatch):
    if in_threads:
        monkeypatch.setattr("schur_triton.data.overlaps._MIN_PARALLEL_PAIRS", 0)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    batch = match(build_graphs(MIXED), TEMPLATES)
    vertices = Domains.from_buckets([torch.arange(batch.graphs.num_vertices)[:, None]])
    edges = Domains.from_buckets([batch.graphs.edges])
    instances = Domains.from_buckets([batch.instances(template) for template in TEMPLATES])
    assert to_lists(batch.vertex_to_edge) == to_lists(overlap_map(vertices, edges, 0, 0))
    assert to_lists(batch.vertex_to_instance) == to_lists(overlap_map(vertices, instances, 0, 1))
    assert to_lists(batch.edge_to_instance) == to_lists(overlap_map(edges, instances, 0, 1, 2))


@pytest.mark.parametrize("indices", [[5, 0, 3, 2], [6], [1, 3], list(range(7))], ids=str)
def test_select_equals_matching_those_graphs(indices):
    dataset = build_batch(MIXED, TEMPLATES)
    expected = get_contents(build_batch([MIXED[i] for i in indices], TEMPLATES))
    assert get_contents(dataset.select(indices)) == expected
    assert (
        get_contents(dataset.select(range(6, -1, -1)).select([6 - i for i in indices])) == expected
    )


def test_select_by_mask():
    batch = build_batch(MIXED[:2])
    assert get_contents(batch.select([False, True])) == get_contents(batch.select([1]))
    with pytest.raises(IndexError, match="a mask needs 2 entries"):
        batch.select([True])


def test_from_data_accepts_a_batch_and_a_single_graph():
    data = [molecule(smiles) for smiles in MIXED]
    for source, count in ((Batch.from_data_list(data), 7), (data[0], 1)):
        assert get_contents(match(Graphs.from_data(source), RINGS)) == get_contents(
            build_batch(data[:count])
        )


def test_column_to_edge_maps_edge_index_columns():
    edge_index = torch.tensor([[3, 0, 1, 1, 0, 2], [2, 1, 2, 1, 2, 3]])
    graphs = Graphs.from_edge_index(edge_index, 4)
    assert graphs.edges.tolist() == [[0, 1], [0, 2], [1, 2], [2, 3]]
    send_to_edges = graphs.column_to_edge(edge_index)
    on_edges = gather(10.0 ** torch.arange(6)[:, None], send_to_edges)
    assert on_edges.flatten().tolist() == [10, 10_000, 100, 100_001]
    assert gather(on_edges, send_to_edges.T).flatten().tolist() == [
        100_001,
        10,
        100,
        0,
        10_000,
        100_001,
    ]
    for absent in ([[0], [3]], [[3], [4]], [[0], [6]]):
        with pytest.raises(ValueError, match="not an edge of these graphs"):
            graphs.column_to_edge(torch.tensor(absent))


def test_select_rejects_invalid_indices():
    batch = build_batch(MIXED)
    for indices in ([7], [-1], [0.9]):
        with pytest.raises(IndexError, match="below 7"):
            batch.select(indices)
    with pytest.raises(ValueError, match="duplicates"):
        batch.select([1, 1])


@pytest.fixture
def searches(monkeypatch):
    calls, find = [], search.find_instances
    monkeypatch.setattr(search, "find_instances", lambda *a: calls.append(a) or find(*a))
    return calls


def test_cache_is_keyed_by_content_and_settings(searches):
    graphs = build_graphs(MIXED)
    first = get_contents(match(graphs, RINGS, cache=True))
    assert get_contents(match(build_graphs(MIXED), RINGS, cache=True)) == first
    assert len(searches) == 1
    assert match(graphs, RINGS[3:4], cache=True).buckets.counts == (7,)
    assert match(build_graphs(["C1CC1C"]), RINGS[:2], cache=True).buckets.counts == (1, 0)
    assert match(build_graphs(["C1CCC1"]), RINGS[:2], cache=True).buckets.counts == (0, 1)
    assert len(searches) == 4


def test_corrupt_cache_is_rebuilt(searches):
    first = get_contents(match(build_graphs(MIXED), RINGS, cache=True))
    [file] = get_cache_directory().iterdir()
    file.write_bytes(file.read_bytes()[:-20])
    assert get_contents(match(build_graphs(MIXED), RINGS, cache=True)) == first
    assert len(searches) == 2


def test_unwritable_cache_only_warns(caplog):
    get_cache_directory().write_text("not a directory")
    assert match(build_graphs(["C1CC1"]), RINGS[:1], cache=True).buckets.counts == (1,)
    assert "SCHUR_CACHE" in caplog.text


def test_complete_graph_edges_map_to_all_their_triangles():
    edge_index = torch.tensor(list(nx.complete_graph(30).edges)).T
    batch = match(Graphs.from_edge_index(edge_index, 30), RINGS)
    assert batch.buckets.counts == (4060, 0, 0, 0, 0, 0)
    assert batch.edge_to_instance.targets.ptr.diff().unique().tolist() == [2 * 28]


def test_the_cache_is_keyed_on_labels_and_constraints():
    ring = Template.cycle(6)
    pyridine, benzene = ring.where([7] + [6] * 5), ring.where([6] * 6)
    for smiles, template, count in [
        ("n1ccccc1", pyridine, 1),
        ("c1ccccc1", pyridine, 0),
        ("c1ccccc1", benzene, 1),
        ("c1ccccc1", benzene.where(degrees=[3] * 6), 0),
    ]:
        graphs = Graphs.from_data(molecule(smiles))
        assert match(graphs, [template], cache=True).buckets.counts == (count,)
