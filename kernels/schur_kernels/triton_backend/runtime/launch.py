"""How kernels are declared and launched.

Widths and options are constants, so each binary handles one case. Row counts are run-time
arguments that Triton never specialises on, so a new batch compiles nothing.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from schur_kernels.backend import get_interpreter_error

# Triton 3.9 announces that this will no longer be the default.
_COMPILER_OPTIONS = {"enable_fp_fusion": True}


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` that specialises only on constants, and on arguments named `*_ptr(s)`."""
    unspecialised = [
        name
        for name in inspect.signature(function).parameters
        if not (name.isupper() or name.endswith(("_ptr", "_ptrs")))
    ]
    return triton.jit(function, do_not_specialize=unspecialised)


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Runs the kernel on the device of its first argument, whichever device is current."""
    x = arguments[0]
    if "BLOCK_K" in constants and constants["PRECISION"] == "ieee" and x.dtype == torch.float32:
        # Without tensor cores, ptxas would spill a few bytes to reach the next occupancy step.
        constants["ptx_options"] = "--minnctapersm=1"
    if programs:
        with torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext():
            run_kernel(kernel, programs, arguments, _COMPILER_OPTIONS | constants)


def run_kernel(
    kernel: Any, programs: int, arguments: tuple[Any, ...], constants: dict[str, Any]
) -> None:
    x = arguments[0]
    if isinstance(kernel, triton.JITFunction):
        if not x.is_cuda:
            raise ValueError(
                f"backend 'triton' needs CUDA tensors, but x is on {x.device}. To use Triton's "
                "interpreter, set TRITON_INTERPRET=1 before Python starts."
            )
    elif error := get_interpreter_error(x.dtype):
        raise ValueError(f"{error}; use backend 'torch'")
    kernel[(programs,)](*arguments, **constants)


@contextlib.contextmanager
def replace_launches(replacement: Callable[[Any, int, Any, Any], None]) -> Iterator[None]:
    """Inside the block, every thread calls `replacement` instead of `run_kernel`."""
    global run_kernel
    original, run_kernel = run_kernel, replacement  # type: ignore[assignment]
    try:
        yield
    finally:
        run_kernel = original


def make_dense(x: Any) -> Any:
    """Returns `x`, or a copy unless it is contiguous and starts on 16 bytes. None stays None."""
    if x is None or (x.is_contiguous() and x.data_ptr() % 16 == 0):
        return x
    return x.new_empty(x.shape).copy_(x)


def get_precision(dtype: torch.dtype) -> str:
    """`tl.dot` defaults to TF32, so float32 accuracy must be requested."""
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allows_tf32 and dtype == torch.float32 else "ieee"


def describe_row_mask(mask: Tensor | None, like: Tensor) -> tuple[Tensor, int]:
    """Returns `mask` as bytes and a flag for its presence, so one binary handles both cases."""
    if mask is None:
        return like.new_empty(0, dtype=torch.uint8), 0
    return mask.contiguous().view(torch.uint8), 1
