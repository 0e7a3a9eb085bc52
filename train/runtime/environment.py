"""Where a run computes, on which kernels and in what precision."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import torch

from schur_kernels import Backend, resolve_backend
from schur_kernels.backend import get_gpu_error, get_interpreter_error
from train.config.settings import Precision, Settings
from train.distributed.context import DistributedContext
from train.errors import UserError
from train.progress import log_message


@dataclass(frozen=True)
class RuntimeEnvironment:
    """The resolved device, backend and precision, and this process's rank.

    With `uses_cuda_graphs`, batches are padded, and on a GPU each step replays as a CUDA graph.
    """

    device: torch.device
    backend: Backend
    precision: Precision
    uses_cuda_graphs: bool = False
    distributed: DistributedContext = field(default_factory=DistributedContext)

    @classmethod
    def choose(cls, settings: Settings) -> Self:
        """Resolves each "auto" for a single process. `initialize_runtime` has the side effects."""
        device = _resolve_device(settings.device)
        if device.type == "cuda" and (reason := get_gpu_error(device.index)):
            if settings.backend == "triton":
                raise UserError(f"--backend triton cannot run: {reason}. Use --backend torch.")
            if settings.backend == "auto":
                log_message(f"Using the torch backend: {reason}")
        try:
            backend = resolve_backend(settings.backend, device)
        except ValueError as error:
            raise UserError(str(error)) from error
        has_tf32 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        precision = settings.precision
        if precision == "auto":
            precision = "tf32" if has_tf32 else "fp32"
        if precision == "tf32" and not has_tf32:
            raise UserError(f"--precision tf32 needs an Ampere or newer GPU, not {device}.")
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        is_interpreted = backend == "triton" and device.type != "cuda"
        if is_interpreted and (reason := get_interpreter_error(dtype)):
            prefix = "Without a GPU, --backend triton is interpreted"
            raise UserError(f"{prefix}, and {reason}. Use --backend torch.")
        return cls(device, backend, precision, device.type == "cuda")

    def __str__(self) -> str:
        processes = f", {count} processes" if (count := self.distributed.world_size) > 1 else ""
        return f"{self.device}, {self.backend}, {self.precision}{processes}"

    @property
    def generator(self) -> torch.Generator:
        """The generator that dropout draws from."""
        if self.device.type == "cuda":
            return torch.cuda.default_generators[torch.empty(0, device=self.device).get_device()]
        return torch.default_generator

    def autocast(self) -> torch.autocast:
        # A captured step must cast the weights at every replay.
        enabled = self.precision == "bf16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)

    def use_training_precision(self) -> AbstractContextManager[None]:
        """Allows TF32, if that is the precision, only inside the block."""
        return use_matmul_precision("tf32" if self.precision == "tf32" else "ieee")


def initialize_runtime(settings: Settings) -> RuntimeEnvironment:
    """Resolves the settings and prepares this process. Call it before Triton is imported.

    It sets `TRITON_INTERPRET` for the Triton backend on a CPU, and joins torchrun's process group.
    """
    runtime = RuntimeEnvironment.choose(settings)
    if runtime.backend == "triton" and runtime.device.type != "cuda":
        os.environ["TRITON_INTERPRET"] = "1"
    return replace(runtime, distributed=DistributedContext.start_process_group(runtime.device))


@contextmanager
def use_matmul_precision(precision: Literal["ieee", "tf32"]) -> Iterator[None]:
    """Sets the precision of float32 matmuls on a GPU. On a CPU they are IEEE in the block.

    Only `fp32_precision` can be read whichever of torch's two interfaces the caller has used.
    """
    backends: Any = torch.backends
    cuda, cpu = backends.cuda.matmul, backends.mkldnn.matmul
    previous = cuda.fp32_precision, cpu.fp32_precision
    cuda.fp32_precision, cpu.fp32_precision = precision, "ieee"
    try:
        yield
    finally:
        cuda.fp32_precision, cpu.fp32_precision = previous


def _resolve_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name.lower() == "cuda" and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        device = torch.device(name.lower())
    except RuntimeError as error:
        raise UserError(f"--device must be cpu, cuda, cuda:1 or the like, not {name!r}.") from error
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from error
    return device
