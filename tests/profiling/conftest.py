import json

import pytest

from schur_profiling.cli.main import main
from tests.train.tiny_data import write_zinc


@pytest.fixture
def data(tmp_path):
    write_zinc(tmp_path / "data")
    return ["zinc", "--root", str(tmp_path / "data")]


@pytest.fixture
def run_profile(data, tmp_path):
    """Runs `schur-profile` on the CPU, and returns its exit status."""

    def run_profile(line):
        command, *options = line.split()
        return main([command, *data, "--device", "cpu", "--out", str(tmp_path / "out"), *options])

    return run_profile


@pytest.fixture
def read_profile(run_profile, tmp_path, capsys):
    """Runs `schur-profile`, checks its three files, and returns its record and its tables."""

    def read_profile(line):
        assert run_profile(line) == 0
        stem = tmp_path / "out" / line.split()[0]
        assert stem.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
        text = stem.with_suffix(".md").read_text("utf-8")
        assert text in capsys.readouterr().out
        return json.loads(stem.with_suffix(".json").read_text()), text

    return read_profile
