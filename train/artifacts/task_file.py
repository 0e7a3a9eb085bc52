"""A run's task.json, which describes the model's inputs and targets."""

import json
from dataclasses import dataclass
from pathlib import Path

from schur_triton import MatchedGraphs, ModelConfig
from train.artifacts.run_directory import RESULT, TASK
from train.config.settings import Settings
from train.config.settings_file import FORMAT_VERSION
from train.data import Dataset
from train.data.benchmarks.zinc import ATOM_TYPES
from train.errors import UserError
from train.featurizers.domain import Domain
from train.featurizers.molecules import Features, has_ogb_types, select_features
from train.tasks.targets import Target, create_default_targets


@dataclass(frozen=True)
class RunTask:
    """The content of task.json. `features` is None if the data set has no SMILES featurizer.

    Older runs lack `domain`, and `trained_rows`: the embedding rows that this run trained or
    inherited.
    """

    data: str
    features: Features | None
    targets: tuple[Target, ...]
    max_instances: int | None = None
    smiles_column: str | None = None
    domain: Domain | None = None
    trained_rows: dict[str, list[int]] | None = None


def build_task(
    dataset: Dataset, config: ModelConfig, settings: Settings, train_graphs: MatchedGraphs
) -> RunTask:
    """Returns the task of a new run, without `trained_rows`."""
    if dataset.source:
        features: Features | None = select_features("ogb-cip", settings.data_version)
    else:
        features = _get_benchmark_features(dataset.name, config, settings.data_version)
    domain = Domain.measure(train_graphs) if features else None
    options = settings.max_instances, settings.smiles_column
    return RunTask(dataset.name, features, dataset.described_targets, *options, domain)


def read_task(directory: Path, config: ModelConfig) -> RunTask:
    """A run of format 1 has only the data set's name and metric, in its result."""
    path = directory / TASK if (directory / TASK).exists() else directory / RESULT
    if not path.exists():
        raise UserError(f"{directory} has neither {TASK} nor {RESULT} to describe its targets.")
    try:
        saved = json.loads(path.read_bytes())
        data = saved["data"]
        if path.name == RESULT:
            targets = create_default_targets(data, saved["metric"], config.outputs)
            return RunTask(data, _get_benchmark_features(data, config, data_version=1), targets)
        if saved["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} is from a newer release; upgrade schur-triton.")
        targets = tuple(Target(**t | {"classes": tuple(t["classes"])}) for t in saved["targets"])
        domain = Domain(**saved["domain"]) if saved.get("domain") else None
        optional = {key: saved.get(key) for key in ("smiles_column", "trained_rows")}
        features, max_instances = saved["features"], saved["max_instances"]
        return RunTask(data, features, targets, max_instances, domain=domain, **optional)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is corrupt.") from error


def _get_benchmark_features(data: str, config: ModelConfig, data_version: int) -> Features | None:
    if data.startswith("zinc") and config.vertex_types == ATOM_TYPES:
        return select_features("zinc", data_version)
    is_ogb_benchmark = data.startswith(("ogbg-mol", "nci-5k"))
    if is_ogb_benchmark and has_ogb_types(config.vertex_types, config.edge_types):
        return select_features("ogb", data_version)
    return None
