import pytest
import torch

from schur_profiling.harness.agreement import check_agreement


def create_input(dtype=torch.float32):
    return [torch.randn(4000, 8, dtype=dtype, requires_grad=True)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tensor", ["the output", "gradient 0"])
def test_one_wrong_row_is_detected(dtype, tensor):
    scale = torch.ones(4000, 1, dtype=dtype)
    scale[1234] = 2

    def scale_one_row(x):
        return x * scale if tensor == "the output" else x.detach() + (x - x.detach()) * scale

    with pytest.raises(RuntimeError, match=f"ours differs from .* of {tensor}"):
        check_agreement({"ours": scale_one_row, "eager": torch.clone}, create_input(dtype))


def test_nan_is_detected():
    with pytest.raises(RuntimeError, match="differs by nan"):
        check_agreement({"ours": lambda x: x * torch.nan, "eager": torch.clone}, create_input())


def test_a_relu_flipped_by_rounding_is_accepted():
    [x] = create_input()
    x.data[0] = -1e-7
    grad = check_agreement({"ours": lambda x: (x + 2e-7).relu(), "eager": torch.relu}, [x])
    assert not grad[0].any() and grad[1].all()


def test_float64_reference_is_used_where_eager_loses_precision():
    offset = torch.tensor(1e4)
    ops = {"ours": torch.clone, "eager": lambda x: x + offset - offset}
    check_agreement(ops, create_input())
    with pytest.raises(RuntimeError, match="ours differs from"):
        check_agreement(ops | {"ours": lambda x: 1.01 * x}, create_input())
