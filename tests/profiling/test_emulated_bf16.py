import pytest
import torch

from schur_profiling.emulated_bf16 import emulate_matmuls


@pytest.mark.filterwarnings("ignore:.*[oO]verriding")
def test_matmuls_accumulate_in_float32_and_round_once():
    left, right, total = (torch.randn(40, 40).bfloat16() for _ in range(3))
    exact = left.float() @ right.float()
    with emulate_matmuls():
        assert torch.equal(left @ right, exact.bfloat16())
        assert torch.equal(left.float() @ right.float(), exact)
        assert torch.equal(torch.mm(left, right, out=torch.empty_like(left)), exact.bfloat16())
        expected = torch.addmm(total.float(), left.float(), right.float()).bfloat16()
        assert total.addmm_(left, right) is total
        assert torch.equal(total, expected)
