import subprocess
import sys

import pytest

QUICK = "kernels --seconds 0.0001 --ops gather --instances 1 --widths 1"


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "schur_profiling", "epoch", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--contenders" in result.stdout and "--width" in result.stdout
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "train.config.options" in imported and "torch" not in imported


def test_results_are_replaced_only_with_overwrite(run_profile, tmp_path, capsys):
    record = tmp_path / "out" / "kernels.json"
    record.parent.mkdir()
    record.write_text("existing")
    assert run_profile(QUICK) == 1
    assert "add --overwrite" in capsys.readouterr().err and record.read_text() == "existing"
    assert run_profile(f"{QUICK} --overwrite") == 0
    assert "cases" in record.read_text()


def test_output_path_that_is_a_file_is_rejected(run_profile, tmp_path, capsys):
    (tmp_path / "out").touch()
    assert run_profile(QUICK) == 1
    assert "not a writable directory" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trace --folded --layer linmaps", "--folded needs --layer schur"),
        ("epoch --contenders gine --layer linmaps", "--contenders chooses the layers"),
        ("epoch --precision tf32", "needs an Ampere"),
    ],
)
def test_incompatible_options_are_rejected(run_profile, tmp_path, capsys, line, message):
    assert run_profile(line) == 1
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize("line", ["kernels --templates cycle-2", "epoch --steps 0"])
def test_invalid_values_are_rejected(run_profile, capsys, line):
    with pytest.raises(SystemExit):
        run_profile(line)
    assert "must be" in capsys.readouterr().err
