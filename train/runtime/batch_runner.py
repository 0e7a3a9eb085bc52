"""From graph indices to a function's result on each batch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from schur_kernels.spans import span
from schur_triton import Capacity, MatchedGraphs, PackedGraphs
from schur_triton.data.padding import copy_to_device
from train.runtime.cuda_graph import CudaGraphRunner, use_capture_stream
from train.runtime.device_table import DeviceTable
from train.runtime.environment import RuntimeEnvironment

BatchFunction = Callable[[MatchedGraphs], Tensor]
# Each `next` runs one batch, and may overwrite the previous result.
BoundRunner = Callable[[Sequence[Tensor]], Iterator[Tensor]]

# A data set that would take a larger fraction of the GPU's free memory streams from the host.
_MEMORY_FRACTION = 0.25


class ExactBatchRunner:
    """Unpadded batches, built on the host."""

    def __init__(self, graphs: MatchedGraphs, device: torch.device) -> None:
        self._graphs, self._device = graphs, device

    def build_batch(self, indices: Tensor, oversized: bool = False) -> MatchedGraphs:
        with span("batch"):
            return self._graphs.select(indices).to(self._device)

    def bind(self, function: BatchFunction) -> BoundRunner:
        return lambda batches: (function(self.build_batch(indices)) for indices in batches)


class PaddedBatchRunner:
    """Batches of one capacity, which replay as a CUDA graph. A larger one runs uncaptured.

    If the set is on the device, the graph builds the batch from a table of graph indices. So
    only one of the functions that `bind` returns may be in progress at a time.
    """

    def __init__(self, packed: PackedGraphs, capacity: Capacity, device: torch.device) -> None:
        self.capacity = capacity
        self._device = torch.empty(0, device=device).device  # With its index.
        self._is_resident = has_free_memory(device, packed.nbytes)
        self._packed = packed.to(device) if self._is_resident else packed
        self._table = DeviceTable(capacity.graphs, torch.long, device)
        for target_device in (self._packed.device, self._device):
            self._packed.prepare(capacity, target_device)

    def build_batch(self, indices: Tensor, oversized: bool = False) -> MatchedGraphs:
        """With `oversized`, the batch is padded as one that exceeds the capacity would be."""
        minimum = self.capacity.doubled() if oversized else self.capacity
        capacity = _grow_capacity(minimum, self._packed.capacity_of([indices]))
        buffer = copy_to_device(self._packed.pack(indices, capacity), self._device)
        return self._packed.unpack(buffer, capacity)

    def bind(self, function: BatchFunction) -> BoundRunner:
        packed, table = self._packed, self._table

        def run_batch(argument: Tensor, capacity: Capacity) -> Tensor:
            """`argument` is the table's cursor, or the buffer of a streamed batch."""
            with span("batch"):
                if self._is_resident:
                    argument = packed.pack_slots(table.read_row(), capacity)
                batch = packed.unpack(argument, capacity)
            return function(batch)

        runner = CudaGraphRunner(partial(run_batch, capacity=self.capacity), not self._is_resident)

        def run_batches(batches: Sequence[Tensor]) -> Iterator[Tensor]:
            slots, oversized = packed.build_slot_table(batches, self.capacity)
            for index in table.upload_rows(slots) if self._is_resident else range(len(slots)):
                capacity, argument = self.capacity, table.cursor
                if index in oversized:
                    capacity = _grow_capacity(capacity, oversized[index])
                if not self._is_resident:
                    with span("batch"):
                        buffer = packed.pack_slots(slots[index], capacity)
                        argument = copy_to_device(buffer, self._device)
                if index in oversized:
                    with use_capture_stream(self._device):
                        result = run_batch(argument, capacity)
                else:
                    result = runner(argument)
                yield result

        return run_batches


def _grow_capacity(capacity: Capacity, required: Capacity) -> Capacity:
    """Doubling keeps the capacities few, since each has constants on the device."""
    while not capacity.covers(required) and capacity.graphs >= required.graphs:
        capacity = capacity.doubled()
    return capacity


def has_free_memory(device: torch.device, nbytes: int) -> bool:
    return device.type != "cuda" or nbytes < _MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]


def create_batch_runner(
    graphs: MatchedGraphs, planned_epochs: Iterable[Sequence[Tensor]], runtime: RuntimeEnvironment
) -> ExactBatchRunner | PaddedBatchRunner:
    """A padded runner gets the minimum capacity that covers every batch of `planned_epochs`."""
    if not runtime.uses_cuda_graphs:
        return ExactBatchRunner(graphs, runtime.device)
    packed = PackedGraphs(graphs)
    peaks = (packed.get_batch_sizes(batches).amax(0).tolist() for batches in planned_epochs)
    return PaddedBatchRunner(packed, Capacity.from_sizes(peaks), runtime.device)
