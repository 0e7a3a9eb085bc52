"""One round of messages between vertices and edges, and between edges and instances."""

from typing import NamedTuple

from torch import nn

from schur_kernels import Backend, Gathered, Rows
from schur_triton.models.config import ModelConfig
from schur_triton.models.dense import MLP, build_combiner
from schur_triton.models.instance_update import Folded, InstanceUpdate
from schur_triton.models.message_passing import MessageRouter
from schur_triton.models.pair_update import PairUpdate
from schur_triton.models.schur_mlp import SchurMLP


class State(NamedTuple):
    vertex: Rows
    edge: Rows
    instance: Rows
    pair: Rows | None


class Block(nn.Module):
    """One message-passing layer. `config.wiring` runs its two updates in sequence or in parallel.

    One update is between vertices and edges, the other between edges and instances.
    """

    def __init__(self, config: ModelConfig, backend: Backend) -> None:
        super().__init__()
        width, hidden = config.width, config.hidden

        def build_update(inputs: int) -> MLP:
            combine = build_combiner(config.update, width)
            return MLP(inputs, hidden, width, config=config, combine=combine, backend=backend)

        self.edge_from_vertices = build_update(2 * width)
        self.vertex_update = build_update(2 * width)
        update_class = SchurMLP if config.schur_at == "mlp" else InstanceUpdate
        self.instance_update = update_class(config, backend)
        self.pair_update = PairUpdate(config, backend) if config.pair_maps != "none" else None
        self.edge_from_instances = build_update(3 * width)
        self.edge_update = None
        if config.wiring == "parallel":
            self.edge_update = MLP(2 * width, hidden, hidden, width, config=config, backend=backend)

    def forward(self, state: State, router: MessageRouter, folded: Folded | None) -> State:
        vertex, edge = state.vertex, state.edge
        if self.edge_update is None:
            instance, pair, edge = self._update_instances(state, router, folded)
            vertex, edge = self._update_vertices(vertex, edge, router, residual=edge)
        else:
            vertex, from_vertices = self._update_vertices(vertex, edge, router)
            instance, pair, from_instances = self._update_instances(state, router, folded)
            mask = router.batch.live.edge
            edge = self.edge_update(from_vertices, from_instances, mask=mask, residual=edge)
        return State(vertex, edge, instance, pair)

    def _update_vertices(
        self, vertex: Rows, edge: Rows, router: MessageRouter, residual: Rows | None = None
    ) -> tuple[Rows, Rows]:
        """Returns the new vertices, and `residual` plus their message to the edges."""
        to_edge, masks = router.batch.vertex_to_edge, router.batch.live
        endpoints = Gathered(vertex, to_edge)
        message = self.edge_from_vertices(edge, endpoints, mask=masks.edge, residual=residual)
        incident = Gathered(message.update, to_edge.T)
        return self.vertex_update(vertex, incident, mask=masks.vertex, residual=vertex), message

    def _update_instances(
        self, state: State, router: MessageRouter, folded: Folded | None
    ) -> tuple[Rows, Rows | None, Rows]:
        """Returns instances, pairs and the edge message, which has a residual in "chain" wiring."""
        edge, pair, mask = state.edge, state.pair, router.batch.live.edge
        residual = edge if self.edge_update is None else None
        instance = self.instance_update(state.instance, edge, router, folded)
        delta = instance.update
        if self.pair_update is not None:
            pair, delta = self.pair_update(pair, delta, router)
            instance = state.instance + delta
        instance_messages = router.send_to_edges(delta)
        message = self.edge_from_instances(edge, *instance_messages, mask=mask, residual=residual)
        return instance, pair, message
