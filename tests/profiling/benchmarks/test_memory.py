import torch

from schur_profiling.benchmarks.memory import repeat_dataset
from schur_profiling.cli.main import main
from schur_triton import Template, match
from tests.train.tiny_data import write_zinc
from train.data import load


def test_repeats_the_training_graphs_and_reports_each_epoch(tmp_path, capsys):
    write_zinc(tmp_path)
    original = load("zinc", tmp_path)
    original_counts, repeated_counts = (
        match(dataset.graphs, [Template.cycle(5)])
        .select(dataset.splits["train"])
        .instance_counts[0]
        for dataset in (original, repeat_dataset(original, 20))
    )
    assert original_counts.any()
    assert torch.equal(repeated_counts, original_counts.repeat(3)[:20])
    assert main(["memory", "zinc", "--root", str(tmp_path), "--graphs", "20"]) == 0
    assert capsys.readouterr().out.count("after it") == 2
