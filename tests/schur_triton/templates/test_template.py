import copy
import dataclasses
import pickle
from itertools import combinations, permutations, product

import networkx as nx
import pytest
import torch

from schur_triton.templates import symmetry
from schur_triton.templates.template import Template, paper_templates

RING = Template.cycle(4)
SMALL_GRAPHS = [graph for graph in nx.graph_atlas_g()[1:209] if nx.is_connected(graph)]

# Colour refinement alone cannot tell these graphs' vertices apart.
REGULAR_GRAPHS = [
    nx.frucht_graph(),
    nx.petersen_graph(),
    nx.complement(nx.disjoint_union(nx.cycle_graph(3), nx.cycle_graph(4))),
    *(nx.random_regular_graph(3, 10, seed=seed) for seed in range(4)),
]


def list_automorphisms(graph):
    return list(nx.isomorphism.GraphMatcher(graph, graph).isomorphisms_iter())


def test_vertices_follow_the_graphs_node_order():
    graph = nx.Graph()
    graph.add_nodes_from(["leaf", "end", "middle"])
    graph.add_edges_from([("middle", "end"), ("middle", "leaf")])
    template = Template(graph)
    assert (template.num_vertices, template.edges) == (3, ((0, 2), (1, 2)))
    assert template.orbits == (0, 0, 1)
    assert template != Template(nx.path_graph(3))


def test_a_template_is_an_immutable_value():
    graph = nx.cycle_graph("abcdef")
    template = Template(graph)
    graph.add_edge("a", "d")
    copies = [template, pickle.loads(pickle.dumps(template)), copy.deepcopy(template)]
    assert set(copies) == {Template.cycle(6)}
    with pytest.raises(dataclasses.FrozenInstanceError):
        template.num_vertices = 7
    template.basis.zero_()
    assert template.basis.any()


def test_repr():
    assert repr(Template(nx.cycle_graph(6))) == "Template.cycle(6)"
    assert repr(Template(nx.path_graph(2))) == "Template.path(2)"
    labelled = Template.star(4).where([{2, 1}, None, None, None], [5, 1, 1, 1], label_column=2)
    for template in [labelled, *paper_templates(), *map(Template, SMALL_GRAPHS)]:
        assert eval(repr(template)) == template == pickle.loads(pickle.dumps(template))


@pytest.mark.parametrize(
    ("graph", "error", "message"),
    [
        ([(0, 1)], TypeError, "networkx Graph, not a list"),
        (nx.DiGraph([(0, 1)]), TypeError, "not a DiGraph"),
        (nx.MultiGraph([(0, 1)]), TypeError, "not a MultiGraph"),
        (nx.Graph(), ValueError, "at least one vertex"),
        (nx.Graph([("a", "b"), ("b", "b")]), ValueError, "self-loop, but node 'b'"),
        (nx.empty_graph(2), ValueError, "2 components"),
    ],
)
def test_invalid_graphs_are_rejected(graph, error, message):
    with pytest.raises(error, match=message):
        Template(graph)


def test_a_cycle_needs_three_vertices():
    with pytest.raises(ValueError, match="at least 3 vertices, not 2"):
        Template.cycle(2)


@pytest.mark.parametrize(
    ("graph", "multiplicities", "num_orbits"),
    [
        (nx.path_graph(1), (1,), 1),
        (nx.cycle_graph(5), (2, 2, 1), 1),
        (nx.cycle_graph(6), (1, 2, 2, 1), 1),
        (nx.cycle_graph(40), (1, *[2] * 19, 1), 1),
        (nx.path_graph(40), (1,) * 40, 20),
        (nx.star_graph(39), (1, 38, 1), 2),
        (nx.complete_graph(40), (39, 1), 1),
        (nx.hypercube_graph(5), (1, 5, 10, 10, 5, 1), 1),
    ],
)
def test_known_eigenspaces_and_orbits(graph, multiplicities, num_orbits):
    template = Template(graph)
    assert template.multiplicities == multiplicities
    assert template.num_eigenspaces == len(multiplicities)
    assert template.num_orbits == num_orbits


def test_the_basis_diagonalises_the_laplacian():
    for graph in SMALL_GRAPHS:
        template = Template(graph)
        adjacency = torch.from_numpy(nx.to_numpy_array(graph))
        basis, values = template.basis, torch.tensor(template.eigenvalues, dtype=torch.float64)
        spectrum = values.repeat_interleave(torch.tensor(template.multiplicities))
        torch.testing.assert_close(basis.T @ basis, torch.eye(len(graph), dtype=torch.float64))
        torch.testing.assert_close(
            (basis * spectrum) @ basis.T, adjacency.sum(1).diag() - adjacency
        )
        assert (values.diff() < -1e-3).all()
        assert values[-1] == 0


def test_edge_weights_are_rejected():
    with pytest.raises(ValueError, match=r"no edge weights, but the edge \(0, 1\)"):
        Template(nx.Graph([(0, 1, {"weight": 5.0})]))
    assert Template(nx.Graph([(0, 1, {"weight": 1.0})])) == Template.path(2)


@pytest.mark.parametrize("k", range(5))
def test_orbits_match_the_enumerated_group(k):
    for graph in SMALL_GRAPHS + REGULAR_GRAPHS if k < 3 else SMALL_GRAPHS[:30]:
        template = Template(graph)
        group = list_automorphisms(template.to_networkx())
        orbit_ids, expected = {}, []
        for vertices in product(range(len(graph)), repeat=k):
            representative = min([image[v] for v in vertices] for image in group)
            expected.append(orbit_ids.setdefault(tuple(representative), len(orbit_ids)))
        assert torch.equal(template.tuple_orbits(k), torch.tensor(expected).view([len(graph)] * k))


def test_large_groups_are_not_enumerated():
    clique, star = Template(nx.complete_graph(12)), Template(nx.star_graph(12))
    assert (clique.num_equivariant_maps, star.num_equivariant_maps) == (2, 5)
    # Bell numbers: the partitions of 4 indices, and of 4 indices and the centre.
    assert [int(t.tuple_orbits(4).max()) + 1 for t in (clique, star)] == [15, 52]


def test_symmetry_breaking_keeps_one_embedding_per_instance():
    for graph in SMALL_GRAPHS + REGULAR_GRAPHS:
        graph = Template(graph).to_networkx()
        neighbours = [frozenset(graph[vertex]) for vertex in graph]
        greater = symmetry.find_automorphisms(neighbours, [0] * len(graph)).greater
        group = list_automorphisms(graph)
        orders = permutations(graph) if len(graph) < 5 else [torch.randperm(len(graph)).tolist()]
        for order in orders:
            accepted = [
                all(order[image[v]] < order[image[w]] for v in graph for w in greater[v])
                for image in group
            ]
            assert sum(accepted) == 1


def test_equivalent_constructors_return_equal_templates():
    toluene = Template.branched_ring(6, [0])
    edges = [(0, 6), *nx.cycle_graph(6).edges]
    assert Template.from_edges(edges) == Template.from_edges(torch.tensor(edges)) == toluene
    assert Template.from_smiles("c1(ccccc1)C") == Template.from_smiles("[H]N1(CCCCC1)*") == toluene
    assert Template.from_edges([]) == Template.from_smiles("C") == Template.star(1)
    pyrrole = Template.from_smiles("n1cccc1", {"C": {0, 4}, "N": 2}, label_column=1)
    assert pyrrole == Template(nx.cycle_graph(5), [2, *[(4, 0)] * 4], label_column=1)
    assert pyrrole.where(degrees=[2] * 5).constraints[0] == ((2,), 1, 2)


def test_the_papers_templates_are_sixteen_different_graphs():
    graphs = [template.to_networkx() for template in paper_templates()]
    assert len(graphs) == 16
    assert not any(nx.is_isomorphic(*pair) for pair in combinations(graphs, 2))
    assert all(template.constant_is_eigenspace for template in paper_templates())


@pytest.mark.parametrize("constraint", [{"labels": [1] + [0] * 5}, {"degrees": [3] + [2] * 5}])
def test_constraints_break_symmetry_and_enter_the_laplacian(constraint):
    ring = Template.cycle(6)
    marked = ring.where(**constraint)
    assert (marked.orbits, marked.num_automorphisms) == ((0, 1, 2, 3, 2, 1), 2)
    assert (marked.num_eigenspaces, marked.num_equivariant_maps) == (6, 20)
    assert not marked.constant_is_eigenspace
    assert torch.equal(marked.laplacian - ring.laplacian, torch.eye(6)[0].diag().double())
    values = torch.tensor(marked.eigenvalues, dtype=torch.float64)
    torch.testing.assert_close((marked.basis * values) @ marked.basis.T, marked.laplacian)


def test_constraints_that_break_no_symmetry_keep_the_laplacian():
    star = Template.star(4)
    labelled = star.where([7, 6, 6, 6])
    assert labelled.constant_is_eigenspace
    assert torch.equal(labelled.laplacian, star.laplacian)


def test_irreps_of_complex_type_are_counted():
    pinwheel = Template.cycle(9).where([0, 1, 2] * 3)
    assert (pinwheel.num_automorphisms, pinwheel.num_irreps) == (3, 9)
    assert pinwheel.num_equivariant_maps == 27


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: RING.where([7, None, None, None]), ValueError, "vertices 0 and 1 .* overlap"),
        (lambda: RING.where([{1, 2}, 2, 2, 2]), ValueError, "overlap without being equal"),
        (lambda: RING.where(degrees=[3, None, 3, None]), ValueError, "overlap without"),
        (lambda: RING.where([1, 2]), ValueError, "labels has 2 entries, but .* 4 vertices"),
        (lambda: RING.where({0: 1, 1: 1, 2: 1, 3: 0}), TypeError, "labels must be a sequence"),
        (lambda: RING.where("CCCN"), TypeError, r"labels\[0\] must be an integer, not 'C'"),
        (lambda: RING.where([(), 1, 1, 1]), ValueError, r"labels\[0\] is empty"),
        (lambda: RING.where(degrees=[2, 2, 1, 2]), ValueError, r"degrees\[2\] is 1, but"),
        (lambda: Template.from_edges([(0, 1, 2), (1, 2, 0)]), ValueError, "transpose"),
        (lambda: Template.from_edges([(1, 2)]), ValueError, "from 0 with no gap"),
        (lambda: Template.from_smiles("C1CC"), ValueError, "'C1CC' is not a SMILES"),
        (lambda: Template.from_smiles("CC C"), ValueError, "'CC C' is not a SMILES"),
        (lambda: Template.from_smiles("C.C"), ValueError, "2 components"),
        (lambda: Template.from_smiles("CN", {"C": 0}), ValueError, "the element N in 'CN'"),
        (lambda: Template.branched_ring(5, [5]), ValueError, "ring vertices below 5"),
        (lambda: Template.star(0), ValueError, "at least 1 vertex, not 0"),
    ],
)
def test_invalid_templates_are_rejected(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_wildcard_is_accepted_when_other_constraints_disambiguate_it():
    para = Template.cycle(6).where([7, 6, 6, 6, 6, 6], [None, None, None, 3, None, None])
    assert para.num_automorphisms == 2
