"""The instances' update with Schur layers in place of the MLP (the paper's Table 6)."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from schur_kernels import Backend, Rows, gather, stage
from schur_triton.models.config import ModelConfig
from schur_triton.models.dense import build_combiner, build_norm
from schur_triton.models.instance_update import build_schur_map
from schur_triton.models.message_passing import MessageRouter


class SchurMLP(nn.Module):
    """Two layers of Schur map, norm and ReLU, on the inputs of an `InstanceUpdate` with no map."""

    identity: Tensor

    def __init__(self, config: ModelConfig, backend: Backend) -> None:
        super().__init__()
        width = config.width
        self.backend, self.combine = backend, build_combiner(config.update, width)
        self.clamp = config.norm_clamp
        inputs = config.instance_inputs + (1 if self.combine else 2) * width
        self.convs = nn.ModuleList(
            build_schur_map(config, *pair, "instance", backend)
            for pair in pairwise((inputs, 2 * width, width))
        )
        self.norms = nn.ModuleList(build_norm(config, size) for size in (2 * width, width))
        # A stage always has a Linear.
        self.register_buffer("identity", torch.eye(2 * width), persistent=False)

    def forward(self, instance: Rows, edge: Rows, router: MessageRouter, _folded: None) -> Rows:
        batch, backend = router.batch, self.backend
        instance_messages: list[Any] = router.send_between_instances(instance)
        parts = [gather(*part, backend=backend) for part in instance_messages]
        parts.append(router.send_from_edges(edge).compute_linmaps(batch, backend))
        state = instance.tensor()
        rows = Rows(
            self.combine(state, torch.cat(parts, 1))
            if self.combine
            else torch.cat([state, *parts], 1)
        )
        norms: list[Any] = [*self.norms]
        for conv, norm in zip(self.convs, norms, strict=True):
            mapped = conv(rows.tensor(), batch)
            rows = stage(
                [mapped],
                self.identity[: mapped.shape[1], : mapped.shape[1]],
                norm,
                residual=instance if norm is norms[-1] else None,
                live=batch.live.instance,
                clamp=None if self.training else self.clamp,
                backend=backend,
            )
        return rows
