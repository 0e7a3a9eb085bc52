"""`python -m train --precision bf16` for a CPU without bfloat16 instructions, to check accuracy.

Matmuls of bfloat16 operands accumulate in float32 and round once, as those instructions do.
torch's own fallback is some ten times slower.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from train.cli.train import main

_MATMULS = ("mm", "bmm", "addmm", "baddbmm")


@contextmanager
def emulate_matmuls() -> Iterator[None]:
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in _MATMULS:
            overloads = [name, f"{name}.out", *([f"{name}_"] if "add" in name else [])]
            for overload in overloads:
                original = torch.library.get_kernel(f"aten::{overload}", "CPU")
                kernel = _wrap_in_float32(getattr(torch, name), original, overload.endswith("_"))
                library.impl(overload, kernel, "CPU", with_keyset=True)
        yield


def _wrap_in_float32(matmul: Any, original: Any, in_place: bool) -> Callable[..., Tensor]:
    def kernel(keys: Any, *operands: Tensor, **options: Any) -> Tensor:
        if operands[0].dtype != torch.bfloat16:
            return original.call_boxed(keys, *operands, **options)
        out = operands[0] if in_place else options.pop("out", None)
        exact = matmul(*(operand.float() for operand in operands), **options)
        return exact.bfloat16() if out is None else out.copy_(exact)

    return kernel


if __name__ == "__main__":
    with emulate_matmuls():
        sys.exit(main([*sys.argv[1:], "--device", "cpu", "--precision", "bf16"]))
