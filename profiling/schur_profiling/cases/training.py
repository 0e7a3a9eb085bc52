"""A training split with its settings, from which any implementation's trainer is built."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from schur_profiling.baselines.model import BaselineNet
from schur_profiling.baselines.trainers import BaselineTrainer, CapturedTrainer
from schur_profiling.harness.choices import Implementation, Kind
from schur_triton import MatchedGraphs, ModelConfig, SchurNet
from train.config.settings import Settings
from train.data import Dataset
from train.engine.prepare import build_model_config, prepare_splits
from train.engine.trainer import Trainer
from train.runtime.environment import RuntimeEnvironment

EpochTrainer = Trainer | BaselineTrainer


@dataclass(frozen=True)
class TrainingCase:
    dataset: Dataset
    graphs: MatchedGraphs
    settings: Settings

    @classmethod
    def from_dataset(cls, dataset: Dataset, settings: Settings) -> Self:
        templates = build_model_config(dataset, settings).templates
        graphs = prepare_splits(dataset, settings, templates)["train"]
        # Without the graphs that are not trained on, which would count as memory.
        splits = {"train": torch.arange(len(graphs))}
        dataset = replace(dataset, graphs=graphs.graphs, splits=splits)
        # Every implementation's epoch is one pass over all graphs.
        return cls(dataset, graphs, replace(settings, negative_share=1.0))

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.graphs) / self.settings.batch_size)

    def with_settings(self, **changes: Any) -> Self:
        return replace(self, settings=replace(self.settings, **changes))

    def with_min_steps(self, steps: int) -> Self:
        """Extends the learning rate's schedule to at least `steps` steps."""
        epochs = math.ceil(steps / self.steps_per_epoch)
        return self.with_settings(epochs=max(self.settings.epochs, epochs))

    def build_trainer(
        self, implementation: Implementation, runtime: RuntimeEnvironment
    ) -> EpochTrainer:
        kind, settings = implementation.kind, implementation.apply_to(self.settings)
        config = build_model_config(self.dataset, settings)
        config = replace(config, templates=self.graphs.templates)
        torch.manual_seed(settings.seed)
        arguments = self.graphs, self.dataset.metric, settings, runtime
        if kind == "gine":
            from schur_profiling.baselines import gine  # PyG takes seconds to import.

            return gine.GINETrainer(gine.GINE(config), *arguments)
        model = SchurNet(config, runtime.backend) if kind == "ours" else BaselineNet(config)
        if implementation.frozen:
            model.load_state_dict(self._calibrate_norms(config))
        if isinstance(model, SchurNet):
            return Trainer(model.to(runtime.device), self.graphs, self.dataset, settings, runtime)
        if kind == "eager":
            return BaselineTrainer(model, *arguments)
        return CapturedTrainer(model, *arguments, compiled=kind == "compiled")

    def build_epoch(self, kind: Kind, runtime: RuntimeEnvironment) -> Callable[[], Tensor]:
        """Returns a function that trains a new Schur model for one more epoch at each call."""
        trainer = self.build_trainer(Implementation(kind), runtime)
        return lambda: trainer.run_epoch(trainer.draw_batches())

    @torch.no_grad()
    def _calibrate_norms(self, config: ModelConfig) -> dict[str, Tensor]:
        """Returns a new model's `state_dict`, with the BatchNorm statistics of one batch."""
        model = SchurNet(config, "torch")
        for module in model.modules():
            if isinstance(module, nn.BatchNorm1d):
                module.momentum = 1.0
        model(self.graphs.select(torch.arange(len(self.graphs))[: self.settings.batch_size]))
        return model.state_dict()

    def to_record(self) -> dict[str, Any]:
        return {
            "data": self.dataset.name,
            "graphs": len(self.graphs),
            "steps_per_epoch": self.steps_per_epoch,
            "settings": asdict(self.settings),
        }

    def __str__(self) -> str:
        settings = self.settings
        return (
            f"{self.dataset.name}, {len(self.graphs):,} training graphs in "
            f"{self.steps_per_epoch} steps; {settings.preset} preset, {settings.layer} layer, "
            f"width {settings.width}, depth {settings.depth}, batch {settings.batch_size}"
        )


def cycle_batches(trainer: EpochTrainer) -> Iterator[Tensor]:
    while True:
        yield from trainer.draw_batches()
