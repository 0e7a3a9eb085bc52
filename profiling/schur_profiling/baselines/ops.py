"""The ops as one would write them in eager torch: the baseline for timings."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from schur_kernels import Buckets, RowMap, Spectra, Spectrum
from schur_kernels.indexing.ragged import get_segment_ids

# The instances and the template vertices of each bucket.
Shapes = Sequence[tuple[int, int]]


def get_shapes(buckets: Buckets) -> Shapes:
    return tuple(zip(buckets.counts, buckets.spectra.sizes, strict=True))


def add_rows(x: Tensor, target: Tensor, num_targets: int) -> Tensor:
    return x.new_zeros(num_targets, x.shape[1]).index_add_(0, target, x)


class Pairs(NamedTuple):
    """A `RowMap` as index tensors. Calling it gathers."""

    source: Tensor
    target: Tensor
    num_sources: int
    num_targets: int

    @classmethod
    def from_row_map(cls, row_map: RowMap) -> Self:
        ptr, rows = row_map.sources
        target = get_segment_ids(ptr.long(), len(rows))
        return cls(rows.long(), target, row_map.num_sources, row_map.num_targets)

    @property
    def T(self) -> "Pairs":
        return Pairs(self.target, self.source, self.num_targets, self.num_sources)

    def __call__(self, x: Tensor) -> Tensor:
        return add_rows(x.index_select(0, self.source), self.target, self.num_targets)


def linmaps(x: Tensor, shapes: Shapes) -> Tensor:
    parts = [part for part in _split_instances(x, shapes) if len(part)]
    sums = [part.sum(1, keepdim=True).expand_as(part).flatten(0, 1) for part in parts]
    return torch.cat([torch.cat(sums) if sums else x, x], 1)


class Eigenbases(nn.Module):
    """The Schur map in the eigenbasis form, one bucket at a time."""

    def __init__(self, spectra: Spectra) -> None:
        super().__init__()
        self.weights, self.biases = spectra.eigenspace_counts, spectra.orbit_counts
        self.templates = nn.ModuleList(map(_Eigenbasis, spectra.spectra))

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor, shapes: Shapes) -> Tensor:
        parts = _split_instances(x, shapes), weight.split(self.weights), bias.split(self.biases)
        results = [
            template(instances, *parameters)
            for template, instances, *parameters in zip(self.templates, *parts, strict=True)
            if len(instances)
        ]
        return torch.cat(results) if results else x.new_empty(0, weight.shape[2])


class _Eigenbasis(nn.Module):
    def __init__(self, spectrum: Spectrum) -> None:
        super().__init__()
        eigenspace = torch.repeat_interleave(torch.tensor(spectrum.multiplicities))
        self.basis = nn.Buffer(spectrum.basis, persistent=False)
        self.eigenspace = nn.Buffer(eigenspace, persistent=False)
        self.orbit = nn.Buffer(torch.tensor(spectrum.orbits), persistent=False)

    def forward(self, instances: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        spectrum = torch.einsum("ij,nic->jnc", self.basis, instances)
        spectrum = spectrum @ weight.index_select(0, self.eigenspace)
        mapped = torch.einsum("ij,jnc->nic", self.basis, spectrum)
        # The cast keeps autocast's result in 16 bits.
        return (mapped + bias.index_select(0, self.orbit).to(mapped.dtype)).flatten(0, 1)


def _split_instances(x: Tensor, shapes: Shapes) -> list[Tensor]:
    parts = x.split([count * size for count, size in shapes])
    return [part.view(*shape, x.shape[1]) for part, shape in zip(parts, shapes, strict=True)]
