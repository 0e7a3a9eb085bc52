"""Grouped launches: their problem tables and deferred gradients."""

from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from schur_kernels import group_weights, stage
from tests.kernels.problems import Problem
from tests.modes import DEVICE, Mode, needs_triton
from train.runtime.environment import use_matmul_precision

pytestmark = needs_triton


def test_a_table_written_from_kernel_arguments():
    from schur_kernels.triton_backend.runtime.tables import write_table

    words = [0, 1, -1, 16, 2**46, -(2**46), *range(500)]
    assert write_table(words, DEVICE).tolist() == words


@use_matmul_precision("tf32")
def test_tf32_weights_are_rounded_to_nearest_and_keep_nan_and_infinity():
    from schur_kernels.triton_backend.weights import pack_weights

    largest_nan = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)
    weight = torch.tensor([[1 + 2**-12, -1 - 3 * 2**-12, torch.inf, 0.0]])
    weight[0, 3] = largest_nan
    stack = torch.randn(2, 65, 3).half().float()
    first, second = pack_weights([weight.to(DEVICE), stack.to(DEVICE)], torch.float32)
    expected = torch.tensor([[1, -1 - 2**-10, torch.inf, torch.nan]])
    torch.testing.assert_close(first.values.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(second.transposed.cpu(), stack.mT)


@pytest.mark.parametrize("reads_with_torch", [False, True])
def test_schur_and_stages_in_a_group(mode, reads_with_torch):
    problem = Problem(counts=(3, 0, 2, 1, 0), channels=(8, 8), sources=9)
    rows = problem.buckets.num_rows

    def run_ops(x, weight, bias, linear, shift, state):
        with group_weights(lambda: [weight, bias, linear, shift], x, mode.backend):
            hidden = stage([x], linear, shift, backend=mode.backend).tensor()
            mapped = problem.run(hidden, weight, bias, backend=mode.backend)
            y = stage([state], linear, shift, add=mapped, backend=mode.backend).tensor()
            return torch.cat([y, hidden * 2]) if reads_with_torch else y

    def run_oracle(x, weight, bias, linear, shift, state):
        hidden = (x @ linear.T + shift).relu()
        y = (state @ linear.T + problem.run_oracle(hidden, weight, bias) + shift).relu()
        return torch.cat([y, hidden * 2]) if reads_with_torch else y

    x, weight, bias = problem.inputs
    # Far from zero, so that rounding cannot change the ReLU's mask.
    shift = torch.tensor([8.0, -8]).repeat(4)
    mode.check(
        run_ops,
        run_oracle,
        x,
        weight / 50,
        bias,
        torch.randn(8, 8) / 4,
        shift,
        torch.randn(rows, 8),
    )


@use_matmul_precision("tf32")
def test_a_group_packs_once_and_computes_all_weight_gradients_once():
    from schur_kernels.triton_backend.runtime import launch

    linears = [nn.Linear(8, 8, device=DEVICE) for _ in range(3)]
    parameters = [parameter for linear in linears for parameter in linear.parameters()]
    x, counts = torch.randn(5, 8, device=DEVICE), Counter()
    with launch.replace_launches(lambda kernel, *_: counts.update([kernel.fn.__name__])):
        with group_weights(lambda: parameters, x, "triton"):
            for linear in linears:
                x = stage([x], linear.weight, linear.bias, backend="triton").tensor()
        x.sum().backward()
    assert counts == Counter(
        pack_weights_kernel=1,
        linear_kernel=3,
        stage_gradient_kernel=1,
        linear_backward_kernel=2,
        weight_gradient_kernel=1,
        column_sum_kernel=1,
    )
    assert all(type(parameter.grad) is torch.Tensor for parameter in parameters)


def test_a_weight_gradient_whose_rows_are_split():
    def run_ops(x, weight, bias):
        return stage([x], weight, bias, backend="triton").tensor()

    inputs = map(torch.randn, [(770, 3), (5, 3), 5])
    Mode("triton", "float32").check(run_ops, lambda x, w, b: (x @ w.T + b).relu(), *inputs)


def test_gradient_retained_by_a_hook_ignores_later_weight_updates():
    x, bias = torch.randn(9, 8, device=DEVICE), torch.zeros(8, device=DEVICE)
    weights, retained = [nn.Parameter(torch.randn(8, 8, device=DEVICE)) for _ in range(2)], []
    with group_weights(lambda: weights, x, "triton"):
        hidden = stage([x], weights[0], bias, backend="triton").tensor()
        hidden.register_hook(retained.append)
        y = stage([hidden], weights[1], bias, backend="triton").tensor()
    y.sum().backward()
    expected = (y > 0).float() @ weights[1].detach()
    weights[1].data.zero_()
    torch.testing.assert_close(torch.tensor(retained[0].tolist()), expected.cpu())


def test_a_checkpoint_inside_a_group_under_autocast():
    problem = Problem(counts=(3, 0, 2, 1, 0), channels=(8, 8))
    inputs, grads = problem.make_leaves(), []
    run = partial(problem.run, backend="triton")
    for function in (run, partial(checkpoint, run, use_reentrant=False)):
        with (
            torch.autocast(DEVICE.type, torch.float16),
            group_weights(lambda: inputs[1:], inputs[0], "triton"),
        ):
            y = function(*inputs)
        grads.append(torch.autograd.grad(y.sum(), inputs))
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_a_compiled_stage_with_no_rows():
    x, weight = (torch.ones(size, device=DEVICE, requires_grad=True) for size in ((0, 8), (8, 16)))
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def run(x, weight):
        return stage([x, 2 * x], weight, weight[:, 0], backend="triton").tensor()

    assert not torch.autograd.grad(run(x, weight).sum(), weight)[0].any()
