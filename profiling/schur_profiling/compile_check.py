"""Compiles the kernels for real GPU architectures, without a GPU, and inspects the machine code.

The configurations are not listed here. They are what each case launches.
"""

import argparse
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import get_context
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from schur_kernels.triton_backend.runtime.launch import replace_launches
from schur_profiling.cases.compile_cases import CASES, PRECISIONS, PRESET_CASES

# The maximum shared memory of one block, in bytes, by compute capability.
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
MAX_PRESET_BINARIES = 60
# With more, fewer than 16 warps of a memory-bound kernel fit on a multiprocessor.
MAX_MEMORY_BOUND_REGISTERS = 128


@dataclass(frozen=True)
class Binary:
    capability: int
    name: str
    constants: dict[str, Any]
    shared: int
    registers: int
    spilled: int
    has_matmul: bool
    is_full_float32: bool
    has_matmul_loop: bool  # A tiled matmul of several steps, on 16-byte rows.
    has_tensor_cores: bool
    has_wgmma: bool
    has_async_copies: bool
    has_register_limit: bool
    has_atomics: bool

    def __str__(self) -> str:
        constants = " ".join(f"{name}={value}" for name, value in self.constants.items())
        return (
            f"sm_{self.capability} {self.name} {constants}: "
            f"{self.registers} registers, {self.spilled} B spilled, {self.shared} B shared"
            + "".join(f"; ERROR: {error}" for error in self.list_errors())
        )

    def list_errors(self) -> list[str]:
        needs_tensor_cores = self.has_matmul and not self.is_full_float32
        # The default tiles are Hopper's. Other GPUs must run them, and can be tuned.
        is_hopper = self.capability == 90
        needs_pipeline = is_hopper and needs_tensor_cores and self.has_matmul_loop
        exceeds_registers = not self.has_matmul and self.registers > MAX_MEMORY_BOUND_REGISTERS
        errors = {
            "too much shared memory": self.shared > SHARED_MEMORY[self.capability],
            "atomics in a deterministic kernel": self.has_atomics
            and self.constants.get("ENDING") != "atomic",
            "no tensor cores": needs_tensor_cores and not self.has_tensor_cores,
            "tensor cores in float32": self.has_tensor_cores and not needs_tensor_cores,
            "maxnreg": self.has_register_limit,
            "spills registers": is_hopper and self.spilled > 0,
            "too many registers": is_hopper and exceeds_registers,
            "no wgmma": needs_pipeline and not self.has_wgmma,
            "no asynchronous copies": needs_pipeline and not self.has_async_copies,
        }
        return [error for error, is_present in errors.items() if is_present]


@contextmanager
def use_compile_target(capability: int) -> Iterator[dict[str, tuple[Any, dict[str, Any]]]]:
    """Makes each launch compile its kernel and run nothing. Yields the binaries, by hash."""
    compiled = {}

    def compile_only(kernel: Any, programs: int, arguments: Any, constants: Any) -> None:
        binary = kernel.warmup(*arguments, grid=(programs,), **constants)
        compiled[binary.hash] = binary, constants

    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = capability  # Triton keeps a target for each device.
    triton.runtime.driver.set_active(driver)
    with replace_launches(compile_only):
        yield compiled


def inspect_binary(capability: int, binary: Any, constants: dict[str, Any]) -> Binary:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    usage = {name: int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    ptx, matmuls = binary.asm["ptx"], re.findall(r"tt\.dot .*", binary.asm["ttir"])
    is_aligned = constants.get("ALIGN") != 1 and not any(constants.get(k, 0) % 8 for k in "KN")
    loop_has_matmul = re.search(r"scf\.for(?:(?!scf\.yield).)*tt\.dot", binary.asm["ttir"], re.S)
    return Binary(
        capability,
        binary.name,
        {name: value for name, value in constants.items() if name.isupper()},
        binary.metadata.shared,
        usage["REG"],
        usage["STACK"] + usage["LOCAL"],
        has_matmul=bool(matmuls),
        is_full_float32=all("xf32> *" in line and "tf32" not in line for line in matmuls),
        has_matmul_loop="BLOCK_K" in constants and is_aligned and bool(loop_has_matmul),
        has_tensor_cores="mma.sync" in ptx or "wgmma.mma" in ptx,
        has_wgmma="wgmma.mma" in ptx,
        has_async_copies="cp.async" in ptx,
        has_register_limit=".maxnreg" in ptx,
        has_atomics=re.search(r"\b(atom|red)\.\S*global", ptx) is not None,
    )


def compile_case(case: str, capability: int, precision: str) -> tuple[list[Binary], float]:
    """Returns the binaries, and the processor time that compiling them took."""
    torch.set_num_threads(1)
    start = time.process_time() + sum(os.times()[2:4])
    with use_compile_target(capability) as compiled:
        CASES[case](precision)
    seconds = time.process_time() + sum(os.times()[2:4]) - start
    return [inspect_binary(capability, *entry) for entry in compiled.values()], seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sm", type=int, nargs="+", choices=SHARED_MEMORY, default=SHARED_MEMORY)
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--verbose", action="store_true", help="list the valid binaries too")
    arguments = parser.parse_args()
    if triton.knobs.runtime.interpret:
        parser.error("unset TRITON_INTERPRET: the interpreter compiles nothing")

    jobs = [
        (case, capability, precision)
        for case, capability, precision in itertools.product(
            arguments.cases, arguments.sm, arguments.precision
        )
        if precision != "fp16" or case not in PRESET_CASES  # The trainer has no float16.
    ]
    error_count = 0
    with ProcessPoolExecutor(None, get_context("spawn")) as pool:
        futures = {job: pool.submit(compile_case, *job) for job in jobs}
        for (case, capability, precision), future in futures.items():
            binaries, seconds = future.result()
            invalid = [binary for binary in binaries if binary.list_errors()]
            for binary in binaries if arguments.verbose else invalid:
                print(binary)
            is_too_many = case in PRESET_CASES and len(binaries) > MAX_PRESET_BINARIES
            error_count += len(invalid) + is_too_many
            excess = f"; ERROR: over {MAX_PRESET_BINARIES}" if is_too_many else ""
            print(
                f"{case}, sm_{capability}, {precision}: {len(binaries)} binaries "
                f"in {seconds:.0f} s, {len(invalid)} invalid{excess}",
                flush=True,
            )
    return int(error_count > 0)


if __name__ == "__main__":
    sys.exit(main())
