import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from train.openmp import SPIN_COUNT, WAIT_VARIABLES, limit_spinning

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def run_python(program, **variables):
    environment = {name: value for name, value in os.environ.items() if name not in WAIT_VARIABLES}
    command = [sys.executable, "-c", program]
    return subprocess.run(
        command, env=environment | variables, capture_output=True, text=True, check=True
    )


@pytest.mark.skipif(sys.platform != "linux", reason="torch uses libgomp only on Linux")
def test_libgomp_reads_the_spin_count():
    stderr = run_python("import train.predict, torch", OMP_DISPLAY_ENV="verbose").stderr
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", stderr)) == {str(SPIN_COUNT)}


@pytest.mark.parametrize("script", PROJECT["scripts"])
def test_each_command_sets_the_spin_count_before_importing_torch(script):
    module = PROJECT["scripts"][script].partition(":")[0]
    program = f"import {module}, os; print(os.environ['GOMP_SPINCOUNT'])"
    assert run_python(program).stdout.split() == [str(SPIN_COUNT)]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "active"}, "None")],
)
def test_explicit_wait_policy_is_preserved(variables, expected):
    program = "import train, os; print(os.environ.get('GOMP_SPINCOUNT'))"
    assert run_python(program, **variables).stdout.split() == [expected]


def test_the_environment_is_unchanged_once_torch_is_imported(monkeypatch):
    for name in WAIT_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert "torch" in sys.modules
    limit_spinning()
    assert "GOMP_SPINCOUNT" not in os.environ
