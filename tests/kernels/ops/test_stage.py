import copy
from functools import partial

import pytest
import torch
from torch import nn

from schur_kernels import Gathered, Rows, group_weights, stage
from tests import oracle
from tests.kernels.problems import build_random_map
from tests.kernels.stages import (
    CLAMP,
    KINDS,
    build_batch_norm,
    build_norm,
    replace_weights,
    run_baseline,
)
from tests.modes import DEVICE, ON_GPU, Mode, needs_triton


def sample_norm_weights(channels, mode, kind):
    """Rounding can flip a ReLU near zero, so in low precision each channel is always on or off."""
    gamma, beta = torch.randn(2, channels)
    if mode.precision in ("float32", "float64") or kind == "rms":
        return gamma, beta
    return gamma.clamp(-1, 1), torch.tensor([8.0, 12, -8]).repeat(channels)[:channels]


@pytest.mark.parametrize("kind", ["batch", "frozen", "layer"])
def test_one_stage(mode, kind):
    check_one_stage(mode, kind, 17, 24, 40)


# Partial tiles along every axis. 264 channels are more than a matmul's tile holds.
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        *((kind, (65, 40, 136)) for kind in KINDS),
        *((kind, (3, 5, 264)) for kind in ("layer", "rms")),
        ("batch", (15, 1, 33)),
        ("batch", (17, 35, 1)),
    ],
    ids=str,
)
def test_any_rows_and_channels(backend, kind, sizes):
    check_one_stage(Mode(backend, "float32"), kind, *sizes)


def check_one_stage(mode, kind, rows, inputs, outputs):
    norm, clamp = build_norm(kind, outputs), CLAMP if kind == "clamped" else None
    row_map, dense = build_random_map(40, rows, rows)

    def run_stage(x, other, weight, add, base, *norm_weights):
        parts, module = [x, Gathered(other, row_map)], replace_weights(norm, *norm_weights)
        out = stage(
            parts, weight, module, add=add, residual=base, clamp=clamp, backend=mode.backend
        )
        return torch.cat([out.tensor(), out.update.tensor()], 1)

    def run_oracle(x, other, weight, add, base, *norm_weights):
        update = run_baseline(
            [x, dense @ other], weight, replace_weights(norm, *norm_weights), add, clamp=clamp
        )
        return torch.cat([base + update, update], 1)

    x, other = torch.randn(rows, inputs), torch.randn(40, 2 * inputs)
    weight = torch.randn(outputs, 3 * inputs) / (3 * inputs) ** 0.5
    add, base = torch.randn(2, rows, outputs)
    mode.check(
        run_stage,
        run_oracle,
        x,
        other,
        weight,
        add,
        base,
        *sample_norm_weights(outputs, mode, kind),
    )


# Only batch statistics depend on the number of unpadded rows. A tile has 64 rows.
@pytest.mark.parametrize(
    ("kind", "rows", "valid_count", "grouped"),
    [
        ("batch", 70, 70, False),
        ("batch", 70, 50, True),
        ("batch", 5, 1, False),
        ("batch", 5, 0, True),
        ("batch", 1, 1, True),
        ("batch", 0, 0, False),
        ("frozen", 9, 6, False),
        ("frozen", 0, 0, True),
        ("bias", 0, 0, False),
        ("layer", 0, 0, False),
        *((kind, 9, 6, True) for kind in KINDS[1:]),
    ],
)
def test_chained_stages_match_the_oracle(backend, rows, valid_count, kind, grouped):
    norm, clamp = build_norm(kind, 8), CLAMP if kind == "clamped" else None
    row_map, dense = build_random_map(rows, rows, rows)
    mask = None if valid_count == rows else torch.randperm(rows) < valid_count

    def run_stage(x, narrow, wide, *norm_weights):
        norms = [replace_weights(norm, *pair) for pair in zip(*norm_weights, strict=True)]
        device_mask = None if mask is None else mask.to(DEVICE)
        run = partial(stage, live=device_mask, clamp=clamp, backend=backend)
        vectors = [t for n in norms for t in ([n] if norm is None else n.parameters())]
        with group_weights(lambda: [narrow, wide, *vectors], x, backend if grouped else "torch"):
            base = Rows(x, backend).shared()
            state = run([run([base], narrow, norms[0])], narrow, norms[1], residual=base)
            parts = [Gathered(state, row_map), state.update, base]
            last = run(parts, wide, norms[2], add=Gathered(state.update, row_map.T))
            return torch.cat([last.gather(row_map), (state + last).tensor()], 1)

    def run_oracle(x, narrow, wide, *norm_weights):
        norms = [replace_weights(norm, *pair) for pair in zip(*norm_weights, strict=True)]
        run = partial(run_baseline, mask=mask, clamp=clamp)
        update = run([run([x], narrow, norms[0])], narrow, norms[1])
        last = run([dense @ (x + update), update, x], wide, norms[2], dense.T @ update)
        return torch.cat([dense @ last, x + update + last], 1)

    inputs = [torch.randn(shape) for shape in ((rows, 8), (8, 8), (8, 24), (3, 8), (3, 8))]
    Mode(backend, "float32").check(run_stage, run_oracle, *inputs)


@pytest.mark.parametrize(("padded", "momentum"), [(False, 0.3), (True, None), (True, 0.3)])
def test_running_statistics_match_batch_norm(backend, padded, momentum):
    reference = build_batch_norm(72, momentum=momentum).double()
    norm, weight = copy.deepcopy(reference).float().to(DEVICE), torch.randn(72, 8)
    for rows in (70, 1, 0, 2, 9):
        x, mask = torch.randn(rows + 5 * padded, 8) + 1, torch.randperm(rows + 5 * padded) < rows
        device_mask = mask.to(DEVICE) if padded else None
        stage([x.to(DEVICE)], weight.to(DEVICE), norm, live=device_mask, backend=backend)
        if rows > 1:
            reference(x[mask].double() @ weight.double().T)
        for name, expected in reference.named_buffers():
            oracle.assert_matches(norm.get_buffer(name), expected, "float32")
    assert norm.num_batches_tracked == 3


@needs_triton
@pytest.mark.parametrize("kind", ["batch", "frozen"])
@pytest.mark.parametrize("is_reduced_first", [False, True])
def test_column_sums_over_many_tiles(kind, is_reduced_first, monkeypatch):
    from schur_kernels.triton_backend import gradients, norm_kernels
    from schur_kernels.triton_backend import stage as triton_backend

    # On a GPU, enough rows to exceed the limits. The interpreter gets smaller limits instead.
    row_count = (2_000_000 if is_reduced_first else 20_000) if ON_GPU else 300
    if not ON_GPU:
        monkeypatch.setattr(norm_kernels._PARTIALS, "value", 2)
        for module in (gradients, triton_backend) if is_reduced_first else ():
            monkeypatch.setattr(module, "MAX_PARTIALS", 2)
    norm, backend = build_norm(kind, 8), "triton"

    def run_stage(x, weight, *norm_weights):
        return stage([x], weight, replace_weights(norm, *norm_weights), backend=backend).tensor()

    def run_oracle(x, weight, *norm_weights):
        return run_baseline([x], weight, replace_weights(norm, *norm_weights))

    x = torch.randn(row_count, 8) + torch.linspace(-1, 1, row_count)[:, None]
    norm_weights = sample_norm_weights(8, Mode(backend, "float16"), kind)
    Mode(backend, "float32").check(run_stage, run_oracle, x, torch.randn(8, 8) / 8, *norm_weights)


def test_stages_that_share_rows_compile_as_one_graph(backend):
    row_map, _ = build_random_map(6, 6, 6)
    x, weight = (torch.randn(rows, 8, device=DEVICE, requires_grad=True) for rows in (6, 8))

    def run(norm):
        one = stage([x], weight, norm, backend=backend).shared()
        two = stage([one], weight, norm.bias, add=Gathered(one, row_map), backend=backend)
        return (one + two).gather(row_map)

    torch.compiler.reset()
    results, first = [], build_batch_norm(8).to(DEVICE)
    for function in (run, torch.compile(run, fullgraph=True, backend="aot_eager")):
        y = function(norm := copy.deepcopy(first))
        grads = torch.autograd.grad(y.square().sum(), [x, weight, *norm.parameters()])
        results.append([y, *grads, *norm.buffers()])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)  # The sums' order differs.


def test_norm_with_strided_tensors(backend):
    x, weight = torch.randn(2, 8, 8, device=DEVICE)
    dense = build_batch_norm(8).to(DEVICE)
    dense = replace_weights(dense, *torch.randn(2, 8, device=DEVICE))
    strided = copy.deepcopy(dense)
    for tensors in (strided._parameters, strided._buffers):
        tensors.update({k: t.repeat_interleave(2)[::2] for k, t in tensors.items() if t.dim()})
    actual = stage([x], weight, strided, backend=backend).tensor()
    torch.testing.assert_close(actual, dense(x @ weight.T).relu())
    torch.testing.assert_close(strided.state_dict(), dense.state_dict())


def test_variance_is_accurate_for_a_large_mean(backend):
    x, norm = torch.randn(300, 8, device=DEVICE) + 1000, nn.BatchNorm1d(8, momentum=1.0).to(DEVICE)
    stage([x], torch.eye(8, device=DEVICE), norm, backend=backend)
    torch.testing.assert_close(norm.running_var, x.var(0), rtol=1e-3, atol=0)


def test_relu_propagates_nan(backend):
    x, bias = torch.full((2, 8), torch.nan, device=DEVICE), torch.zeros(8, device=DEVICE)
    assert stage([x], torch.eye(8, device=DEVICE), bias, backend=backend).tensor().isnan().all()


def test_read_under_no_grad_does_not_detach_rows(backend):
    x, eye = torch.ones(2, 8, device=DEVICE, requires_grad=True), torch.eye(8, device=DEVICE)
    rows = stage([x], eye, eye[0], backend=backend)
    with torch.no_grad():
        rows.tensor()
    assert torch.equal(torch.autograd.grad(rows.tensor().sum(), x)[0], x)


def test_follows_autocast_with_float32_weights(backend):
    x, weight = (torch.randn(40, 8, device=DEVICE, requires_grad=True) for _ in range(2))
    norm = build_batch_norm(40).to(DEVICE)
    with torch.autocast(DEVICE.type, torch.float16):
        actual = stage([x], weight, norm, backend=backend).tensor()
    oracle.assert_matches(
        actual, stage([x], weight, norm, backend="torch").tensor().cpu(), "float16"
    )
    assert actual.dtype == torch.float16
    actual.sum().backward()
    assert all(t.grad.dtype == torch.float32 for t in (x, weight, norm.weight))


def test_second_derivative_raises(backend):
    x = torch.randn(4, 4, device=DEVICE, requires_grad=True)
    y = stage([x], x, x[0], backend=backend).tensor()
    with pytest.raises(NotImplementedError, match="stage has no second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


@needs_triton
def test_running_statistics_of_the_wrong_shape_raise():
    x, norm = torch.randn(4, 4, device=DEVICE), nn.BatchNorm1d(4, device=DEVICE)
    norm.running_var = norm.running_var[:3]
    with pytest.raises(ValueError, match=r"statistics must have shape \[4\]"):
        stage([x], x, norm, backend="triton")


@needs_triton
def test_row_count_over_the_int32_limit_raises():
    x = torch.empty(2**31 - 1, 1, device="meta")
    with pytest.raises(ValueError, match="rows, not 2147483647"):
        stage([x], x[:1], x[0], backend="triton")


X, WEIGHT, BIAS = torch.ones(3, 2), torch.ones(4, 2), torch.ones(4)
INVALID_CALLS = {
    "parts must be a list": lambda: stage(X, WEIGHT, BIAS),
    "residual has shape": lambda: stage([X], WEIGHT, BIAS, residual=X),
    "clamp must be positive": lambda: stage([X], WEIGHT, BIAS, clamp=0),
    "norm needs a weight": lambda: stage([X], WEIGHT, nn.LayerNorm(4, elementwise_affine=False)),
    r"parts\[1\] has 2 rows": lambda: stage([X, X[:2]], WEIGHT, BIAS),
    r"parts\[1\] is torch.float64": lambda: stage([X, X.double()], WEIGHT, BIAS),
    r"parts\[1\] is on meta": lambda: stage([X, X.to("meta")], WEIGHT, BIAS),
    "its map takes 5": lambda: stage(
        [Gathered(X, build_random_map(5, 3, 1)[0].to("cpu"))], WEIGHT, BIAS
    ),
    "weight has shape": lambda: stage([X], WEIGHT.T, BIAS),
    "weight is torch.float64": lambda: stage([X], WEIGHT.double(), BIAS),
    r"norm has \[5\] channels": lambda: stage([X], WEIGHT, nn.BatchNorm1d(5)),
    "norm is on meta": lambda: stage([X], WEIGHT, nn.BatchNorm1d(4, device="meta")),
    "norm is torch.float64": lambda: stage([X], WEIGHT, nn.BatchNorm1d(4).double()),
    "live is on meta": lambda: stage([X], WEIGHT, BIAS, live=X[:, 0].bool().to("meta")),
    "must be a Tensor, Rows or Gathered": lambda: stage([X, None], WEIGHT, BIAS),
    "norm needs": lambda: stage([X], WEIGHT, nn.BatchNorm1d(4, affine=False)),
    "not GroupNorm": lambda: stage([X], WEIGHT, nn.GroupNorm(1, 4)),
    "add has 2 channels": lambda: stage([X], WEIGHT, BIAS, add=X),
    "live must be bool": lambda: stage([X], WEIGHT, BIAS, live=torch.ones(3)),
    "cannot add rows": lambda: Rows(X) + X[:1],
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_errors_name_the_argument(message):
    with pytest.raises((ValueError, TypeError), match=message):
        INVALID_CALLS[message]()
