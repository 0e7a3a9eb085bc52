"""The baselines' training loops, with the two methods of `Trainer` that are timed."""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from schur_profiling.baselines.model import BaselineBatch, BaselineNet
from schur_triton import MatchedGraphs
from train.config.settings import Settings
from train.runtime.batch_runner import PaddedBatchRunner, create_batch_runner
from train.runtime.environment import RuntimeEnvironment
from train.tasks.losses import compute_loss

# As in `Trainer`, the capacity covers the batches of the first epochs.
_PLANNED_STEPS, _MAX_PLANNED_EPOCHS = 2048, 512


@dataclass(eq=False)
class BaselineTrainer:
    """The usual loop: fused Adam, a clipped gradient, and no host synchronisation.

    With `settings.freeze_norms` at 1, every BatchNorm uses its stored statistics.
    """

    model: nn.Module
    graphs: MatchedGraphs
    metric: str
    settings: Settings
    runtime: RuntimeEnvironment
    is_capturable = False

    def __post_init__(self) -> None:
        settings, device = self.settings, self.runtime.device
        model = self.model.to(device, torch.float32)
        self.parameters = list(model.parameters())
        capturable = self.is_capturable and device.type == "cuda"
        self.optimizer = torch.optim.Adam(
            self.parameters, settings.lr, fused=True, capturable=capturable
        )
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d):
                module.train(settings.freeze_norms < 1)
        self.step_count = math.ceil(len(self.graphs) / settings.batch_size)
        self.generator = torch.Generator().manual_seed(settings.seed)

    def draw_batches(self) -> Sequence[Tensor]:
        order = torch.randperm(len(self.graphs), generator=self.generator)
        return order.tensor_split(self.step_count)

    def run_epoch(self, batches: Sequence[Tensor]) -> Tensor:
        total = torch.zeros((), device=self.runtime.device)
        with self.runtime.use_training_precision():
            for batch in self.load_batches(batches):
                total += self.train_step(batch)
        return total / len(batches)

    def train_step(self, batch: Any) -> Tensor:
        loss = self.compute_loss(batch)
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, self.settings.max_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def load_batches(self, batches: Sequence[Tensor]) -> Iterable[Any]:
        subsets = map(self.graphs.select, batches)
        return (BaselineBatch.from_graphs(subset, self.runtime.device) for subset in subsets)

    def compute_loss(self, batch: Any) -> Tensor:
        with self.runtime.autocast():
            prediction = self.model(batch)
        return compute_loss(self.metric, prediction, batch.y)


@dataclass(eq=False)
class CapturedTrainer(BaselineTrainer):
    """The baseline model on the trainer's padded batches. On a GPU each step is one CUDA graph.

    The graph holds batch construction, both passes, clipping and Adam. With `compiled`, the model
    runs under `torch.compile`. A rare batch over the capacity runs eagerly.
    """

    model: BaselineNet
    compiled: bool
    is_capturable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.compiled:
            self.model.compile_regions()
        epoch_count = min(math.ceil(_PLANNED_STEPS / self.step_count), _MAX_PLANNED_EPOCHS)
        epochs = [self.draw_batches() for _ in range(epoch_count)]
        self.generator.manual_seed(self.settings.seed)
        runner = create_batch_runner(
            self.graphs, epochs, replace(self.runtime, uses_cuda_graphs=True)
        )
        assert isinstance(runner, PaddedBatchRunner)
        self.capacity, self._run_steps = runner.capacity, runner.bind(self._train_batch)
        self._total_loss = torch.zeros((), device=self.runtime.device)

    def run_epoch(self, batches: Sequence[Tensor]) -> Tensor:
        self._total_loss.zero_()
        with self.runtime.use_training_precision():
            for _ in self._run_steps(batches):
                pass
        return self._total_loss / len(batches)

    def _train_batch(self, batch: MatchedGraphs) -> Tensor:
        fits = batch.graphs.num_vertices == self.capacity.vertices
        with nullcontext() if fits else torch.compiler.set_stance("force_eager"):
            loss = self.train_step(BaselineBatch.from_graphs(batch, self.runtime.device))
        self._total_loss.add_(loss)
        return loss
