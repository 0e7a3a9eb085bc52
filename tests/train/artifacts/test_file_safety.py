"""A run replaces no unrelated file, and detects corruption of the files that it wrote."""

import shutil
import signal
import warnings

import pytest
import torch

from schur_triton.io.cache import get_cache_directory, load_or_build
from tests.train.runs import SMALL
from tests.train.tables import HEADER, ROWS, write
from train import predict
from train.cli import train as cli
from train.errors import UserError
from train.inference.ensemble import Ensemble


def train(table, output_directory, *options):
    arguments = [table, "--target", "logp", "--out", output_directory, *SMALL, *options]
    return cli.main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    table = write(directory / "t.csv", [HEADER, *ROWS])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCHUR_CACHE", str(directory / "cache"))
        assert train(table, directory / "run", "--seeds", 0, 1) == 0
    return directory


@pytest.fixture
def run_copy(trained, tmp_path):
    return shutil.copytree(trained / "run/seed-0", tmp_path / "copy")


def zero_middle(path):
    content = bytearray(path.read_bytes())
    start = (len(content) + int.from_bytes(content[:8], "little")) // 2
    content[start : start + 4096] = bytes(4096)
    path.write_bytes(content)


@pytest.mark.parametrize("option", [[], ["--overwrite"], ["--resume"]])
@pytest.mark.parametrize(
    "name",
    [
        *("test_predictions.csv", "curves.png", "test.png", "task.json", "skipped.csv"),
        *("result.json", "settings.toml", "metrics.jsonl", "model.safetensors"),
    ],
)
def test_unrelated_file_with_an_output_name_is_rejected(trained, tmp_path, capsys, name, option):
    (tmp_path / "out").mkdir()
    path = write(tmp_path / "out" / name, "user data")
    assert train(trained / "t.csv", tmp_path / "out", *option) == 1
    assert f"would replace {path}" in capsys.readouterr().err
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "user data"


def test_unrelated_file_in_a_seed_directory_is_rejected(trained, tmp_path, capsys):
    (tmp_path / "seed-1").mkdir()
    path = write(tmp_path / "seed-1/test.png", "user data")
    assert train(trained / "t.csv", tmp_path, "--seeds", 0, 1, "--overwrite") == 1
    assert f"would replace {path}" in capsys.readouterr().err
    assert path.read_text() == "user data" and not (tmp_path / "settings.toml").exists()


def test_the_input_table_is_not_replaced_even_inside_a_run(run_copy, capsys):
    table = write(run_copy / "test_predictions.csv", [HEADER, *ROWS])
    before = table.read_bytes()
    assert train(table, run_copy, "--overwrite") == 1
    assert "would replace its input" in capsys.readouterr().err
    assert table.read_bytes() == before and (run_copy / "result.json").exists()


def test_prediction_without_valid_rows_preserves_the_existing_output(run_copy, tmp_path, capsys):
    output, table = (
        write(tmp_path / "out.csv", "user data"),
        write(tmp_path / "in.csv", "smiles\n?\n"),
    )
    assert predict.main([str(run_copy), str(table), "-o", str(output), "--overwrite"]) == 1
    assert "line 2: the SMILES '?' cannot be parsed" in capsys.readouterr().err
    assert output.read_text() == "user data"


def test_sigterm_during_prediction_leaves_no_temporary_file(trained, tmp_path, monkeypatch):
    def terminate(*_):
        assert list(tmp_path.glob(".partial-*"))
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Ensemble, "predict", terminate)
    with pytest.raises(SystemExit, match="143"):
        predict.main([str(trained / "run"), str(trained / "t.csv"), "-o", str(tmp_path / "o.csv")])
    assert not list(tmp_path.iterdir())


def test_corrupt_model_or_checkpoint_error_includes_the_path(trained, run_copy, tmp_path, capsys):
    output = str(tmp_path / "out.csv")
    for name, command in (
        ("checkpoint", lambda: cli.main(["--resume", str(run_copy)])),
        ("model", lambda: predict.main([str(run_copy), str(trained / "t.csv"), "-o", output])),
    ):
        path = run_copy / f"{name}.safetensors"
        zero_middle(path)
        assert command() == 1
        message = capsys.readouterr().err
        assert str(path) in message and "does not match its checksum" in message


def test_modified_model_header_fails_the_checksum(run_copy):
    path = run_copy / "model.safetensors"
    path.write_bytes(path.read_bytes().replace(b'scale\\": 0.05', b'scale\\": 0.07'))
    with pytest.raises(UserError, match="does not match its checksum"):
        predict.predict(run_copy, ["C"])


def test_a_damaged_cache_file_is_rebuilt():
    builds, expected = [], torch.arange(1, 5000)

    def load():
        return load_or_build("test", ["key"], lambda: builds.append(None) or {"x": expected})["x"]

    assert load().equal(expected) and load().equal(expected) and len(builds) == 1
    zero_middle(*get_cache_directory().iterdir())
    assert load().equal(expected) and load().equal(expected) and len(builds) == 2


def test_ensemble_warns_of_missing_runs(trained, tmp_path, caplog):
    run = shutil.copytree(trained / "run", tmp_path / "run")
    predict.predict(run, ["C"])
    assert "has no model" not in caplog.text
    shutil.rmtree(run / "seed-1")
    predict.predict(run, ["C"])
    assert "has no model for seed-1, so only seed-0 is used" in caplog.text


def test_a_chinese_target_name_gives_no_warning(tmp_path):
    table = write(tmp_path / "t.csv", [["name", "smiles", "溶解度"], *ROWS])
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert train(table, tmp_path / "run", "--target", "溶解度", "--plots") == 0
    assert not [warning for warning in caught if "Glyph" in str(warning.message)]
    assert (tmp_path / "run/test.png").exists()
