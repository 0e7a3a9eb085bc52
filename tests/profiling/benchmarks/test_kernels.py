import pytest
import torch

from schur_profiling.baselines import ops as baseline
from schur_profiling.cases.op_cases import Sampler, parse_template_name
from schur_profiling.harness import machine
from schur_profiling.harness.choices import OPS
from tests.schur_triton.molecules import MIXED, build_batch

QUICK = "kernels --seconds 0.0001"


def test_every_op_at_every_point(read_profile):
    record, text = read_profile(f"{QUICK} --templates rings star-4 --instances 1 40 --widths 4")
    cases = record["cases"]
    assert len(cases) == 2 * 2 * len(OPS) == text.count("\n| ") - 1
    assert {case["instances"] for case in cases if case["template"] == "rings"} == {1, 40}
    for case in cases:
        optimized, eager = (case["seconds"][side]["median"] for side in ("ours", "eager"))
        assert case["speed_ups"] == {"eager": eager / optimized}


def test_ops_option_accepts_layers(read_profile):
    record, _ = read_profile(f"{QUICK} --instances 12 --widths 4 --ops complete transfer-1-2")
    assert [case["op"] for case in record["cases"]] == ["complete", "transfer-1-2"]


def test_speed_up_is_over_the_faster_baseline(read_profile, monkeypatch):
    compiled, compile = [], torch.compile

    def compile_eagerly(op, **options):
        compiled.append(op)
        return compile(op, backend="eager", **options)

    clock = iter([2.0, 3.0, 1.0] * len(OPS))
    monkeypatch.setattr(torch, "compile", compile_eagerly)
    monkeypatch.setattr(machine, "measure_seconds", lambda *_: next(clock))
    record, text = read_profile(f"{QUICK} --instances 2 --widths 4 --compiled")
    assert len(compiled) == len(OPS)
    assert all(case["speed_ups"] == {"eager": 1.5, "compiled": 0.5} for case in record["cases"])
    assert text.count(" 0.50 |") == 6 and "slower in 6 of 6" in text


def test_cases_that_exceed_memory_are_skipped_and_listed(read_profile, monkeypatch):
    monkeypatch.setattr(machine, "get_free_memory", lambda device: 10**6)
    record, text = read_profile(f"{QUICK} --ops gather --instances 10 1000000 --widths 4")
    assert ["skipped" in case for case in record["cases"]] == [False, True]
    assert "Skipped rings × 1,000,000, width 4: it needs an estimated" in text


def test_mismatching_baseline_is_rejected(run_profile, monkeypatch):
    monkeypatch.setattr(baseline, "linmaps", lambda x, shapes: x.repeat(1, 2))
    with pytest.raises(RuntimeError, match="differs from the eager baseline"):
        run_profile(f"{QUICK} --ops linmaps --widths 4")


def test_template_without_instances_is_rejected(run_profile, capsys):
    assert run_profile(f"{QUICK} --templates cycle-20") == 1
    assert "holds the template cycle-20" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "degrees"),
    [
        ("cycle-4", [2, 2, 2, 2]),
        ("path-4", [1, 1, 2, 2]),
        ("star-4", [1, 1, 1, 3]),
        ("branched-4", [1, 2, 2, 2, 3]),
    ],
)
def test_template_names(name, degrees):
    [template] = parse_template_name(name)
    assert sorted(degree for _, degree in template.to_networkx().degree) == degrees


def test_graphs_are_repeated_to_reach_the_instances():
    sampler = Sampler(build_batch(MIXED).graphs.to("cpu"), "rings")
    copies = sampler.count_copies(500)
    batch = sampler.build_batch(copies)
    assert 490 <= sum(batch.buckets.counts) == sampler.counts @ copies <= 500
    assert sampler.count_max_rows(copies) == max(batch.buckets.num_rows, batch.graphs.num_edges)
