"""Selects an op's backend: Triton or torch."""

import importlib.metadata
import importlib.util
import os
import shutil
import sys
import sysconfig
from functools import cache
from pathlib import Path
from typing import Literal, get_args

import torch

Backend = Literal["auto", "triton", "torch"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)

_HAS_TRITON = importlib.util.find_spec("triton") is not None
_MIN_CAPABILITY = (8, 0)
_TRITON_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def resolve_backend(
    backend: Backend, device: torch.device, dtype: torch.dtype = torch.float32
) -> Backend:
    """Returns the backend that an op would use.

    Args:
        backend: "triton", "torch", or "auto" for Triton on any CUDA device that can run it.
        device: the device of the op's tensors.
        dtype: their dtype. Triton supports float32, bfloat16 and float16.

    Returns:
        "triton" or "torch".

    Raises:
        ValueError: if `backend` is unknown, or is "triton" and Triton cannot run.
    """
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")
    if backend == "auto":
        is_eligible = device.type == "cuda" and dtype in _TRITON_DTYPES
        return "triton" if is_eligible and not get_gpu_error(device.index) else "torch"
    if backend == "triton":
        if not _HAS_TRITON:
            raise ValueError("backend 'triton' needs the triton package, which is not installed")
        if dtype not in _TRITON_DTYPES:
            raise ValueError(f"backend 'triton' takes float32, bfloat16 or float16, not {dtype}")
        if device.type == "cuda" and (error := get_gpu_error(device.index)):
            raise ValueError(f"backend 'triton' cannot run: {error}; use backend 'torch'")
    return backend


def get_gpu_error(device_index: int | None) -> str | None:
    """Returns why Triton cannot run on GPU `device_index` (None: the current one), or None."""
    return _find_gpu_error(device_index)


# This is `torch.compiler.assume_constant_result`, which would import all of `torch._dynamo`.
get_gpu_error._dynamo_marked_constant = True  # type: ignore[attr-defined]


@cache
def _find_gpu_error(device_index: int | None) -> str | None:
    if not _HAS_TRITON:
        return "the triton package is not installed"
    if torch.version.hip:
        return "the kernels do not support ROCm"
    if not torch.cuda.is_available():  # Fake tensors, which launch nothing.
        return None
    major, minor = torch.cuda.get_device_capability(device_index)
    if (major, minor) < _MIN_CAPABILITY:
        return f"the kernels need compute capability 8.0 or higher, and the GPU has {major}.{minor}"
    return _find_toolchain_error()


def _find_toolchain_error() -> str | None:
    """Triton builds its launcher as a C extension. This searches as `triton.runtime.build` does."""
    knobs = sys.modules.get("triton.knobs")
    if knobs and knobs.build.impl:
        return None
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and {' or '.join(compilers)} was not found"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    include_directory = sysconfig.get_paths(scheme)["include"]
    search_path = [include_directory]
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        search_path += os.environ.get(variable, "").split(os.pathsep)
    if not any(Path(directory, "Python.h").is_file() for directory in search_path):
        return f"Triton needs the Python headers, and {include_directory} has no Python.h"
    return None


@cache
def get_interpreter_error(dtype: torch.dtype) -> str | None:
    """Returns why Triton's CPU interpreter would fail on `dtype`, or None."""
    if dtype == torch.bfloat16:
        return "Triton's interpreter is wrong in bfloat16"
    # Not `triton.__version__`: importing Triton would fix its interpreter mode.
    if tuple(map(int, importlib.metadata.version("triton").split(".")[:2])) < (3, 8):
        return "Triton's interpreter runs these kernels only from Triton 3.8 on"
    return None
