"""The cases of `schur-profile kernels` at one batch's size, for pytest-benchmark's saved runs."""

import pytest
import torch

from schur_profiling.benchmarks.kernel_speed import CENTRE
from schur_profiling.cases.op_cases import Sampler, build_op_case
from schur_profiling.harness import machine
from schur_profiling.harness.choices import OPS
from train.data import load
from train.runtime.environment import RuntimeEnvironment

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="module")
def batch():
    sampler = Sampler(load(None).graphs, CENTRE.template)
    return sampler.build_batch(sampler.count_copies(CENTRE.instances)).to(DEVICE)


@pytest.mark.parametrize("side", ["ours", "plain"])
@pytest.mark.parametrize("width", [32, 128])
@pytest.mark.parametrize("op", OPS)
def test_forward_and_backward(benchmark, batch, op, width, side):
    environment = RuntimeEnvironment(DEVICE, "auto", "fp32")
    passes = build_op_case(op, batch, width, environment).build_passes()  # Compiles the kernels.
    call = passes["eager" if side == "plain" else side]
    benchmark.group = f"{op}, width {width}"
    benchmark(machine.measure_seconds, call, DEVICE)
