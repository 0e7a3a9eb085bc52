"""Evaluation of a model on a fixed set of graphs, with its current weights."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from schur_kernels.spans import span
from schur_triton import MatchedGraphs, PackedGraphs, SchurNet
from train.runtime.batch_runner import ExactBatchRunner, PaddedBatchRunner, has_free_memory
from train.runtime.cuda_graph import CudaGraphRunner
from train.runtime.environment import RuntimeEnvironment, use_matmul_precision

BATCH_SIZE = 256
# Vertex, edge and instance rows in a padded batch: about 2,000 ZINC molecules.
_PADDED_BATCH_ROWS = 1 << 17


class Predictor:
    """Predicts for the same graphs at each call, in float32.

    With `runtime.uses_cuda_graphs`, a set that fits on the device becomes a few large batches,
    which are built once and replay as one CUDA graph.
    """

    def __init__(self, model: SchurNet, graphs: MatchedGraphs, runtime: RuntimeEnvironment) -> None:
        self._model, self._device = model, runtime.device
        self._indices: Sequence[Tensor] = torch.arange(len(graphs)).split(BATCH_SIZE)
        self._batches: list[MatchedGraphs] = []
        self._runner: ExactBatchRunner | PaddedBatchRunner = ExactBatchRunner(graphs, self._device)
        if runtime.uses_cuda_graphs:
            row_counts = graphs.graphs.vertex_ptr.diff() + graphs.graphs.edge_ptr.diff()
            self._indices = split_by_rows(graphs, row_counts, _PADDED_BATCH_ROWS)
            packed = PackedGraphs(graphs)
            # A batch holds its buffer as int32, int64 and bool, and has constants of that size.
            if has_free_memory(self._device, 6 * packed.nbytes):
                packed = packed.to(self._device)
                self._batches = [packed.batch(i, packed.capacity_of([i])) for i in self._indices]
            else:
                capacity = packed.capacity_of(self._indices)
                self._runner = PaddedBatchRunner(packed, capacity, self._device)
        self._run_batches = self._runner.bind(self._run_model)
        self._graph_runner = CudaGraphRunner(self._predict_resident, copy_argument=False)
        self._no_argument = torch.empty(0, device=self._device)

    def __call__(self) -> Tensor:
        with span("predict"), self._use_float32():
            if self._batches:
                return self._graph_runner(self._no_argument).to("cpu", copy=True)
            return self._concatenate(self._run_batches(self._indices)).cpu()

    def launch_kernels(self) -> None:
        """Launches each kernel that a call does, without capturing."""
        with self._use_float32():
            for batch in self._batches or [self._runner.build_batch(self._indices[0])]:
                self._run_model(batch)

    @contextmanager
    def _use_float32(self) -> Iterator[None]:
        no_autocast = torch.autocast(self._device.type, enabled=False)
        with torch.no_grad(), no_autocast, use_matmul_precision("ieee"):
            yield

    def _predict_resident(self, _: Tensor) -> Tensor:
        return self._concatenate(map(self._run_model, self._batches))

    def _run_model(self, batch: MatchedGraphs) -> Tensor:
        return self._model.eval()(batch)

    def _concatenate(self, outputs: Iterable[Tensor]) -> Tensor:
        pairs = zip(outputs, self._indices, strict=True)
        return torch.cat([output[: len(indices)].clone() for output, indices in pairs])


class ShardedPredictor:
    """Predicts on this rank's shard of the graphs, and gathers every rank's predictions.

    Attributes:
        local_predictors: One predictor, or none if the shard is empty.
    """

    def __init__(self, model: SchurNet, graphs: MatchedGraphs, runtime: RuntimeEnvironment) -> None:
        self._context = runtime.distributed
        shard = self._context.shard_indices(torch.arange(len(graphs)))
        shards = [graphs.select(shard)] if len(shard) else []
        self.local_predictors = [Predictor(model, local, runtime) for local in shards]

    def __call__(self) -> Tensor:
        by_rank = self._context.all_gather([predict() for predict in self.local_predictors])
        return torch.cat([output for outputs in by_rank for output in outputs])


def split_by_rows(graphs: MatchedGraphs, row_counts: Tensor, batch_rows: int) -> Sequence[Tensor]:
    """Splits the graph indices into batches of about `batch_rows` rows.

    A graph has its entry of `row_counts`, `[graphs]`, plus the rows of its instances.
    """
    template_sizes = torch.tensor([template.num_vertices for template in graphs.templates])
    row_counts = row_counts.cpu() + template_sizes @ graphs.instance_counts.cpu()
    _, batch_sizes = (row_counts.cumsum(0) // batch_rows).unique_consecutive(return_counts=True)
    return torch.arange(len(graphs)).split(batch_sizes.tolist())
