import pytest
import torch
from torch import nn

from schur_kernels import stage
from schur_kernels.torch_backend import matmul

LAYOUTS = {
    "contiguous": lambda rows, channels: torch.randn(rows, channels),
    "column slice": lambda rows, channels: torch.randn(rows, channels + 5)[:, 2:-3],
    "transposed": lambda rows, channels: torch.randn(channels, rows).T,
}


@pytest.fixture(autouse=True)
def convolutions(monkeypatch):
    """Forces the convolution path on any CPU, and records their inputs' shapes."""
    shapes = []

    def conv2d(images, kernel):
        shapes.append(images.shape)
        return torch.conv2d(images, kernel)

    monkeypatch.setattr(matmul, "_ONEDNN_IS_FASTER", True)
    monkeypatch.setattr(matmul, "conv2d", conv2d)
    return shapes


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected.float(), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("count", [1024, 1151, 2309])
def test_onednn_matmuls_match_float64(convolutions, layout, count):
    make_matrix = LAYOUTS[layout]
    rows, matrix, total = make_matrix(count, 97), make_matrix(97, 100), make_matrix(count, 100)
    expected, before = rows.double() @ matrix.double(), total.double()
    assert_close(matmul.matmul(rows, matrix), expected)
    assert_close(matmul.matmul_transposed(rows, total), rows.double().T @ before)
    assert matmul.matmul(rows, matrix, total) is total
    assert_close(total, before + expected)
    assert convolutions


def test_similar_row_counts_use_one_convolution_shape(convolutions):
    for count in range(1024, 1152, 9):
        matmul.matmul(torch.randn(count, 96), torch.randn(96, 96))
    assert len(set(convolutions)) == 1


def test_wide_stage_matches_baseline(convolutions):
    # The large bias keeps every ReLU active, so that rounding cannot change its mask.
    leaves = [torch.randn(shape) for shape in [(1100, 96), (1100, 100), (98, 196)]]
    x, y, weight, bias = leaves = [t.requires_grad_() for t in [*leaves, torch.full((98,), 99.0)]]
    output = stage([x, y], weight, bias, backend="torch").tensor()
    baseline = nn.functional.linear(torch.cat([x, y], 1), weight, bias).relu()
    grad = torch.randn_like(baseline)
    assert_close(output, baseline)
    grads = (torch.autograd.grad(out, leaves, grad) for out in (output, baseline))
    for actual, expected in zip(*grads, strict=True):
        assert_close(actual, expected)
    assert convolutions


@torch.no_grad()
def test_wide_stage_supports_vmap_over_weights():
    x, weights, bias = torch.randn(1100, 96), torch.randn(2, 96, 96), torch.randn(96)
    actual = torch.vmap(lambda weight: stage([x], weight, bias, backend="torch").tensor())(weights)
    assert_close(actual, (x @ weights.mT + bias).relu())
