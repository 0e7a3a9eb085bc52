"""Imports ogb offline. A plain `import ogb` queries the network for its latest version."""

import importlib
import os
import sys
from functools import cache
from types import ModuleType
from unittest import mock


@cache
def import_ogb(module: str = "ogb") -> ModuleType:
    """Imports `ogb` or one of its modules, without the version check."""
    # ogb skips the check if `outdated` fails to import, as it does while its entry is None.
    already_imported = sys.modules.get("outdated")
    sys.modules["outdated"] = None  # type: ignore[assignment]
    try:
        with mock.patch.dict(os.environ):  # ogb also sets a variable that mutes `outdated`.
            importlib.import_module("ogb")
    finally:
        del sys.modules["outdated"]
        if already_imported is not None:
            sys.modules["outdated"] = already_imported
    return importlib.import_module(module)
