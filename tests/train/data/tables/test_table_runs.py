"""Training on a table, by the command."""

import json

import pytest
import torch

from schur_triton import ModelConfig, SchurNet, match
from tests.train.runs import SMALL
from tests.train.tables import HEADER, ROWS, read_csv, with_column, write
from train.cli.train import main
from train.featurizers.structures import parse_structures
from train.predict import predict


@pytest.fixture
def run(tmp_path):
    def run(rows, *options, out="run"):
        path = write(tmp_path / "table.csv", rows)
        return main([str(path), "--out", str(tmp_path / out), *SMALL, *options])

    return run


def read_result(directory):
    return json.loads((directory / "result.json").read_text())


def test_target_units_only_rescale_scores(run, tmp_path):
    cells = [f"{1000 * float(row[2]) + 5000:.0f}" for row in ROWS]
    for target in ("logp", "milli"):
        assert run(with_column("milli", cells), "--target", target, out=target) == 0
    unscaled, milli = read_result(tmp_path / "logp"), read_result(tmp_path / "milli")
    assert milli["test"] == pytest.approx(1000 * unscaled["test"], rel=0.02)
    rows = read_csv(tmp_path / "milli/test_predictions.csv")
    errors = torch.tensor([float(row["milli_pred"]) - float(row["milli"]) for row in rows])
    assert errors.square().mean().sqrt() == pytest.approx(milli["test"], rel=1e-4)
    assert all(ROWS[int(row["line"]) - 2][1] == row["molecule"] for row in rows)


def test_mixed_targets_with_missing_labels(run, tmp_path, capsys):
    rows = [["smiles", "logp", "aromatic", "size"]]
    for n, (_, smiles, logp) in enumerate(ROWS):
        size = ["small", "=medium", "large"][min(len(smiles) // 5, 2)]
        rows.append([smiles, logp * (n % 4 > 0), int("c" in smiles) if n else "NA", size])
    targets = ["--target", "logp", "aromatic", "size"]
    assert run(rows, *targets, "--batch-size", "4", "--plots") == 0
    result = read_result(tmp_path / "run")
    assert result["metric"] == "loss"
    assert [entry["metric"] for entry in result["targets"].values()] == [
        "rmse",
        "rocauc",
        "accuracy",
    ]
    assert "  size: accuracy" in capsys.readouterr().out

    stored = read_csv(tmp_path / "run/test_predictions.csv")
    predicted = predict(tmp_path / "run", [row["molecule"] for row in stored])
    for name in ("logp_pred", "aromatic_pred", "size_prob_large"):
        assert predicted[name].tolist() == pytest.approx(
            [float(row[name]) for row in stored], abs=1e-5
        )
    probabilities = predicted.filter(like="size_prob_")
    assert probabilities.sum(axis=1).tolist() == pytest.approx([1] * len(stored))
    assert probabilities.idxmax(axis=1).tolist() == [
        f"size_prob_{name}" for name in predicted["size_pred"]
    ]


def test_multiclass_training_converges(run, tmp_path):
    rows = [[f"{end}C" * n, end] for n in range(4, 10) for end in "ONS"]
    assert run([["smiles", "end"], *rows], "--target", "end", "--epochs", "12", "--lr", ".05") == 0
    result = read_result(tmp_path / "run")
    assert (result["metric"], result["val"]) == ("accuracy", 1)
    assert result["test_of_mean"] == pytest.approx(1 / 3)


def test_resume_restores_options_and_rejects_modified_table(run, tmp_path, monkeypatch, capsys):
    rows = [["name", "structure", "logp"], *ROWS, ["bad", "C1CC", "1"]]
    write(tmp_path / "table.csv", rows)
    monkeypatch.chdir(tmp_path)
    options = ["--target", "logp", "--smiles-column", "structure", "--skip-invalid", *SMALL]
    options += ["--split", "scaffold", "--split-seed", "3", "--schedule", "constant"]
    assert main(["table.csv", "--out", "run", *options]) == 0
    assert main(["table.csv", "--out", "uninterrupted", *options, "--epochs", "3"]) == 0
    assert [row["line"] for row in read_csv(tmp_path / "run/skipped.csv")] == ["27"]

    monkeypatch.chdir(tmp_path / "uninterrupted")
    assert main(["--resume", "../run", "--epochs", "3"]) == 0
    assert (
        read_result(tmp_path / "run")["val_by_epoch"]
        == read_result(tmp_path / "uninterrupted")["val_by_epoch"]
    )
    assert main(["--resume", "../run", "--split", "random"]) == 1
    task = (tmp_path / "run/task.json").read_bytes()
    write(tmp_path / "table.csv", [rows[0], ["changed", "C", "99"], *rows[2:]])
    assert main(["--resume", "../run"]) == 1
    assert "started on other data" in capsys.readouterr().err
    assert (tmp_path / "run/task.json").read_bytes() == task


def test_init_from_accepts_different_target(run, tmp_path):
    rows = with_column("mp", range(300, 400))
    assert run(rows, "--target", "logp", out="first") == 0
    assert run(rows, "--target", "mp", "--init-from", str(tmp_path / "first")) == 0
    assert 280 < predict(tmp_path / "run", ["CCO"])["mp_pred"][0] < 350


SETS = ["val"] * 3 + ["test"] * 6 + ["train"] * 16
ONE_CLASS = [
    [*row, label]
    for row, label in zip(with_column("set", SETS), ["y", 0, 0, 0, *[0, 1] * 11], strict=True)
]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ONE_CLASS, "--target y --split-column set", "val split cannot be scored"),
        (ONE_CLASS, "", "--target is required"),
        (ONE_CLASS, "--target y --task binary binary", "one for each target"),
        (ONE_CLASS, "--target y --split scaffold --split-column set", "conflicts with"),
        (ONE_CLASS, "--target y --split-column set --folds 3", "conflicts with"),
        (ONE_CLASS, "--target y --encoding klingon", "not a known text encoding"),
        (with_column("y", "111" + "0" * 20), "--target y --folds 5", "Fold 4 cannot be scored"),
        ([HEADER, *ROWS[:2]], "--target logp", "too few distinct molecules"),
        ([HEADER, *ROWS], "--target name", "in each of the target's 25 classes"),
        ([HEADER, *ROWS], "--target logp --max-instances 5", "line 9: "),
    ],
)
def test_invalid_input_fails_before_creating_run_directory(
    run, tmp_path, capsys, rows, options, message
):
    assert run(rows, *options.split()) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_table_options_are_rejected_for_benchmark(capsys):
    assert main(["zinc", "--split", "scaffold"]) == 1
    assert "--split is for a file of molecules" in capsys.readouterr().err


def test_average_instances_bounds_embedding_norm_of_cubane():
    graphs = parse_structures(
        ["C1CCC1.C1CCC1", "C12C3C4C1C5C2C3C45"], "smiles", "ogb"
    ).arrays.graphs()
    graphs.x.zero_()
    ratios = []
    for average in (False, True):
        torch.manual_seed(0)
        config = ModelConfig((1,) * 9, (5, 6, 2), width=16, average_instances=average)
        rings, cage = SchurNet(config).eval().embed_graphs(match(graphs, config.templates))
        ratios.append(cage.norm() / rings.norm())
    assert ratios[1] < 2 < ratios[0]


def test_unmodified_bbbp_trains_with_skip_invalid(shared, tmp_path):
    file, out = shared / "data/bbbp/raw/BBBP.csv", tmp_path / "run"
    command = [str(file), "--target", "p_np", "--out", str(out), *SMALL, "--limit", "200"]
    assert main(command) == 1
    assert main([*command, "--skip-invalid"]) == 0
    assert len(read_csv(out / "skipped.csv")) == 11
    assert read_result(out)["metric"] == "rocauc"
