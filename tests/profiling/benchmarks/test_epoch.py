import os
import sys
from contextlib import contextmanager

import pytest
import torch

from schur_profiling.baselines.trainers import BaselineTrainer
from schur_profiling.benchmarks import epoch
from schur_profiling.benchmarks.runner import Runner
from schur_profiling.harness import machine
from schur_profiling.harness.worker import start_worker
from tests.modes import needs_triton
from train.errors import UserError

SMALL = "epoch --width 4 --depth 1 --batch-size 2 --rings 3-5 --rounds 2"


@pytest.fixture(autouse=True)
def known_limit(monkeypatch):
    monkeypatch.setattr(machine, "measure_matmul_limit", lambda environment: 1e6)


@pytest.fixture
def in_process(monkeypatch):
    """Saves the seconds that each process takes to start."""

    @contextmanager
    def start_in_process(name, factory):
        instance = factory()
        yield lambda method, *arguments: getattr(instance, method)(*arguments)

    monkeypatch.setattr(epoch, "start_worker", start_in_process)


def get_labels(record):
    return [row["label"] for row in record["contenders"]]


@needs_triton
@pytest.mark.usefixtures("in_process")
def test_default_implementations_and_their_ratios(read_profile):
    record, text = read_profile(f"{SMALL} --precision bf16 --steps 1")
    assert get_labels(record) == [
        *(f"{name} bf16" for name in ("schur", "folded", "linmaps")),
        *(f"eager-{layer} {p}" for layer in ("schur", "linmaps") for p in ("bf16", "fp32")),
        "gine bf16",
    ]
    assert record["settings"]["preset"] == "paper"
    rows = dict(zip(get_labels(record), record["contenders"], strict=True))
    assert all(row["loss_is_finite"] and not row["late_preparations"] for row in rows.values())
    assert rows["schur bf16"]["flops_per_step"] > rows["folded bf16"]["flops_per_step"]
    assert rows["schur bf16"]["launches"] > rows["schur bf16"]["triton_launches"] > 0
    assert rows["eager-schur fp32"]["launches"] > rows["eager-linmaps fp32"]["launches"]
    assert "counted with no GPU" in text
    paper = {(ratio["of"], ratio["over"]): ratio["paper"] for ratio in record["ratios"]}
    assert paper["folded bf16", "linmaps bf16"] == pytest.approx(1.087, abs=1e-3)
    assert paper["eager-schur fp32", "schur bf16"] is None
    assert ("eager-schur fp32", "eager-linmaps bf16") not in paper


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize(("option", "steps"), [("", 4), ("--steps 3", 3), ("--steps 5", 5)])
def test_metrics_are_computed_from_known_times(read_profile, monkeypatch, option, steps):
    def time_steps(self, steps):
        return steps * (3.0 if self.trainer.settings.layer == "schur" else 2.0)

    monkeypatch.setattr(Runner, "time_steps", time_steps)
    names = "--contenders eager-schur eager-linmaps --precision fp32"
    record, text = read_profile(f"{SMALL} {names} {option}")
    row, [ratio] = record["contenders"][0], record["ratios"]
    assert row["round_seconds"] == [3 * steps] * 2
    assert (row["epoch_seconds"]["median"], row["graphs_per_second"]) == (12, 8 / 12)
    assert row["share_of_limit"] == pytest.approx(row["flops_per_step"] / 3 / 1e6)
    assert ratio["time"]["median"] == 1.5
    assert ("extrapolated" in text) == record["extrapolated"] == (steps != 4)


@needs_triton
@pytest.mark.usefixtures("in_process")
def test_epochs_are_weighted_by_the_frozen_fraction(read_profile, monkeypatch):
    def time_steps(self, steps):
        norm = self.trainer.model.instance_embedding.norms[0]
        return steps * (5.0 if norm.training else 1.0)

    monkeypatch.setattr(Runner, "time_steps", time_steps)
    names = "--contenders folded eager-folded --precision fp32"
    record, text = read_profile(f"{SMALL} --preset default {names} --optimizer muon")
    for row in record["contenders"]:
        assert row["phase_epoch_seconds"] == [20, 4] and row["loss_is_finite"]
        assert row["epoch_seconds"]["median"] == 0.25 * 20 + 0.75 * 4
    assert "frozen in 75%" in text and "optimisers differ" in text


@pytest.mark.usefixtures("in_process")
def test_a_round_trains_on_every_graph_once(read_profile, monkeypatch):
    batches, run_epoch = [], BaselineTrainer.run_epoch
    monkeypatch.setattr(
        BaselineTrainer, "run_epoch", lambda *a: batches.extend(a[1]) or run_epoch(*a)
    )
    read_profile(f"{SMALL} --contenders eager-schur --precision fp32 --limit 7 --turn 3")
    for first in (0, 4, 8):
        assert sorted(torch.cat(batches[first : first + 4]).tolist()) == list(range(7))


@pytest.mark.parametrize(
    ("option", "names"),
    [
        ("--layer linmaps", ["linmaps", "eager-linmaps", "gine"]),
        ("--layer eigenvalue", ["schur", "folded", "eager-schur", "gine"]),
        ("--folded", ["folded", "eager-schur", "eager-folded", "gine"]),
    ],
)
def test_layer_options_filter_the_implementations(run_profile, monkeypatch, option, names):
    list_entries = epoch._list_entries

    def check_and_stop(job, selected):
        assert [name for name, _ in list_entries(job, selected)] == names
        raise UserError

    monkeypatch.setattr(epoch, "_list_entries", check_and_stop)
    assert run_profile(f"{SMALL} --precision fp32 {option}") == 1


def test_turns_alternate_and_reverse():
    turns = []
    calls = [lambda _, steps, name=name: turns.append(f"{name}{steps}") or steps for name in "ab"]
    assert epoch.time_turns(calls, rounds=2, steps=3, turn=2) == [[3, 3], [3, 3]]
    assert " ".join(turns) == "a2 b2 b1 a1 a2 b2 b1 a1"


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_worker_does_not_inherit_peak_memory(read_profile):
    torch.ones(100_000_000)
    record, _ = read_profile(f"{SMALL} --contenders eager-schur --precision fp32 --width 256")
    parameters = 4e6
    assert 4 * 4 * parameters < record["contenders"][0]["peak_bytes"] < 400e6


def test_failures_in_a_process_are_reported():
    with start_worker("the list", list) as call:
        with pytest.raises(RuntimeError, match="IndexError"):
            call("pop", 3)
        with pytest.raises(UserError, match="the list ended with status 7"):
            call("append", _Exit())


class _Exit:
    def __reduce__(self):
        return os._exit, (7,)
