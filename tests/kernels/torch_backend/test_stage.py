"""The torch backend's stage with a frozen norm folded into the weight, and without gradients."""

import math

import pytest
import torch

from schur_kernels import Gathered, stage
from tests import oracle
from tests.kernels.problems import build_random_map
from tests.kernels.stages import CLAMP, KINDS, build_norm, replace_weights, run_baseline
from tests.modes import DEVICE, Mode

# The norm is folded where there are more rows than input channels.
FOLDED_ROWS, UNFOLDED_ROWS = 40, 6


def build_case(kind, row_count, is_padded, clamp):
    """Returns the stage, its oracle and their inputs. Gamma has a zero and a tiny element."""
    norm = build_norm(kind, 5)
    fan_out, dense_fan_out = build_random_map(3, row_count, row_count)
    fan_in, dense_fan_in = build_random_map(50, row_count, 50)
    mask = torch.arange(row_count) % 3 > 0 if is_padded else None

    def run_stage(x, ring_rows, vertex_rows, addend, weight, gamma, beta):
        parts = [x, Gathered(ring_rows, fan_out), Gathered(vertex_rows, fan_in)]
        device_mask = None if mask is None else mask.to(DEVICE)
        options = {"add": Gathered(addend, fan_in), "live": device_mask, "clamp": clamp}
        module = replace_weights(norm, gamma, beta)
        return stage(parts, weight, module, backend="torch", **options).tensor()

    def run_oracle(x, ring_rows, vertex_rows, addend, weight, gamma, beta):
        parts = [x, dense_fan_out @ ring_rows, dense_fan_in @ vertex_rows]
        module = replace_weights(norm, gamma, beta)
        return run_baseline(parts, weight, module, dense_fan_in @ addend, mask, clamp)

    inputs = [torch.randn(shape) for shape in ((row_count, 2), (3, 6), (50, 4), (50, 5), (5, 12))]
    gamma, beta = torch.tensor([[0, 1e-30, -1.5, 0.7, 0.2], [0.5, 0.5, 0.1, -0.3, 1]])
    return run_stage, run_oracle, [*inputs, gamma, beta]


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("row_count", [FOLDED_ROWS, UNFOLDED_ROWS])
def test_frozen_gradients_with_gamma_near_zero(row_count, is_padded, precision):
    run_stage, run_oracle, inputs = build_case("frozen", row_count, is_padded, None)
    Mode("torch", precision).check(run_stage, run_oracle, *inputs)


@torch.no_grad()
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("row_count", [FOLDED_ROWS, UNFOLDED_ROWS])
@pytest.mark.parametrize(
    ("kind", "clamp"),
    [*((kind, CLAMP if kind == "clamped" else None) for kind in KINDS), ("clamped", math.inf)],
)
def test_inference_matches_the_oracle(kind, clamp, row_count, is_padded, precision):
    run_stage, run_oracle, inputs = build_case(kind, row_count, is_padded, clamp)
    dtype = getattr(torch, precision)
    # As under autocast, the norm's parameters stay in float32.
    inputs = [*(tensor.to(dtype) for tensor in inputs[:-2]), *inputs[-2:]]
    actual = run_stage(*(tensor.to(DEVICE) for tensor in inputs))
    assert actual.dtype == dtype
    oracle.assert_matches(actual, run_oracle(*(tensor.double() for tensor in inputs)), precision)


def test_a_folded_norm_saves_only_the_input_and_the_output_rows():
    x = torch.randn(FOLDED_ROWS, 4, device=DEVICE, requires_grad=True)
    norm = build_norm("frozen", 5).to(DEVICE)
    out = stage([x], torch.randn(5, 4, device=DEVICE), norm, backend="torch").tensor()
    saved = [t for t in out.grad_fn.saved_tensors if t is not None and len(t) == FOLDED_ROWS]
    assert {tensor.data_ptr() for tensor in saved} == {x.data_ptr(), out.data_ptr()}


def test_statistics_may_change_before_the_backward_pass():
    x, weight = (torch.randn(rows, 4, device=DEVICE) for rows in (FOLDED_ROWS, 5))
    norm = build_norm("frozen", 5).to(DEVICE)
    first, second = (stage([x], weight, norm, backend="torch").tensor().sum() for _ in range(2))
    expected = torch.autograd.grad(first, norm.weight)
    norm.running_mean.add_(1)
    norm.running_var.add_(1)
    torch.testing.assert_close(torch.autograd.grad(second, norm.weight), expected)


@pytest.mark.parametrize("kind", ["frozen", "clamped", "layer", "rms"])
@pytest.mark.parametrize("needs_grad", [False, True])
def test_compiled_stage_matches_eager(kind, needs_grad):
    x, addend = (torch.randn(FOLDED_ROWS, 4, device=DEVICE) for _ in range(2))
    leaves = [t.requires_grad_() for t in (x, addend, torch.randn(4, 4, device=DEVICE))]
    norm, clamp = build_norm(kind, 4).to(DEVICE), CLAMP if kind == "clamped" else None

    def run_stage(x, addend, weight):
        return stage([x], weight, norm, add=addend, clamp=clamp, backend="torch").tensor()

    torch.compiler.reset()
    results = []
    for function in (run_stage, torch.compile(run_stage, fullgraph=True, backend="aot_eager")):
        with torch.set_grad_enabled(needs_grad):
            out = function(*leaves)
        inputs = [*leaves, *norm.parameters()]
        results.append([out, *(torch.autograd.grad(out.sum(), inputs) if needs_grad else ())])
    torch.testing.assert_close(*results)
