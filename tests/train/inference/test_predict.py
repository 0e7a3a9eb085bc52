"""Prediction from a run directory."""

import json
import math
import os
import shutil
import subprocess
import sys
from itertools import count, islice
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from rdkit import Chem

from schur_triton import Graphs, ModelConfig, SchurNet, Template, match, save_model
from tests.train.runs import SMALL
from tests.train.tables import HEADER, ROWS, SMILES, as_sdf, read_csv, write
from train.cli import train as cli
from train.distributed.process_pool import map_in_order
from train.errors import UserError
from train.featurizers import structures
from train.featurizers.molecules import (
    ZINC_ATOMS,
    featurize_molecules,
    get_atom_types,
    get_bond_types,
)
from train.inference import ensemble
from train.predict import main, predict
from train.runtime.environment import use_matmul_precision


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Contains seed-0 and seed-1. Their input table is deleted."""
    directory = tmp_path_factory.mktemp("runs")
    table = write(directory / "table.csv", [HEADER, *ROWS])
    options = "--target logp --width 8 --depth 1 --epochs 2 --seeds 0 1 --no-plots"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCHUR_CACHE", str(directory / "cache"))
        assert cli.main([str(table), "--out", str(directory), *options.split()]) == 0
    table.unlink()
    return directory


@pytest.fixture
def run_predict(runs, tmp_path):
    def run_predict(content, *options, name="in.csv"):
        file = write(tmp_path / name, content)
        return main([str(runs / "seed-0"), str(file), "-o", str(tmp_path / "out.csv"), *options])

    return run_predict


def write_format_1_run(directory, data, metric, *types, **config):
    """A run directory of format 1."""
    directory.mkdir()
    model = SchurNet(ModelConfig(*types, width=8, depth=1, **config)).eval()
    save_model(model, directory / "model.safetensors")
    result = {"format_version": 1, "data": data, "metric": metric}
    (directory / "result.json").write_text(json.dumps(result))
    return lambda graphs: model(match(graphs, model.config.templates)).detach()


def test_output_has_every_row_in_order_with_a_prediction_or_an_error(run_predict, runs, tmp_path):
    bad = [["open", "C1CC", "1"], ["none", "", "x"], ["long", "CC", "1", "5"]]
    assert run_predict([HEADER, *bad, *ROWS]) == 0
    actual = read_csv(tmp_path / "out.csv")
    assert list(actual[0]) == [*HEADER, "logp_pred", "warning", "error"]
    assert [list(row.values())[:3] for row in actual] == [*bad[:2], ["long", "CC", "1,5"], *ROWS]
    for row, reason in zip(actual, ["cannot be parsed", "is empty", "has 4 cells"], strict=False):
        assert reason in row["error"] and row["logp_pred"] == ""
    saved = read_csv(runs / "seed-0/test_predictions.csv")
    current = [actual[int(row["line"]) + 1] for row in saved]
    assert [float(row["logp_pred"]) for row in current] == pytest.approx(
        [float(row["logp_pred"]) for row in saved], abs=1e-5
    )


def test_an_empty_cell_in_a_single_column_keeps_its_row(run_predict, tmp_path):
    assert run_predict('smiles\r\nC\r\n\r\n""\r\nCC\r\n\r\n') == 0
    actual = [(row["smiles"], row["error"]) for row in read_csv(tmp_path / "out.csv")]
    assert actual == [("C", ""), *[("", "the SMILES is empty")] * 2, ("CC", "")]


def test_fold_ensemble_uses_the_saved_smiles_column_and_classes(tmp_path, capsys):
    rows = [["structure", "ames"], *([s, "non-" * ("c" in s) + "mutagen"] for s in SMILES)]
    table, run, out = write(tmp_path / "t.csv", rows), str(tmp_path / "run"), tmp_path / "out.csv"
    options = ["--target", "ames", "--smiles-column", "structure", "--folds", "3", "--epochs", "1"]
    assert cli.main([str(table), "--out", run, *SMALL, *options]) == 0
    expected = predict([f"{run}/fold-{k}" for k in (1, 2, 3)], ["CCO"])["ames_pred"][0]
    for name, text in (
        ("a.csv", "smiles,structure\n?,CCO"),
        ("b.csv", "smiles\nCCO"),
        ("c.smi", "CCO"),
    ):
        assert main([run, str(write(tmp_path / name, text)), "-o", str(out), "--overwrite"]) == 0
        assert float(read_csv(out)[0]["ames_pred"]) == pytest.approx(expected)
    assert "ames_pred is the probability of 'mutagen'" in capsys.readouterr().out


def test_formulas_are_escaped_and_numbers_are_not(run_predict, tmp_path):
    formulas, others = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1"], ["-1.5", "-0,5", "+3", "007"]
    assert run_predict([["=id", "smiles"], *([cell, "C"] for cell in formulas + others)]) == 0
    actual = [row["'=id"] for row in read_csv(tmp_path / "out.csv")]
    assert actual == [f"'{cell}" for cell in formulas] + others


def test_input_column_with_an_output_name_is_renamed(run_predict, tmp_path):
    assert run_predict([["smiles", "error"], ["C", "0.2"]]) == 0
    (row,) = read_csv(tmp_path / "out.csv")
    assert (row["error_input"], row["error"]) == ("0.2", "")


@pytest.mark.parametrize("name", ["in.sdf", "in.smi"])
def test_other_formats_predict_the_same(run_predict, runs, tmp_path, name):
    smi = "".join(f"{smiles}\t{name}\n" for name, smiles, _ in ROWS) + "X bad\n"
    content = smi if name == "in.smi" else as_sdf(ROWS) + "bad\n$$$$\n"
    assert run_predict(content, name=name) == 0
    *actual, bad = read_csv(tmp_path / "out.csv")
    assert "cannot be parsed" in bad["error"] and "bad" in bad.values()
    expected = predict(runs / "seed-0", SMILES)["logp_pred"].tolist()
    assert [float(row["logp_pred"]) for row in actual] == pytest.approx(expected, abs=1e-5)


def test_an_ensemble_has_the_mean_the_spread_and_all_embeddings(runs):
    smiles = pandas.Series(["CCO", math.nan, "c1ccccc1"], index=[7, 5, 3])
    combined = predict(runs, smiles, embeddings=True)
    frames = [predict(runs / f"seed-{n}", smiles, embeddings=True) for n in (0, 1)]
    values = np.array([frame["logp_pred"] for frame in frames])
    np.testing.assert_allclose(combined["logp_pred"], values.mean(0), rtol=1e-5)
    np.testing.assert_allclose(combined["logp_std"], values.std(0, ddof=1), rtol=1e-5)
    embeddings = np.hstack([frame.filter(like="embedding_") for frame in frames])
    np.testing.assert_array_equal(combined.filter(like="embedding_"), embeddings)
    assert embeddings.shape == (3, 16) and combined["error"][5] == "the SMILES is empty"
    assert list(predict(runs, [])) == ["smiles", "logp_pred", "logp_std", "warning", "error"]


def test_predictions_are_independent_of_workers_and_batch_size(runs, monkeypatch):
    smiles = [*SMILES, "C1CC", "?", "??", "???", "????", "C"]
    expected = predict(runs, smiles)
    monkeypatch.setattr(structures, "CHUNK_SIZE", 5)
    monkeypatch.setattr(ensemble, "_BATCH_ROWS", 20)
    pandas.testing.assert_frame_equal(predict(runs, smiles, workers=2), expected, atol=1e-5)


def _get_pid(_):
    return os.getpid()


def test_workers_consume_one_stream_with_bounded_prefetch():
    counter = count()
    processes = set(islice(map_in_order(_get_pid, counter, workers=2), 6))
    assert len(processes - {os.getpid()}) == 2 and next(counter) <= 12


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a script needs its guard")
def test_workers_do_not_run_the_script_again(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "from train.distributed.process_pool import map_in_order\n"
        "print(*map_in_order(abs, [-1, -2], workers=2))"
    )
    assert subprocess.check_output([sys.executable, script], text=True) == "1 2\n"


def test_too_many_instances_fail_one_row(tmp_path):
    write_format_1_run(
        tmp_path / "run",
        "nci-5k",
        "mae",
        get_atom_types(),
        get_bond_types(),
        templates=[Template.star(4)],
    )
    actual = predict(tmp_path / "run", ["?", "CC(C)C", "[Fe]" + "(C)" * 60, "CCO"])
    assert "the limit is 20,000" in actual["error"][2]
    assert actual["nci-5k_pred"].isna().tolist() == [True, False, True, False]


def test_format_1_ogb_run_predicts(tmp_path):
    model = write_format_1_run(
        tmp_path / "run", "ogbg-moltox21", "rocauc", get_atom_types(), get_bond_types(), 12
    )
    expected = model(featurize_molecules(list(map(Chem.MolFromSmiles, SMILES)))).sigmoid()
    actual = predict(str(tmp_path / "run"), SMILES)
    assert actual.columns[1] == "moltox21_0_pred"
    np.testing.assert_allclose(actual.filter(like="_pred"), expected, atol=1e-6)


def test_format_1_zinc_run_predicts(tmp_path):
    model = write_format_1_run(tmp_path / "run", "zinc", "mae", (28,), (4,))
    edges = torch.tensor([[0, 1, 1, 3, 3], [1, 2, 3, 4, 5]])
    atoms, bonds = torch.tensor([0, 4, 10, 0, 1, 7]), torch.tensor([1, 1, 1, 2, 1])
    expected = model(Graphs.from_edge_index(edges, 6, atoms, bonds)).item()
    actual = predict(tmp_path / "run", ["C[C@H]([NH3+])C(=O)[O-]", "C[Si](C)C", "c1cc[nH]c1"])
    assert actual["zinc_pred"][0] == pytest.approx(expected, abs=1e-6)
    assert actual["error"].tolist() == ["", "ZINC has no atom type Si", ""]


def test_zincs_smiles_give_its_published_atoms(shared):
    published = np.load(shared / "data/ZINC/zinc12k.npz")
    names = [name.replace(" ", "").replace("H1", "H") for name in published["atom_types"]]
    assert tuple(names) == ZINC_ATOMS
    smiles = [
        r["smiles"] for r in read_csv(shared / "data/ZINC/zinc12k.csv") if r["split"] == "test"
    ]
    arrays = structures.parse_structures(smiles, "smiles", "zinc").arrays
    assert (np.bincount(arrays.x[:, 0]) == np.bincount(published["test_x"].ravel())).all()
    orders = np.bincount(published["test_edge_attr"].ravel())
    assert (2 * np.bincount(arrays.edge_attr[:, 0]) == orders).all()


def test_unusable_runs_are_rejected(runs, tmp_path):
    write_format_1_run(tmp_path / "tu", "MUTAG", "rocauc", (7,), (4,))
    corrupt = Path(shutil.copytree(runs / "seed-0", tmp_path / "corrupt"))
    write(corrupt / "task.json", "{")
    for directories, message in [
        ([tmp_path / "tu"], "trained on MUTAG"),
        ([runs, tmp_path / "tu"], "cannot form an ensemble"),
        ([tmp_path], "has no model.safetensors"),
        ([tmp_path / "absent"], "does not exist"),
        ([corrupt], r"task\.json is corrupt"),
    ]:
        with pytest.raises(UserError, match=message):
            predict(directories, ["C"])


def test_ensemble_warns_of_an_unfinished_run(runs, tmp_path, caplog):
    stopped = Path(shutil.copytree(runs, tmp_path / "stopped"))
    (stopped / "seed-1/result.json").unlink()
    predict(stopped, ["C"])
    (message,) = caplog.messages
    assert "seed-1 has not finished" in message


def test_failed_prediction_preserves_existing_files(run_predict, tmp_path, capsys):
    out = write(tmp_path / "out.csv", "user data")
    assert run_predict("smiles\nC\n") == 1
    assert "add --overwrite" in capsys.readouterr().err
    assert run_predict("smiles\n" + "C\n" * 300 + '"C\n', "--overwrite") == 1
    assert "line 302" in capsys.readouterr().err
    assert out.read_text() == "user data" and not list(tmp_path.glob(".partial-*"))
    assert run_predict("smiles\nC\n", "--overwrite", name="out.csv") == 1
    assert out.read_text() == "smiles\nC\n"


def test_a_file_with_no_usable_row_is_a_failure(run_predict, capsys):
    assert run_predict("smiles\naspirin\n") == 1
    assert "0 of 1 rows" in capsys.readouterr().err


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "train.predict", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--embeddings" in process.stdout and "torch" not in process.stderr


def test_prediction_is_float32_whatever_the_callers_tf32_setting(tmp_path, monkeypatch):
    path = write(tmp_path / "t.csv", [HEADER, *ROWS])
    assert cli.main([str(path), "--target", "logp", "--out", str(tmp_path / "run"), *SMALL]) == 0
    matmul, embed_graphs, precisions = torch.backends.cuda.matmul, SchurNet.embed_graphs, []

    def record_precision(model, batch):
        precisions.append(matmul.fp32_precision)
        return embed_graphs(model, batch)

    monkeypatch.setattr(SchurNet, "embed_graphs", record_precision)
    with use_matmul_precision("tf32"):
        predict(tmp_path / "run", ["CCO"], workers=1)
        assert set(precisions) == {"ieee"} and matmul.fp32_precision == "tf32"
