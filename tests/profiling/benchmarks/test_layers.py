import json

import pytest

from schur_profiling.harness import machine
from schur_profiling.harness.choices import LAYERS

QUICK = "layers --seconds 0.0001 --widths 4"


@pytest.fixture
def cases(run_profile, tmp_path):
    def cases(options):
        assert run_profile(f"{QUICK} {options}") == 0
        return json.loads((tmp_path / "out" / "layers.json").read_text())["cases"]

    return cases


# The command rejects a baseline whose result differs from the layer's.
@pytest.mark.parametrize(
    ("template", "layers"), [("rings", LAYERS), ("star-4", ["complete", "schur-2", "transfer-1-1"])]
)
def test_each_layer_agrees_with_its_baseline_on_both_paths(cases, template, layers):
    results = cases(f"--molecules 20 --template {template} --layers {' '.join(layers)}")
    timed = [(case["layer"], case["path"]) for case in results if "speed_up" in case]
    assert timed == [(layer, path) for layer in layers for path in ("ops", "pyg")]


def test_collation_time_is_added_only_on_the_pyg_path(cases, monkeypatch, capsys):
    clock = iter([1.0, 4.0, 2.0, 1.0, 3.0, 1.0])

    monkeypatch.setattr(machine, "time_call", lambda action, *_, **__: (action(), next(clock)))
    results = cases("--molecules 1 --layers schur-1")
    assert [case["speed_up"] for case in results] == [1 / 2, (4 + 1) / (1 + 3)]
    assert "slower in 1 of 2" in capsys.readouterr().out


def test_cases_that_exceed_memory_are_skipped_and_listed(cases, monkeypatch, capsys):
    monkeypatch.setattr(machine, "get_free_memory", lambda device: 10**5)
    results = cases("--molecules 5 --layers schur-1 linmaps-2-2 --paths ops")
    assert ["skipped" in case for case in results] == [False, True]
    assert "Skipped linmaps-2-2 at 5 × width 4: it needs" in capsys.readouterr().out
