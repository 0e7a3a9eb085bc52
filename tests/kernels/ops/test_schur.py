import weakref
from functools import partial

import networkx as nx
import pytest
import torch

from schur_kernels import Buckets, RowMap, schur
from schur_kernels.torch_backend.schur_by_bucket import _BucketOp
from schur_triton.templates.spectra import get_spectra
from schur_triton.templates.template import Template
from tests.kernels.problems import BRANCHED, Problem
from tests.modes import DEVICE, Mode

ROW_MAP_SIZES = {
    "none": {},
    "gather": {"sources": 41},
    "scatter": {"targets": 70},
    "both": {"sources": 67, "targets": 70},
}
HEXAGON = (Template.cycle(6),)


def check_problem(problem, mode, **options):
    run = partial(problem.run, backend=mode.backend, **options)
    mode.check(run, problem.run_oracle, *problem.inputs)


@pytest.mark.parametrize("row_maps", ROW_MAP_SIZES)
def test_equals_the_oracle(mode, row_maps):
    check_problem(Problem(**ROW_MAP_SIZES[row_maps]), mode)


def test_atomic_scatter_equals_the_oracle(mode):
    check_problem(Problem(**ROW_MAP_SIZES["both"]), mode, deterministic=False)


def test_rounding_is_unbiased(mode):
    problem = Problem(HEXAGON, (10,), (32, 32), sources=60, targets=60)
    leaves = problem.make_leaves(mode.dtype)
    actual = problem.run(*leaves, backend=mode.backend).cpu().double()
    expected = problem.run_oracle(*(leaf.cpu().double() for leaf in leaves))
    scale = (actual * expected).sum() / expected.square().sum()
    assert abs(scale - 1) < (6e-3 if mode.precision == "bfloat16" else 7e-4)


def test_nan_propagates(mode):
    problem = Problem(HEXAGON, (1,))
    x, weight, _ = (leaf.detach() for leaf in problem.make_leaves(mode.dtype))
    # The NaN that a GPU produces, with every mantissa bit set.
    x[0, 0] = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)
    assert problem.run(x, weight, backend=mode.backend).isnan().all()


@pytest.mark.usefixtures("schur_by_bucket")
def test_torch_saves_operands_through_autograd(monkeypatch):
    problem, saved = Problem(**ROW_MAP_SIZES["both"]), []
    leaves = problem.make_leaves()

    def pack(tensor):
        saved.append(weakref.ref(copy := tensor.detach().clone()))
        return copy

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = problem.run(*leaves, backend="torch")
    assert not y.grad_fn.problem.saved_operands
    monkeypatch.delattr(_BucketOp, "build_matrices")
    sides, reduce = [], _BucketOp.reduce

    def record_side(self, instances, side):
        sides.append(side)
        return reduce(self, instances, side)

    monkeypatch.setattr(_BucketOp, "reduce", record_side)
    y.sum().backward()
    assert set(sides) == {"left"}  # Only the gradient is reduced: the input's result was saved.
    assert all(reference() is None for reference in saved)


def test_without_bias(mode):
    problem = Problem(counts=(2, 1, 0, 0, 1), **ROW_MAP_SIZES["both"])
    mode.check(partial(problem.run, backend=mode.backend), problem.run_oracle, *problem.inputs[:2])


@pytest.mark.parametrize("row_maps", ["none", "both"])
@pytest.mark.parametrize("count", [0, 1, 15, 16, 17])
def test_instance_counts(backend, count, row_maps):
    check_problem(
        Problem((Template.cycle(4),), (count,), **ROW_MAP_SIZES[row_maps]), Mode(backend, "float32")
    )


def test_gradients_summed_by_several_programs(backend):
    check_problem(Problem((Template.cycle(3), BRANCHED), (125, 2)), Mode(backend, "float32"))


def test_no_sources_and_no_targets(backend):
    check_problem(Problem(HEXAGON, (2,), sources=0, targets=5), Mode(backend, "float32"))
    check_problem(Problem(HEXAGON, (2,), sources=5, targets=0), Mode(backend, "float32"))


@pytest.mark.parametrize("channels", [(1, 1), (24, 100), (100, 24), (300, 1), (72, 128)], ids=str)
def test_channel_counts(backend, channels):
    problem = Problem((Template.cycle(3),), (11,), channels, sources=9, targets=7)
    check_problem(problem, Mode(backend, "float32"))


def test_wide_tiles(mode):
    check_problem(Problem((Template.cycle(3),), (3,), (72, 40), sources=9, targets=7), mode)


@pytest.mark.parametrize(
    "graph",
    [
        nx.path_graph(1),
        nx.path_graph(2),
        nx.cycle_graph(17),
        nx.cycle_graph(32),
        nx.star_graph(31),
        nx.cycle_graph(33),
    ],
    ids=lambda graph: f"{len(graph)}-vertices-{graph.number_of_edges()}-edges",
)
def test_template_sizes(backend, graph):
    problem = Problem((Template(graph), *HEXAGON), (2, 1), sources=20, targets=20)
    check_problem(problem, Mode(backend, "float32"))


@pytest.mark.parametrize("trained", range(3), ids=["x", "weight", "bias"])
def test_gradient_of_a_single_input(backend, trained):
    problem = Problem(HEXAGON, (3,), sources=9)
    all_leaves = problem.make_leaves()
    expected = torch.autograd.grad(
        problem.run(*all_leaves, backend=backend).square().sum(), all_leaves
    )
    leaves = [leaf.requires_grad_(i == trained) for i, leaf in enumerate(problem.make_leaves())]
    problem.run(*leaves, backend=backend).square().sum().backward()
    assert torch.equal(leaves[trained].grad, expected[trained])


@pytest.mark.parametrize("template", [Template.cycle(6), BRANCHED], ids=["ring", "branched"])
def test_equivariant_only_to_automorphisms(backend, template):
    problem = Problem((template,), (1,))
    x, weight, bias = problem.make_leaves()

    def measure_error(permutation, bias):
        permuted = problem.run(x[permutation], weight, bias, backend=backend)
        return (permuted - problem.run(x, weight, bias, backend=backend)[permutation]).abs().max()

    graph = template.to_networkx()
    automorphisms = [[m[v] for v in graph] for m in nx.vf2pp_all_isomorphisms(graph, graph)]
    assert len(automorphisms) > 1
    assert max(measure_error(permutation, bias) for permutation in automorphisms) < 1e-4
    swap = [1, 0, 2, 3, 4, 5]
    assert swap not in automorphisms
    assert measure_error(swap, None) > 0.1


def test_autocast(backend):
    problem = Problem(HEXAGON, (3,))
    leaves = problem.make_leaves()
    with torch.autocast(DEVICE.type, torch.float16):
        actual = problem.run(*leaves, backend=backend)
    assert torch.equal(actual, problem.run(*problem.make_leaves(torch.float16), backend=backend))
    actual.sum().backward()
    assert all(leaf.grad.dtype == torch.float32 for leaf in leaves)


def test_second_derivative_raises(backend):
    problem = Problem(HEXAGON, (1,))
    x, weight, _ = problem.make_leaves()
    y = problem.run(x, weight, backend=backend)
    (grad,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        grad.sum().backward()


def test_trains_after_first_use_in_inference_mode():
    spectra = get_spectra.__wrapped__(HEXAGON)
    with torch.inference_mode():
        Buckets(spectra, [1])
    assert not any(tensor.is_inference() for tensor in Buckets(spectra, [1]).constants)


def test_errors_name_the_argument():
    problem = Problem(HEXAGON, (2,), sources=5, targets=7)
    x, weight, bias = problem.make_leaves()
    for error, message, arguments in [
        (ValueError, r"x has shape \[4, 8\], but gather needs \[5,", (x[:4], weight)),
        (ValueError, r"weight has shape \[3, 8, 16\]", (x, weight[1:])),
        (ValueError, r"bias has shape \[16\]", (x, weight, bias[0])),
        (TypeError, "weight is torch.float64", (x, weight.double())),
        (TypeError, "x must be a floating-point", (x.long(), weight)),
        (ValueError, "bias is on meta", (x, weight, bias.to("meta"))),
        (ValueError, "buckets is on .*, but x is on meta", (x.to("meta"), weight)),
    ]:
        with pytest.raises(error, match=message):
            problem.run(*arguments)
    with pytest.raises(ValueError, match="scatter takes 7 rows, but buckets has 12"):
        schur(x, problem.buckets, weight, gather=problem.gather, scatter=problem.scatter.T)
    with pytest.raises(ValueError, match="gather outputs 7 rows, but buckets has 12"):
        schur(x.new_zeros(12, 8), problem.buckets, weight, gather=problem.scatter)
    with pytest.raises(ValueError, match="backend must be one of"):
        problem.run(x, weight, backend="cuda")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("scatters", [False, True])
def test_nonfinite_value_stays_in_its_instance(backend, value, scatters):
    problem = Problem((Template.cycle(3),), (8,), (8, 8))
    problem.scatter = (
        RowMap.from_ptr(torch.arange(0, 25, 3, device=DEVICE), 24) if scatters else None
    )
    x, weight, bias = problem.make_leaves()
    corrupted = x.detach().clone()
    corrupted[4, 2] = value
    clean, result = (problem.run(rows, weight, bias, backend=backend) for rows in (x, corrupted))
    grad = torch.ones_like(clean)
    grad[1 if scatters else 4, 2] = value
    grads = [
        torch.autograd.grad(clean, x, g, retain_graph=True)[0]
        for g in (torch.ones_like(grad), grad)
    ]
    others = torch.arange(8) != 1
    for expected, actual in ((clean, result), grads):
        assert torch.equal(actual.view(8, -1)[others], expected.view(8, -1)[others])
        assert not actual.view(8, -1)[1].isfinite().all()
