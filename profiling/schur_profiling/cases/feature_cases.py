"""The library's features on one input, each with a baseline that gives the same result."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch_geometric.data import Batch

from schur_profiling.baselines.matching import count_with_networkx, to_networkx
from schur_profiling.baselines.model import BaselineNet
from schur_profiling.cases.feature_inputs import CATEGORIES, Input
from schur_profiling.cases.layer_cases import build_case, build_layer
from schur_profiling.cases.pyg_cases import build_data_lists, build_pyg_case
from schur_profiling.cases.training import TrainingCase
from schur_profiling.harness.machine import Action
from schur_triton import MatchedGraphs, SchurNet, load_model, match, save_model
from train.config.settings import Settings
from train.data.dataset import Dataset, mean_absolute_error
from train.engine.prepare import build_model_config
from train.inference.predictor import Predictor
from train.runtime.environment import RuntimeEnvironment


class Feature(NamedTuple):
    """`baseline` does `baseline_fraction` of the work, and its time is scaled up."""

    name: str
    optimized: Action
    baseline: Action
    baseline_fraction: float = 1.0


def list_library_features(
    inputs: Input, runtime: RuntimeEnvironment, directory: Path
) -> Iterator[Feature]:
    graphs, sample, templates, width = inputs
    fraction = sample.num_edges / graphs.num_edges
    run = partial(match, graphs, templates)
    yield Feature(
        "match", run, lambda: count_with_networkx(to_networkx(sample), templates), fraction
    )
    matched = match(graphs, templates)
    yield from _list_layer_features(matched, width, runtime)

    types = (CATEGORIES,)
    dataset = Dataset("input", graphs, {}, types, types, "mae", mean_absolute_error)
    # Enough epochs for the learning rate's schedule to outlast any measurement.
    settings = Settings(width=width, depth=1, optimizer="adam", batch_size=4096, epochs=10**6)
    config = replace(build_model_config(dataset, settings), templates=templates)
    training = TrainingCase(dataset, matched, settings)
    epochs = (training.build_epoch(kind, runtime) for kind in ("ours", "eager"))
    yield _warm_up_feature("training", *epochs)
    model = SchurNet(config, runtime.backend).to(runtime.device)
    baseline = BaselineNet(config).to(runtime.device, torch.float32)
    predictor = Predictor(model, matched, runtime)
    yield _warm_up_feature("evaluation", predictor, partial(baseline.predict_graphs, matched))
    path, torch_path = directory / "model.safetensors", directory / "model.pt"
    save, load = partial(save_model, model, path), partial(load_model, path)
    yield Feature("save_model", save, partial(baseline.save_weights, torch_path))
    yield Feature("load_model", load, lambda: BaselineNet(config).load_weights(torch_path))


def _list_layer_features(
    matched: MatchedGraphs, width: int, runtime: RuntimeEnvironment
) -> Iterator[Feature]:
    batch = matched.to(runtime.device)
    for name in ("gather-schur-scatter", "stage", "schur-1"):
        passes = build_case(name, batch, width, runtime).build_passes()
        yield Feature("SchurConv" if name == "schur-1" else name, passes["ours"], passes["eager"])
        del passes  # Frees its tensors before the next case is built.

    lists = build_data_lists(matched, len(matched))
    batches = {side: Batch.from_data_list(items) for side, items in lists.items()}
    batch = match(batches["ours"], batch.templates).to(runtime.device)
    layer = build_layer("schur-1", batch, width, runtime)
    passes = build_pyg_case(layer, batches, batch.templates).build_passes()

    def collate_and_run(side: str) -> Action:
        return lambda: (Batch.from_data_list(lists[side]), passes[side]())

    yield Feature("SchurConv, PyG", collate_and_run("ours"), collate_and_run("eager"))


def _warm_up_feature(name: str, optimized: Action, baseline: Action) -> Feature:
    optimized()
    baseline()
    return Feature(name, optimized, baseline)
