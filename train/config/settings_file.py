"""Settings as a TOML file, whose keys are the options' names. Light to import, for `--help`."""

import difflib
import tomllib
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tomli_w

from train.config.options import ARGUMENT_SPECS
from train.config.settings import Settings
from train.errors import UserError, raise_user_error

FORMAT_VERSION = 3  # Of run directories.
SETTINGS = "settings.toml"
HEADER = "# Repeat this run with: python -m train --config THIS_FILE\n"

# These determine where and how a run executes, not what it learns.
_MUTABLE_ON_RESUME = {
    *("data", "root", "device", "backend", "precision", "max_instances"),
    *("checkpoint_seconds", "plots", "tensorboard"),
}
_FORMAT_2_SETTINGS = {
    *("data", "root", "preset", "layer", "width", "depth", "rings", "schur_channels", "folded"),
    *("head_norm", "readout_scale", "dropout", "optimizer", "lr", "weight_decay", "schedule"),
    *("max_grad_norm", "epochs", "batch_size", "seed", "folds", "checkpoint_seconds", "plots"),
    *("tensorboard", "device", "backend", "precision"),
}
# A stored run takes nothing from a preset. If its file lacks a later setting, that had its default.
STORED_DEFAULTS = {k: v for k, v in vars(Settings()).items() if k not in _FORMAT_2_SETTINGS}
# The settings whose default differs from the behaviour before they were added.
STORED_DEFAULTS |= {"norm_clamp": 0.0, "data_version": 1}


def format_settings(settings: Settings) -> str:
    """Returns TOML with every setting, so that it does not depend on the presets."""
    values = {
        name: str(value.absolute()) if isinstance(value, Path) else value
        for name, value in asdict(settings).items()
        if value not in (None, (), [])
    }
    return HEADER + tomli_w.dumps({"format_version": FORMAT_VERSION} | values)


def read_settings(path: Path) -> dict[str, Any]:
    """Returns a TOML file's validated settings. A stored run's are completed with defaults."""
    with raise_user_error(f"{path} is not a TOML file in UTF-8: "):
        values = tomllib.loads(path.read_text("utf-8-sig"))
    version = values.pop("format_version", None)
    if version is None:
        return validate_settings(values, str(path))
    if version not in range(2, FORMAT_VERSION + 1):
        raise UserError(f"{path} is not of format 2 to {FORMAT_VERSION}. Upgrade schur-triton.")
    return STORED_DEFAULTS | validate_settings(values, str(path))


def validate_settings(values: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Validates `values` against the declaration of `Settings`, and returns them parsed.

    Raises:
        UserError: If a key is unknown or a value is invalid. The message starts with `source`.
    """
    parsed = {}
    for key, value in values.items():
        name = key.replace("-", "_")
        if name not in ARGUMENT_SPECS:
            matches = difflib.get_close_matches(name, ARGUMENT_SPECS, 1)
            hint = f" Did you mean {matches[0]}?" if matches else ""
            raise UserError(f"{source}: there is no setting named {key}.{hint}")
        with raise_user_error(f"{source}: {key} "):
            parsed[name] = _parse_value(ARGUMENT_SPECS[name], value)
    return parsed


def merge_resumed_settings(directory: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the run's saved settings with `overrides`, which must not change what it learns."""
    saved = read_settings(directory / SETTINGS)
    previous = Settings(**saved)
    for name in sorted(overrides.keys() - _MUTABLE_ON_RESUME):
        old, new = getattr(previous, name), overrides[name]
        if _normalize_value(old) == _normalize_value(new):
            continue
        if name == "epochs" and new > old and previous.schedule not in ("linear", "cosine"):
            continue
        reason = f", over which its {previous.schedule} schedule runs" if name == "epochs" else ""
        raise UserError(
            f"{directory} was started with {name} = {old}{reason}, and cannot resume with {new}. "
            f"To start another run from its weights, use --init-from {directory}."
        )
    return saved | dict(overrides)


def _normalize_value(value: Any) -> Any:
    if isinstance(value, Path):
        return value.resolve()
    return tuple(value) if isinstance(value, list) else value


def _parse_value(spec: Mapping[str, Any], value: Any) -> Any:
    if "action" in spec:
        if not isinstance(value, bool):
            raise ValueError(f"must be true or false, not {value!r}")
        return value
    tokens = map(str, value if isinstance(value, list | tuple | range) else [value])
    if spec.get("nargs") == "+":
        return tuple(_parse_token(spec, token) for token in tokens)
    return _parse_token(spec, ",".join(tokens))


def _parse_token(spec: Mapping[str, Any], token: str) -> Any:
    if "choices" in spec and token not in spec["choices"]:
        raise ValueError(f"must be one of {', '.join(spec['choices'])}, not {token!r}")
    return spec.get("type", str)(token)
