"""The update of the instances' state from the messages of their edges."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from schur_kernels import Backend, Rows
from schur_kernels.ops.stage import Input
from schur_triton.data.matched import Level
from schur_triton.models.config import ModelConfig
from schur_triton.models.dense import MLP, build_combiner
from schur_triton.models.message_passing import OVERLAP_LEVELS, MessageRouter
from schur_triton.nn.map_convs import CompleteConv, EigenvalueConv
from schur_triton.nn.schur_conv import SchurConv

# A fold with fewer multiplications than this costs less than the calls that it saves.
_LOW_FOLD_COST = 1 << 22


class Folded(NamedTuple):
    """The first Linear's weight for the unfolded inputs, and one Schur map for all the others."""

    mlp_weight: Tensor
    weight: Tensor
    bias: Tensor | None = None


class InstanceUpdate(nn.Module):
    """`c + MLP(c | r | schur(u) | linmaps(u))`, with c the state and u the edges' messages.

    r is the message from other instances, if any. `config.schur_at` may give the Schur map another
    input than u. The map and the Linear after it compose to one Schur map, which on u also absorbs
    the linmaps, so u is never materialised. With `config.folded` its weights are the parameters;
    otherwise `fold_weights` computes them, unless the batch is too small to benefit.

    Attributes:
        unfolded_linmaps: The number of u's linmaps, the sum first, that remain inputs of the MLP.
        sum_coefficients: The coefficient of the sum linmap's weight in each of the layer's weights.
        identity_coefficients: The same for the identity linmap. None means all ones.
    """

    sum_coefficients: Tensor
    identity_coefficients: Tensor | None

    def __init__(self, config: ModelConfig, backend: Backend) -> None:
        super().__init__()
        self.config, self.backend = config, backend
        self.unfolded_linmaps = _count_unfolded_linmaps(config)
        width, hidden, schur_at = config.width, config.hidden, config.schur_at
        self.schur, inputs = None, config.instance_inputs + 2 * width
        if config.layer != "linmaps":
            channels = 2 * width if schur_at in ("linmaps", "both") else width
            outputs = hidden if config.folded else config.schur_channels * width
            source = OVERLAP_LEVELS[config.overlap] if schur_at == "messages" else "instance"
            self.schur = build_schur_map(config, channels, outputs, source, backend)
            inputs += (self.unfolded_linmaps - 2) * width if config.folded else outputs
            for name, scale in zip(("sum", "identity"), _get_coefficients(self.schur), strict=True):
                if scale is not None:
                    scale = scale.to(torch.get_default_dtype()).view(-1, 1, 1)
                self.register_buffer(f"{name}_coefficients", scale, persistent=False)
        # Folded weights leave no separate one for u, to which the state's could be tied.
        combine = None if config.folded else build_combiner(config.update, width)
        middle = [hidden] if config.wiring == "chain" else [hidden, hidden]
        self.mlp = MLP(inputs, *middle, width, config=config, combine=combine, backend=backend)

    def get_weights(self) -> Folded:
        """Returns the weights as they are trained, which are folded only with `config.folded`."""
        assert self.schur is not None
        return Folded(self.mlp.get_first_weight(), self.schur.weight, self.schur.bias)

    def forward(
        self, instance: Rows, edge: Rows, router: MessageRouter, folded: Folded | None
    ) -> Rows:
        batch, messages = router.batch, router.send_from_edges(edge)
        options: dict[str, Any] = {"mask": batch.live.instance, "residual": instance}
        parts: list[Input] = [instance, *router.send_between_instances(instance)]
        if self.schur is None:
            return self.mlp(*parts, messages.gather_sums(batch), messages.gather_rows(), **options)
        schur_at = self.config.schur_at
        unfolded: list[Input]
        if schur_at == "messages" and folded is not None:
            unfolded = [messages.gather_sums(batch)] if self.unfolded_linmaps else []
        else:
            unfolded = [x := messages.compute_linmaps(batch, self.backend)]
        if schur_at == "messages":
            x = messages.source.tensor()
        elif schur_at == "state":
            x = instance.tensor()
        elif schur_at == "both":
            x = torch.cat([instance.tensor(), x[:, self.config.width :]], 1)
        if folded is None:
            return self.mlp(*parts, self.schur(x, batch), *unfolded, **options)
        # `fold_weights` has expanded an eigenvalue layer's weights to one for each eigenspace.
        conv_class = SchurConv if isinstance(self.schur, EigenvalueConv) else type(self.schur)
        mapped = conv_class.apply_with(self.schur, folded.weight, folded.bias, x, batch)
        return self.mlp(*parts, *unfolded, first_weight=folded.mlp_weight, add=mapped, **options)


def build_schur_map(
    config: ModelConfig, in_channels: int, out_channels: int, source: Level, backend: Backend
) -> SchurConv:
    """Returns the Schur map that `config.layer` names, for a BatchNorm to follow."""
    conv = {"schur": SchurConv, "complete": CompleteConv, "eigenvalue": EigenvalueConv}
    # The BatchNorm would cancel the eigenvalue layer's one bias.
    bias = config.layer != "eigenvalue"
    arguments = in_channels, out_channels, config.templates
    return conv[config.layer](*arguments, source, "instance", bias, backend=backend)


def fold_weights(
    updates: Sequence[nn.Module], rows: int, expand: bool = False
) -> Sequence[Folded | None]:
    """Returns each update's folded weights, in one set of launches for all of them.

    Folding at each step keeps the function and its gradients. `rows` counts the instance rows.
    With `expand`, an eigenvalue layer's weights become one for each eigenspace, as `forward` takes.
    """
    first = updates[0]
    if not isinstance(first, InstanceUpdate) or first.schur is None:
        return [None] * len(updates)
    if not first.config.folded and not _should_fold(first.config, first.schur.weight.shape, rows):
        return [None] * len(updates)
    stored = [update.get_weights() for update in cast(Sequence[InstanceUpdate], updates)]
    if first.config.folded and not isinstance(first.schur, EigenvalueConv):
        return stored
    mlp_weight, weight, bias = zip(*stored, strict=True)
    weights = torch.stack(weight)
    if not first.config.folded:
        biases = [] if bias[0] is None else [torch.stack(bias)]
        stacks = _fold_stacks(first, torch.stack(mlp_weight), weights, *biases)
        mlp_weight, weights = stacks[0].unbind(), stacks[1]
        bias = stacks[2].unbind() if biases else bias
    if expand and isinstance(first.schur, EigenvalueConv):
        weights = first.schur.expand_weight(weights)
    return [Folded(*fields) for fields in zip(mlp_weight, weights.unbind(), bias, strict=True)]


def _should_fold(config: ModelConfig, weight: torch.Size, rows: int) -> bool:
    """Returns whether folding costs fewer multiplications than it saves, a Linear's per row."""
    cost = weight.numel() * config.hidden
    return cost <= _LOW_FOLD_COST or cost <= rows * (weight[2] + 2 * config.width) * config.hidden


def _fold_stacks(
    update: InstanceUpdate, linear: Tensor, weight: Tensor, *bias: Tensor
) -> list[Tensor]:
    """Returns the fields of `Folded` for all updates; the bias only if there is one."""
    width, (maps, inputs, outputs) = update.config.width, weight.shape[1:]
    columns = [update.config.instance_inputs, outputs, width, width]
    mlp_weight, w_schur, w_sum, w_identity = linear.split(columns, 2)
    weight = (weight.flatten(1, 2) @ w_schur.mT).unflatten(1, (maps, inputs))
    if update.unfolded_linmaps < 2:
        identity, scale = w_identity.mT[:, None], update.identity_coefficients
        weight = weight + identity if scale is None else torch.addcmul(weight, scale, identity)
    if update.unfolded_linmaps:
        mlp_weight = torch.cat([mlp_weight, w_sum, w_identity][: 1 + update.unfolded_linmaps], 2)
    else:
        weight = torch.addcmul(weight, update.sum_coefficients, w_sum.mT[:, None])
    return [mlp_weight, weight, *(b @ w_schur.mT for b in bias)]


def _count_unfolded_linmaps(config: ModelConfig) -> int:
    if config.layer == "linmaps" or config.schur_at != "messages":
        return 2
    # With labels in a Laplacian, no projector gives an instance's sum.
    has_sum = config.layer == "complete" or all(t.constant_is_eigenspace for t in config.templates)
    return 0 if has_sum else 1


def _get_coefficients(conv: SchurConv) -> tuple[Tensor | None, Tensor | None]:
    if not isinstance(conv, CompleteConv | EigenvalueConv):
        # An instance's sum is m times its projection onto the constant eigenspace, the last.
        sizes = [[0] * (t.num_eigenspaces - 1) + [t.num_vertices] for t in conv.templates]
        return torch.tensor([size for row in sizes for size in row]), None
    if conv.linmap_coefficients is None:
        # The polynomial's constant term is the identity.
        return None, torch.eye(len(conv.weight))[0]
    return conv.linmap_coefficients[0], conv.linmap_coefficients[1]
