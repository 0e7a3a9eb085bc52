"""Measurements of the machine and of the running process."""

import gc
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from schur_kernels.torch_backend.matmul import matmul
from train.runtime.environment import RuntimeEnvironment

Action = Callable[[], object]

CPU = torch.device("cpu")
_MAX_GPU_HERTZ = 3e9
_CALLS_PER_GRAPH, _REPLAYS = 5, 15
_MAX_MATMUL_SIZE = 8192
_SLOW_MATMUL_SECONDS = 0.02


def describe(runtime: RuntimeEnvironment) -> dict[str, Any]:
    device = runtime.device
    on_gpu = device.type == "cuda"
    packages = {name: _get_version(name) for name in ("schur-triton", "torch", "triton")}
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else _get_cpu_name(),
        "device_type": device.type,
        "threads": torch.get_num_threads(),
        "backend": runtime.backend,
        "precision": runtime.precision,
        "date": time.strftime("%Y-%m-%d"),
        "versions": packages | {"python": platform.python_version(), "cuda": torch.version.cuda},
    }


def time_call[Result](
    action: Callable[[], Result], device: torch.device = CPU, calls: int = 1, seconds: float = 0
) -> tuple[Result, float]:
    """Returns the result of `action`, and the median seconds until `device` has finished it.

    It calls `action` at least `calls` times, and for at least `seconds` in total.
    """
    samples: list[float] = []
    while len(samples) < calls or sum(samples) < seconds:
        _synchronize(device)
        start = time.perf_counter()
        result = action()
        _synchronize(device)
        samples.append(time.perf_counter() - start)
    return result, statistics.median(samples)


def measure_seconds(action: Action, device: torch.device = CPU) -> float:
    return time_call(action, device)[1]


def profile_kernels(action: Action, device: torch.device) -> list[tuple[str, float]]:
    """Returns the name and seconds of each GPU kernel, copy and fill, in a CUDA graph or not."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    with profile(activities=activities) as profiler:
        measure_seconds(action, device)
    # The raw events: `profiler.events()` takes seconds to build its tree.
    return [
        (event.name(), event.duration_ns() / 1e9)
        for event in profiler.profiler.kineto_results.events()
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation()
    ]


@contextmanager
def use_side_stream(device: torch.device) -> Iterator[None]:
    """Autograd nodes keep the stream that created them, and the default one cannot be captured."""
    _synchronize(device)
    with torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext():
        yield
    _synchronize(device)


def capture_timer(action: Action) -> Callable[[], float]:
    """Returns a function that measures the GPU seconds of `action` under CUDA graph replay.

    Call both inside the `use_side_stream` block in which `action` has already run.
    """
    graph = torch.cuda.CUDAGraph()
    gc.collect()  # Freeing an earlier graph would abort the capture.
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(_CALLS_PER_GRAPH):
            action()

    def time_replays() -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        milliseconds = statistics.median(start.elapsed_time(end) for start, end in pairwise(events))
        return milliseconds / 1e3 / _CALLS_PER_GRAPH

    return time_replays


def measure_gpu_seconds(action: Action, host_seconds: float, device: torch.device) -> float:
    """Returns the device time, by keeping the GPU busy until the host has queued all of the work.

    The profiler also measures it, but may slow down later launches.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.device(device):
        torch.cuda._sleep(int(2 * host_seconds * _MAX_GPU_HERTZ))
        start.record()
        action()
        end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def set_legacy_precision(runtime: RuntimeEnvironment) -> None:
    """Parts of torch.compile read torch's older TF32 setting, and raise if the two disagree."""
    if runtime.precision == "tf32":
        torch.set_float32_matmul_precision("high")


def get_matmul_dtype(runtime: RuntimeEnvironment) -> torch.dtype:
    return torch.bfloat16 if runtime.precision == "bf16" else torch.float32


def measure_matmul_limit(runtime: RuntimeEnvironment) -> float:
    """Returns the best FLOP/s of square matmuls in that precision, over increasing sizes."""
    best, size, seconds = 0.0, 256, 0.0
    while size <= _MAX_MATMUL_SIZE and seconds < _SLOW_MATMUL_SECONDS:
        seconds = _time_matmul(size, runtime)
        best, size = max(best, 2 * size**3 / seconds), 2 * size
    return best


def get_free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available


def get_peak_memory(device: torch.device) -> int | None:
    """Returns the peak bytes of this process so far, or None if they cannot be measured.

    On a GPU those are its tensors. On a CPU it is resident memory less mapped files, which hold
    the libraries' code.
    """
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    sizes = [_read_proc("self/status", name) for name in ("VmHWM", "RssFile")]
    if device.type != "cpu" or not all(sizes):
        return None
    peak, files = (1024 * int(size.split()[0]) for size in sizes)
    return peak - files


def _time_matmul(size: int, runtime: RuntimeEnvironment) -> float:
    device = runtime.device
    left, right, out = torch.randn(3, size, size, device=device).to(get_matmul_dtype(runtime))
    matmuls = [partial(torch.mm, left, operand, out=out) for operand in (right, right.T)]
    matmuls.append(partial(matmul, left, right))  # On some CPUs this uses a faster library.
    with runtime.use_training_precision():
        return min(measure_seconds(matmul, device) for matmul in 3 * matmuls)


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _get_cpu_name() -> str:
    return _read_proc("cpuinfo", "model name") or platform.processor() or platform.machine()


def _read_proc(file: str, field: str) -> str:
    path = Path("/proc", file)
    match = path.exists() and re.search(rf"^{field}\s*:\s*(.*)", path.read_text(), re.MULTILINE)
    return match[1] if match else ""


def _get_version(package: str) -> str | None:
    return next((installed.version for installed in metadata.distributions(name=package)), None)
