"""The backends and precisions that the tests can run, on the GPU if there is one."""

import importlib.util
from dataclasses import dataclass

import pytest
import torch

from schur_kernels.backend import get_interpreter_error
from tests import oracle

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
HAS_TRITON = importlib.util.find_spec("triton") and (
    ON_GPU or not get_interpreter_error(torch.float32)
)
needs_triton = pytest.mark.skipif(
    not HAS_TRITON, reason="needs Triton; without a GPU, 3.8 or later"
)
needs_interpreter = pytest.mark.skipif(
    not HAS_TRITON or bool(get_interpreter_error(torch.float32)), reason="needs Triton 3.8 or later"
)
BACKENDS = ["torch", pytest.param("triton", marks=needs_triton)]


@dataclass(frozen=True)
class Mode:
    backend: str
    precision: str

    def __str__(self):
        return f"{self.backend}-{self.precision}"

    @property
    def dtype(self):
        return getattr(torch, self.precision.replace("tf32", "float32"))

    def check(self, op, expected_op, *inputs):
        """Compares the output and every gradient with the oracle's, from the same rounded input."""
        leaves = [tensor.to(DEVICE, self.dtype).detach().requires_grad_() for tensor in inputs]
        reference_leaves = [tensor.detach().cpu().double().requires_grad_() for tensor in leaves]
        actual, expected = op(*leaves), expected_op(*reference_leaves)
        assert actual.dtype == self.dtype
        oracle.assert_matches(actual, expected, self.precision)
        grad = torch.randn(actual.shape).to(actual)
        expected_grads = torch.autograd.grad(
            expected,
            reference_leaves,
            grad.cpu().double(),
            allow_unused=True,
            materialize_grads=True,
        )
        for pair in zip(torch.autograd.grad(actual, leaves, grad), expected_grads, strict=True):
            oracle.assert_matches(*pair, self.precision)


MODES = [Mode("torch", name) for name in ("float64", "float32", "float16", "bfloat16")]
if HAS_TRITON:
    MODES += [Mode("triton", name) for name in ("float32", "tf32", "float16")]
if HAS_TRITON and ON_GPU:
    MODES += [Mode("triton", "bfloat16")]
