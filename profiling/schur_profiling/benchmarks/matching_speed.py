"""`schur-profile matching`: times matching against networkx, and checks that the counts agree.

Rings are compared with `chordless_cycles` on all graphs, and the paper's 16 templates with VF2 on
a sample.
"""

import random
from pathlib import Path

from schur_profiling.baselines.matching import count_with_networkx, count_with_vf2, to_networkx
from schur_profiling.harness.machine import time_call
from schur_triton import Template, find_instances, paper_templates
from schur_triton.data.overlaps import count_instances
from train.data import load
from train.errors import UserError


def run_benchmark(data: str | None, root: Path | None, repeats: int = 3, sample: int = 100) -> None:
    graphs = load(data, root).graphs
    nx_graphs, rings = to_networkx(graphs), [Template.cycle(size) for size in range(3, 9)]
    instances, seconds = time_call(lambda: find_instances(graphs, rings), calls=repeats)
    expected, nx_seconds = time_call(lambda: count_with_networkx(nx_graphs, rings), calls=repeats)
    if (actual := [*map(len, instances)]) != expected:
        raise UserError(f"The ring counts are {actual}, but networkx's are {expected}.")
    print(f"rings 3-8 in {len(graphs):,} graphs: {actual}")
    _print_times(seconds, nx_seconds, f"medians of {repeats} runs")

    templates = paper_templates()
    indices = random.Random(0).sample(range(len(graphs)), min(sample, len(graphs)))
    instances, seconds = time_call(lambda: find_instances(graphs, templates), calls=repeats)
    sampled = [nx_graphs[index] for index in indices]
    vf2_counts, vf2_seconds = time_call(lambda: count_with_vf2(sampled, templates))
    counts = count_instances(graphs, instances)
    if counts[:, indices].tolist() != vf2_counts:
        raise UserError("The counts of the paper's templates differ from VF2's.")
    print(f"the paper's 16 templates in {len(graphs):,} graphs: {int(counts.sum()):,} instances")
    note = f"VF2 scaled up from {len(sampled)} graphs"
    _print_times(seconds, vf2_seconds * len(graphs) / len(sampled), note)


def _print_times(seconds: float, networkx_seconds: float, note: str) -> None:
    print(f"schur-triton  {seconds:8.3f} s")
    print(f"networkx      {networkx_seconds:8.3f} s")
    print(f"ratio         {networkx_seconds / seconds:8.1f} x ({note})")
