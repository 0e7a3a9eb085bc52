"""Compiles a computation's kernels ahead of time, in parallel."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import torch


def compile_kernels(
    function: Callable[[], object], progress: Callable[[int, int], object] | None = None
) -> int:
    """Calls `function` with each Triton launch replaced by its compilation.

    The kernels' outputs are left uninitialised, while torch's ops run. Triton keeps the binaries
    in its cache on disk. In Triton's interpreter this does nothing.

    Args:
        function: runs the computation, with its backward pass if that is needed too.
        progress: called with the number of finished binaries and their total.

    Returns:
        The number of binaries that this process had not loaded before.
    """
    import triton

    from schur_kernels.triton_backend.runtime.launch import replace_launches

    if triton.knobs.runtime.interpret:
        return 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:

        def queue_compilation(kernel: Any, programs: int, arguments: Any, constants: Any) -> None:
            kernel.warmup(*arguments, grid=(programs,), **constants)

        # The mode is a context variable, so the backward pass must run on this thread.
        with (
            replace_launches(queue_compilation),
            torch.autograd.set_multithreading_enabled(False),
            triton.AsyncCompileMode(pool) as mode,
        ):
            function()
            futures = list(mode.raw_futures)
            launchers = []
            for finished_count, future in enumerate(as_completed(futures), 1):
                launchers.append(pool.submit(_build_launcher, future.result()))
                if progress:
                    progress(finished_count, len(futures))
        for launcher in launchers:
            launcher.result()
    return len(futures)


def _build_launcher(binary: Any) -> None:
    """Triton 3.6 compiles a C module for each signature, and caches it."""
    import triton

    triton.runtime.driver.active.launcher_cls(binary.src, binary.metadata)
