"""States of order 2: a row for each ordered pair of an instance's vertices."""

from torch import nn

from schur_kernels import Backend, Rows
from schur_triton.models.config import ModelConfig
from schur_triton.models.dense import MLP
from schur_triton.models.message_passing import MessageRouter
from schur_triton.nn.map_convs import TensorConv


class PairEmbedding(nn.Module):
    """`MLP(linmaps(c))`, with the linmaps from order 1 to order 2."""

    def __init__(self, config: ModelConfig, backend: Backend) -> None:
        super().__init__()
        self.up = _build_linmaps(config, 1, 2, backend)
        self.mlp = MLP(config.width, config.width, config=config, backend=backend)

    def forward(self, instance: Rows, router: MessageRouter) -> Rows:
        return self.mlp(self.up(instance.tensor(), router.batch), mask=router.pair_mask)


class PairUpdate(nn.Module):
    """An exchange between the pairs' state p and c1, the update of the state of order 1.

    `p1 = MLP(p | maps(p) | linmaps(c1))`. Returns `p + p1` and `c1 + MLP(linmaps(p1))`.
    """

    def __init__(self, config: ModelConfig, backend: Backend) -> None:
        super().__init__()
        assert config.pair_maps != "none"
        width, maps = config.width, config.pair_maps
        self.up = _build_linmaps(config, 1, 2, backend)
        self.down = _build_linmaps(config, 2, 1, backend)
        bias = maps != "linmaps"
        self.across = TensorConv(width, width, config.templates, maps, bias=bias, backend=backend)
        self.pair_mlp = MLP(3 * width, 2 * width, width, config=config, backend=backend)
        self.instance_mlp = MLP(width, width, config=config, backend=backend)

    def forward(self, pair: Rows, delta: Rows, router: MessageRouter) -> tuple[Rows, Rows]:
        batch = router.batch
        parts = self.across(pair.tensor(), batch), self.up(delta.tensor(), batch)
        pair = self.pair_mlp(pair, *parts, mask=router.pair_mask, residual=pair)
        down = self.down(pair.update.tensor(), batch)
        return pair, self.instance_mlp(down, mask=batch.live.instance, residual=delta)


def _build_linmaps(
    config: ModelConfig, in_order: int, out_order: int, backend: Backend
) -> TensorConv:
    """With no bias, since a norm follows."""
    arguments = config.width, config.width, config.templates
    return TensorConv(*arguments, "linmaps", in_order, out_order, bias=False, backend=backend)
