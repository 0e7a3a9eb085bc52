"""The inputs that ops are timed on, and each op with its baseline in eager torch."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from schur_kernels import Gathered, gather, linmaps, schur, stage
from schur_kernels.indexing.ragged import get_segment_ids, select_segments
from schur_profiling.baselines import ops as baseline
from schur_profiling.baselines.ops import Eigenbases, Pairs
from schur_profiling.harness.agreement import Op, check_agreement
from schur_profiling.harness.machine import Action, get_matmul_dtype
from schur_triton import Graphs, MatchedGraphs, Template, TooManyInstances, match
from train.config.templates import parse_templates
from train.errors import UserError
from train.runtime.environment import RuntimeEnvironment


class Point(NamedTuple):
    template: str
    instances: int
    width: int


class Case(NamedTuple):
    """Both ops take `inputs`. `parameters` are the tensors that they hold themselves."""

    optimized: Op
    baseline: Op
    inputs: list[Tensor]
    parameters: tuple[Tensor, ...] = ()

    def build_passes(self, compiled: bool = False) -> dict[str, Action]:
        """Returns each side's forward and backward pass, after `check_agreement` has passed."""
        ops = {"ours": self.optimized, "eager": self.baseline}
        if compiled:
            torch.compiler.reset()  # Otherwise it reaches its recompilation limit.
            ops["compiled"] = torch.compile(self.baseline, fullgraph=True, dynamic=False)
        grad_output = check_agreement(ops, self.inputs, self.parameters)
        leaves = [*self.inputs, *self.parameters]

        def run_passes(op: Op) -> None:
            torch.autograd.grad(op(*self.inputs), leaves, grad_output)

        return {name: partial(run_passes, op) for name, op in ops.items()}


def parse_template_name(name: str) -> tuple[Template, ...]:
    """`name` matches `choices.TEMPLATE_NAME`. In "branched-N", N is the ring's size."""
    if name.startswith("branched-"):
        return (Template.branched_ring(int(name.removeprefix("branched-")), [0]),)
    spec = "ring:3-8" if name == "rings" else name.replace("cycle", "ring").replace("-", ":")
    return parse_templates([spec], None)


def match_template(graphs: Graphs, name: str) -> MatchedGraphs:
    try:
        matched = match(graphs, parse_template_name(name))
    except TooManyInstances as error:
        raise UserError(f"The template {name} is too common here. {error}") from error
    if not matched.instance_counts.any():
        raise UserError(f"No graph of this data set holds the template {name}.")
    return matched


class Sampler:
    """Batches of the graphs that contain a template, repeated if there are too few."""

    def __init__(self, graphs: Graphs, name: str) -> None:
        self.graphs, self.templates = graphs, parse_template_name(name)
        sizes = torch.tensor([template.num_vertices for template in self.templates])
        counts = match_template(graphs, name).instance_counts
        self.counts = counts.sum(0)
        self.lengths = sizes @ counts, graphs.vertex_ptr.diff(), graphs.edge_ptr.diff()

    def count_copies(self, instances: int) -> Tensor:
        """Returns each graph's copy count, for at most `instances` instances if possible."""
        passes, rest = divmod(instances, int(self.counts.sum()))
        has_instance = self.counts > 0
        copies = has_instance * (passes + (self.counts.cumsum(0) <= rest).long())
        if not copies.any():
            copies[torch.where(has_instance, self.counts, self.counts.max() + 1).argmin()] = 1
        return copies

    def count_max_rows(self, copies: Tensor) -> int:
        """Returns the rows of the longest tensor that an op on those graphs takes."""
        return max(int(lengths @ copies) for lengths in self.lengths)

    def build_batch(self, copies: Tensor) -> MatchedGraphs:
        graphs, indices = self.graphs, torch.repeat_interleave(copies)
        edges, ptr = select_segments(graphs.edge_ptr, indices)
        local = graphs.edges[edges].T - graphs.vertex_ptr[indices][get_segment_ids(ptr, len(edges))]
        repeated = Graphs.from_arrays(graphs.vertex_ptr.diff()[indices], ptr.diff(), local)
        return match(repeated, self.templates)


def build_op_case(name: str, batch: MatchedGraphs, width: int, runtime: RuntimeEnvironment) -> Case:
    buckets, device = batch.buckets, batch.buckets.device
    dtype, backend = get_matmul_dtype(runtime), runtime.backend
    shapes, inward = baseline.get_shapes(buckets), batch.edge_to_instance

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)

    if name == "linmaps":
        op = partial(linmaps, buckets=buckets, backend=backend)
        return Case(op, partial(baseline.linmaps, shapes=shapes), [randn(buckets.num_rows, width)])
    if name == "readout":
        to_graphs = batch.vertex_to_graph
        graph_ids = to_graphs.targets.rows.long()
        op = partial(gather, row_map=to_graphs, backend=backend)
        add_rows = partial(baseline.add_rows, target=graph_ids, num_targets=len(batch))
        return Case(op, add_rows, [randn(len(graph_ids), width)])
    pairs = Pairs.from_row_map(inward)
    if name == "gather":
        op = partial(gather, row_map=inward, backend=backend)
        return Case(op, lambda x: pairs(x), [randn(inward.num_sources, width)])
    if name == "stage":
        norm = nn.BatchNorm1d(width, device=device)
        return Case(
            lambda rows, x, w: stage(
                [rows, Gathered(x, inward)], w, norm, backend=backend
            ).tensor(),
            lambda rows, x, w: norm(torch.cat([rows, pairs(x)], 1) @ w.T).relu_(),
            [randn(rows, width) for rows in (buckets.num_rows, inward.num_sources)]
            + [randn(width, 2 * width)],
            (norm.weight, norm.bias),
        )

    spectra = buckets.spectra
    eigenbases = Eigenbases(spectra).to(device, dtype)
    parameters = [randn(spectra.num_eigenspaces, width, width), randn(spectra.num_orbits, width)]

    def apply_schur(x: Tensor, weight: Tensor, bias: Tensor, **maps: Any) -> Tensor:
        return schur(x, buckets, weight, bias, backend=backend, **maps)

    if name == "schur":
        inputs = [randn(buckets.num_rows, width), *parameters]
        return Case(apply_schur, lambda x, w, bias: eigenbases(x, w, bias, shapes), inputs)
    return Case(
        partial(apply_schur, gather=inward, scatter=inward.T),
        lambda x, w, bias: pairs.T(eigenbases(pairs(x), w, bias, shapes)),
        [randn(inward.num_sources, width), *parameters],
    )
