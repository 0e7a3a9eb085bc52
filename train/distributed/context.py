"""Collectives over the processes that `torchrun` starts. With one process they are no-ops."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch
from torch import Tensor, distributed

from train.errors import UserError

# The other ranks wait while the main process downloads and matches.
_TIMEOUT = timedelta(hours=3)


@dataclass(frozen=True)
class DistributedContext:
    """Every rank must make the same calls, in the same order. Rank 0 is the main process."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def start_process_group(cls, device: torch.device) -> Self:
        """Joins the process group that torchrun's environment variables describe, if any."""
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not distributed.is_initialized():
            # Gloo beside NCCL lets the hosts exchange objects without waiting for the GPUs.
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, timeout=_TIMEOUT)
            atexit.register(distributed.destroy_process_group)
        return cls(distributed.get_rank(), distributed.get_world_size())

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def shard_indices(self, indices: Tensor) -> Tensor:
        """Returns this rank's shard, which may be empty."""
        return indices.tensor_split(self.world_size)[self.rank]

    def all_reduce_(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def broadcast_(self, tensor: Tensor) -> None:
        if self.world_size > 1:
            distributed.broadcast(tensor, 0)

    def all_gather[T](self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def run_on_main_process[T](self, action: Callable[[], T]) -> T:
        """Returns the result on all ranks. If `action` fails, the other ranks exit silently."""
        result: Any = None
        try:
            result = action() if self.is_main_process else None
        except (UserError, OSError):
            self.all_gather((False, None))
            raise
        succeeded, result = self.all_gather((True, result))[0]
        if not succeeded:
            raise SystemExit(1)
        return result

    def run_main_process_first[T](self, action: Callable[[], T]) -> T:
        """For work that fills a cache, which the other ranks then read."""
        results: list[T] = []
        self.run_on_main_process(lambda: results.append(action()))
        return results[0] if results else action()
