"""The data, settings and device that a command profiles."""

from dataclasses import fields
from functools import cached_property
from typing import Any

from train.config.options import check_model_options
from train.config.settings import Settings, build_settings
from train.data import Dataset, load
from train.runtime.environment import initialize_runtime


class Job:
    """Removes the settings from the parsed `arguments`, and keeps them as `overrides`.

    Create it before anything imports Triton. The data set is loaded on first use.
    """

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.data, self.root = arguments.pop("data", None), arguments.pop("root")
        names = [field.name for field in fields(Settings) if field.name in arguments]
        self.overrides = {name: arguments.pop(name) for name in names}
        check_model_options(self.overrides)
        self.runtime = initialize_runtime(Settings(**self.overrides))

    @cached_property
    def dataset(self) -> Dataset:
        return load(self.data, self.root)

    @cached_property
    def settings(self) -> Settings:
        return build_settings(self.dataset.name, **self.overrides)
