"""Capture and replay of a function as a CUDA graph. Only a GPU runs this."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch
from torch import Tensor


class CudaGraphRunner:
    """Calls a function of one tensor, of a fixed shape. The function must not synchronize.

    On a GPU the first call runs the function and captures it; later calls replay the graph.
    With `copy_argument=False`, every call must pass the same tensor, which the graph uses directly.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], copy_argument: bool = True) -> None:
        self._function, self._copy_argument = function, copy_argument
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, argument: Tensor) -> Tensor:
        """The next call overwrites the result."""
        if not argument.is_cuda:
            return self._function(argument)
        with torch.cuda.device(argument.device):
            if self._graph is None:
                return self._run_and_capture(argument)
            if self._copy_argument:
                self._argument.copy_(argument)
            self._graph.replay()
            return self._result

    def _run_and_capture(self, argument: Tensor) -> Tensor:
        self._argument = argument.clone() if self._copy_argument else argument
        graph = torch.cuda.CUDAGraph()
        with use_capture_stream(argument.device), ExitStack() as stack:
            # The eager run loads the kernels and allocates what must outlive the graph.
            result = self._function(self._argument)
            # An earlier run's graphs are in reference cycles, and freeing one aborts a capture.
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                self._result = self._function(self._argument)
        self._graph = graph
        return self._result.copy_(result)


@contextmanager
def use_capture_stream(device: torch.device) -> Iterator[None]:
    """Runs the block on the stream that captures, in order with the current stream's work.

    Eager backward passes belong here too: autograd synchronises with the stream on which a
    parameter's node was created, and a capture fails if that is the default stream.
    """
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device):
        current = torch.cuda.current_stream()
        stream = _get_capture_stream(torch.cuda.current_device())
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            current.wait_stream(stream)


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)
