"""The Schur layer for other GNNs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from schur_kernels import Backend, InstanceMaps, schur
from schur_kernels.buckets import count_rows
from schur_kernels.ops.checks import check_device
from schur_triton.data.matched import Level, MatchedGraphs, check_batch, check_level
from schur_triton.templates.spectra import get_spectra
from schur_triton.templates.template import Template, as_templates


class SchurConv(nn.Module):
    """The Schur layer of Zhang, Xu and Kondor (NeurIPS 2024), with its message passing.

    Rows are gathered into each instance T, mapped to `Σ_b P_b T W_b + bias` (equation 9), and
    summed back, all in one kernel. `P_b` projects onto an eigenspace of the template's Laplacian. A
    vertex or edge that lies in no instance gets zeros.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        templates: The templates that batches are matched with, in the same order.
        source: The level of the input's rows: "vertex", "edge" or "instance". Edges are the
            undirected ones of `batch.graphs.edges`; `Graphs.column_to_edge` converts.
        target: The level of the output's rows. By default, `source`.
        bias: Learn a bias for each orbit of template vertices, which keeps the layer equivariant.
        deterministic: If false, the scatter uses atomic adds.
        backend: "auto", "triton" or "torch".

    Attributes:
        weight: `[eigenspaces, in_channels, out_channels]`, over all templates.
        bias: `[orbits, out_channels]`, or None.

    Raises:
        TypeError: If `templates` is not a non-empty sequence of `Template`.
        ValueError: If a level is unknown, or a channel count is below 1.

    Shapes:
        `x` is `[source rows, in_channels]`; the output is `[target rows, out_channels]`.
    """

    maps: InstanceMaps | None = None  # None selects the eigenspace projectors.
    in_order = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        templates: Sequence[Template],
        source: Level = "vertex",
        target: Level | None = None,
        bias: bool = True,
        deterministic: bool = True,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self.in_channels, self.out_channels = in_channels, out_channels
        self.templates = as_templates(templates)
        self.source, self.target = source, target or source
        self.deterministic, self.backend = deterministic, backend
        check_level("source", self.source)
        check_level("target", self.target)
        for name, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
            if channels < 1:
                raise ValueError(f"{name} must be at least 1, not {channels}")
        spectra = get_spectra(self.templates)
        self.weight = nn.Parameter(torch.empty(spectra.num_eigenspaces, in_channels, out_channels))
        self.bias = nn.Parameter(torch.empty(spectra.num_orbits, out_channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises each weight at a Linear's scale, since the projectors sum to the identity."""
        bound = self.in_channels**-0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, batch: MatchedGraphs) -> Tensor:
        """Applies the layer.

        Args:
            x: `[source rows, in_channels]`.
            batch: The result of `match`, on the device of `x`.

        Returns:
            `[target rows, out_channels]`.

        Raises:
            TypeError: If `batch` is not a `MatchedGraphs`, or `x` and `weight` differ in dtype.
            ValueError: If `batch` has other templates or another device, or `x` has another shape.
        """
        return self.apply_with(self.weight, self.bias, x, batch)

    def apply_with(
        self, weight: Tensor, bias: Tensor | None, x: Tensor, batch: MatchedGraphs
    ) -> Tensor:
        """Runs `forward` with other parameters, such as the layer's with a later Linear folded in.

        Args:
            weight: `[len(self.weight), in_channels, channels]`.
            bias: `[biases, channels]`, with the rows of the layer's bias, or None.
            x: `[source rows, in_channels]`.
            batch: The result of `match`.

        Returns:
            `[target rows, channels]`.
        """
        check_batch(batch, self.templates)
        to_instance, from_target = batch.to_instance(self.source), batch.to_instance(self.target)
        buckets, maps = batch.buckets, self.maps
        row_count = buckets.num_rows if maps is None else count_rows(maps.in_sizes, buckets.counts)
        row_count = to_instance.num_sources if to_instance else row_count
        if x.shape[1:] != (self.in_channels,):
            raise ValueError(f"x has shape {list(x.shape)}, not [rows, {self.in_channels}]")
        if x.shape[0] != row_count:
            raise ValueError(
                f"x has {x.shape[0]} rows, but batch has {row_count} {self.source} rows "
                f"at order {self.in_order}"
            )
        check_device("batch", buckets.device, x)
        if bias is not None and maps is not None and maps.shared:
            bias = bias.expand(maps.num_orbits, -1)
        return schur(
            x,
            buckets,
            weight,
            bias,
            maps=maps,
            gather=to_instance,
            scatter=from_target.T if from_target else None,
            deterministic=self.deterministic,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, {len(self.templates)} templates, "
            f"{self.source} -> {self.target}"
        )
