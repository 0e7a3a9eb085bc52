"""Settings files, seeds, folds, early stopping, starting weights, plots and progress bars."""

import io
import json
import logging
import math
import pickle
import shutil
import statistics
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path
from typing import get_args

import pytest
import torch
from matplotlib.image import imread

from schur_triton import load_model
from tests.train.runs import read_outcome, read_run
from tests.train.tiny_data import write_ogb, write_tu, write_zinc
from train.cli.train import _build_parser, main
from train.config.settings import PRESETS, Preset, Settings, build_settings
from train.config.settings_file import format_settings, read_settings
from train.data import load
from train.data.folds import PaperScore, compute_paper_score, create_fold_datasets
from train.engine import loop
from train.errors import UserError
from train.progress import create_progress_bar

FORMAT_1 = Path(__file__).parents[1] / "stored" / "run-1"


def test_every_setting_is_an_option():
    options = {action.dest for action in _build_parser()._actions}
    run_options = {"help", "out", "overwrite", "resume", "config"}
    assert options - run_options == {field.name for field in fields(Settings)}
    assert get_args(Preset) == tuple(PRESETS)


@pytest.mark.parametrize("preset", PRESETS)
def test_settings_round_trip_through_toml(tmp_path, preset):
    overrides = {"templates": ("smiles:N\\C=C", "paper"), "seeds": (0, 2**63), "root": tmp_path}
    for settings in (PRESETS[preset], build_settings("zinc", preset, **overrides)):
        (tmp_path / "file").write_text(format_settings(settings))
        assert build_settings("ogbg-molhiv", **read_settings(tmp_path / "file")) == settings


def test_stored_file_without_a_later_setting_uses_the_stored_default(tmp_path):
    stored = build_settings("ogbg-molhiv", negative_share=1.0)
    lines = format_settings(stored).splitlines()
    earlier = [line for line in lines if not line.startswith(("negative_share", "paper_folds"))]
    (tmp_path / "file").write_text("\n".join(earlier))
    assert build_settings("ogbg-molhiv", **read_settings(tmp_path / "file")) == stored
    (tmp_path / "file").write_text("width = 8")
    assert build_settings("ogbg-molhiv", **read_settings(tmp_path / "file")).negative_share < 1


def test_the_saved_file_repeats_its_run_and_options_override_it(run, tmp_path):
    assert run("--seed", "3", "--templates", "ring:5", "star:4", "--preset", "paper") == 0
    again = ["--config", str(tmp_path / "run" / "settings.toml"), "--out"]
    assert main([*again, str(tmp_path / "same")]) == 0
    assert read_outcome(tmp_path / "same") == read_outcome(tmp_path / "run")
    assert main([*again, str(tmp_path / "other"), "--no-head-norm"]) == 0
    config = load_model(tmp_path / "other" / "model.safetensors").config
    assert (config.head_norm, config.width) == (False, 8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("widht = 8", "no setting named widht. Did you mean width?"),
        ("batch-size = 0.5", "batch-size must be a whole number"),
        ('folded = "no"', "folded must be true or false"),
        ('layer = "gin"', "layer must be one of schur, linmaps"),
        ("rings = [2]", "rings '2' is not a size"),
        ("width: 8", "line 1"),
        ("format_version = 4", "Upgrade"),
    ],
)
def test_invalid_settings_file_is_reported(run, tmp_path, capsys, text, message):
    (tmp_path / "custom.toml").write_text(text, "utf-8-sig")
    assert run("--config", tmp_path / "custom.toml") == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "custom.toml" in line
    assert message in line


def test_help_imports_neither_torch_nor_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "train", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--resume" in process.stdout
    assert not {"torch", "numpy"} & set(process.stderr.split())


def test_early_stopping(run, tmp_path, monkeypatch):
    errors = iter([3, 4, 1, 2, 2, 0])
    monkeypatch.setattr(
        loop, "ShardedPredictor", lambda _, g, __: lambda: g.graphs.y + next(errors)
    )
    assert run("--epochs", "9", "--patience", "2") == 0
    epochs, result = read_run(tmp_path / "run")
    assert (len(epochs), result["best_epoch"]) == (5, 3)


def test_seeds_give_a_mean_and_a_deviation(run, tmp_path, capsys):
    assert run("--seeds", "1", "2", "7") == 0
    tests = [read_run(tmp_path / "run" / f"seed-{seed}")[1]["test"] for seed in (1, 2, 7)]
    mean, std = statistics.fmean(tests), statistics.stdev(tests)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert (summary["test"], summary["test_std"]) == (mean, std)
    assert std > 0
    assert f"Test MAE {mean:.4f} +/- {std:.4f} (3 seeds)" in capsys.readouterr().out

    (tmp_path / "run" / "seed-1" / "notes.txt").write_text("user data")
    assert run() == run("--overwrite", "--seeds", "1", "1") == 1
    assert run("--overwrite", "--seeds", "2", "3", "--width", "4") == 0
    assert read_run(tmp_path / "run" / "seed-2")[1]["test"] != tests[1]
    assert [path.name for path in (tmp_path / "run").glob("seed-[17]/*")] == ["notes.txt"]


def test_folds_are_stratified_and_the_unbiased_ones_share_no_graph(root):
    write_tu(root, labels=[1] * 30 + [2] * 73)
    dataset = load("mutag", root)
    papers, unbiased = create_fold_datasets(dataset, 10)
    tests = [fold.splits["test"] for fold in unbiased]
    assert sorted(torch.cat(tests).tolist()) == list(range(103))
    assert {int((dataset.graphs.y[test] == 0).sum()) for test in tests} == {3}
    for paper, nested, test in zip(papers, unbiased, tests, strict=True):
        assert sorted(torch.cat([*nested.splits.values()]).tolist()) == list(range(103))
        assert sorted(torch.cat([paper.splits["train"], test]).tolist()) == list(range(103))
        assert paper.splits["val"].equal(test)


def test_paper_protocol_selects_one_epoch_for_all_folds():
    assert compute_paper_score([[1, 0.5, 0], [0, 1, 1]], True) == PaperScore(0.75, 0.25, 2)


def test_paper_tu_preset_reports_both_protocols(run, root, tmp_path, capsys):
    small, large = (build_settings(name, "paper-tu") for name in ("MUTAG", "NCI1"))
    assert replace(small, width=64, schur_channels=4, batch_size=128) == large != small
    write_tu(root, "IMDB-BINARY", labels=[0, 1, 1] * 6, tables=())
    assert run("--preset", "paper-tu", "--folds", "3", data="imdb-binary") == 0
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    papers, nested = (
        [read_run(tmp_path / "run" / f"{kind}-{k}") for k in (1, 2, 3)]
        for kind in ("paper-fold", "fold")
    )
    best = max(statistics.fmean(epochs[n]["val"] for epochs, _ in papers) for n in (0, 1))
    assert summary["paper_protocol"]["mean"] == pytest.approx(best)
    assert summary["test"] == pytest.approx(
        statistics.fmean(result["test"] for _, result in nested)
    )
    assert nested[0][1]["test_of_mean"] == pytest.approx(2 / 3)
    assert f"protocol: accuracy {best:.4f}" in capsys.readouterr().out


def test_paper_folds_only_reports_the_last_epoch(run, root, tmp_path, capsys):
    write_tu(root, labels=[0, 1, 1] * 6)
    assert run("--folds", "3", "--paper-folds-only", data="mutag") == 0
    assert not list((tmp_path / "run").glob("fold-*"))
    last = statistics.fmean(read_run(path)[0][-1]["val"] for path in tmp_path.glob("run/paper-*"))
    assert f"At the last epoch: test accuracy {last:.4f}" in capsys.readouterr().out


def test_init_from_accepts_a_format_1_directory(root, tmp_path, capsys):
    old = shutil.copytree(FORMAT_1, tmp_path / "old")
    start = ["zinc", "--root", str(root), "--epochs", "1", "--lr", "1e-9", "--no-plots"]
    assert main([*start, "--init-from", str(old), "--out", str(tmp_path / "new")]) == 0
    before, after = (load_model(tmp_path / name / "model.safetensors") for name in ("old", "new"))
    assert replace(before.config, norm_clamp=32) == after.config
    with torch.no_grad():  # The rows of categories that these graphs lack are filled in.
        before.vertex_embedding.weight[5:] = after.vertex_embedding.weight[5:]
        before.edge_embedding.weight[0] = after.edge_embedding.weight[0]
    torch.testing.assert_close(dict(after.named_parameters()), dict(before.named_parameters()))

    for options, message in (
        (["--resume", old], "format 1"),
        ([*start, "--out", old], "holds a run"),
        ([*start, "--init-from", old, "--out", old, "--overwrite"], "would delete"),
        ([*start, "--init-from", old, "--width", "8"], "has width = 4"),
        ([*start, "--init-from", root], "there is no"),
    ):
        assert main([*map(str, options)]) == 1
        assert message in capsys.readouterr().err
    assert read_run(old) == read_run(FORMAT_1)
    old.rename(tmp_path / "moved")
    assert main(["--resume", str(tmp_path / "new")]) == 0


def test_many_tasks_with_missing_labels_from_a_one_task_run(run, root, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    labels = (torch.arange(16.0) % 2)[:, None].repeat(1, 12)
    labels[::3, 1], labels[:, 2] = math.nan, math.nan
    write_ogb(root)
    write_ogb(root, "ogbg-moltox21", labels=labels)
    assert run("--templates", "star:4", data="hiv", out="hiv") == 0
    options = ["--init-from", tmp_path / "hiv", "--plots", "--tensorboard"]
    assert run(*options, data="ogbg-moltox21") == 0
    epochs, result = read_run(tmp_path / "run")
    assert result["settings"]["templates"] == ["star:4"]
    for name in ("curves.png", "test.png"):
        image = imread(tmp_path / "run" / name)
        assert (image[..., 2] > image[..., 0] + 0.3).any(), "nothing is drawn in blue"
    logged = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload().Scalars("train_loss")
    assert [event.value for event in logged] == pytest.approx([e["train_loss"] for e in epochs])


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_bars_require_a_terminal(caplog, is_terminal):
    caplog.set_level(logging.INFO, "train")
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    with create_progress_bar(None, "matching", "chunk", total=4, file=stream) as bar:
        bar.refresh()
    assert ("matching" in stream.getvalue()) == is_terminal


def test_zinc_full_loads_every_molecule_and_rejects_a_subset(root, tmp_path):
    assert [*map(len, load("zinc-full", root).splits.values())] == [34, 7, 6]
    assert len(load("zinc", root).graphs) == 44
    path = write_zinc(tmp_path / "cut", as_lists=False) / "val.pickle"
    path.write_bytes(pickle.dumps({3: pickle.loads(path.read_bytes())[3]}))
    with pytest.raises(UserError, match=r"val\.pickle holds only 1 "):
        load("zinc-full", tmp_path / "cut")


def test_match_cache_is_keyed_by_ring_sizes(run, tmp_path, monkeypatch):
    assert run("--rings", "3-4", out="first") == run("--rings", "5-6") == 0
    monkeypatch.setenv("SCHUR_CACHE", str(tmp_path / "empty"))
    assert run("--rings", "5-6", out="uncached") == 0
    assert read_outcome(tmp_path / "run") == read_outcome(tmp_path / "uncached")
