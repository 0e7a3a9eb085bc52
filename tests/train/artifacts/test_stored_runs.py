"""Runs that earlier commits wrote predict, resume and repeat as they did.

`stored/runs/NAME-COMMIT` is that commit's run of two epochs. `expected.json` has the same commit's
predictions, and its metrics for a third epoch.
"""

import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

from schur_triton import load_model
from tests.train.runs import read_run
from train.cli.train import main
from train.config.settings import Settings, build_settings
from train.config.settings_file import STORED_DEFAULTS, read_settings
from train.predict import predict

RUNS = Path(__file__).parents[2] / "stored" / "runs"
EXPECTED = json.loads((RUNS / "expected.json").read_text())

# The values that stored runs had for the settings that their files may lack. They never change.
EXPECTED_STORED_DEFAULTS = {
    **dict.fromkeys(("templates", "seeds", "target", "task", "log10"), ()),
    **dict.fromkeys(("init_from", "patience", "limit", "max_instances"), None),
    **dict.fromkeys(("smiles_column", "split_column", "encoding", "decimal"), None),
    "split": "random",
    "split_seed": 0,
    "skip_invalid": False,
    "average_instances": False,
    "schur_at": "messages",
    "overlap": 2,
    "update": "concat",
    "instance_overlap": 0,
    "pair_maps": "none",
    "readout": "sum",
    "wiring": "parallel",
    "freeze_norms": 0.0,
    "negative_share": 1.0,
    "paper_folds_only": False,
    "norm": "batch",
    "norm_clamp": 0.0,
    "data_version": 1,
}


def get_data_arguments(name, root):
    return ["zinc", "--root", str(root)] if "zinc" in name else [str(RUNS / "table.csv")]


def test_stored_defaults_are_pinned():
    assert STORED_DEFAULTS == EXPECTED_STORED_DEFAULTS


def test_a_stored_file_takes_nothing_from_a_preset():
    stored = read_settings(RUNS / "zinc-692b11c/settings.toml")
    assert build_settings("zinc", **stored) == build_settings("ogbg-molhiv", **stored)
    assert stored.keys() == {field.name for field in fields(Settings)}


@pytest.mark.parametrize("name", [name for name in EXPECTED if "predictions" in EXPECTED[name]])
def test_stored_run_reproduces_its_predictions(name):
    expected = EXPECTED[name]["predictions"]
    actual = predict(RUNS / name, list(expected)).filter(like="_pred").iloc[:, 0]
    assert actual.tolist() == pytest.approx(list(expected.values()), rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("name", [name for name in EXPECTED if "third_epoch" in EXPECTED[name]])
def test_stored_run_resumes_and_repeats_with_the_same_model_config(name, root, tmp_path):
    run, data = shutil.copytree(RUNS / name, tmp_path / "run"), get_data_arguments(name, root)
    config = load_model(run / "model.safetensors").config
    assert main([*data, "--resume", str(run), "--epochs", "3", "--device", "cpu"]) == 0
    expected = EXPECTED[name]["third_epoch"]
    assert {key: read_run(run)[0][2][key] for key in expected} == pytest.approx(expected, rel=2e-3)
    repeat = ["--config", str(RUNS / name / "settings.toml"), "--out", str(tmp_path / "again")]
    assert main([*data, *repeat, "--epochs", "1"]) == 0
    for directory in (run, tmp_path / "again"):
        assert load_model(directory / "model.safetensors").config == config
        assert not json.loads((directory / "task.json").read_text())["features"].endswith("-2")
