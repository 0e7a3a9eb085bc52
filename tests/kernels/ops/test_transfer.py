"""P-tensor linmaps and transfers on plain tensors."""

import json
from functools import cache, partial
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from schur_kernels import TransferPlan, linmap_names, transfer, transfer_names
from schur_kernels.indexing import index_pairs, overlap
from tests import oracle, oracle_maps
from tests.kernels.ops.test_gather import build_domains
from tests.kernels.ops.test_golden import MOLECULES, to_tensor
from tests.modes import DEVICE, Mode

ORDERS = list(product(range(3), repeat=2))
SOURCES, TARGETS = [[0, 1, 2], [3, 2], [4]], [[2, 5, 1, 3], [6], [4, 0]]


def extract_matrices(plan):
    """Returns `[maps, target rows, source rows]`, by applying the op to the identity."""
    rows = plan.inward[0].num_sources
    y = transfer(torch.eye(rows, dtype=torch.float64), plan)
    return y.view(len(y), plan.num_maps, rows).transpose(0, 1)


@pytest.mark.parametrize(
    ("orders", "linmaps", "transfers"),
    [
        ((0, 0), 1, 1),
        ((0, 1), 1, 2),
        ((0, 2), 2, 6),
        ((1, 1), 2, 5),
        ((1, 2), 5, 17),
        ((2, 2), 15, 63),
    ],
    ids=str,
)
def test_maps_are_independent_and_their_count_matches_appendix_e(orders, linmaps, transfers):
    pair = build_domains([range(6)]), build_domains([[7, 5, 2, 6, 3, 4]])
    for order_pair in (orders, orders[::-1]):
        within = extract_matrices(TransferPlan.within(torch.tensor([4]), *order_pair))
        between = extract_matrices(TransferPlan.between(*pair, *order_pair))
        assert (len(within), len(between)) == (linmaps, transfers)
        assert oracle_maps.are_independent(within) and oracle_maps.are_independent(between)


vertex_sets = st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=4, unique=True), max_size=3)


@pytest.mark.parametrize("orders", [*ORDERS, (1, 3), (3, 1)], ids=str)
@settings(max_examples=10)
@given(vertex_sets, vertex_sets, st.integers(1, 2), st.booleans(), st.sampled_from([-1e9, 0, 1e9]))
def test_any_domains(orders, sources, targets, min_overlap, mean, call_cost):
    sources, targets = [*sources, [1, 4, 2]], [[2, 0, 1], *targets]
    expected = oracle_maps.build_transfer_maps(
        transfer_names(*orders), sources, targets, min_overlap, mean
    )
    arguments = (
        build_domains(sources),
        build_domains(targets),
        *orders,
        min_overlap,
        "mean" if mean else "sum",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overlap, "_PAIRS_PER_CHUNK", 5)
        patch.setattr(index_pairs, "_CALL_COST_IN_ROWS", call_cost)
        plans = [TransferPlan.between(*arguments, weighted=weighted) for weighted in (False, True)]
    oracle.assert_matches(extract_matrices(plans[0]), expected)
    x, weight = (
        torch.randn(expected.shape[2], 2).double(),
        torch.randn(len(expected), 2, 3).double(),
    )
    for plan in plans:
        oracle.assert_matches(transfer(x, plan, weight), (expected @ x @ weight).sum(0))


@pytest.mark.parametrize("aggr", ["sum", "mean"])
@pytest.mark.parametrize("orders", ORDERS, ids=str)
def test_linmaps(orders, aggr):
    disjoint = [[0, 1, 2], [3], [4, 5]]
    expected = oracle_maps.build_transfer_maps(
        linmap_names(*orders), disjoint, disjoint, mean=aggr == "mean"
    )
    plan = partial(TransferPlan.within, torch.tensor([3, 1, 2]), *orders, aggr)
    oracle.assert_matches(extract_matrices(plan()), expected)
    x, weight = (
        torch.randn(expected.shape[2], 2).double(),
        torch.randn(len(expected), 2, 3).double(),
    )
    oracle.assert_matches(transfer(x, plan(True), weight), (expected @ x @ weight).sum(0))


@cache
def compute_expected_maps(orders, mean):
    return oracle_maps.build_transfer_maps(transfer_names(*orders), SOURCES, TARGETS, mean=mean)


@pytest.mark.parametrize(("orders", "aggr"), [((1, 2), "mean"), ((2, 2), "sum")], ids=str)
def test_outputs_and_gradients(mode, orders, aggr):
    maps = compute_expected_maps(orders, aggr == "mean")
    plan = TransferPlan.between(
        build_domains(SOURCES), build_domains(TARGETS), *orders, 1, aggr, True
    )
    assert plan.sections
    mode.check(
        lambda x, weight: transfer(x, plan.to(DEVICE), weight, backend=mode.backend),
        lambda x, weight: (maps @ x @ weight).sum(0),
        torch.randn(maps.shape[2], 3),
        torch.randn(len(maps), 3, 4),
    )


def test_without_weight_concatenates_the_maps(backend):
    maps = compute_expected_maps((1, 2), False)
    plan = TransferPlan.between(build_domains(SOURCES), build_domains(TARGETS), 1, 2).to(DEVICE)
    Mode(backend, "float32").check(
        partial(transfer, plan=plan, backend=backend),
        lambda x: torch.cat(list(maps @ x), 1),
        torch.randn(maps.shape[2], 3),
    )


@pytest.mark.parametrize("aggr", ["sum", "mean"])
@pytest.mark.parametrize(("sources", "targets"), [([], TARGETS), (SOURCES, []), ([[8]], TARGETS)])
def test_no_overlap_gives_zeros(sources, targets, aggr):
    source, target = build_domains(sources), build_domains(targets)
    x, weight = torch.ones(source.num_rows(2), 2), torch.ones(17, 2, 3, requires_grad=True)
    y = transfer(x, TransferPlan.between(source, target, 2, 1, 1, aggr, True), weight)
    assert torch.equal(y, torch.zeros(target.num_rows(1), 3))
    assert not torch.autograd.grad(y.sum(), weight)[0].any()


def test_work_for_a_pair_does_not_grow_with_its_domains():
    def count_pairs(neighbours):
        small = build_domains([[vertex, 100 + vertex] for vertex in range(neighbours)])
        plan = TransferPlan.between(build_domains([range(60)]), small, 2, 2, weighted=True)
        return sum(len(step.sources.rows) for step in plan.inward + plan.outward)

    assert (count_pairs(60) - count_pairs(30)) / 30 < 100 < 60**2


@pytest.mark.parametrize("molecule", MOLECULES)
def test_includes_the_maps_of_the_golden_data(shared, molecule):
    golden = json.loads((shared / "golden" / f"{molecule}.json").read_text())
    cases = [case for case in golden["cases"] if case["op"] in ("gather", "linmaps")]
    assert cases
    for case in cases:
        source, target = (
            build_domains(golden["domains"][case[side]]) for side in ("source", "target")
        )
        orders = case["source_order"], case["target_order"]
        if case["op"] == "linmaps":
            plan, selected = TransferPlan.within(source.ptr.diff(), *orders), slice(None)
        else:
            plan = TransferPlan.between(source, target, *orders, case["min_overlaps"])
            selected = [n for n, name in enumerate(transfer_names(*orders)) if name == name.lower()]
        x = to_tensor(case["input"]).view(-1, 2).requires_grad_()
        y = transfer(x, plan.to(DEVICE)).unflatten(1, (-1, 2))[:, selected].flatten(1)
        assert torch.equal(y, to_tensor(case["output"]).view(y.shape))
        if "grad_output" in case:
            y.backward(to_tensor(case["grad_output"]).view(y.shape))
            assert torch.equal(x.grad, to_tensor(case["grad_input"]).view(x.shape))


def test_errors_name_the_argument():
    between = partial(TransferPlan.between, build_domains(SOURCES), build_domains(TARGETS))
    plan, x, weight = between(1, 1, weighted=True), torch.zeros(6, 2), torch.zeros(5, 2, 3)
    for error, message, call in [
        (ValueError, "target_order must be from 0 to 3, not 4", partial(between, 1, 4)),
        (ValueError, "min_overlap must be at least 1", partial(between, 1, 1, 0)),
        (ValueError, "aggr must be one of", partial(between, 1, 1, aggr="max")),
        (ValueError, "sizes must be", partial(TransferPlan.within, torch.tensor([0]), 1, 1)),
        (ValueError, r"but plan needs \[6,", partial(transfer, x[1:], plan, weight)),
        (ValueError, "weight is missing", partial(transfer, x, plan)),
        (ValueError, r"weight has shape \[4, 2, 3\]", partial(transfer, x, plan, weight[1:])),
        (ValueError, r"bias has shape \[2\]", partial(transfer, x, plan, weight, x[0])),
        (ValueError, "plan is on meta", partial(transfer, x, plan.to("meta"), weight)),
        (ValueError, "weight is on meta", partial(transfer, x, plan, weight.to("meta"))),
        (TypeError, "weight is torch.float64", partial(transfer, x, plan, weight.double())),
    ]:
        with pytest.raises(error, match=message):
            call()
