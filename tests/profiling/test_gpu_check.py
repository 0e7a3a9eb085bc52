import json
from pathlib import Path

from schur_profiling import gpu_check
from schur_profiling.gpu.plan import PARTS, Plan
from schur_profiling.gpu.record import Record
from schur_profiling.gpu.tasks import summarize_kernels

SAMPLE_TESTS = """
def test_passes(): assert True
def test_fails(): assert 1 == 2, "expected message"
def test_needs_rdkit(): raise ModuleNotFoundError("No module named 'rdkit'")
"""


def test_rehearsal_records_results_and_failing_tests(data, tmp_path, capsys):
    tests, path = tmp_path / "test_sample.py", tmp_path / "record.json"
    tests.write_text(SAMPLE_TESTS)
    options = ["--rehearse", "--parts", "tests", "eager", "fused-op", "--workers", "2"]
    assert gpu_check.main([*data, *options, "--tests", str(tests), "--record", str(path)]) == 1
    record = json.loads(path.read_text())
    tasks = record["tasks"]
    assert not record["passed"] and all(task["status"] == "done" for task in tasks.values())
    assert tasks["tests"]["counts"] == {"passed": 1, "failed": 1, "skipped": 1}
    [(name, failure)] = tasks["tests"]["failures"].items()
    assert name.endswith("::test_fails") and "expected message" in failure["message"]
    printed = capsys.readouterr().out
    assert name in printed and "exit status 1" in printed
    assert record["epoch_seconds"]["zinc paper fp32 eager-schur"] > 0
    [case] = tasks["op gather-schur-scatter fp32"]["cases"].values()
    assert set(case["wall"]) == {"ours", "eager"}


def test_ratios_use_the_mean_of_frozen_and_unfrozen_epochs(tmp_path):
    path = tmp_path / "record.json"
    record = Record(path, {}, Plan(None, PARTS, ["tf32"], [], 1, rehearse=False))
    for name, seconds in {
        "default tf32 folded+muon unfrozen": 5,
        "default tf32 folded+muon frozen": 1,
        "default tf32 compiled-folded unfrozen": 12,
        "default tf32 compiled-folded frozen": 4,
        "default tf32 captured-folded frozen": 9,
        "paper tf32 schur": 3,
        "paper tf32 linmaps": 2,
    }.items():
        record.update_task(f"zinc {name}", {"epoch_seconds": {"median": seconds}, "loss": 1})
    assert json.loads(path.read_text())["ratios"] == {
        "zinc default tf32 compiled-folded / folded+muon": 3,
        "zinc paper tf32 schur / linmaps": 1.5,
    }


def test_default_test_paths_exist():
    assert all((Path(__file__).parents[2] / path).exists() for path in gpu_check.TESTS)


def test_kernels_are_summed_per_step():
    assert summarize_kernels([("a", 1), ("b", 3), ("a", 1), ("b", 5)], step_count=2) == [
        {"name": "b", "launches": 1, "seconds": 4},
        {"name": "a", "launches": 1, "seconds": 1},
    ]
