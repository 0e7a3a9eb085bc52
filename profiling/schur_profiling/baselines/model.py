"""`SchurNet` in eager torch, with none of this project's ops."""

import os
from collections.abc import Sequence
from dataclasses import fields
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from schur_profiling.baselines.ops import Eigenbases, Pairs, Shapes, add_rows, get_shapes, linmaps
from schur_triton import EigenvalueConv, MatchedGraphs, ModelConfig
from schur_triton.models.dense import build_norm
from schur_triton.nn.map_bases import compute_eigenvalue_terms
from schur_triton.templates.spectra import get_spectra
from train.errors import UserError
from train.inference.predictor import BATCH_SIZE

# The settings that `BaselineNet` implements. Any other must be at its default.
_IMPLEMENTED_SETTINGS = {
    *("vertex_types", "edge_types", "outputs", "templates", "width", "depth", "layer"),
    *("schur_channels", "head_norm", "readout_scale", "dropout", "output_mean", "output_scale"),
    *("readout", "wiring", "folded", "norm"),
    "norm_clamp",  # It acts only in evaluation, and the baselines only train.
}


class BaselineBatch(NamedTuple):
    """A batch as index tensors. The masks mark the real rows of a padded batch."""

    x: Tensor
    edge_attr: Tensor
    y: Tensor
    ends: Tensor  # [2, edges]
    vertex_of_row: Tensor
    graph_of_vertex: Tensor
    edge_of_pair: Tensor
    row_of_pair: Tensor
    shapes: Shapes
    vertex_mask: Tensor | None
    edge_mask: Tensor | None
    instance_mask: Tensor | None
    graph_mask: Tensor | None

    @classmethod
    def from_graphs(cls, batch: MatchedGraphs, device: torch.device) -> Self:
        pairs, mask = Pairs.from_row_map(batch.edge_to_instance), batch.live
        fields = (
            batch.graphs.x,
            batch.graphs.edge_attr,
            batch.graphs.y,
            batch.vertex_to_edge.sources.rows.view(-1, 2).T.contiguous().long(),
            batch.vertex_to_instance.sources.rows.long(),
            batch.vertex_to_graph.targets.rows.long(),
            pairs.source,
            pairs.target,
        )
        moved = [field.to(device, non_blocking=True) for field in fields]
        masks = mask.vertex, mask.edge, mask.instance, mask.graph
        return cls._make([*moved, get_shapes(batch.buckets), *masks])

    def get_edge_row_pairs(self) -> Pairs:
        sizes = len(self.edge_attr), len(self.vertex_of_row)
        return Pairs(self.edge_of_pair, self.row_of_pair, *sizes)

    def sum_incident_edges(self, edge: Tensor) -> Tensor:
        return add_rows(edge, self.ends[0], len(self.x)).index_add_(0, self.ends[1], edge)


def check_implemented(config: ModelConfig) -> None:
    """Raises `UserError` if `config` has a setting that `BaselineNet` does not implement."""
    changed = [f.name for f in fields(config) if getattr(config, f.name) != f.default]
    missing = [name for name in changed if name not in _IMPLEMENTED_SETTINGS]
    if config.layer == "complete":
        missing.append("layer")
    if missing:
        settings = ", ".join(f"{name} = {getattr(config, name)}" for name in missing)
        remedy = "Omit it, as with --contenders schur linmaps gine."
        raise UserError(f"The baseline does not implement {settings}. {remedy}")


class BaselineNet(nn.Module):
    """Loads the `state_dict` of a `SchurNet` with the same config, and computes the same."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        check_implemented(config)
        self.config, width = config, config.width
        units = torch.tensor([config.output_mean, config.output_scale])
        self.units = nn.Buffer(units, persistent=False)
        self.vertex_embedding = ColumnEmbedding(config.vertex_types, width)
        self.edge_embedding = ColumnEmbedding(config.edge_types, width)
        self.instance_embedding = _MLP(config, 2 * width, config.hidden, width)
        self.blocks = nn.ModuleList(_Block(config) for _ in range(config.depth))
        additive = config.readout == "additive"
        self.vertex_share = _MLP(config, 3 * width, 2 * width) if additive else None
        pooled = (4 if additive else 3) * width
        self.head = _MLP(config, pooled, 2 * width, width, norm=config.head_norm)
        self.output = nn.Linear(width + pooled * additive, config.outputs)

    def forward(self, batch: BaselineBatch) -> Tensor:
        state = self.embed_batch(batch)
        for block in self.blocks:
            state = block(*state, batch)
        return self.predict_outputs(*state, batch)

    @torch.no_grad()
    def predict_graphs(self, graphs: MatchedGraphs) -> Tensor:
        self.eval()
        subsets = map(graphs.select, torch.arange(len(graphs)).split(BATCH_SIZE))
        batches = (BaselineBatch.from_graphs(subset, self.units.device) for subset in subsets)
        return torch.cat([self(batch) for batch in batches]).cpu()

    def save_weights(self, path: Path) -> None:
        with path.open("wb") as file:
            torch.save(self.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())  # As `save_model` does, to survive a crash.

    def load_weights(self, path: Path) -> Self:
        self.float().load_state_dict(torch.load(path, "cpu"))
        return self

    def compile_regions(self) -> None:
        """Compiles the embedding, the read-out and one block, whose code serves all blocks."""
        for name in ("embed_batch", "predict_outputs"):
            setattr(self, name, torch.compile(getattr(self, name), fullgraph=True, dynamic=False))
        for block in self.blocks:
            block.compile(fullgraph=True, dynamic=False)

    def embed_batch(self, batch: BaselineBatch) -> tuple[Tensor, Tensor, Tensor]:
        vertex, edge = self.vertex_embedding(batch.x), 2 * self.edge_embedding(batch.edge_attr)
        rows = linmaps(vertex.index_select(0, batch.vertex_of_row), batch.shapes)
        return vertex, edge, self.instance_embedding([rows], batch.instance_mask)

    def predict_outputs(
        self, vertex: Tensor, edge: Tensor, instance: Tensor, batch: BaselineBatch
    ) -> Tensor:
        from_instances = add_rows(instance, batch.vertex_of_row, len(vertex))
        on_vertices = torch.cat([vertex, batch.sum_incident_edges(edge), from_instances], 1)
        embeddings = self._read_out(on_vertices, batch)
        output = self.output(functional.dropout(embeddings, self.config.dropout, self.training))
        return self.units[0] + self.units[1] * output if self.config.output_scale else output

    def _read_out(self, on_vertices: Tensor, batch: BaselineBatch) -> Tensor:
        to_graphs, scale = (batch.graph_of_vertex, len(batch.y)), self.config.readout_scale
        if self.vertex_share is not None:
            on_vertices = self.vertex_share([on_vertices], batch.vertex_mask)
        sums = add_rows(on_vertices, *to_graphs)
        if self.config.readout == "sum":
            return self.head([sums * scale], batch.graph_mask)
        counts = add_rows(torch.ones(len(batch.x), 1, device=sums.device), *to_graphs)
        pooled = [sums * scale, sums / counts.clamp(min=1)]
        if self.config.readout == "mean":
            return self.head(pooled[1:], batch.graph_mask)
        return torch.cat([self.head(pooled, batch.graph_mask), *pooled], 1)


class ColumnEmbedding(nn.Embedding):
    """The sum of an embedding for each column."""

    def __init__(self, categories: Sequence[int], width: int) -> None:
        super().__init__(sum(categories), width)
        self.offsets = nn.Buffer(torch.tensor([0, *accumulate(categories[:-1])]), persistent=False)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features + self.offsets).sum(1)


class _Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, hidden = config.width, config.hidden
        self.edge_from_vertices = _MLP(config, 2 * width, hidden, width)
        self.vertex_update = _MLP(config, 2 * width, hidden, width)
        self.instance_update = _InstanceUpdate(config)
        self.edge_from_instances = _MLP(config, 3 * width, hidden, width)
        is_chain = config.wiring == "chain"
        self.edge_update = None if is_chain else _MLP(config, 2 * width, hidden, hidden, width)

    def forward(
        self, vertex: Tensor, edge: Tensor, instance: Tensor, batch: BaselineBatch
    ) -> tuple[Tensor, Tensor, Tensor]:
        to_rows = batch.get_edge_row_pairs()
        instance_change = self.instance_update(instance, to_rows(edge), batch)
        instance_messages = to_rows.T(linmaps(instance_change, batch.shapes))
        from_instances = self.edge_from_instances([edge, instance_messages], batch.edge_mask)
        if self.edge_update is None:
            edge = edge + from_instances
        ends = vertex.index_select(0, batch.ends[0]) + vertex.index_select(0, batch.ends[1])
        edge_change = self.edge_from_vertices([edge, ends], batch.edge_mask)
        incident = batch.sum_incident_edges(edge_change)
        if self.edge_update is not None:
            edge_change = self.edge_update([edge_change, from_instances], batch.edge_mask)
        return (
            vertex + self.vertex_update([vertex, incident], batch.vertex_mask),
            edge + edge_change,
            instance + instance_change,
        )


class _InstanceUpdate(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, self.folded = config.width, config.folded
        schur_width = config.schur_channels * width if config.layer != "linmaps" else 0
        inputs = 3 * width + schur_width
        # With labels in a Laplacian, the folded map cannot express an instance's sum.
        self.needs_sums = not all(template.constant_is_eigenspace for template in config.templates)
        if self.folded:
            schur_width, inputs = config.hidden, (1 + self.needs_sums) * width
        self.schur = _Schur(config, schur_width) if schur_width else None
        middle = [config.hidden] * (1 if config.wiring == "chain" else 2)
        self.mlp = _MLP(config, inputs, *middle, width)

    def forward(self, instance: Tensor, messages: Tensor, batch: BaselineBatch) -> Tensor:
        mapped = [] if self.schur is None else [self.schur(messages, batch.shapes)]
        mask = batch.instance_mask
        if not self.folded:
            return self.mlp([instance, *mapped, linmaps(messages, batch.shapes)], mask)
        sums = [linmaps(messages, batch.shapes).chunk(2, 1)[0]] if self.needs_sums else []
        return self.mlp([instance, *sums], mask, *mapped)


class _Schur(nn.Module):
    """The eigenvalue layer computes its eigenspaces' weights from `terms`, and has no bias."""

    def __init__(self, config: ModelConfig, out_channels: int) -> None:
        super().__init__()
        templates, width = config.templates, config.width
        spectra, self.has_terms = get_spectra(templates), config.layer == "eigenvalue"
        self.eigenbases, bias = Eigenbases(spectra), torch.zeros(spectra.num_orbits, out_channels)
        if self.has_terms:
            conv = EigenvalueConv(width, out_channels, templates)
            terms = compute_eigenvalue_terms(templates, conv.degree, conv.max_eigenvalue)
            self.weight, self.terms = conv.weight, nn.Buffer(terms, persistent=False)
        else:
            weight = torch.randn(spectra.num_eigenspaces, width, out_channels) / width**0.5
            self.weight = nn.Parameter(weight)
        self.bias = nn.Buffer(bias, persistent=False) if self.has_terms else nn.Parameter(bias)

    def forward(self, x: Tensor, shapes: Shapes) -> Tensor:
        weight = torch.tensordot(self.terms, self.weight, 1) if self.has_terms else self.weight
        return self.eigenbases(x, weight, self.bias, shapes)


class _MLP(nn.Module):
    def __init__(self, config: ModelConfig, *widths: int, norm: bool = True) -> None:
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(*pair, bias=not norm) for pair in pairwise(widths))
        self.norms = nn.ModuleList(
            MaskedNorm(width) if config.norm == "batch" else build_norm(config, width)
            for width in widths[1:]
            if norm
        )

    def forward(
        self, parts: list[Tensor], mask: Tensor | None, add: Tensor | None = None
    ) -> Tensor:
        """`add` is added to the first Linear's output."""
        x = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        for stage, linear in enumerate(self.linears):
            x = linear(x) if stage or add is None else linear(x) + add
            if self.norms:
                norm = self.norms[stage]
                x = norm(x, mask) if isinstance(norm, MaskedNorm) else norm(x)
            x = x.relu_()
        return x


class MaskedNorm(nn.BatchNorm1d):
    """`BatchNorm1d` itself, unless there are padding rows to exclude or fewer than two rows."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is not None and self.training:
            return self._normalize_masked(x.to(self.weight.dtype), mask[:, None]).to(x.dtype)
        if mask is not None:  # Unmasked padding rows would grow at every gather, and overflow.
            return super().forward(x) * mask[:, None]
        if len(x) > 1:
            return super().forward(x)
        statistics = self.running_mean, self.running_var
        return functional.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)

    def _normalize_masked(self, x: Tensor, mask: Tensor) -> Tensor:
        count = mask.sum().clamp(min=2)
        mean = (x * mask).sum(0) / count
        centred = (x - mean) * mask
        variance = centred.square().sum(0) / count
        with torch.no_grad():
            self.running_mean.lerp_(mean, self.momentum)
            self.running_var.lerp_(variance * count / (count - 1), self.momentum)
            self.num_batches_tracked += 1
        return centred * (self.weight * (variance + self.eps).rsqrt()) + self.bias
