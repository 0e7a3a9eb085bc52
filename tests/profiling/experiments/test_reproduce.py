"""`schur-reproduce`, on tiny data."""

import json
import statistics

import pytest

from schur_profiling.cli.reproduce import main
from schur_profiling.experiments import definitions as experiments
from schur_profiling.experiments.definitions import BUDGETS, read_experiment, read_titles
from tests.train.tiny_data import write_tu, write_zinc
from train.config.options import check_model_options
from train.config.settings import PRESETS, build_settings
from train.engine.trainer import Trainer


@pytest.fixture
def reproduce(tmp_path, monkeypatch):
    content = experiments._read_definitions()
    content["budgets"]["reduced"]["all"] |= {"width": 4, "plots": False}
    content["budgets"]["reduced"]["zinc"]["depth"] = 1
    content["budgets"]["reduced"]["tu"] |= {"depth": 1, "folds": 3}
    monkeypatch.setattr(experiments, "_read_definitions", lambda: content)

    def reproduce(name, *options):
        paths = ["--root", str(tmp_path / "data"), "--out", str(tmp_path / "out")]
        assert main([name, *paths, "--epochs", "1", "--device", "cpu", *options]) == 0
        return json.loads((tmp_path / "out" / f"{name}-reduced-partial.json").read_text())["rows"]

    return reproduce


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("name", read_titles())
def test_rows_have_distinct_valid_settings(name, budget):
    rows = [
        build_settings(r.settings["data"], **r.settings) for r in read_experiment(name, budget).rows
    ]
    assert len(set(rows)) == len(rows) > 1
    for settings in rows:
        check_model_options(vars(settings))


def test_the_full_budget_is_the_papers():
    settings = read_experiment("table-2", "full").rows[0].settings
    assert settings == {"data": "zinc", "preset": "paper", "layer": "linmaps"}
    assert PRESETS["paper"].epochs == 1000


def test_reports_the_mean_of_seeds_and_reuses_runs(reproduce, tmp_path, capsys, monkeypatch):
    write_zinc(tmp_path / "data")
    [row] = reproduce("table-2", "--rows", "LINMAPS", "--runs", "2")
    tests = [
        json.loads((tmp_path / "out" / run["folder"] / "result.json").read_text())["test"]
        for run in row["runs"]
    ]
    assert tests[0] != tests[1]
    assert row["ours"] == [statistics.fmean(tests), statistics.stdev(tests)]
    assert f"{row['ours'][1]:.3f} | 0.071 +/- 0.004" in capsys.readouterr().out

    # A run is found by its settings, whatever its directory's name.
    (tmp_path / "out" / row["runs"][0]["folder"]).rename(tmp_path / "out" / "zinc-earlier")
    row["runs"][0]["folder"] = "zinc-earlier"
    monkeypatch.setattr(Trainer, "run_epoch", lambda *_: pytest.fail("trained again"))
    [same] = reproduce("table-6", "--rows", "Linmaps", "--runs", "2")
    assert same["runs"] == row["runs"]
    assert same["ours"][0] == statistics.fmean(run["val"] for run in row["runs"])


def test_folds_report_the_paper_protocol_and_the_last_epoch(reproduce, tmp_path, capsys):
    write_tu(tmp_path / "data")
    [row] = reproduce("table-8", "--rows", "MUTAG, Schur", "--runs", "1")
    summary = json.loads((tmp_path / "out" / row["runs"][0]["folder"] / "summary.json").read_text())
    assert row["ours"] == [summary["paper_protocol"][key] for key in ("mean", "std")]
    assert "Last epoch" in capsys.readouterr().out


def test_the_defaults_record_their_curves(reproduce, tmp_path):
    write_zinc(tmp_path / "data")
    [row] = reproduce("defaults", "--rows", "short", "--runs", "1")
    assert row["runs"][0]["val_by_epoch"] == [round(row["runs"][0]["val"], 4)]
    assert (tmp_path / "out" / "defaults-reduced-partial.png").read_bytes().startswith(b"\x89PNG")


def test_unknown_row_is_rejected_with_the_valid_labels(capsys):
    assert main(["table-3", "--rows", "qm9"]) == 1
    assert "They are: ZINC-12k; ogbg-molhiv" in capsys.readouterr().err
