"""`SchurConv` with other maps: of higher orders, all equivariant ones, or with shared weights."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from schur_kernels import Backend, Factors, InstanceMaps
from schur_kernels.maps import to_device
from schur_triton.data.matched import Level, MatchedGraphs
from schur_triton.nn.map_bases import Maps, build_instance_maps, compute_eigenvalue_terms
from schur_triton.nn.schur_conv import SchurConv
from schur_triton.templates.template import Template


class TensorConv(SchurConv):
    """Equivariant maps between tensors of any order on each instance: `Σ_b M_b T W_b + bias`.

    A tensor of order k has a row for each k-tuple of an instance's vertices, in row-major order, by
    instance. The layer needs only the batch's buckets, and never synchronises with a GPU.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        templates: The templates that batches are matched with, in the same order.
        maps: "schur" is Theorem 3 of Zhang, Xu and Kondor (NeurIPS 2024), and keeps the order.
            "complete" is every map that commutes with the automorphisms (Theorems 2 and 4).
            "linmaps" are those that commute with all permutations (Appendix E.1), in the order of
            `linmap_names`; all templates share their weights, and one bias.
        in_order: The input's order, from 0 to 3.
        out_order: The output's order. By default, `in_order`.
        source: The level of the input's rows: "instance", or at order 1 also "vertex" or "edge".
        target: The same for the output.
        bias: Learn a bias for each orbit of output rows, or a single one with "linmaps".
        deterministic: If false, the scatter uses atomic adds.
        backend: "auto", "triton" or "torch".

    Raises:
        ValueError: If `maps` is unknown, an order does not suit `maps` or its level, a template's
            maps exceed 512 MB, or as in `SchurConv`.

    Shapes:
        `x` is `[source rows, in_channels]`; the output is `[target rows, out_channels]`.
    """

    maps: InstanceMaps

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        templates: Sequence[Template],
        maps: Maps = "schur",
        in_order: int = 2,
        out_order: int | None = None,
        source: Level = "instance",
        target: Level = "instance",
        bias: bool = True,
        deterministic: bool = True,
        backend: Backend = "auto",
    ) -> None:
        self._gains: list[float] = []
        arguments = in_channels, out_channels, templates, source, target
        super().__init__(*arguments, False, deterministic, backend)
        self.kind, self.in_order = maps, in_order
        self.out_order = in_order if out_order is None else out_order
        self.maps = build_instance_maps(self.templates, maps, in_order, self.out_order)
        levels = ("source", source, in_order), ("target", target, self.out_order)
        for name, level, order in levels:
            if level != "instance" and order != 1:
                raise ValueError(f"{name} must be 'instance' at order {order}, not {level!r}")
        gains = [_compute_gain(factors) for factors in self.maps.factors]
        if self.maps.shared:
            self._gains = [sum(gains) / len(gains)] * self.maps.num_weights
        else:
            self._gains = np.repeat(gains, self.maps.map_counts).tolist()
        bias_count = 1 if self.maps.shared else self.maps.num_orbits
        _set_parameters(self, self.maps.num_weights, bias_count, bias)
        self.maps.tensors(self.weight.device)

    def reset_parameters(self) -> None:
        """Initialises the weights so that the output has the variance of a Linear's."""
        super().reset_parameters()
        if self._gains:
            with torch.no_grad():
                self.weight.mul_(self.weight.new_tensor(self._gains).rsqrt().view(-1, 1, 1))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The maps are not buffers, which `.half()` would round. They move with the weight, so that
        # neither a compiled graph nor a CUDA graph has to copy them.
        super()._apply(fn, recurse)
        self.maps.tensors(self.weight.device)
        return self

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.kind}, order {self.in_order} -> {self.out_order}"


class CompleteConv(TensorConv):
    """`SchurConv` with every map that commutes with the automorphisms (Theorems 2 and 4).

    A template has `num_equivariant_maps` weights, one for each orbit of pairs of its vertices. If
    it has as many eigenspaces, as a ring does, their projectors are used, at the cost of
    `SchurConv`.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        templates: The templates that batches are matched with, in the same order.
        source: The level of the input's rows: "vertex", "edge" or "instance".
        target: The level of the output's rows. By default, `source`.
        bias: Learn a bias for each orbit of template vertices.
        deterministic: If false, the scatter uses atomic adds.
        backend: "auto", "triton" or "torch".

    Attributes:
        linmap_coefficients: `[2, maps, 1, 1]`. With the weight `c[0] * A + c[1] * B`, the layer is
            `linmaps(T) @ cat([A, B])`.

    Raises:
        ValueError: If a template's maps exceed 512 MB, or as in `SchurConv`.

    Shapes:
        `x` is `[source rows, in_channels]`; the output is `[target rows, out_channels]`.
    """

    linmap_coefficients: Tensor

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
        options = source, target or source, bias, deterministic, backend
        super().__init__(in_channels, out_channels, templates, "complete", 1, 1, *options)
        coefficients = []
        for factors in self.maps.factors:
            # The maps are orthogonal, so a coefficient is an inner product.
            maps = factors.matrices()
            products = torch.stack([maps.sum((1, 2)), maps.diagonal(0, 1, 2).sum(1)])
            coefficients.append(products / maps.square().sum((1, 2)))
        _set_linmap_coefficients(self, torch.cat(coefficients, 1).round())


class EigenvalueConv(SchurConv):
    """`SchurConv` whose weight for an eigenspace is a learned polynomial in its eigenvalue.

    All templates share the `degree + 2` weights and one bias, so a rare template learns from the
    others, and a `state_dict` loads into a layer on other templates. The last weight takes the
    instance's sum, or with labels in the Laplacian, m times its part in the lowest eigenspace.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        templates: The templates that batches are matched with, in the same order.
        source: The level of the input's rows: "vertex", "edge" or "instance".
        target: The level of the output's rows. By default, `source`.
        bias: Learn one bias for all rows.
        deterministic: If false, the scatter uses atomic adds.
        backend: "auto", "triton" or "torch".
        degree: The polynomial's degree, in the Chebyshev basis on `[0, max_eigenvalue]`.
        max_eigenvalue: By default the templates' largest, but at least 4, which covers all rings.

    Attributes:
        linmap_coefficients: As for `CompleteConv`, or None with labels in a Laplacian.

    Raises:
        ValueError: If `degree` is negative, `max_eigenvalue` is not positive, or as in `SchurConv`.

    Shapes:
        `x` is `[source rows, in_channels]`; the output is `[target rows, out_channels]`.
    """

    linmap_coefficients: Tensor | None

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
        degree: int = 3,
        max_eigenvalue: float | None = None,
    ) -> None:
        self._gain = 1.0
        arguments = in_channels, out_channels, templates, source, target
        super().__init__(*arguments, False, deterministic, backend)
        if max_eigenvalue is None:
            max_eigenvalue = max(4.0, *(round(t.eigenvalues[0], 9) for t in self.templates))
        if degree < 0:
            raise ValueError(f"degree must not be negative, not {degree}")
        if not max_eigenvalue > 0:
            raise ValueError(f"max_eigenvalue must be positive, not {max_eigenvalue}")
        self.degree, self.max_eigenvalue = degree, max_eigenvalue
        with torch.device("cpu"):
            self._host_terms = compute_eigenvalue_terms(self.templates, degree, max_eigenvalue)
        self._terms = to_device(self._host_terms, self.weight.device)
        self._gain = float(self._host_terms.square().sum(1).mean())
        self._num_orbits = sum(template.num_orbits for template in self.templates)
        _set_parameters(self, degree + 2, 1, bias)
        has_sum = all(template.constant_is_eigenspace for template in self.templates)
        _set_linmap_coefficients(self, torch.eye(degree + 2)[[-1, 0]] if has_sum else None)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        with torch.no_grad():
            self.weight.mul_(self._gain**-0.5)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # As a buffer, the terms would be rounded by `.half()`.
        super()._apply(fn, recurse)
        self._terms = to_device(self._host_terms, self.weight.device)
        return self

    def apply_with(
        self, weight: Tensor, bias: Tensor | None, x: Tensor, batch: MatchedGraphs
    ) -> Tensor:
        """Returns `forward` of `x` and `batch`, computed with `weight` and `bias`."""
        if weight.dim() != 3 or len(weight) != self.degree + 2:
            raise ValueError(
                f"weight has shape {list(weight.shape)}, not [{self.degree + 2}, in, out]"
            )
        bias = None if bias is None else bias.expand(self._num_orbits, -1)
        return super().apply_with(self.expand_weight(weight), bias, x, batch)

    def expand_weight(self, weight: Tensor) -> Tensor:
        """Maps `weight` from `[..., degree + 2, in, out]` to `[..., eigenspaces, in, out]`."""
        return (self._terms.to(weight) @ weight.flatten(-2)).unflatten(-1, weight.shape[-2:])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, degree {self.degree}"


def live_rows(batch: MatchedGraphs, order: int) -> Tensor | None:
    """Returns the padding mask of the instance rows of any order, with no synchronisation.

    Args:
        batch: A padded or unpadded batch.
        order: Each instance has a row for each tuple of this many of its vertices.

    Returns:
        `[rows]`, true for rows that are not padding, or None if `batch` is unpadded.
    """
    mask, buckets = batch.live.instance, batch.buckets
    if mask is None:
        return None
    shapes = list(zip(buckets.counts, buckets.spectra.sizes, strict=True))
    parts = zip(mask.split([count * size for count, size in shapes]), shapes, strict=True)
    return torch.cat([p.view(n, m)[:, :1].expand(n, m**order).flatten() for p, (n, m) in parts])


def _compute_gain(factors: Factors) -> float:
    """The maps' mean squared row norm, summed over the maps. For projectors it is 1."""
    squares = (((left.T @ left) * (right.T @ right)).sum() for left, right in factors.blocks())
    return sum(map(float, squares)) / len(factors.left)


def _set_parameters(conv: SchurConv, weight_count: int, bias_count: int, bias: bool) -> None:
    conv.weight = nn.Parameter(torch.empty(weight_count, conv.in_channels, conv.out_channels))
    conv.bias = nn.Parameter(torch.empty(bias_count, conv.out_channels)) if bias else None
    conv.reset_parameters()


def _set_linmap_coefficients(conv: SchurConv, coefficients: Tensor | None) -> None:
    if coefficients is not None:
        coefficients = coefficients.to(conv.weight.device, torch.long).view(2, -1, 1, 1)
    conv.register_buffer("linmap_coefficients", coefficients, persistent=False)
