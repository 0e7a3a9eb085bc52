import subprocess
import sys
from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from schur_triton.data.graphs import Graphs
from schur_triton.matching import adjacency, search
from schur_triton.matching.search import TooManyInstances, find_instances
from schur_triton.templates.template import Template, paper_templates

RINGS = [Template.cycle(size) for size in range(3, 9)]

CUBANE = nx.cubical_graph()
BICYCLOOCTANE = nx.Graph([*nx.cycle_graph(6).edges, (0, 6), (6, 7), (7, 3)])
NAPHTHALENE = nx.Graph([*nx.cycle_graph(10).edges, (0, 5)])


def join_graphs(*graphs):
    """Joins networkx graphs whose nodes are 0, ..., n - 1."""
    edges = torch.tensor([edge for graph in graphs for edge in graph.edges]).reshape(-1, 2)
    num_nodes = torch.tensor([len(graph) for graph in graphs])
    return Graphs.from_arrays(num_nodes, torch.tensor([g.size() for g in graphs]), edges.T)


def get_vertex_sets(instances):
    return sorted(sorted(row) for row in instances.tolist())


def count_matches(graphs, templates, **options):
    return [len(instances) for instances in find_instances(graphs, templates, **options)]


def satisfies_constraint(vertex, pattern_vertex):
    categories, column, degree = pattern_vertex["constraint"]
    has_label = not categories or vertex["x"][column] in categories
    return has_label and degree in (-1, vertex["degree"])


def assert_matches_networkx(graphs, templates):
    x = [row or [0, 0] for graph in graphs for _, row in graph.nodes(data="x")]
    joined = replace(join_graphs(*graphs), x=torch.tensor(x))
    union = nx.empty_graph(joined.num_vertices)
    union.add_edges_from(joined.edges.tolist())
    union.add_nodes_from(
        (v, {"x": x[v], "degree": degree}) for v, degree in dict(union.degree).items()
    )
    for template, instances in zip(templates, find_instances(joined, templates), strict=True):
        pattern = template.to_networkx()
        nx.set_node_attributes(pattern, dict(enumerate(template.constraints)), "constraint")
        matcher = nx.isomorphism.GraphMatcher(union, pattern, satisfies_constraint)
        embeddings = {tuple(sorted(m, key=m.get)) for m in matcher.subgraph_isomorphisms_iter()}
        expected = set(map(frozenset, embeddings))
        assert get_vertex_sets(instances) == sorted(map(sorted, expected))
        assert set(map(tuple, instances.tolist())) <= embeddings
        # So the ways in which a vertex set matches differ only by automorphisms.
        assert len(embeddings) == len(expected) * template.num_automorphisms
        assert instances.dtype == torch.int64
        assert instances.shape[1] == template.num_vertices
        graph = torch.bucketize(instances[:, 0].contiguous(), joined.vertex_ptr, right=True)
        assert (graph.diff() >= 0).all()


@st.composite
def random_graphs(draw):
    size, density = draw(st.integers(0, 9)), draw(st.sampled_from([0.4, 0.25, 0.6, 0.85]))
    return nx.gnp_random_graph(size, density, seed=draw(st.integers(0, 1000)))


@st.composite
def graphs_and_templates(draw):
    """Each template is planted in one graph, so that there is always something to find."""
    graphs, templates = draw(st.lists(random_graphs(), max_size=3)), []
    for _ in range(draw(st.integers(1, 3))):
        host = nx.gnp_random_graph(9, draw(st.floats(0.3, 0.8)), seed=draw(st.integers(0, 1000)))
        reached = list(nx.dfs_preorder_nodes(host, 0))[: 6 - draw(st.integers(0, 5))]
        template = nx.empty_graph(draw(st.permutations(reached)))
        template.add_edges_from(host.subgraph(reached).edges)
        templates.append(Template(template))
        graphs.insert(draw(st.integers(0, len(graphs))), host)
    return graphs, templates


@st.composite
def labelled_graphs_and_templates(draw):
    """Each template's constraints are met where it is planted. Some are wildcards or sets."""
    graphs, templates, random = [], [], draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, 2))):
        host = nx.gnp_random_graph(10, random.uniform(0.2, 0.8), seed=random.randrange(1000))
        x = {v: [random.randrange(2), random.choice([0, 0, 1, 2])] for v in host}
        nx.set_node_attributes(host, x, "x")
        reached = list(nx.dfs_preorder_nodes(host, 0))[: random.randint(2, 6)]
        shape = nx.empty_graph(random.sample(reached, len(reached)))
        shape.add_edges_from(host.subgraph(reached).edges)
        column, labelled, bound = random.randrange(2), *random.choices([0, 0.6, 1, 1], k=2)
        labels = [{x[v][column], random.choice([x[v][column]] * 5 + [2])} for v in shape]
        try:
            template = Template(
                shape,
                [label if random.random() < labelled else None for label in labels],
                [host.degree[v] if random.random() < bound / 2 else None for v in shape],
                column,
            )
        except ValueError:
            reject()
        graphs.append(host)
        templates += [template, Template(shape)]
    return graphs, templates


def shrink_chunks(monkeypatch):
    monkeypatch.setattr(search, "_CHUNK_VERTICES", 20)
    monkeypatch.setattr(search, "_CHUNK_ELEMENTS", 12)
    monkeypatch.setattr(adjacency, "_TABLE_BYTES", 40)


@settings(max_examples=60)
@given(graphs_and_templates())
def test_random_templates_match_as_in_networkx(case):
    assert_matches_networkx(*case)


@given(graphs_and_templates())
def test_random_templates_match_as_in_networkx_in_tiny_chunks(case):
    with pytest.MonkeyPatch.context() as monkeypatch:
        shrink_chunks(monkeypatch)
        assert_matches_networkx(*case)


@settings(max_examples=100)
@given(labelled_graphs_and_templates(), st.booleans())
def test_labelled_templates_match_as_in_networkx(case, in_tiny_chunks):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if in_tiny_chunks:
            shrink_chunks(monkeypatch)
        assert_matches_networkx(*case)


def test_the_papers_templates_match_as_in_networkx():
    shapes = [template.to_networkx() for template in paper_templates()]
    assert_matches_networkx([*shapes, NAPHTHALENE, BICYCLOOCTANE], paper_templates())
    # The ring of meta-xylene is not that of toluene, unless further branches are allowed.
    xylene = join_graphs(Template.branched_ring(6, [0, 2]).to_networkx())
    assert count_matches(
        xylene, [Template.branched_ring(6, [0], exact) for exact in (True, False)]
    ) == [
        0,
        2,
    ]


def test_every_template_up_to_five_vertices_in_one_search():
    templates = [Template(graph) for graph in nx.graph_atlas_g()[1:53] if nx.is_connected(graph)]
    graphs = [nx.gnp_random_graph(9, density, seed=1) for density in (0.3, 0.5, 0.8)]
    assert_matches_networkx(graphs, templates)


def test_instances_are_independent_of_other_graphs_and_chunk_size(monkeypatch):
    graphs = [nx.gnp_random_graph(14, 0.3, seed=seed) for seed in range(3)]
    templates = [*RINGS, Template(nx.star_graph(3)), RINGS[0]]
    expected = [
        torch.cat([find_instances(join_graphs(g), [t])[0] + 14 * i for i, g in enumerate(graphs)])
        for t in templates
    ]
    torch.testing.assert_close(find_instances(join_graphs(*graphs), templates), expected)
    shrink_chunks(monkeypatch)
    torch.testing.assert_close(find_instances(join_graphs(*graphs), templates), expected)


@pytest.mark.parametrize(
    ("molecule", "rings"),
    [(CUBANE, {4: 6, 6: 4}), (BICYCLOOCTANE, {6: 3}), (NAPHTHALENE, {6: 2})],
    ids=["cubane", "bicyclooctane", "naphthalene"],
)
def test_fused_rings_are_invariant_to_vertex_permutation(molecule, rings):
    sizes = range(3, 11)
    templates = [Template.cycle(size) for size in sizes]
    expected = find_instances(join_graphs(molecule), templates)
    assert [len(instances) for instances in expected] == [rings.get(size, 0) for size in sizes]

    edges = torch.tensor(list(molecule.edges))
    for _ in range(5):
        new_index = torch.randperm(len(molecule))
        edge_index = new_index[edges[torch.randperm(len(edges))]].T
        actual = find_instances(Graphs.from_edge_index(edge_index, len(molecule)), templates)
        assert [get_vertex_sets(rows) for rows in actual] == [
            get_vertex_sets(new_index[e]) for e in expected
        ]


def test_duplicate_edges_and_self_loops_do_not_change_instances():
    edges = torch.tensor(list(CUBANE.edges))
    redundant = torch.cat([edges, edges[:5].flip(1), edges[3:7], torch.tensor([[2, 2], [7, 7]])])
    graphs = Graphs.from_edge_index(redundant[torch.randperm(len(redundant))].T.int(), 8)
    torch.testing.assert_close(
        find_instances(graphs, RINGS), find_instances(join_graphs(CUBANE), RINGS)
    )


@pytest.mark.parametrize("sizes", [[], [0], [1], [0, 3, 0]])
def test_sets_with_no_edge(sizes):
    graphs = join_graphs(*map(nx.empty_graph, sizes))
    rings, vertices = find_instances(graphs, [Template.cycle(5), Template(nx.empty_graph(1))])
    assert rings.shape == (0, 5)
    assert vertices.tolist() == [[vertex] for vertex in range(sum(sizes))]


def test_the_complete_graph_has_only_triangles():
    assert count_matches(join_graphs(nx.complete_graph(30)), RINGS) == [4060, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("family", "expected"),
    [(nx.complete_graph, 41), (nx.star_graph, 41), (nx.path_graph, 2), (nx.cycle_graph, 0)],
)
def test_large_symmetric_templates(family, expected):
    assert count_matches(join_graphs(family(41), family(40)), [Template(family(40))]) == [
        expected + 1
    ]


def test_one_large_graph_with_a_hub():
    assert count_matches(join_graphs(nx.wheel_graph(30_001)), RINGS) == [30_000, 0, 0, 0, 0, 0]


def test_million_vertex_graph_is_within_the_default_limit():
    rails = torch.arange(1_000_000).view(-1, 2)
    edges = torch.cat([rails, torch.stack([rails[:-1].flatten(), rails[1:].flatten()], 1)])
    ladder = Graphs.from_edge_index(edges.T, 1_000_000)
    assert count_matches(ladder, RINGS[:2]) == [0, 499_999]


def test_max_instances_applies_per_graph_and_template(monkeypatch):
    shrink_chunks(monkeypatch)
    graphs = join_graphs(NAPHTHALENE, NAPHTHALENE, BICYCLOOCTANE, CUBANE, CUBANE)
    assert count_matches(graphs, RINGS, max_instances=6) == [0, 12, 0, 15, 0, 0]
    message = r"graph 3 has more instances of Template.cycle\(4\) than max_instances=5"
    with pytest.raises(TooManyInstances, match=message):
        find_instances(graphs, RINGS, max_instances=5)


def test_partial_match_limit_rejects_hubs_with_no_instance():
    graphs = join_graphs(CUBANE, nx.complete_bipartite_graph(2, 20_000))
    message = r"graph 1 has more partial matches of Template.cycle\(5\) than max_instances"
    with pytest.raises(TooManyInstances, match=message):
        find_instances(graphs, [Template.cycle(5)])


MATCH_IN_4_GB = """
import resource
import torch
from schur_triton.data.graphs import Graphs
from schur_triton.matching.search import TooManyInstances, find_instances
from schur_triton.templates.template import Template

# Not RLIMIT_AS: a CUDA build of torch maps more than 4 GB of libraries.
resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
edges = torch.cartesian_prod(torch.arange(300), torch.arange(300, 600))
try:
    find_instances(Graphs.from_edge_index(edges.T, 600), [Template.cycle(k) for k in range(3, 9)])
except TooManyInstances as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_two_billion_rings_are_rejected_in_bounded_memory():
    run = subprocess.run([sys.executable, "-c", MATCH_IN_4_GB], capture_output=True, text=True)
    expected = "graph 0 has more instances of Template.cycle(4) than max_instances"
    assert expected in run.stdout, run.stderr


def test_invalid_arguments_are_rejected():
    with pytest.raises(TypeError, match="templates must hold Template objects"):
        find_instances(join_graphs(CUBANE), [nx.cycle_graph(4)])
    graphs, labelled = join_graphs(CUBANE), Template.path(2).where([0, 1], label_column=1)
    with pytest.raises(ValueError, match=r"label_column=1, but x has shape \[8, 1\]"):
        find_instances(graphs, [labelled])
    with pytest.raises(TypeError, match="need integer categories in x"):
        find_instances(replace(graphs, x=torch.zeros(8, 2)), [labelled])
    with pytest.raises(ValueError, match="max_instances must not be negative"):
        find_instances(join_graphs(CUBANE), RINGS, max_instances=-1)


def read_table(path):
    return torch.from_numpy(np.loadtxt(path, dtype=np.int64, delimiter=","))


def read_zinc(directory):
    with np.load(directory / "zinc12k.npz") as arrays:
        parts = [
            np.concatenate([arrays[f"{split}_{name}"] for split in ("train", "val", "test")], -1)
            for name in ("num_nodes", "num_edges", "edge_index")
        ]
    return Graphs.from_arrays(*map(torch.from_numpy, parts))


def read_ogb(directory):
    names = ("num-node-list", "num-edge-list", "edge")
    num_nodes, num_edges, edges = (read_table(directory / f"raw/{name}.csv.gz") for name in names)
    return Graphs.from_arrays(num_nodes, num_edges, edges.T)


def read_tu(directory):
    edges, graph = (
        read_table(directory / f"raw/{directory.name}_{name}.txt") - 1
        for name in ("A", "graph_indicator")
    )
    edge_graph, order = graph[edges[:, 0]].sort(stable=True)
    local = edges[order].T - torch.searchsorted(graph, edge_graph)
    return Graphs.from_arrays(graph.bincount(), edge_graph.bincount(), local)


@pytest.mark.parametrize(
    ("name", "read", "totals", "max_per_graph"),
    [
        ("ZINC", read_zinc, [769, 192, 10221, 21637, 423, 129], [2, 2, 4, 6, 2, 3]),
        ("ogbg_molhiv", read_ogb, [1106, 1322, 28587, 92524, 2523, 1854], [20, 12, 16, 32, 6, 10]),
        (
            "PROTEINS",
            read_tu,
            [30501, 15671, 6328, 9709, 6006, 10132],
            [534, 466, 143, 323, 214, 577],
        ),
        (
            "IMDB-BINARY",
            read_tu,
            [391991, 1094, 436, 460, 375, 252],
            [6985, 380, 173, 261, 325, 239],
        ),
    ],
)
def test_ring_counts_of_the_benchmarks(shared, name, read, totals, max_per_graph):
    graphs = read(shared / "data" / name)
    actual = find_instances(graphs, RINGS)
    assert [len(rings) for rings in actual] == totals
    graph_ids = [torch.bucketize(rings.amin(1), graphs.vertex_ptr, right=True) for rings in actual]
    assert [int(graph.bincount().max()) for graph in graph_ids] == max_per_graph
