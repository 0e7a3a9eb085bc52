"""`schur-profile expressivity`: how many graphs an untrained model distinguishes, in float64."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import networkx as nx
import torch
from torch import Tensor, nn
from torch_geometric.data import Batch
from tqdm import tqdm

from schur_profiling.baselines.gine import GINE, to_data_list
from schur_profiling.cases.hard_graphs import Group, read_groups
from schur_profiling.harness.choices import GRAPH_SETS
from schur_profiling.harness.report import Report
from schur_triton import Graphs, ModelConfig, SchurNet, TooManyInstances, match
from train.config.templates import parse_templates

# Outputs differ if their distance is over this fraction of the largest output's norm.
THRESHOLD = 1e-9
MODELS = ("GIN", "Linmaps", "Schur", "Complete")


@dataclass
class PairCounts:
    """One row of the table. `control` counts graphs that differ from their relabelled copy."""

    total: int = 0
    left_out: int = 0
    apart: Counter[str] = field(default_factory=Counter)
    control: int = 0
    largest_control: float = 0.0
    least_apart: float | None = None


@dataclass(frozen=True)
class Options:
    """`templates` holds the specs that `parse_templates` takes."""

    templates: Sequence[str] = ("ring:3-8",)
    width: int = 8
    depth: int = 2
    seed: int = 0
    max_instances: int = 5000


def run_benchmark(root: Path, sets: Sequence[str] = GRAPH_SETS, **arguments: Any) -> Report:
    options = Options(**arguments)
    groups = [group for name in dict.fromkeys(sets) for group in read_groups(name, root)]
    results = count_distinguished(tqdm(groups, unit="group", disable=None, leave=False), options)
    rows = [
        {"Set": name, "Of": str(counts.total), "Left out": str(counts.left_out or "")}
        | {model: str(counts.apart[model]) for model in MODELS}
        | {"Control": str(counts.control)}
        for name, counts in results.items()
    ]
    max_noise = max(counts.largest_control for counts in results.values())
    distances = [counts.least_apart for counts in results.values() if counts.least_apart]
    notes = [
        f"The threshold is {THRESHOLD:g}. Relabelled copies lie at most {max_noise:.1g} apart"
        + (f", and distinguished graphs at least {min(distances):.1g}." if distances else "."),
        "Control counts the graphs that differ from a relabelled copy in any model. It must be 0.",
    ]
    if any(counts.left_out for counts in results.values()):
        limit = f"--max-instances {options.max_instances}"
        notes.append(f"What is left out exceeds {limit}, and counts for no model.")
    model = f"width {options.width}, depth {options.depth}, seed {options.seed}"
    record = asdict(options) | {"threshold": THRESHOLD}
    record["sets"] = {name: vars(counts) for name, counts in results.items()}
    report = Report(record, f"Templates {' '.join(options.templates)}; {model}")
    report.add_table(rows)
    report.add_notes(notes)
    return report


def count_distinguished(groups: Iterable[Group], options: Options) -> dict[str, PairCounts]:
    templates, width = parse_templates(options.templates, None), options.width
    torch.manual_seed(options.seed)
    models = _build_models(ModelConfig((1,), (1,), width, templates, width, options.depth))
    results: dict[str, PairCounts] = defaultdict(PairCounts)
    for group in groups:
        counts = results[group.name]
        counts.total += group.total
        graphs = _add_relabelled_copies(group.graphs)
        try:
            matched = match(graphs, templates, max_instances=options.max_instances)
        except TooManyInstances:
            counts.left_out += group.total
            continue
        for name, model in models.items():
            batch = Batch.from_data_list(to_data_list(graphs)) if name == "GIN" else matched
            with torch.no_grad():
                _update_counts(counts, name, group, *model(batch).chunk(2))
    return dict(results)


def _build_models(config: ModelConfig) -> dict[str, nn.Module]:
    """Returns models in training mode, so that batch statistics centre each ReLU's inputs.

    With the initial running statistics, they would be close to linear on graphs this regular.
    """
    config = replace(config, head_norm=False, schur_channels=1)
    nets = [SchurNet(replace(config, layer=layer)) for layer in ("linmaps", "schur", "complete")]
    models = dict(zip(MODELS, [GINE(config), *nets], strict=True))
    for model in models.values():
        for norm in model.double().modules():
            if isinstance(norm, nn.BatchNorm1d):
                # Many channels are constant here. With the usual eps their rounding errors would
                # grow 300-fold in each norm, and with no bias they would be zero.
                norm.eps = 0.1
                nn.init.uniform_(norm.bias, 0, 0.5)
    return models


def _add_relabelled_copies(graphs: Sequence[nx.Graph]) -> Graphs:
    edges = [torch.tensor(list(graph.edges)).long().view(-1, 2) for graph in graphs]
    edges += [torch.randperm(len(g))[pairs] for g, pairs in zip(graphs, edges, strict=True)]
    sizes = [torch.tensor([*map(len, items)]) for items in (2 * list(graphs), edges)]
    return Graphs.from_arrays(sizes[0], sizes[1], torch.cat(edges).T)


def _update_counts(
    counts: PairCounts, model: str, group: Group, outputs: Tensor, copy_outputs: Tensor
) -> None:
    max_norm = outputs.norm(dim=1).max()
    distances = (outputs[:, None] - outputs).norm(dim=2) / max_norm
    control = (outputs - copy_outputs).norm(dim=1) / max_norm
    is_distinct = distances > THRESHOLD
    if group.classes:
        # A class counts if its graphs have equal outputs, which differ from all others.
        classes = torch.tensor(group.classes)
        is_wrong = (is_distinct == (classes[:, None] == classes)).any(1)
        counts.apart[model] += group.total - len(classes[is_wrong].unique())
    else:
        counts.apart[model] += int(is_distinct.sum()) // 2
    counts.control += int((~(control <= THRESHOLD)).sum())
    counts.largest_control = max(counts.largest_control, float(control.max()))
    if is_distinct.any():
        min_distance = float(distances[is_distinct].min())
        counts.least_apart = min(counts.least_apart or torch.inf, min_distance)
