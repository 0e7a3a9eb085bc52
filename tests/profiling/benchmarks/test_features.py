"""`schur-profile features`, on small inputs."""

import json

import pytest

from schur_profiling.baselines.matching import count_with_networkx, to_networkx
from schur_profiling.cases import command_cases
from schur_profiling.cases.feature_inputs import build_input
from schur_profiling.cli.main import main
from schur_profiling.harness.choices import INPUTS
from schur_triton import find_instances
from tests.train.tiny_data import write_tu


def measure_features(tmp_path, *options):
    common = ["--device", "cpu", "--seconds", "0.001", "--out", str(tmp_path)]
    assert main(["features", *common, *options]) == 0
    return {
        row["feature"]: row for row in json.loads((tmp_path / "features.json").read_text())["cases"]
    }


@pytest.mark.parametrize("name", sorted(INPUTS.keys() - {"file", "one-molecule-wide"}))
def test_instance_counts_match_networkx(name, tmp_path):
    for data in ("PROTEINS", "IMDB-BINARY"):
        write_tu(tmp_path, data)
    _, sample, templates, _ = build_input(name, 0.01, tmp_path)
    expected = count_with_networkx(to_networkx(sample), templates)
    assert [len(instances) for instances in find_instances(sample, templates)] == expected


def test_inputs_have_their_documented_sizes():
    peptides, _, rings, _ = build_input("macrocycles", 1, None)
    assert peptides.num_vertices == 32 * 300
    assert len(find_instances(peptides, rings)[-1]) == 32
    assert len(set(build_input("50-templates", 0.01, None).templates)) == 50
    assert build_input("million-vertices", 0.01, None).graphs.num_vertices == 10_000


def test_report_has_the_worst_case_and_the_growth(tmp_path, capsys):
    rows = measure_features(tmp_path, "--inputs", "macrocycles", "--scale", "0.2")
    assert {"match", "SchurConv, PyG", "training", "evaluation", "load_model"} < rows.keys()
    assert all(row["growth"].keys() == {"ours", "plain"} for row in rows.values())
    worst = max(rows.values(), key=lambda row: row["ours"] / row["plain"])
    assert f"The worst case is {worst['feature']} on macrocycles" in capsys.readouterr().out


def test_end_to_end_commands_succeed(tmp_path, monkeypatch):
    from train import predict
    from train.cli import train as cli

    def run_in_process(flag, module, *arguments):
        if flag == "-m":
            command = {"train": cli.main, "train.predict": predict.main}[module]
            assert command(list(map(str, arguments))) == 0

    monkeypatch.setattr(command_cases, "_run_python", run_in_process)
    monkeypatch.setattr(command_cases, "MOLECULES", 200)
    monkeypatch.setattr("schur_profiling.harness.timing.TIMED_ONCE_SECONDS", 0)
    rows = measure_features(tmp_path, "--inputs", "file")
    assert {
        "import",
        "fit(), no cache",
        "python -m train.predict",
        "predict(), one molecule",
    } < rows.keys()
