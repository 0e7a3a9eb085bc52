import subprocess
from pathlib import Path

from schur_profiling import contention
from schur_profiling.contention import Timing


def test_a_job_sums_the_training_seconds_of_its_epochs(monkeypatch):
    def write_metrics(command, **_):
        output_directory = Path(command[command.index("--out") + 1])
        output_directory.mkdir()
        lines = '{"train_seconds": 1.5}\n{"train_seconds": 2.0}\n'
        (output_directory / "metrics.jsonl").write_text(lines)
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", write_metrics)
    assert contention.time_job([]).training_seconds == 3.5


def test_the_slowest_concurrent_job_is_compared(monkeypatch, capsys):
    timings = iter([Timing(99, 99), Timing(10, 4), Timing(15, 12), Timing(20, 8)])
    monkeypatch.setattr(contention, "time_job", lambda _: next(timings))
    assert contention.main(["--rounds", "1"]) == 0
    command, training = capsys.readouterr().out.splitlines()
    assert command.endswith("ratio 2.00")
    assert training.endswith("ratio 3.00")


def test_a_failed_job_is_reported(capsys):
    assert contention.main(["--no-such-option"]) == 1
    assert "unrecognized arguments: --no-such-option" in capsys.readouterr().err
