"""The kernels that are launched, and the memory that they allocate."""

from collections import Counter

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from schur_triton import SchurConv
from tests.modes import DEVICE, needs_triton
from tests.schur_triton.molecules import MIXED, RINGS, build_batch, new_model

pytestmark = needs_triton


@pytest.fixture
def launches(monkeypatch):
    """Each launch's kernel, and its arguments by name."""
    from triton.runtime.jit import KernelInterface

    recorded, with_grid = [], KernelInterface.__getitem__

    def recording(kernel, grid):
        def launch(*arguments, **constants):
            named = dict(zip(kernel.arg_names, arguments, strict=False)) | constants
            recorded.append((kernel.fn.__name__, named))
            return with_grid(kernel, grid)(*arguments, **constants)

        return launch

    monkeypatch.setattr(KernelInterface, "__getitem__", recording)
    return recorded


@pytest.mark.parametrize("source", ["vertex", "edge"])
def test_schur_conv_is_one_kernel_with_no_intermediate_tensor(launches, source):
    batch = build_batch(MIXED)
    conv = SchurConv(8, 16, RINGS, source, backend="triton").to(DEVICE)
    x = torch.randn(batch.to_instance(source).num_sources, 8, device=DEVICE, requires_grad=True)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        y = conv(x, batch)
    [(name, arguments)] = launches
    assert (name, arguments["ENDING"]) == ("schur_kernel", "owned")
    assert arguments["gather_offsets"] is not None
    assert sum(count > 0 for count in batch.buckets.counts) >= 4
    sizes = [max(e.self_cpu_memory_usage, e.self_device_memory_usage) for e in profiler.events()]
    # CUDA rounds an allocation up to 512 bytes.
    assert y.nbytes <= sum(size for size in sizes if size > 0) < y.nbytes + 512


@pytest.mark.parametrize(("norm", "training"), [("batch", True), ("batch", False), ("layer", True)])
def test_a_model_needs_a_second_pass_only_for_batch_statistics(launches, norm, training):
    new_model("triton", depth=1, norm=norm).train(training)(build_batch(MIXED[:3])).sum().backward()
    counts, stage_count = Counter(name for name, _ in launches), 2 + 12 + 2
    assert counts["linear_kernel"] == stage_count
    second_passes = stage_count if norm == "batch" and training else 0
    assert counts["batch_norm_kernel"] == counts["batch_norm_backward_kernel"] == second_passes
    assert (counts["schur_kernel"], counts["weight_gradient_kernel"]) == (2, 1)


def test_tf32_follows_float32_matmul_precision(launches):
    batch = build_batch(["C1CC1"])
    conv = SchurConv(2, 2, RINGS, bias=False, backend="triton").to(DEVICE)
    x = torch.ones(3, 2, device=DEVICE, requires_grad=True)
    try:
        for setting in ("highest", "high"):
            torch.set_float32_matmul_precision(setting)
            conv(x, batch).sum().backward()
    finally:
        torch.set_float32_matmul_precision("highest")
    precisions = [named["PRECISION"] for name, named in launches if name == "schur_kernel"]
    assert precisions == ["ieee"] * 3 + ["tf32"] * 3
