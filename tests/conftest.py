import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Test workers share the cores.
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The directory that holds `data/` and `golden/`."""
    directory = os.environ.get("SCHUR_SHARED")
    if not directory or not Path(directory).is_dir():
        pytest.skip("SCHUR_SHARED does not name a directory with the benchmark and golden data")
    return Path(directory)


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    """Seeds each test and redirects the cache to a temporary directory."""
    torch.manual_seed(0)
    monkeypatch.setenv("SCHUR_CACHE", str(tmp_path / "cache"))
