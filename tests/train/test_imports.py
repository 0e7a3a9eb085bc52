"""No module of the trainer needs another to have been imported before it."""

import importlib
import pkgutil
import sys

import pytest

import train

MODULES = [module.name for module in pkgutil.walk_packages(train.__path__, "train.")]


@pytest.mark.parametrize("name", sorted(set(MODULES) - {"train.__main__"}))
def test_a_module_can_be_the_first_import(name):
    imported = {key: sys.modules.pop(key) for key in ("train", *MODULES) if key in sys.modules}
    try:
        importlib.import_module(name)
    finally:
        for key in MODULES:
            sys.modules.pop(key, None)
        sys.modules.update(imported)
