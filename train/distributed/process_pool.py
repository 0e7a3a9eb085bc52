"""A function over a stream of chunks, on every core."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

# Fewer chunks than this finish before workers would have started.
_MIN_PARALLEL_CHUNKS = 4
# Python's default would run the user's script again, and import torch, in each worker.
_START_METHOD = "fork" if sys.platform == "linux" else None


def map_in_order[Chunk, Result](
    function: Callable[[Chunk], Result], chunks: Iterable[Chunk], workers: int | None = None
) -> Iterator[Result]:
    """Reads only a few chunks ahead. RDKit holds the GIL, so workers are processes.

    Args:
        workers: by default, one for each core that this process may use. 1 runs in this process.
    """
    chunks = iter(chunks)
    first_chunks = list(islice(chunks, _MIN_PARALLEL_CHUNKS))
    if workers is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        workers = cores if cores and len(first_chunks) == _MIN_PARALLEL_CHUNKS else 1
    yield from DataLoader(
        _FunctionDataset(function),
        batch_size=None,
        sampler=chain(first_chunks, chunks),
        num_workers=workers if workers > 1 else 0,
        multiprocessing_context=_START_METHOD if workers > 1 else None,
        collate_fn=_return_unchanged,
        generator=torch.Generator(),  # The default would advance the run's random state.
    )


@dataclass
class _FunctionDataset(Dataset):
    function: Callable[[Any], Any]

    def __getitem__(self, chunk: Any) -> Any:
        return self.function(chunk)


def _return_unchanged[Result](result: Result) -> Result:
    return result
