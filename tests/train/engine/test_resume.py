"""Runs that are stopped, killed, or out of disk space."""

import errno
import os
import random
import signal
import time

import pytest
import torch
from filelock import FileLock

from schur_triton import load_model
from tests.modes import ON_GPU
from tests.schur_triton.molecules import MIXED, new_model
from tests.train.engine.test_trainer import DATASET, PADDED, SETTINGS, build_labelled_graphs
from tests.train.runs import read_outcome, read_run, run_cli, start_processes, wait_for_exit_codes
from tests.train.runtime.recording import RecordingRunner
from tests.train.tiny_data import snapshot, write_zinc
from train.artifacts import checkpoint
from train.artifacts.checkpoint import read_checkpoint, write_checkpoint
from train.cli.train import main
from train.engine import loop, run_state
from train.engine.trainer import Trainer
from train.optim import optimizer
from train.runtime import batch_runner

# Three steps an epoch.
MULTI_STEP = ["--epochs", "4", "--batch-size", "11", "--dropout", "0.3"]


@pytest.fixture
def signal_at(monkeypatch):
    """Sends this process the signals during that step, counted from now."""
    step = Trainer._run_step

    def signal_at(step_number, *signals):
        steps = []

        def step_with_signals(*args):
            steps.append(None)
            for signum in signals if len(steps) == step_number else ():
                signal.raise_signal(signum)
            return step(*args)

        monkeypatch.setattr(Trainer, "_run_step", step_with_signals)
        return steps

    return signal_at


@pytest.mark.parametrize(
    ("step", "signum", "options"),
    [
        (1, signal.SIGINT, ""),
        (6, signal.SIGTERM, ""),
        (8, signal.SIGINT, "--optimizer adam --schedule plateau --lr 0.3"),
    ],
)
def test_resume_after_a_signal_matches_an_uninterrupted_run(
    run, tmp_path, signal_at, capsys, monkeypatch, step, signum, options
):
    monkeypatch.setattr(optimizer, "_PLATEAU_EPOCHS", 0)
    options, handler = [*MULTI_STEP, *options.split()], signal.getsignal(signum)
    assert run(*options, out="reference") == 0
    steps = signal_at(step, signum)
    assert run(*options) == 128 + signum
    assert f"--resume {tmp_path / 'run'}" in capsys.readouterr().err
    assert signal.getsignal(signum) == handler
    assert main(["--resume", str(tmp_path / "run")]) == 0
    assert len(steps) == 12
    assert read_outcome(tmp_path / "run") == read_outcome(tmp_path / "reference")


def test_second_sigint_exits_without_a_checkpoint(run, tmp_path, signal_at):
    signal_at(2, signal.SIGINT, signal.SIGINT)
    assert run() == 130
    assert not (tmp_path / "run" / "checkpoint.safetensors").exists()
    assert load_model(tmp_path / "run" / "model.safetensors")


def test_resume_with_more_epochs_matches_one_longer_run(run, tmp_path, monkeypatch):
    monkeypatch.setattr(optimizer, "_STEP_EPOCHS", 3)
    options = [*MULTI_STEP, "--schedule", "step"]
    assert run(*options, out="reference") == run(*options, "--epochs", "2") == 0
    assert main(["--resume", str(tmp_path / "run"), "--epochs", "4"]) == 0
    assert read_outcome(tmp_path / "run") == read_outcome(tmp_path / "reference")
    assert [epoch["lr"] for epoch in read_run(tmp_path / "run")[0]] == [0.01] * 3 + [0.005]
    assert "epochs = 4" in (tmp_path / "run" / "settings.toml").read_text()


def _run_cli_and_hang_after_two_saves(argv):
    """So that the run outlasts all kills, however fast the machine is."""
    write, saves = checkpoint.write_checkpoint, []

    def write_then_hang(*args):
        write(*args)
        saves.append(None)
        if len(saves) == 2:
            signal.pause()

    checkpoint.write_checkpoint = write_then_hang
    run_cli(argv)


def test_resume_after_random_sigkills_matches_an_uninterrupted_run(run, arguments, tmp_path):
    options = [*MULTI_STEP, "--epochs", "14"]
    assert run(*options, out="reference") == 0
    # It saves after every step, so that kills land in saves too.
    argv = arguments(*options, "--resume", "--checkpoint-seconds", "0")
    saved, delays = tmp_path / "run" / "checkpoint.safetensors", random.Random(0)

    def count_saved_steps():
        return read_checkpoint(saved).values["counters"][0] if saved.exists() else 0

    for kill in range(20):
        before = count_saved_steps()
        with start_processes(_run_cli_and_hang_after_two_saves, argv) as [process]:
            # Every other kill comes while the run starts.
            while kill % 2 and count_saved_steps() == before and process.is_alive():
                time.sleep(0.01)
            time.sleep(delays.uniform(0, 0.03 if kill % 2 else 0.2))
        assert process.exitcode == -signal.SIGKILL
    with start_processes(run_cli, [*argv, "--checkpoint-seconds", "60"]) as workers:
        assert wait_for_exit_codes(workers) == [0]
    assert read_outcome(tmp_path / "run") == read_outcome(tmp_path / "reference")
    assert not list((tmp_path / "run").glob(".partial-*"))


def test_full_disk_leaves_the_last_checkpoint_intact(run, tmp_path, monkeypatch, capsys):
    assert run(*MULTI_STEP, out="reference") == 0
    write, saves = checkpoint.write_tensor_file, []

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:

        def write_until_full(*args):
            saves.append(None)
            if len(saves) == 5:
                patch.setattr(os, "fsync", raise_disk_full)
            write(*args)

        patch.setattr(checkpoint, "write_tensor_file", write_until_full)
        assert run(*MULTI_STEP, "--checkpoint-seconds", "0") == 1
    assert "No space left on device. Existing files are intact" in capsys.readouterr().err
    assert read_checkpoint(tmp_path / "run" / "checkpoint.safetensors").values["counters"][0] == 4
    assert run(*MULTI_STEP, "--resume") == 0
    assert read_outcome(tmp_path / "run") == read_outcome(tmp_path / "reference")


def test_model_and_checkpoint_writes_are_rate_limited(run, monkeypatch):
    written, errors = [], iter(range(20, 0, -1))
    monkeypatch.setattr(run_state, "_SECONDS_BETWEEN_MODELS", 1e6)
    monkeypatch.setattr(run_state, "save_model", lambda *_: written.append("model"))
    monkeypatch.setattr(checkpoint, "write_checkpoint", lambda *_: written.append("checkpoint"))
    monkeypatch.setattr(
        loop, "ShardedPredictor", lambda _, g, __: lambda: g.graphs.y + next(errors)
    )
    assert run("--epochs", "6", "--checkpoint-seconds", "1e6") == 0
    assert written == ["model", "checkpoint", "model"]


def test_captured_step_resumes_from_a_checkpoint(tmp_path, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(batch_runner, "CudaGraphRunner", RecordingRunner)
    trainer = Trainer(
        new_model(depth=1), build_labelled_graphs(MIXED * 3), DATASET, SETTINGS, PADDED
    )

    def run_epoch():
        loss = trainer.run_epoch(trainer.draw_batches())
        trainer.end_epoch(1.0)
        return loss, trainer.optimizer.weights.clone()

    run_epoch()
    write_checkpoint(tmp_path / "saved", trainer.get_checkpoint())
    expected = run_epoch()
    trainer.load_checkpoint(read_checkpoint(tmp_path / "saved"))
    torch.testing.assert_close(run_epoch(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--lr 0.5", "started with lr = 0.01"),
        ("--epochs 9", "over which its linear schedule runs"),
        ("--overwrite", "conflicts with --overwrite"),
        ("--out elsewhere", "Omit --out"),
        ("--root {other}", "started on other data"),
    ],
)
def test_resume_with_conflicting_options_is_rejected_without_writes(
    run, tmp_path, capsys, options, message
):
    assert run() == 0
    write_zinc(tmp_path / "other", sizes=(33, 6, 5), labels=range(44))

    def read_contents():
        return {path: content for path, (_, content) in snapshot(tmp_path / "run").items()}

    before, tokens = (
        read_contents(),
        [token.format(other=tmp_path / "other") for token in options.split()],
    )
    assert main(["--resume", str(tmp_path / "run"), *tokens]) == 1
    assert message in capsys.readouterr().err
    assert read_contents() == before


def test_resume_reports_a_missing_newer_or_truncated_checkpoint(run, tmp_path, capsys):
    assert main(["--resume", str(tmp_path / "run")]) == 1
    assert "contains no run" in capsys.readouterr().err
    assert run() == 0
    saved = tmp_path / "run" / "checkpoint.safetensors"
    tensors, values = read_checkpoint(saved)
    write_checkpoint(saved, checkpoint.Checkpoint(tensors, values | {"format_version": 2}))
    assert run("--resume") == 1
    assert "later release" in capsys.readouterr().err
    saved.write_bytes(saved.read_bytes()[:-9])
    assert run("--resume") == 1
    assert "not a valid checkpoint" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--resume", "--overwrite"])
def test_locked_run_directory_is_rejected(run, tmp_path, capsys, option):
    assert run() == 0
    with FileLock(tmp_path / "run" / ".lock"):
        assert run(option) == 1
    assert "Another process is training" in capsys.readouterr().err
    assert read_run(tmp_path / "run")


def test_multi_seed_run_resumes_at_the_interrupted_step(run, tmp_path, signal_at, capsys):
    steps = signal_at(3, signal.SIGTERM)
    assert run("--seeds", "4", "5") == 143
    assert capsys.readouterr().err.endswith(f"--resume {tmp_path / 'run'}\n")
    assert main(["--resume", str(tmp_path / "run")]) == 0
    assert len(steps) == 4
    assert run("--seed", "5", out="alone") == 0
    assert read_outcome(tmp_path / "run" / "seed-5") == read_outcome(tmp_path / "alone")


def test_independent_run_in_a_seed_directory_is_not_modified(run, tmp_path, capsys):
    assert run("--epochs", 1, "--lr", 0.5, out="run/seed-0") == 0
    before = snapshot(tmp_path / "run/seed-0")
    for options in ((), ("--resume",)):
        assert run("--epochs", 1, "--seeds", 0, 1, *options) == 1
        assert "seed-0 holds a run" in capsys.readouterr().err
    assert run("--epochs", 1) == run("--epochs", 1, "--overwrite") == 0
    assert snapshot(tmp_path / "run/seed-0") == before
