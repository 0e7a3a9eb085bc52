"""The layers beyond `SchurConv`: their theory, and their behaviour as torch modules."""

import copy
import math
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import product

import networkx as nx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from schur_kernels import gather, linmaps
from schur_triton import (
    Capacity,
    CompleteConv,
    EigenvalueConv,
    Graphs,
    SchurConv,
    Template,
    TensorConv,
    TransferConv,
    assert_equivariant,
    domains,
    live_rows,
    match,
    pad,
)
from schur_triton.nn import map_bases
from tests import oracle, oracle_maps
from tests.modes import DEVICE, needs_triton
from tests.schur_triton.matching.test_search import join_graphs
from tests.schur_triton.models.test_launches import launches  # noqa: F401
from tests.schur_triton.molecules import MIXED, build_batch

BRANCHED = Template.branched_ring(3, [0])
TEMPLATES = Template.cycle(3), BRANCHED, Template.cycle(6)
PYRIDINE = Template.cycle(6).where(labels=[7, 6, 6, 6, 6, 6])
# The smallest graph whose group is C3. One of its irreps is of complex type.
CHIRAL = Template.from_edges(
    (3 * a + i, 3 * b + (i + shift) % 3)
    for i in range(3)
    for a, b, shift in [(0, 0, 1), (0, 1, 0), (0, 2, 0), (1, 2, 0), (1, 0, 1)]
)
ORDERS = list(product(range(3), repeat=2))


def get_matrices(template, kind, *orders):
    return map_bases.build_instance_maps((template,), kind, *orders).factors[0].matrices()


def randomise_parameters(layer):
    for parameter in layer.double().parameters():
        parameter.data.normal_()
    return layer


@st.composite
def planted(draw, largest=5):
    """A random connected template, and random graphs of which the first holds it."""
    seed, density = draw(st.integers(0, 999)), draw(st.sampled_from([0.35, 0.5, 0.7]))
    hosts = [nx.gnp_random_graph(size, density, seed=seed + size) for size in (7, 4, 1)]
    reached = list(nx.dfs_preorder_nodes(hosts[0], 0))[: largest - draw(st.integers(0, 2))]
    return Template(hosts[0].subgraph(reached)), hosts


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("template", [Template.cycle(4), BRANCHED, Template.star(4)], ids=repr)
def test_schur_maps_are_those_of_theorem_3(template, order):
    indices = product(range(template.num_eigenspaces), repeat=order)
    of_type = Counter(tuple(sorted(index)) for index in indices)
    maps = get_matrices(template, "schur", order, order)
    assert len(maps) == sum(count**2 for count in of_type.values())
    assert oracle_maps.are_independent(maps)
    oracle.assert_matches(maps, oracle_maps.build_schur_maps(template.to_networkx(), order))


@pytest.mark.parametrize("template", [*TEMPLATES, PYRIDINE, CHIRAL], ids=repr)
def test_schur_conv_has_an_independent_map_for_each_eigenspace(template):
    hosts = join_graphs(template.to_networkx())
    if template == PYRIDINE:
        hosts = replace(hosts, x=torch.tensor([[7, 6, 6, 6, 6, 6]]).T)
    size, batch = template.num_vertices, match(hosts, [template])
    conv, rows = SchurConv(size, size, [template], "instance"), torch.eye(size).double()
    # With one weight the identity and the others zero, the layer shows that weight's map.
    weights = torch.eye(len(conv.weight))[..., None, None] * rows
    maps = torch.stack([conv.apply_with(weight, None, rows, batch) for weight in weights])
    assert len(maps) == len(
        torch.linalg.eigvalsh(template.laplacian).add(1).round(decimals=8).unique()
    )
    assert oracle_maps.are_independent(maps)


def assert_spans_the_null_space(template, in_order, out_order):
    maps = get_matrices(template, "complete", in_order, out_order)
    identity = torch.eye(maps[0].numel(), dtype=torch.float64)
    # M commutes with g exactly when g, acting on both of M's sides, leaves it as it is.
    constraints = torch.cat(
        [
            oracle_maps.build_permutation_matrix(g, out_order + in_order) - identity
            for g in oracle_maps.find_automorphisms(template)
        ]
    )
    assert (constraints @ maps.flatten(1).T).abs().max() < 1e-12
    assert len(maps) == len(identity) - torch.linalg.matrix_rank(constraints.T @ constraints)
    assert oracle_maps.are_independent(maps)


@settings(max_examples=15)
@given(planted(), st.sampled_from([(1, 1), (1, 1), (0, 2), (2, 1)]))
def test_complete_maps_span_the_null_space_of_the_constraints(case, orders):
    assert_spans_the_null_space(case[0], *orders)


@pytest.mark.parametrize(
    ("template", "order", "count"),
    [
        (Template.cycle(6), 1, 4),
        (Template.star(5), 1, 5),
        (Template.branched_ring(5, [0]), 1, 20),
        (Template.branched_ring(6, [0]), 1, 29),
        (PYRIDINE, 1, 20),
        (CHIRAL, 1, 27),
        (Template.clique(4), 2, 15),
    ],
    ids=repr,
)
def test_complete_map_counts_match_known_values(template, order, count):
    assert len(TensorConv(1, 1, [template], "complete", order).weight) == count
    assert_spans_the_null_space(template, order, order)


def test_complete_conv_does_not_enumerate_the_group():
    # Neither 12! nor 11! permutations would finish enumerating.
    assert len(CompleteConv(1, 1, [Template.clique(12), Template.star(12)]).weight) == 2 + 5


def get_row_keys(batch, level, order, old_index):
    """Returns each row's domain and vertex tuple, in the original vertex indices."""
    sets = domains(batch, level)
    lists = [domain.tolist() for domain in old_index[sets.vertices].split(sets.ptr.diff().tolist())]
    return [(frozenset(domain), row) for domain in lists for row in product(domain, repeat=order)]


def assert_permutation_equivariant(layer, case, source, target):
    template, hosts = case
    graphs, layer = join_graphs(*hosts), randomise_parameters(layer)
    identity, results = torch.arange(graphs.num_vertices), []
    shuffled = torch.cat([part[torch.randperm(len(part))] for part in identity.split([7, 4, 1])])
    names = get_row_keys(match(graphs, [template]), *source, identity)
    x = dict(zip(names, torch.randn(len(names), 2).double(), strict=True))
    for old in (identity, shuffled):
        batch = match(Graphs.from_ptr(old.argsort()[graphs.edges.T], graphs.vertex_ptr), [template])
        y = layer(torch.stack([x[name] for name in get_row_keys(batch, *source, old)]), batch)
        results.append(dict(zip(get_row_keys(batch, *target, old), y, strict=True)))
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    ("kind", "orders"),
    [
        *(("schur", (order, order)) for order in (1, 2, 3)),
        *(("complete", orders) for orders in [*ORDERS, (1, 3)]),
        *(("linmaps", orders) for orders in [*ORDERS, (3, 1), (2, 3)]),
    ],
    ids=str,
)
@settings(max_examples=5)
@given(case=planted(largest=4))
def test_maps_within_instances_are_equivariant(kind, orders, case):
    layer = TensorConv(2, 2, case[:1], kind, *orders)
    assert_permutation_equivariant(layer, case, *(("instance", order) for order in orders))


@pytest.mark.parametrize("orders", [*ORDERS, (3, 1), (1, 3)], ids=str)
@settings(max_examples=5)
@given(planted(), *[st.sampled_from(["instance", "edge", "vertex"])] * 2, st.integers(1, 2))
def test_transfers_are_equivariant(orders, case, source, target, min_overlap):
    layer = TransferConv(2, 2, source, target, *orders, min_overlap, ["sum", "mean"][orders[0] % 2])
    assert_permutation_equivariant(layer, case, (source, orders[0]), (target, orders[1]))


@pytest.mark.parametrize("layer", [SchurConv, CompleteConv, EigenvalueConv])
@settings(max_examples=5)
@given(case=planted())
def test_layers_on_vertices_are_equivariant(layer, case):
    assert_permutation_equivariant(layer(2, 2, case[:1]), case, ("vertex", 0), ("vertex", 0))


@pytest.mark.parametrize("layer", [CompleteConv, EigenvalueConv])
def test_order_1_layers_are_equivariant_with_labels(layer):
    templates = *TEMPLATES, PYRIDINE
    assert_equivariant(
        layer(2, 3, templates, "edge", "vertex").to(DEVICE),
        build_batch(MIXED, templates),
        *(2, "edge", "vertex"),
    )


@pytest.mark.parametrize("aggr", ["sum", "mean"])
@pytest.mark.parametrize("orders", ORDERS, ids=str)
def test_gradcheck_of_transfers_on_mixed_graphs(orders, aggr):
    batch = build_batch(["C1CC12CC2", "[Na+]", "C1C2CCC12", "CO"], [*map(Template.cycle, (3, 4))])
    for source, target in ("instance", "instance"), ("edge", "instance"), ("instance", "vertex"):
        layer = randomise_parameters(TransferConv(1, 2, source, target, *orders, aggr=aggr)).to(
            DEVICE
        )
        x = torch.randn(domains(batch, source).num_rows(orders[0]), 1).to(layer.weight)

        def run(x, weight, bias, layer=layer):
            return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, (x, batch))

        inputs = x.requires_grad_(), *layer.parameters()
        assert torch.autograd.gradcheck(run, inputs, fast_mode=True)


def test_transfers_of_a_batch_equal_the_oracle():
    batch = build_batch(["C1CC12CC2", "C1C2CCC12"], [*map(Template.cycle, (3, 4))])
    rings = [ring for t in batch.templates for ring in batch.instances(t).tolist()]
    layer = randomise_parameters(TransferConv(2, 3, "edge", "instance", 1, min_overlap=2)).to(
        DEVICE
    )
    names = "i->u", "i->U", "I->u", "I->U", "a->a"
    maps = oracle_maps.build_transfer_maps(names, batch.graphs.edges.tolist(), rings, 2).to(DEVICE)
    x = torch.randn(maps.shape[2], 2).to(maps)
    oracle.assert_matches(layer(x, batch), ((maps @ x @ layer.weight).sum(0) + layer.bias).cpu())
    assert layer.plan(batch) is copy.deepcopy(layer).plan(batch)


def test_eigenvalue_weights_are_a_polynomial_in_the_laplacian():
    rings = [*map(Template.cycle, (4, 5, 6))]
    trained = randomise_parameters(EigenvalueConv(2, 3, rings[:1], "instance"))
    layer = EigenvalueConv(2, 3, rings[1:], "instance").double()
    layer.load_state_dict(trained.state_dict())
    batch, families = build_batch(MIXED, rings[1:]).to("cpu"), []
    for ring in rings[1:]:
        ones = torch.ones(ring.num_vertices, ring.num_vertices).double()
        scaled = ring.laplacian / 2 - torch.eye(ring.num_vertices)
        powers = [torch.linalg.matrix_power(scaled, power) for power in range(4)]
        terms = [*powers[:2], 2 * powers[2] - powers[0], 4 * powers[3] - 3 * powers[1], ones]
        families.append((torch.stack(terms), ones[:1]))
    assert oracle_maps.are_independent(families[1][0][:4])
    x = torch.randn(batch.buckets.num_rows, 2).double()
    arguments = x, layer.weight, layer.bias, families, batch.buckets.counts
    oracle.assert_matches(layer(x, batch), oracle_maps.apply_to_instances(*arguments, shared=True))


@pytest.mark.parametrize("layer", [CompleteConv, EigenvalueConv])
def test_linmaps_fold_into_the_weights(layer):
    batch, conv = (
        build_batch(MIXED, TEMPLATES),
        layer(2, 3, TEMPLATES, "edge", "instance").to(DEVICE),
    )
    x = torch.randn(batch.graphs.num_edges, 2, device=DEVICE).double()
    linear = torch.randn(2, 2, 3).to(x)
    weight = (conv.linmap_coefficients * linear[:, None]).sum(0)
    expected = linmaps(gather(x, batch.edge_to_instance), batch.buckets) @ linear.flatten(0, 1)
    oracle.assert_matches(conv.apply_with(weight, None, x, batch), expected.cpu())


def test_labelled_eigenvalue_conv_has_no_linmap_coefficients():
    assert EigenvalueConv(1, 1, [PYRIDINE]).linmap_coefficients is None


def test_no_layer_depends_on_the_choice_of_eigenvectors(monkeypatch):
    ring, original_basis = Template.cycle(6), Template.basis.fget
    expected = [map_bases.build_instance_maps((ring,), "schur", k, k).factors[0] for k in (1, 2)]

    def get_rotated_basis(template):
        spaces = original_basis(template).split(list(template.multiplicities), 1)
        rotations = (
            torch.linalg.qr(torch.randn(s.shape[1], s.shape[1]).double()).Q for s in spaces
        )
        return torch.cat([s @ -t for s, t in zip(spaces, rotations, strict=True)], 1)

    monkeypatch.setattr(Template, "basis", property(get_rotated_basis))
    for order, maps in enumerate(expected, start=1):
        actual = map_bases.build_instance_maps.__wrapped__((ring,), "schur", order, order).factors[
            0
        ]
        assert not torch.allclose(actual.left, maps.left)
        oracle.assert_matches(actual.matrices(), maps.matrices())


LAYERS = {
    "complete": (partial(CompleteConv, 4, 4, TEMPLATES, "instance"), 1, 1),
    "eigenvalue": (partial(EigenvalueConv, 4, 4, TEMPLATES, "instance"), 1, 1),
    "schur 2": (partial(TensorConv, 4, 4, TEMPLATES), 2, 2),
    "linmaps 1 to 2": (partial(TensorConv, 4, 4, TEMPLATES, "linmaps", 1, 2), 1, 2),
    "transfer": (partial(TransferConv, 4, 4, source_order=2, target_order=1, aggr="mean"), 2, 1),
}
WITHIN = [name for name in LAYERS if name != "transfer"]


def build_layer_and_input(name, **options):
    build, order, _ = LAYERS[name]
    batch = build_batch(MIXED[2:], TEMPLATES)
    x = torch.randn(domains(batch, "instance").num_rows(order), 4, device=DEVICE)
    return randomise_parameters(build(**options)).float().to(DEVICE), x.requires_grad_(), batch


@pytest.mark.parametrize("name", LAYERS)
def test_copies_casts_and_autocast(name):
    layer, x, batch = build_layer_and_input(name)
    expected = copy.deepcopy(layer).double()(x.double(), batch).cpu()
    oracle.assert_matches(layer(x, batch), expected)
    # A round trip through float16 must round only the weights.
    other = LAYERS[name][0]().half().to(DEVICE, torch.float64)
    other.load_state_dict(layer.state_dict())
    assert list(layer.state_dict()) == ["weight", "bias"]
    oracle.assert_matches(other(x.double(), batch), expected)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        y = layer(x, batch)
    assert y.dtype == torch.bfloat16
    oracle.assert_matches(y, expected)
    y.sum().backward()
    assert layer.weight.grad.dtype == torch.float32


@pytest.mark.parametrize("name", LAYERS)
def test_compiles_as_one_graph(name):
    map_bases.build_instance_maps.cache_clear()
    layer, x, batch = build_layer_and_input(name)
    argument = layer.plan(batch) if name == "transfer" else batch
    torch.compiler.reset()
    results = []
    for module in (torch.compile(layer, fullgraph=True, backend="aot_eager"), layer):
        y = module(x, argument)
        results.append([y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", WITHIN)
def test_initial_output_variance_matches_linear(name):
    build, order, _ = LAYERS[name]
    layer, batch = build.func(64, 64, *build.args[2:]), build_batch(MIXED, TEMPLATES).to("cpu")
    x = torch.randn(domains(batch, "instance").num_rows(order), 64)
    assert 0.6 < layer(x, batch).std() * math.sqrt(3) < 1.6


class HostTransferRecorder(TorchDispatchMode):
    """Records the ops that would synchronise with a GPU or copy to one."""

    def __init__(self):
        super().__init__()
        self.op_names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(pattern in op.__name__ for pattern in ("lift_fresh", "_local_scalar", "nonzero")):
            self.op_names.append(op.__name__)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", WITHIN)
def test_padded_batches_need_no_host_transfer(name, monkeypatch):
    layer, x, batch = build_layer_and_input(name)
    padded = pad(batch, Capacity(9, 99, 99, tuple(count + 2 for count in batch.buckets.counts)))
    input_mask, output_mask = (live_rows(padded, order) for order in LAYERS[name][1:])
    padded_x = torch.randn(len(input_mask), 4, device=DEVICE).index_put((input_mask,), x)
    torch.testing.assert_close(layer(padded_x, padded)[output_mask], layer(x, batch))
    assert live_rows(batch, 2) is None
    # Stays on the eager path, where the mode sees the op's body.
    monkeypatch.setattr("schur_kernels.ops.schur.is_eager", lambda x: True)
    with HostTransferRecorder() as traffic:
        layer(padded_x, padded).sum().backward()
        live_rows(padded, 2)
    assert not traffic.op_names


@needs_triton
@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("complete", ["schur_kernel"]),
        ("eigenvalue", ["schur_kernel"]),
        ("schur 2", ["factor_kernel", "schur_kernel", "factor_kernel"]),
    ],
)
def test_all_templates_share_each_kernel_launch(launches, name, kernels):  # noqa: F811
    layer, x, batch = build_layer_and_input(name, backend="triton")
    y = layer(x, batch)
    assert [kernel for kernel, _ in launches] == kernels
    layer.backend = "torch"
    oracle.assert_matches(y, layer.double()(x.double(), batch).cpu())


def test_complete_layer_on_rings_is_the_schur_layer():
    batch = build_batch(MIXED)
    schur, complete = (cls(2, 3, batch.templates).to(DEVICE) for cls in (SchurConv, CompleteConv))
    complete.load_state_dict(schur.state_dict())
    x = torch.randn(batch.graphs.num_vertices, 2, device=DEVICE)
    assert torch.equal(complete(x, batch), schur(x, batch))


def test_errors_name_the_argument():
    batch, tensor = build_batch(MIXED, TEMPLATES).to("cpu"), partial(TensorConv, 2, 2, TEMPLATES)
    padded, x = pad(batch, Capacity.of([batch])), torch.zeros(1, 2)
    for message, call in [
        ("maps must be one of", partial(tensor, "all")),
        ("in_order must be from 0 to 3", partial(tensor, in_order=4)),
        ("Schur maps keep the order", partial(tensor, out_order=1)),
        ("source must be 'instance' at order 2", partial(tensor, source="edge")),
        (
            r"holds Template.cycle\(18\)",
            partial(TensorConv, 2, 2, [Template.cycle(18)], in_order=3),
        ),
        (r"x has 1 rows, but batch has \d+ instance rows at order 2", partial(tensor(), x, batch)),
        ("batch was matched with", partial(tensor(), x, build_batch(MIXED))),
        ("degree must not be negative", partial(EigenvalueConv, 2, 2, TEMPLATES, degree=-1)),
        ("max_eigenvalue must be", partial(EigenvalueConv, 2, 2, TEMPLATES, max_eigenvalue=0)),
        ("target must be one of", partial(TransferConv, 2, 2, target="ring")),
        ("source_order must be from", partial(TransferConv, 2, 2, source_order=-1)),
        ("aggr must be one of", partial(TransferConv, 2, 2, aggr="max")),
        (r"x has shape \[1, 2\]", partial(TransferConv(2, 2), x, batch)),
        ("batch is padded", partial(TransferConv(2, 2), x, padded)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
