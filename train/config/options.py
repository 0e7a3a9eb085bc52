"""The command-line options, generated from `Settings`. Light to import, for `--help`.

Each `add_*` function takes an `add_argument`. An omitted option comes from the preset, so the
parser needs `argument_default=argparse.SUPPRESS`.
"""

import argparse
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import Field, fields
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from train.config.argument_types import count, fraction, path, positive  # noqa: F401 (re-exported)
from train.config.settings import Settings, list_setting_names
from train.errors import UserError

Add = Callable[..., object]

_SPEC_BY_TYPE: dict[Any, dict[str, Any]] = {
    bool: {"action": argparse.BooleanOptionalAction},
    int: {"type": count, "metavar": "N"},
    float: {"type": positive, "metavar": "X"},
    str: {"metavar": "NAME"},
    Path: {"type": path},
}
# `add_model_options`, which the profiler calls, omits these.
_HEAD_SETTINGS = ("schur_channels", "head_norm", "readout_scale", "average_instances", "dropout")


def build_argument_spec(setting: Field) -> dict[str, Any]:
    """Returns the keyword arguments of `add_argument` for a field of `Settings`.

    A `Sequence` takes several values, a `Literal` has choices, and a number must be positive,
    unless the field declares another `type`.
    """
    kind: Any = setting.type
    spec: dict[str, Any] = {"nargs": "+"} if get_origin(kind) is Sequence else {}
    if spec or NoneType in get_args(kind):
        kind = get_args(kind)[0]
    if get_origin(kind) is Literal:
        spec["choices"] = get_args(kind)
    return spec | _SPEC_BY_TYPE.get(kind, {}) | setting.metadata["argument"]


ARGUMENT_SPECS = {setting.name: build_argument_spec(setting) for setting in fields(Settings)}


def add_options(names: Iterable[str], add: Add) -> None:
    for name in names:
        add(name if name == "data" else f"--{name.replace('_', '-')}", **ARGUMENT_SPECS[name])


add_data_options = partial(add_options, ["data", "root"])
add_root_option = partial(add_options, ["root"])
add_limit_option = partial(add_options, ["limit"])
add_file_options = partial(add_options, ["smiles_column", "encoding"])
add_batch_options = partial(add_options, ["batch_size", "seed"])
add_hardware_options = partial(add_options, list_setting_names("hardware"))


def add_model_options(add: Add) -> None:
    add_options([name for name in list_setting_names("model") if name not in _HEAD_SETTINGS], add)


def add_setting_groups(parser: argparse.ArgumentParser) -> None:
    """Adds the option of every setting, in the sections that `Settings` declares."""
    for group in dict.fromkeys(setting.metadata["group"] for setting in fields(Settings)):
        add_options(list_setting_names(group), parser.add_argument_group(group).add_argument)


def add_result_options(add: Add) -> None:
    add("--out", type=path, default=None, metavar="DIR", help="default: a new folder in runs/")
    add("--overwrite", action="store_true", default=False, help="replace a run that is in --out")


def check_model_options(values: Mapping[str, Any]) -> None:
    """Raises `UserError` if `folded`, `layer` and `schur_at` conflict."""
    if values.get("folded") and values.get("layer") == "linmaps":
        raise UserError("--folded needs --layer schur: linmaps has no Schur weights to fold.")
    schur_at = values.get("schur_at", "messages")
    if schur_at != "messages" and values.get("layer") == "linmaps":
        raise UserError(f"--schur-at {schur_at} needs a Schur map, and --layer linmaps has none.")
    if schur_at == "mlp" and values.get("folded"):
        raise UserError("--folded needs a Linear after the Schur map; --schur-at mlp has none.")
