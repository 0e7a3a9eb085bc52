"""The two implementations of the Schur map in the torch backend, on a CPU."""

import gc
import weakref
from functools import partial

import pytest
import torch

from schur_kernels.torch_backend import schur_sparse
from schur_triton import Template
from tests.kernels.ops import test_maps
from tests.kernels.problems import Problem
from tests.modes import ON_GPU, Mode

pytestmark = pytest.mark.skipif(ON_GPU, reason="the sparse implementation runs on a CPU")

FLOAT64 = Mode("torch", "float64")
PATH, TRIANGLE, HEXAGON = Template.path(3), Template.cycle(3), Template.cycle(6)


@pytest.fixture
def plans(monkeypatch):
    """Lists a weak reference to the plan of each sparse forward pass."""
    references, forward = [], schur_sparse.forward

    def record_plan(rows, weight, bias, plan, saved):
        references.append(weakref.ref(plan))
        return forward(rows, weight, bias, plan, saved)

    monkeypatch.setattr(schur_sparse, "forward", record_plan)
    return references


def check_problem(problem, mode=FLOAT64):
    mode.check(partial(problem.run, backend="torch"), problem.run_oracle, *problem.inputs)


@pytest.mark.parametrize("saves_operands", [True, False])
@pytest.mark.parametrize(
    ("kind", "orders"),
    [("schur", (1, 1)), ("schur", (2, 2)), ("linmaps", (1, 2)), ("linmaps", (2, 0))],
    ids=str,
)
def test_sparse_maps_match_the_oracle(plans, monkeypatch, kind, orders, saves_operands):
    monkeypatch.setattr("schur_kernels.ops.schur.is_eager", lambda _: saves_operands)
    test_maps.check_maps(
        FLOAT64, (PATH, TRIANGLE, HEXAGON), (2, 0, 3), kind, orders, has_row_maps=True
    )
    assert plans


@pytest.mark.parametrize("limit", ["_MAX_ENTRIES", "_MAX_WEIGHT_ELEMENTS"])
def test_a_problem_over_a_limit_runs_by_bucket(plans, monkeypatch, limit):
    monkeypatch.setattr(schur_sparse, limit, 100)
    check_problem(Problem(sources=9, targets=7), Mode("torch", "float32"))
    assert not plans


def test_calls_share_a_plan_that_is_freed_with_the_buckets(plans):
    problem = Problem()
    for mode in (FLOAT64, FLOAT64, Mode("torch", "float32")):
        check_problem(problem, mode)
    assert plans[0]() is plans[1]() is not plans[2]()
    del problem
    gc.collect()
    assert [plan() for plan in plans] == [None] * 3


def test_plan_from_inference_mode_is_reused_in_training(plans):
    problem = Problem()
    with torch.inference_mode():
        problem.run(*problem.inputs, backend="torch")
    check_problem(problem, Mode("torch", "float32"))
    assert plans[0]() is plans[1]()


def test_nan_stays_in_its_instance(plans):
    problem = Problem((TRIANGLE, HEXAGON), (2, 2))
    problem.inputs[0][4] = torch.nan
    has_nan = problem.run(*problem.inputs, backend="torch").isnan().any(1)
    assert has_nan.nonzero()[:, 0].tolist() == [3, 4, 5]
    assert plans
