"""The contract of every op, for any layout of its input and of its incoming gradient."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from schur_kernels import (
    Buckets,
    Gathered,
    RowMap,
    Rows,
    gather,
    linmaps,
    resolve_backend,
    schur,
    stage,
)
from schur_triton.templates.spectra import get_spectra
from schur_triton.templates.template import Template
from tests import oracle
from tests.kernels import stages
from tests.kernels.problems import Problem, build_random_map
from tests.modes import DEVICE, ON_GPU, Mode, needs_triton

ROWS, CHANNELS = 36, 8


@pytest.fixture(params=["gather", "linmaps", "schur", "fused", "stage"])
def case(request, backend):
    """An op from `[ROWS, CHANNELS]` to `[ROWS, ...]`, its oracle, and their inputs."""
    if request.param == "stage":
        return build_stage_case(backend)
    sizes = {"sources": ROWS, "targets": ROWS} if request.param == "fused" else {}
    problem = Problem((Template.cycle(3),), (12,), (CHANNELS, CHANNELS), **sizes)
    if request.param == "gather":
        row_map, dense = build_random_map(ROWS, ROWS, 80)
        return partial(gather, row_map=row_map, backend=backend), dense.matmul, problem.inputs[:1]
    if request.param == "linmaps":
        op = partial(linmaps, buckets=problem.buckets, backend=backend)
        return op, partial(oracle.linmaps, sizes=[3] * 12), problem.inputs[:1]
    return partial(problem.run, backend=backend), problem.run_oracle, problem.inputs


def build_stage_case(backend):
    row_map, dense = build_random_map(ROWS, ROWS, ROWS)
    norm = stages.build_batch_norm(CHANNELS)
    module, add = (
        stages.build_batch_norm(CHANNELS).to(DEVICE),
        torch.randn(ROWS, CHANNELS, device=DEVICE),
    )

    def op(x, weight, gamma, beta):
        # Not a module, so that the norm's weights can be any tensors, also when compiled.
        running = dict(module.named_buffers()) | {"momentum": 0.1, "eps": norm.eps}
        stub = BatchNormStub(weight=gamma, bias=beta, **running)
        update = stage([x, Gathered(x, row_map)], weight, stub, add=add, backend=backend)
        return (Rows(x, backend) + update).tensor()

    def run_oracle(x, weight, *norm_weights):
        reference = stages.replace_weights(norm, *norm_weights)
        return x + stages.run_baseline([x, dense @ x], weight, reference, add.cpu())

    shapes = (ROWS, CHANNELS), (CHANNELS, 2 * CHANNELS), CHANNELS, CHANNELS
    return op, run_oracle, [*map(torch.randn, shapes)]


class BatchNormStub:
    training = track_running_stats = True

    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


def make_leaves(inputs):
    return [tensor.to(DEVICE).detach().requires_grad_() for tensor in inputs]


LAYOUTS = {
    "sum": lambda op, x: op(x).sum() * x,
    "transposed gradient": lambda op, x: op(x).T.contiguous(),
    "cat": lambda op, x: torch.cat([x[:, :3], op(x), x], 1),
    "aligned cat": lambda op, x: torch.cat([x, op(x)], 1),
    "column slice": lambda op, x: op(torch.cat([x, x * 2, x], 1)[:, 5 : 5 + CHANNELS]),
    "aligned column slice": lambda op, x: op(torch.cat([x * 2, x], 1)[:, CHANNELS:]),
    "transposed input": lambda op, x: op(x.T.contiguous().T),
    "one row expanded": lambda op, x: op(x[:1].expand_as(x)),
    "changed in place": lambda op, x: op(x).mul_(2),
    "residual": lambda op, x: op(x)[:, :CHANNELS] + x,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_supports_any_strides(case, backend, layout):
    op, expected, inputs = case

    def apply_layout(function):
        return lambda x, *rest: LAYOUTS[layout](lambda rows: function(rows, *rest), x)

    Mode(backend, "float32").check(apply_layout(op), apply_layout(expected), *inputs)


def test_is_deterministic_and_mutates_no_argument(case):
    op, _, inputs = case
    tensors = make_leaves([tensor.clone() for tensor in inputs])
    y = op(*tensors)
    grad = torch.randn_like(y)
    grad_before = grad.clone()
    runs = [
        torch.autograd.grad(y, tensors, grad, retain_graph=True),
        torch.autograd.grad(y, tensors, grad),
        torch.autograd.grad(repeated := op(*tensors), tensors, grad),
    ]
    assert torch.equal(repeated, y)
    for run in runs[1:]:
        assert all(map(torch.equal, run, runs[0]))
    assert torch.equal(grad, grad_before)
    assert all(map(torch.equal, tensors, make_leaves(inputs)))


class OpRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "schur_kernels":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def test_registrations_pass_opcheck(case, backend, request):
    op, _, inputs = case
    is_stage = request.node.callspec.params["case"] == "stage"
    if is_stage and backend == "torch":
        pytest.skip("the torch backend's stage calls only native ops")
    with OpRecorder() as recorded:
        y = op(*make_leaves(inputs))
        if is_stage:
            y.sum().backward()
    assert len(recorded.calls) == (4 if is_stage else 1)
    for registered, arguments in recorded.calls[::3]:
        # The stage's rule joins its two ops from outside, so each is checked with no gradient.
        arguments = tree_map_only(torch.Tensor, torch.detach, arguments) if is_stage else arguments
        assert set(torch.library.opcheck(registered, arguments).values()) == {"SUCCESS"}


def test_compiles_as_one_graph(case, backend):
    op, expected, inputs = case
    torch.compiler.reset()
    compiled = torch.compile(lambda *tensors: op(*tensors), fullgraph=True, backend="aot_eager")
    Mode(backend, "float32").check(compiled, expected, *inputs)


def test_forward_mode_ad_raises(case):
    op, _, inputs = case
    *others, last = (tensor.to(DEVICE) for tensor in inputs)
    with pytest.raises(NotImplementedError, match="forward-mode AD"):
        torch.func.jvp(partial(op, *others), (last,), (last,))
    with pytest.raises(NotImplementedError, match="forward-mode AD"):
        torch.func.jacfwd(torch.func.jacfwd(partial(op, *others)))(last)


def test_second_derivatives_of_gather_and_linmaps():
    row_map, _ = build_random_map(6, 6, 9)
    buckets = Buckets(get_spectra((Template.cycle(3),)), [2], DEVICE)
    x = torch.randn(6, 2, dtype=torch.float64, device=DEVICE, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: linmaps(gather(x, row_map) ** 2, buckets), x)


def test_rows_beyond_two_to_the_31_elements(backend):
    # Pages that are never touched take no memory on a CPU.
    rows, channels = 2**31 // 128 + 3, 128
    x = torch.empty(rows, channels, dtype=torch.float16, device=DEVICE)
    x[-3:] = torch.randn(3, channels)
    last = RowMap.from_pairs(torch.arange(rows - 3, rows), torch.arange(3), rows, 3).to(DEVICE)
    assert torch.equal(gather(x, last, backend=backend), x[-3:])
    problem = Problem((Template.cycle(3),), (1,), (channels, 8))
    weight = problem.make_leaves(torch.float16)[1]
    actual = schur(x, problem.buckets, weight, gather=last, backend=backend)
    expected = schur(x[-3:].clone(), problem.buckets, weight, backend=backend)
    assert torch.equal(actual, expected)
    assert torch.equal(*(torch.autograd.grad(y.sum(), weight)[0] for y in (actual, expected)))
    linear = weight[0].T, weight[1, 0]
    actual, expected = (
        stage([p], *linear, backend=backend).tensor() for p in (Gathered(x, last), x[-3:])
    )
    assert torch.equal(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_non_current_gpu(backend):
    problem = Problem()
    x, weight, bias = (tensor.to("cuda:1") for tensor in problem.inputs)
    with torch.cuda.device(0):
        actual = schur(x, problem.buckets.to("cuda:1"), weight, bias, backend=backend)
    oracle.assert_matches(actual, problem.run_oracle(*(t.double() for t in problem.inputs)))


@needs_triton
def test_auto_is_triton_on_cuda_only():
    cuda = torch.device("cuda")
    assert resolve_backend("auto", cuda) == "triton"
    assert resolve_backend("auto", cuda, torch.float64) == "torch"
    assert resolve_backend("auto", torch.device("cpu")) == "torch"
    with pytest.raises(ValueError, match=r"not torch\.float64"):
        resolve_backend("triton", cuda, torch.float64)


@needs_triton
@pytest.mark.skipif(ON_GPU, reason="the interpreter runs only where there is no GPU")
def test_interpreter_rejects_bfloat16():
    problem = Problem()
    with pytest.raises(ValueError, match="interpreter is wrong in bfloat16"):
        problem.run(*problem.make_leaves(torch.bfloat16), backend="triton")


def test_works_without_triton():
    program = """
import sys
sys.modules["triton"] = None
import torch, schur_kernels, schur_triton
x, ptr = torch.ones(3, 1), torch.tensor([0, 3])
print(schur_kernels.readout(x, ptr).item())
schur_kernels.readout(x, ptr, backend="triton")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.strip() == "3.0"
    assert "needs the triton package" in result.stderr
