"""`schur-profile memory`: trains on a repeated data set, and prints the memory at each epoch."""

import resource
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from schur_kernels.spans import listening
from schur_triton import Graphs
from train.data import Dataset, load
from train.experiment import run


def repeat_dataset(dataset: Dataset, training_graphs: int) -> Dataset:
    """Each copy is stored and matched separately, as a distinct graph would be."""
    graphs, train = dataset.graphs, dataset.splits["train"]
    copies = torch.arange(-(-training_graphs // len(train)))
    first_vertex = graphs.vertex_ptr[:-1].repeat_interleave(graphs.edge_ptr.diff())
    parts = (
        *(graphs.vertex_ptr.diff(), graphs.edge_ptr.diff(), graphs.edges - first_vertex[:, None]),
        *(graphs.x, graphs.edge_attr, graphs.y),
    )
    num_nodes, num_edges, edges, *features = (torch.cat([part] * len(copies)) for part in parts)
    indices = (train + len(graphs) * copies[:, None]).flatten()[:training_graphs]
    repeated = Graphs.from_arrays(num_nodes, num_edges, edges.T, *features)
    return replace(dataset, graphs=repeated, splits=dataset.splits | {"train": indices})


@contextmanager
def _report_epochs(span: str) -> Iterator[None]:
    if span == "epoch":
        _print_memory("before an epoch")
    yield
    if span == "epoch":
        _print_memory("after it")


def _print_memory(label: str) -> None:
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    rss = psutil.Process().memory_info().rss
    print(f"{label:16} {rss / 1e9:.3f} GB resident, {peak / 1e9:.3f} GB at the peak", flush=True)


def run_benchmark(
    data: str | None, root: Path | None, graphs: int = 250_000, **settings: int
) -> None:
    overrides = {"width": 32, "depth": 4, "epochs": 2} | settings
    with tempfile.TemporaryDirectory() as directory, listening(_report_epochs):
        run(lambda _: repeat_dataset(load(data, root), graphs), overrides, Path(directory))
    _print_memory("at the end")
