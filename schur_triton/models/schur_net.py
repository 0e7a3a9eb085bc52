"""The model: states on vertices, edges and instances, and message passing between them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from schur_kernels import Backend, Gathered, Rows, gather, group_weights
from schur_kernels.spans import span
from schur_triton.data.graphs import Graphs
from schur_triton.data.matched import MatchedGraphs, check_batch
from schur_triton.models.block import Block, State
from schur_triton.models.config import ModelConfig
from schur_triton.models.dense import MLP
from schur_triton.models.embedding import FloatEmbedding, build_embedding
from schur_triton.models.instance_update import Folded, fold_weights
from schur_triton.models.message_passing import MessageRouter, count_sources, gather_mean
from schur_triton.models.pair_update import PairEmbedding


class SchurNet(nn.Module):
    """A Schur Net (Zhang, Xu and Kondor, NeurIPS 2024, Appendix I).

    Args:
        config: The architecture, and the feature and output sizes.
        backend: "auto", "triton" or "torch".
    """

    output_affine: Tensor

    def __init__(self, config: ModelConfig, backend: Backend = "auto") -> None:
        super().__init__()
        self.config, self.backend = config, backend
        width, build_mlp = config.width, partial(MLP, config=config, backend=backend)
        self.vertex_embedding = build_embedding("x", config, "vertex")
        self.edge_embedding = build_embedding("edge_attr", config, "edge")
        self.instance_embedding = build_mlp(2 * width, config.hidden, width)
        self.pair_embedding = PairEmbedding(config, backend) if config.pair_maps != "none" else None
        self.blocks = nn.ModuleList(Block(config, backend) for _ in range(config.depth))
        additive = config.readout == "additive"
        self.vertex_share = build_mlp(3 * width, 2 * width) if additive else None
        pooled = (4 if additive else 3) * width
        self.head = build_mlp(pooled, 2 * width, width, norm=config.head_norm)
        self.output = nn.Linear(width + pooled * additive, config.outputs)
        affine = torch.tensor([config.output_mean, config.output_scale])
        self.register_buffer("output_affine", affine, persistent=False)

    def forward(self, batch: MatchedGraphs) -> Tensor:
        """Predicts the outputs of each graph.

        Args:
            batch: `match(graphs, config.templates)` or a selection from it, padded or not.

        Returns:
            `[graphs, config.outputs]`.

        Raises:
            TypeError: If `batch` is not a `MatchedGraphs`.
            ValueError: If `batch` has other templates, or its features do not match `config` in
                dtype, columns or categories.
        """
        return self.predict_from(self.embed_graphs(batch))

    def predict_from(self, embeddings: Tensor) -> Tensor:
        """Maps the `[graphs, channels]` result of `embed_graphs` to `[graphs, config.outputs]`."""
        output = self.output(nn.functional.dropout(embeddings, self.config.dropout, self.training))
        shift, scale = self.output_affine
        return shift + scale * output if self.config.output_scale else output

    def embed_graphs(self, batch: MatchedGraphs) -> Tensor:
        """Returns `[graphs, channels]`, the last Linear's input. Raises as `forward` does."""
        check_batch(batch, self.config.templates)
        with span("fold"):
            updates = [cast(Block, block).instance_update for block in self.blocks]
            folded = fold_weights(updates, batch.buckets.num_rows, expand=True)
        with group_weights(lambda: self._list_weights(folded), self.output.weight, self.backend):
            with span("embedding"):
                router = MessageRouter(batch, self.config, self.backend)
                state = self._embed_features(batch, router)
            for index, block in enumerate(self.blocks):
                with span(f"layer {index}"):
                    state = block(state, router, folded[index])
            with span("head"):
                return self._read_out(state, batch)

    def _list_weights(self, folded: Sequence[Folded | None]) -> list[Tensor]:
        """Returns the weights that the stages and the folded Schur maps take."""
        mlps = [module for module in self.modules() if isinstance(module, MLP)]
        replaced = {
            id(cast(Any, block).instance_update.mlp.linears[0].weight)
            for block, weights in zip(self.blocks, folded, strict=True)
            if weights is not None
        }
        parameters = [p for mlp in mlps for p in mlp.parameters() if id(p) not in replaced]
        return parameters + [t for weights in folded for t in weights or () if t is not None]

    def standardise(self, graphs: Graphs) -> None:
        """Sets the mean and standard deviation of float features to those of `graphs`."""
        if isinstance(self.vertex_embedding, FloatEmbedding):
            self.vertex_embedding.standardise(graphs.x)
        if isinstance(self.edge_embedding, FloatEmbedding):
            self.edge_embedding.standardise(graphs.edge_attr)

    def _embed_features(self, batch: MatchedGraphs, router: MessageRouter) -> State:
        graphs, ranges, backend = batch.graphs, batch.feature_ranges, self.backend
        vertex = self.vertex_embedding(graphs.x, ranges["x"])
        # The authors sum the embeddings of both directions of an edge.
        edge = 2 * self.edge_embedding(graphs.edge_attr, ranges["edge_attr"])
        rows = gather(vertex, batch.vertex_to_instance, backend=backend)
        to_sums = batch.buckets.row_to_whole
        sums = Gathered(gather(rows, to_sums, backend=backend), to_sums.T)
        instance = self.instance_embedding(sums, rows, mask=batch.live.instance)
        pair = None if self.pair_embedding is None else self.pair_embedding(instance, router)
        return State(Rows(vertex, backend).shared(), Rows(edge, backend).shared(), instance, pair)

    def _read_out(self, state: State, batch: MatchedGraphs) -> Tensor:
        config, masks, to_graph = self.config, batch.live, batch.vertex_to_graph
        aggregate = gather_mean if config.average_instances else Rows.gather
        on_vertices = (
            state.vertex.tensor(),
            state.edge.gather(batch.vertex_to_edge.T),
            aggregate(state.instance, batch.vertex_to_instance.T),
        )
        if self.vertex_share is not None:
            sums = self.vertex_share(*on_vertices, mask=masks.vertex).gather(to_graph)
            pooled = torch.cat([sums * config.readout_scale, sums / count_sources(to_graph)], 1)
            return torch.cat([self.head(pooled, mask=masks.graph).tensor(), pooled], 1)
        features = Rows(torch.cat(on_vertices, 1), self.backend)
        pooled = (gather_mean if config.readout == "mean" else Rows.gather)(features, to_graph)
        if config.readout == "sum" and config.readout_scale != 1:
            pooled = pooled * config.readout_scale
        return self.head(pooled, mask=masks.graph).tensor()
