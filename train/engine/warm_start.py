"""Starting from another run's weights."""

import json
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from schur_triton import ModelConfig, SchurNet, Template, load_model
from train.artifacts.run_directory import MODEL, RESULT, TASK, RunDirectory
from train.artifacts.task_file import read_task
from train.config.settings import Settings
from train.config.settings_file import SETTINGS, read_settings
from train.errors import UserError, raise_user_error
from train.featurizers.molecules import STEREO_COLUMN, Features

# The fields that `Settings` and `ModelConfig` have in common. `templates` differs in type.
MODEL_SETTINGS = {f.name for f in fields(ModelConfig)} & vars(Settings()).keys() - {"templates"}
_MAY_DIFFER = {"outputs", "dropout", "norm_clamp", "output_mean", "output_scale"}


def read_inherited_settings(source: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that give a model of the source's shape."""
    config = vars(_load_source_model(source).config)
    architecture = {name: config[name] for name in MODEL_SETTINGS - _MAY_DIFFER}
    if overrides.keys() & {"rings", "templates"}:
        return architecture
    sizes = tuple(template.num_vertices for template in config["templates"])
    if min(sizes) > 2 and config["templates"] == tuple(map(Template.cycle, sorted(sizes))):
        return architecture | {"rings": sizes}
    # A model file has its templates, but not the tokens that named them.
    saved = _read_saved_settings(source if source.is_dir() else source.parent)
    return architecture | {key: tuple(saved[key]) for key in ("rings", "templates") if key in saved}


def copy_weights(source: Path, model: SchurNet) -> None:
    """Loads the weights of `source`, except those whose shape differs by the output count."""
    trained = _load_source_model(source)
    for name, expected in vars(trained.config).items():
        if name not in _MAY_DIFFER and expected != (actual := getattr(model.config, name)):
            raise UserError(
                f"Cannot start from {source}: its model has {name} = {expected}, but these data "
                f"and options give {actual}."
            )
    state = model.state_dict()
    # Data without instances leaves entire modules at zero, from which no gradient would move them.
    zeroed = {name for name, parameter in trained.named_parameters() if not parameter.any()}
    for name, tensor in trained.state_dict().items():
        if name not in zeroed and tensor.shape == state[name].shape:
            state[name].copy_(tensor)


def read_inherited_rows(
    settings: Settings, directory: RunDirectory, config: ModelConfig, features: Features | None
) -> dict[str, list[int]]:
    """Returns the embedding rows that the model of `settings.init_from` has trained.

    A resumed run reads its task.json, since that model may have been deleted.
    """
    source = settings.init_from
    if not source:
        return {}
    resumed_from = directory.checkpoint_directory
    path = resumed_from or (source if source.is_dir() else source.parent)
    is_run_model = resumed_from or source.is_dir() or source.name == MODEL
    if not (is_run_model and (path / TASK).exists()):
        return {}
    task = read_task(path, config)
    rows = task.trained_rows or {}
    if rows and features and task.features not in (None, features):
        # OGB's chirality tags are not CIP labels.
        start, end = (sum(config.vertex_types[:n]) for n in (STEREO_COLUMN, STEREO_COLUMN + 1))
        return rows | {"x": [row for row in rows["x"] if not start < row < end]}
    return rows


def _load_source_model(source: Path) -> SchurNet:
    path = source / MODEL if source.is_dir() else source
    if not path.is_file():
        raise UserError(f"--init-from needs one run's directory or model, but there is no {path}.")
    with raise_user_error():
        return load_model(path)


def _read_saved_settings(directory: Path) -> dict[str, Any]:
    if (directory / SETTINGS).exists():
        return read_settings(directory / SETTINGS)
    if (directory / RESULT).exists():  # Format 1.
        return json.loads((directory / RESULT).read_bytes())["settings"]
    return {}
