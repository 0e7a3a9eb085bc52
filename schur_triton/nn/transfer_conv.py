"""P-tensor message passing between a batch's vertices, edges and instances."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from schur_kernels import Backend, Domains, TransferPlan, transfer, transfer_names
from schur_kernels.indexing.transfer_plan import Aggr, check_aggr
from schur_triton.data.matched import Level, MatchedGraphs, check_batch, check_level

_plans: WeakKeyDictionary[MatchedGraphs, dict[tuple[object, ...], TransferPlan]]
_plans = WeakKeyDictionary()


class TransferConv(nn.Module):
    """All equivariant messages between overlapping subgraphs, each with a weight.

    A target gets `Σ_S Σ_n M_n x[S] W_n + bias`, over the sources S that it overlaps, itself
    included, and the maps of `transfer_names` (Zhang, Xu and Kondor, NeurIPS 2024, Appendix E.2).

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        source: The subgraphs that send: "vertex", "edge" or "instance".
        target: The subgraphs that receive. By default, `source`.
        source_order: The input has a row for each tuple of this many of a source's vertices.
        target_order: The same for the output. By default, `source_order`.
        min_overlap: The minimum number of vertices that a source and a target must share.
        aggr: "sum" or "mean", which averages within each map's sum and over each target's sources.
        bias: Learn one bias for all rows.
        backend: "auto", "triton" or "torch".

    Raises:
        ValueError: If a level or `aggr` is unknown, an order is outside 0 to 3, or a channel count
            or `min_overlap` is below 1.

    Shapes:
        `x` is `[source rows, in_channels]`; the output is `[target rows, out_channels]`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        source: Level = "instance",
        target: Level | None = None,
        source_order: int = 1,
        target_order: int | None = None,
        min_overlap: int = 1,
        aggr: Aggr = "sum",
        bias: bool = True,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.source, self.target = source, target or source
        self.source_order = source_order
        self.target_order = source_order if target_order is None else target_order
        self.min_overlap, self.aggr, self.backend = min_overlap, aggr, backend
        check_aggr(aggr)
        for name in ("source", "target"):
            check_level(name, getattr(self, name))
        for name in ("in_channels", "out_channels", "min_overlap"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}")
        map_count = len(transfer_names(source_order, self.target_order))
        self.weight = nn.Parameter(torch.empty(map_count, in_channels, out_channels))
        self.bias = nn.Parameter(torch.empty(out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises the weights as those of a Linear on the maps' concatenated outputs."""
        bound = (len(self.weight) * self.in_channels) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, batch: MatchedGraphs | TransferPlan) -> Tensor:
        """Applies the layer.

        Args:
            x: `[source rows, in_channels]`.
            batch: An unpadded batch. Under `torch.compile`, pass `self.plan(batch)` instead,
                computed outside the compiled region.

        Returns:
            `[target rows, out_channels]`.

        Raises:
            TypeError: If `batch` is neither a `MatchedGraphs` nor a `TransferPlan`.
            ValueError: If `x` has another shape, or `batch` is padded.
        """
        if x.shape[1:] != (self.in_channels,):
            raise ValueError(f"x has shape {list(x.shape)}, not [rows, {self.in_channels}]")
        plan = batch if isinstance(batch, TransferPlan) else self.plan(batch)
        return transfer(x, plan, self.weight, self.bias, backend=self.backend)

    # Its sizes depend on the data. `torch.compiler.disable` would import Triton with this module.
    @torch._disable_dynamo
    def plan(self, batch: MatchedGraphs) -> TransferPlan:
        """Returns the overlaps in `batch`, cached for all layers that have these settings.

        Raises:
            TypeError: If `batch` is not a `MatchedGraphs`.
            ValueError: If `batch` is padded.
        """
        check_batch(batch)
        settings = self.source_order, self.target_order, self.min_overlap, self.aggr
        cached, key = _plans.setdefault(batch, {}), (self.source, self.target, *settings)
        if key not in cached:
            # A cached plan outlives the caller's inference mode.
            with torch.inference_mode(False):
                source, target = domains(batch, self.source), domains(batch, self.target)
                cached[key] = TransferPlan.between(source, target, *settings, weighted=True)
        return cached[key]

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, {self.source} order {self.source_order} -> "
            f"{self.target} order {self.target_order}, overlap {self.min_overlap}, {self.aggr}"
        )


def domains(batch: MatchedGraphs, level: Level) -> Domains:
    """Returns the vertex sets of the batch's vertices, edges or instances, in row order.

    Args:
        batch: An unpadded batch.
        level: "vertex", "edge" or "instance".

    Raises:
        ValueError: If `level` is unknown, or `batch` is padded.
    """
    check_level("level", level)
    batch.check_unpadded()
    graphs, buckets = batch.graphs, batch.buckets
    if level == "edge":
        return Domains.from_buckets([graphs.edges])
    if level == "vertex":
        vertices = torch.arange(graphs.num_vertices, device=buckets.device)
        return Domains.from_buckets([vertices[:, None]])
    vertices, ptr = batch.vertex_to_instance.sources.rows, buckets.row_to_whole.sources.ptr
    return Domains(vertices.long(), ptr.long())
