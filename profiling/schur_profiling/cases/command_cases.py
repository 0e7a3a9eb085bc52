"""End-to-end jobs on a file of molecules, each with the minimum that a baseline script must do.

That is its imports, OGB's features, networkx's rings and the baseline model's passes. Reading the
file and converting rings to index tensors are excluded from the baseline's time.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import networkx as nx
import torch

from schur_profiling.baselines.gine import to_data_list
from schur_profiling.baselines.matching import count_with_networkx, to_networkx
from schur_profiling.baselines.model import BaselineNet
from schur_profiling.cases.feature_cases import Feature
from schur_profiling.cases.training import TrainingCase
from schur_profiling.harness.machine import Action
from schur_triton import match
from train.config.settings import Settings
from train.data import load
from train.data.benchmarks.nci import list_distinct_molecules
from train.engine.prepare import build_model_config
from train.featurizers.ogb_import import import_ogb
from train.predict import predict
from train.pyg import fit
from train.runtime.environment import RuntimeEnvironment

MOLECULES = 4096

_IMPORTS = "import torch, networkx, rdkit.Chem"
# torch imports its compiler for the first optimiser.
_TRAINING_IMPORTS = f"{_IMPORTS}; torch.optim.Adam([torch.zeros(1)])"


def list_command_features(
    scale: float, runtime: RuntimeEnvironment, directory: Path
) -> Iterator[Feature]:
    smiles = list(list_distinct_molecules())[: round(MOLECULES * scale)]
    file, single_file, run = directory / "many.csv", directory / "one.csv", directory / "run"
    file.write_text("smiles,y\n" + "".join(f"{text},{len(text)}\n" for text in smiles))
    single_file.write_text(f"smiles\n{smiles[0]}\n")
    settings = Settings(target=("y",), depth=2, epochs=1, batch_size=64, plots=False)
    dataset, device = load(str(file), settings=settings), runtime.device
    config = build_model_config(dataset, settings)
    matched = match(dataset.graphs, config.templates)
    train, *held_out = map(matched.select, dataset.splits.values())
    networkx_graphs = to_networkx(dataset.graphs)
    model = BaselineNet(config).to(device, torch.float32)
    smiles2graph = import_ogb("ogb.utils").smiles2graph
    model.save_weights(directory / "baseline.pt")

    def prepare_graphs(graphs: list[nx.Graph], from_smiles: bool = True) -> None:
        for text in smiles[: len(graphs) * from_smiles]:
            smiles2graph(text)
        count_with_networkx(graphs, config.templates)

    def train_baseline(from_smiles: bool) -> None:
        prepare_graphs(networkx_graphs, from_smiles)
        TrainingCase(dataset, train, settings).build_epoch("eager", runtime)()
        for split in held_out:
            model.predict_graphs(split)
        model.save_weights(directory / "baseline.pt")

    def predict_baseline(count: int) -> None:
        prepare_graphs(networkx_graphs[:count])
        loaded = BaselineNet(config).load_weights(directory / "baseline.pt").to(device)
        loaded.predict_graphs(matched.select(torch.arange(count)))

    def add_imports(imports: str, action: Action) -> Action:
        return lambda: (_run_python("-c", imports), action())

    imports = (partial(_run_python, "-c", f"import {name}") for name in ("schur_triton", "torch"))
    yield Feature("import", next(imports), next(imports))
    overrides: dict[str, Any] = {"depth": 2, "epochs": 1, "batch_size": 64, "device": device}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in overrides.items()]
    options += ["--target=y", f"--out={run}", "--no-plots", "--overwrite"]
    yield Feature(
        "python -m train, no cache",
        partial(_run_python, "-m", "train", file, *options),
        add_imports(_TRAINING_IMPORTS, partial(train_baseline, True)),
    )
    items = to_data_list(replace(dataset.graphs, y=dataset.graphs.y / dataset.graphs.y.std()))

    def fit_with_no_cache() -> None:
        with _use_empty_cache():
            fit(items, **overrides, out=directory / "fit", plots=False, overwrite=True)

    yield Feature("fit(), no cache", fit_with_no_cache, partial(train_baseline, False))
    output = "-o", directory / "out.csv", "--overwrite", f"--device={device}"
    for label, path, count in (("", file, len(smiles)), (", one molecule", single_file, 1)):
        baseline = partial(predict_baseline, count)
        optimized = partial(_run_python, "-m", "train.predict", run, path, *output)
        yield Feature(f"python -m train.predict{label}", optimized, add_imports(_IMPORTS, baseline))
        optimized = partial(predict, run, smiles[:count], device=str(device))
        yield Feature(f"predict(){label}", optimized, baseline)


def _run_python(*arguments: object) -> subprocess.CompletedProcess[bytes]:
    with _use_empty_cache():
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True)


@contextmanager
def _use_empty_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, SCHUR_CACHE=cache):
        yield
