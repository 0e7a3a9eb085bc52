import math
import os
import shutil
import subprocess
import sys

import pytest
import torch

from schur_triton import SchurNet, load_model, match
from tests.modes import needs_interpreter, needs_triton
from tests.train.runs import SMALL, read_run
from tests.train.tiny_data import snapshot, write_ogb
from train.data import load
from train.engine import loop
from train.engine.trainer import Trainer
from train.tasks.losses import compute_loss


def test_run_directory_contains_the_best_epoch(run, root, tmp_path, monkeypatch, capsys):
    # Perturbs the last epoch, so that it cannot be the best.
    step, calls = Trainer._run_step, []

    def perturb_step(trainer, batch):
        calls.append(None)
        trainer.model.output.bias.data += 100 * (len(calls) == 3)
        return step(trainer, batch)

    monkeypatch.setattr(Trainer, "_run_step", perturb_step)
    assert run("--epochs", "3", "--rings", "6, 3-5,11") == 0
    epochs, result = read_run(tmp_path / "run")
    assert [epoch["epoch"] for epoch in epochs] == [1, 2, 3]
    assert all(epoch["train_loss"] > 0 and epoch["train_seconds"] > 0 for epoch in epochs)
    assert result["val"] == min(epoch["val"] for epoch in epochs) < epochs[-1]["val"]
    values = [result[key] for key in ("metric", "backend", "precision", "device")]
    assert values == ["mae", "torch", "fp32", "cpu"]
    assert result["settings"]["rings"] == [3, 4, 5, 6, 11]

    model, dataset = load_model(tmp_path / "run" / "model.safetensors"), load("zinc", root)
    assert result["parameters"] == sum(parameter.numel() for parameter in model.parameters())
    for split in ("val", "test"):
        batch = match(dataset.graphs, model.config.templates).select(dataset.splits[split])
        assert (model(batch) - batch.graphs.y).abs().mean().item() == pytest.approx(result[split])
    y = dataset.graphs.y
    of_mean = (y[dataset.splits["test"]] - y[dataset.splits["train"]].mean()).abs().mean()
    assert f"{result['test']:.4f} (predicting the mean: {of_mean:.4f})" in capsys.readouterr().out


@pytest.mark.parametrize(("options", "graphs"), [([], 33), (["--limit", "7"], 7)])
def test_trains_on_every_graph(run, root, monkeypatch, options, graphs):
    labels, step = [], Trainer._run_step
    monkeypatch.setattr(Trainer, "_run_step", lambda *a: labels.append(a[1].graphs.y) or step(*a))
    assert run("--batch-size", "32", "--epochs", "1", "--preset", "paper", *options) == 0
    assert max(map(len, labels)) <= 32
    assert torch.equal(torch.cat(labels).msort(), load("zinc", root).graphs.y[:graphs].msort())


def test_seed_determines_the_weights(run, tmp_path):
    for out, seed in (("a", "1"), ("b", "1"), ("c", "2")):
        assert run("--seed", seed, "--batch-size", "8", out=out) == 0
    a, b, c = ((tmp_path / out / "model.safetensors").read_bytes() for out in "abc")
    assert a == b != c


@pytest.mark.parametrize(
    "options",
    ["--layer linmaps", "--precision bf16", "--batch-size 1 --preset paper", "--rings 40"],
)
def test_loss_decreases(run, tmp_path, options):
    assert run("--epochs", "6", "--batch-size", "8", *options.split()) == 0
    epochs, _ = read_run(tmp_path / "run")
    assert epochs[-1]["train_loss"] < epochs[0]["train_loss"]


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [("linear", [1, 2 / 3, 1 / 3]), ("cosine", [1, 0.75, 0.25]), ("constant", [1, 1, 1])],
)
def test_learning_rate_follows_the_schedule(run, tmp_path, schedule, factors):
    assert run("--epochs", "3", "--lr", "0.004", "--schedule", schedule) == 0
    epochs, _ = read_run(tmp_path / "run")
    assert [epoch["lr"] / 0.004 for epoch in epochs] == pytest.approx(factors)


def test_plateau_halves_the_rate(run, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "ShardedPredictor", lambda _, graphs, __: lambda: graphs.graphs.y + 1)
    assert run("--epochs", "33", "--schedule", "plateau", "--limit", "2") == 0
    epochs, _ = read_run(tmp_path / "run")
    assert [epoch["lr"] for epoch in epochs] == [0.01] * 32 + [0.005]


def test_classification_keeps_the_highest_roc_auc(run, root, tmp_path):
    write_ogb(root, sizes=(16, 12, 4))
    assert run("--epochs", "6", "--batch-size", "4", "--lr", "0.05", data="hiv") == 0
    epochs, result = read_run(tmp_path / "run")
    scores = [epoch["val"] for epoch in epochs]
    assert (result["metric"], result["test_of_mean"]) == ("rocauc", 0.5)
    assert result["val"] == max(scores) > min(scores)


def test_single_class_split_is_rejected_before_training(run, root, tmp_path, capsys):
    write_ogb(root)
    assert run("--limit", "1", data="hiv") == 1
    assert "The val split cannot be scored" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_loss_uses_known_labels_only():
    prediction = torch.tensor([[1.0, 5.0], [2.0, 7.0]], requires_grad=True)
    assert compute_loss("mae", prediction, torch.tensor([[0, math.nan], [5, math.nan]])) == 2
    loss = compute_loss("rocauc", prediction, torch.full((2, 2), math.nan))
    assert loss == 0
    assert not torch.autograd.grad(loss, prediction)[0].any()


def test_nan_stops_the_run_and_keeps_the_best_weights(run, tmp_path, monkeypatch, capsys):
    forward, saved = SchurNet.forward, tmp_path / "run" / "model.safetensors"
    monkeypatch.setattr(
        SchurNet, "forward", lambda *a: forward(*a) * (math.nan if saved.exists() else 1)
    )
    assert run() == 1
    assert "The loss of epoch 2 is not finite" in capsys.readouterr().err
    assert all(parameter.isfinite().all() for parameter in load_model(saved).parameters())


def test_out_of_memory_is_reported(run, capsys):
    assert run("--width", "10000000") == 1
    assert "Out of memory" in capsys.readouterr().err


def test_existing_run_requires_overwrite(run, tmp_path, capsys):
    assert run() == 0
    (tmp_path / "run" / "notes.txt").write_text("user data")
    before = snapshot(tmp_path / "run")
    assert run() == 1
    assert "--overwrite" in capsys.readouterr().err
    assert run("--overwrite", "--device", "nothing") == 1
    assert snapshot(tmp_path / "run") == before
    assert run("--overwrite", "--epochs", "1") == 0
    assert len(read_run(tmp_path / "run")[0]) == 1
    assert (tmp_path / "run" / "notes.txt").read_text() == "user data"


@pytest.mark.parametrize(
    "option",
    ["--rings 2-5", "--rings 8-3", "--rings six", "--rings 3-999999", "--width 0", "--lr nan"],
)
def test_invalid_option_error_includes_the_flag(run, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        run(*option.split())
    assert f"argument {option.split()[0]}:" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--device cuda:99", "--device cuda:99 cannot be used"),
        ("--device gpu", "--device must be cpu, cuda, cuda:1 or the like, not 'gpu'"),
        ("--negative-share 0.5", "needs one binary task"),
        ("--paper-folds-only", "needs --folds"),
        ("--precision tf32", "needs an Ampere or newer GPU"),
        pytest.param("--backend triton --precision bf16", "wrong in bfloat16", marks=needs_triton),
    ],
)
def test_unsupported_options_are_rejected(run, capsys, options, message):
    assert run(*options.split()) == 1
    assert message in capsys.readouterr().err


def run_subprocess(*options, cwd):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    process = subprocess.run(
        [sys.executable, "-m", "train", *map(str, options)],
        env=environment | {"OMP_NUM_THREADS": "1"},
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process


@needs_interpreter
def test_interpreted_triton_training_matches_torch(run, root, tmp_path):
    # As published, so that this run unpacks the data, as a first run does.
    raw = root / "ZINC" / "raw"
    for index in list(raw.glob("*.index")):
        index.rename(raw.parent / index.name)
    unpacked = raw.rename(raw.with_name("molecules"))
    shutil.make_archive(unpacked, "zip", unpacked.parent, unpacked.name)
    options = ["--limit", "8", "--batch-size", "4"]
    run_subprocess(
        "zinc", "--root", root, "--out", "on", "--backend", "triton", *SMALL, *options, cwd=tmp_path
    )
    assert run(*options) == 0
    (actual, result), (expected, _) = read_run(tmp_path / "on"), read_run(tmp_path / "run")
    assert (result["backend"], result["precision"]) == ("triton", "fp32")
    for key in ("train_loss", "val"):
        assert [e[key] for e in actual] == pytest.approx([e[key] for e in expected], rel=0.01)


def test_default_job_beats_the_mean(tmp_path):
    printed = run_subprocess("--limit", 600, "--epochs", 4, "--batch-size", 32, cwd=tmp_path).stdout
    [directory] = (tmp_path / "runs").iterdir()
    _, result = read_run(directory)
    assert result["test"] < 0.5 * result["test_of_mean"]
    assert printed.splitlines()[-1].startswith(
        f"Test MAE {result['test']:.4f} (predicting the mean"
    )
