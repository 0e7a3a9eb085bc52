import os
import runpy
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from schur_profiling.cli.main import main
from tests.modes import needs_triton
from train.cli import train as train_cli


@pytest.mark.parametrize(
    ("module", "command"),
    [("matching_speed", "matching"), ("prediction_speed", "prediction"), ("memory", "memory")],
)
def test_entry_points_run_their_subcommands(module, command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [module, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(f"schur_profiling.{module}", run_name="__main__")
    assert f"schur-profile {command}" in capsys.readouterr().out


def test_prediction_reports_serial_and_parallel_times(tmp_path, capsys):
    file, run = tmp_path / "molecules.csv", str(tmp_path / "run")
    file.write_text("smiles,y\n" + "".join(f"{'C' * n},{n / 3}\n" for n in range(1, 21)))
    options = ["--target", "y", "--epochs", "1", "--width", "4", "--depth", "1", "--no-plots"]
    assert train_cli.main([str(file), *options, "--device", "cpu", "--out", run]) == 0
    thread_count = torch.get_num_threads()
    try:
        assert main(["prediction", run, str(file)]) == 0
    finally:
        torch.set_num_threads(thread_count)
    printed = capsys.readouterr().out
    assert "prediction, one process" in printed and "prediction, all cores" in printed


def test_matching_compares_rings_and_templates(data, capsys):
    assert main(["matching", *data, "--repeats", "1"]) == 0
    printed = capsys.readouterr().out
    assert "rings 3-8 in 16 graphs" in printed
    assert "16 templates in 16 graphs" in printed


@needs_triton
def test_compile_check_reports_each_error():
    from schur_profiling.compile_check import Binary

    binary = Binary(
        90, "kernel", {}, 1024, 200, 0, True, False, True, True, True, True, False, False
    )
    assert not binary.list_errors()
    for change, error in [
        ({"shared": 228 * 1024}, "too much shared memory"),
        ({"spilled": 8}, "spills registers"),
        ({"has_tensor_cores": False}, "no tensor cores"),
        ({"is_full_float32": True}, "tensor cores in float32"),
        ({"has_atomics": True}, "atomics in a deterministic kernel"),
        ({"has_wgmma": False}, "no wgmma"),
        ({"has_async_copies": False}, "no asynchronous copies"),
        ({"has_register_limit": True}, "maxnreg"),
        ({"has_matmul": False, "has_tensor_cores": False}, "too many registers"),
    ]:
        assert replace(binary, **change).list_errors() == [error]


@needs_triton
def test_other_batch_sizes_compile_nothing_new():
    program = """
from schur_profiling.cases.compile_cases import call_every_op
from schur_profiling.compile_check import use_compile_target
with use_compile_target(90) as compiled:
    call_every_op("bf16", 128)
    print(len(compiled))
    for instance_count in (*range(6, 40), 20_000):
        call_every_op("bf16", 128, instance_count)
    print(len(compiled))
"""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    before, after = map(int, printed.split())
    assert before == after > 0
