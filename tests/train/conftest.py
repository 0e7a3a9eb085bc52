import pytest

from tests.train.runs import SMALL
from tests.train.tiny_data import write_zinc
from train.cli.train import main


@pytest.fixture
def root(tmp_path):
    write_zinc(tmp_path / "data", sizes=(33, 6, 5))
    return tmp_path / "data"


@pytest.fixture
def arguments(root, tmp_path):
    def arguments(*options, data="zinc", out="run"):
        return [data, *map(str, ("--root", root, "--out", tmp_path / out, *SMALL, *options))]

    return arguments


@pytest.fixture
def run(arguments):
    return lambda *options, **names: main(arguments(*options, **names))
