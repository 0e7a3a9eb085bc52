"""The weighted linear maps on an instance's rows that the Schur op applies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from schur_kernels.indexing.ragged import compute_offsets
from schur_kernels.indexing.row_map import RowLists

# A kernel works on chunks of this many rows, filled with complete instances of one template.
# So it is also the largest template that is mapped in one launch.
CHUNK_ROWS = 64
# In torch, one dense matmul is faster than three batched ones up to this ratio of FLOPs.
_MAX_DENSE_FLOP_RATIO = 4


class MapShape(NamedTuple):
    """The sizes of one template's `Factors`."""

    inputs: int
    outputs: int
    rank: int
    maps: int
    is_dense: int


@dataclass(frozen=True, eq=False)
class Factors:
    """One template's maps, factored: map b is `left_b @ right_b.T`.

    Attributes:
        left: `[output rows, sum(ranks)]`, the `left_b` concatenated.
        right: `[input rows, sum(ranks)]`, the `right_b` concatenated.
        ranks: the number of columns of each map's factors.
        orbits: the orbit index of each output row, from 0. Each orbit has one bias vector.
        entries: `[output rows, input rows]`, set by `from_entries`.

    Raises:
        ValueError: if the shapes disagree, an orbit is negative or a rank is not positive.
    """

    left: Tensor
    right: Tensor
    ranks: tuple[int, ...]
    orbits: tuple[int, ...]
    entries: Tensor | None = None

    def __post_init__(self) -> None:
        columns = sum(self.ranks)
        if self.left.shape != (len(self.orbits), columns) or self.right.shape[1:] != (columns,):
            raise ValueError(
                f"left {list(self.left.shape)} and right {list(self.right.shape)} disagree with "
                f"{len(self.orbits)} orbits and ranks that sum to {columns}"
            )
        if min(self.orbits, default=-1) < 0 or min(self.ranks, default=0) < 1:
            raise ValueError("orbits must not be negative, and ranks must be positive")

    @classmethod
    def from_blocks(cls, blocks: Sequence[tuple[Tensor, Tensor]], orbits: Sequence[int]) -> Self:
        """Builds the maps from their factors.

        Args:
            blocks: each map's `left`, `[output rows, rank]`, and `right`, `[input rows, rank]`.
            orbits: the orbit index of each output row.

        Returns:
            The `Factors`, in float64.
        """
        left, right = (torch.cat(side, 1).double() for side in zip(*blocks, strict=True))
        return cls(left, right, tuple(block[0].shape[1] for block in blocks), tuple(orbits))

    @classmethod
    def from_matrices(cls, matrices: Iterable[Tensor], orbits: Sequence[int]) -> Self:
        """Factors each matrix exactly, by its distinct nonzero rows.

        Args:
            matrices: `[output rows, input rows]` each.
            orbits: the orbit index of each output row.

        Returns:
            The `Factors`, in float64.

        Raises:
            ValueError: if a matrix is zero, or `orbits` has the wrong length.
        """
        blocks = []
        for matrix in matrices:
            rows, inverse = matrix.unique(dim=0, return_inverse=True)
            nonzero = rows.any(1).nonzero()[:, 0]
            blocks.append((inverse[:, None] == nonzero, rows[nonzero].T))
        return cls.from_blocks(blocks, orbits)

    @classmethod
    def from_entries(cls, entries: Tensor, orbits: Sequence[int]) -> Self:
        """Builds the 0/1 maps `entries == b`, for b from 0 to `entries.max()`.

        Args:
            entries: integer `[output rows, input rows]`, the weight index of each pair of rows.
            orbits: the orbit index of each output row.

        Returns:
            The `Factors`, in float64.

        Raises:
            ValueError: if an index below the maximum is unused, or `orbits` has the wrong length.
        """
        masks = (entries == index for index in range(int(entries.max()) + 1))
        return replace(cls.from_matrices(masks, orbits), entries=entries)

    @property
    def is_dense(self) -> bool:
        """Whether the torch backend should merge the weights into one matrix."""
        entries = self.entries
        return entries is not None and entries.numel() <= _MAX_DENSE_FLOP_RATIO * sum(self.ranks)

    @property
    def shape(self) -> MapShape:
        """The sizes that the backends need."""
        rank, maps = sum(self.ranks), len(self.ranks)
        return MapShape(len(self.right), len(self.left), int(rank), maps, int(self.is_dense))

    def blocks(self) -> list[tuple[Tensor, Tensor]]:
        """Returns each map's `(left, right)` in float64: the inverse of `from_blocks`."""
        left, right = (side.double().split(list(self.ranks), 1) for side in (self.left, self.right))
        return list(zip(left, right, strict=True))

    def matrices(self) -> Tensor:
        """Returns `[maps, output rows, input rows]` in float64."""
        return torch.stack([left @ right.T for left, right in self.blocks()])

    def build_chunk_operators(self) -> Tensor:
        """Returns `[maps, CHUNK_ROWS, CHUNK_ROWS]`: each map, repeated along the diagonal."""
        chunks, size = torch.zeros(len(self.ranks), CHUNK_ROWS, CHUNK_ROWS), len(self.left)
        if size == len(self.right) <= CHUNK_ROWS:
            matrices = self.matrices()
            for first in range(0, CHUNK_ROWS - size + 1, size):
                chunks[:, first : first + size, first : first + size] = matrices
        return chunks


class MapTensors(NamedTuple):
    """The constants of all templates on one device, concatenated in template order."""

    operators: Tensor  # [maps, CHUNK_ROWS, CHUNK_ROWS]
    lefts: Tensor  # flattened
    rights: Tensor
    # A term is a column of the factors, or an entry if the template is dense. Map and term
    # indices are local to each template here.
    term_maps: Tensor  # the map of each term
    # The `RowLists` of each map's terms.
    map_ptr: Tensor
    map_terms: Tensor
    row_orbits: Tensor  # the orbit of each output row
    orbit_ptr: Tensor  # [orbits + 1], into orbit_rows
    orbit_rows: Tensor
    sizes: Tensor  # [3, templates]: input rows, output rows, columns
    starts: Tensor  # [templates + 1, 3]: the last columns of `Buckets.table`, for these maps
    ranks: Tensor  # [2, maps]: each map's rank and template


class InstanceMaps:
    """The maps of several templates, for `schur(..., maps=)`. Build it once for all batches.

    Maps and orbits are indexed in template order, along the first axis of `weight` and `bias`.

    Args:
        factors: each template's maps.
        shared: whether all templates use the same weights. They then need equally many maps.

    Attributes:
        num_weights: the length of `weight`.
        num_orbits: the length of `bias`.

    Raises:
        ValueError: if `factors` is empty, or `shared` is true and the map counts differ.
    """

    def __init__(self, factors: Sequence[Factors], shared: bool = False) -> None:
        if not factors:
            raise ValueError("factors must hold at least one template")
        self.factors, self.shared = tuple(factors), shared
        self.in_sizes = tuple(len(template.right) for template in factors)
        self.out_sizes = tuple(len(template.left) for template in factors)
        self.map_counts = tuple(len(template.ranks) for template in factors)
        self.orbit_counts = tuple(max(template.orbits) + 1 for template in factors)
        if shared and len(set(self.map_counts)) > 1:
            raise ValueError(f"shared needs as many maps in each template, not {self.map_counts}")
        self.num_weights = self.map_counts[0] if shared else sum(self.map_counts)
        self.num_orbits = sum(self.orbit_counts)
        self.ranks = tuple(rank for template in factors for rank in template.ranks)
        self.flat_shapes = tuple(size for template in factors for size in template.shape)
        self._on_device: dict[torch.device, MapTensors] = {}
        # The kernels' copies of `MapTensors.operators`, by device, type and layout.
        self.converted_operators: dict[Any, Tensor] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Returns `self`: it is immutable, so copies of a layer share it."""
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Rebuilds the cache's keys, since `torch.load`'s `map_location` moves only its tensors."""
        vars(self).update(state, converted_operators={})
        self._on_device = {tensors.lefts.device: tensors for tensors in self._on_device.values()}

    def tensors(self, device: torch.device) -> MapTensors:
        """Returns the constants on `device`. Only the first call for a device copies them."""
        if device not in self._on_device:
            # They outlive the caller's inference mode, and are built on the host in any case.
            with torch.inference_mode(False), torch.device("cpu"):
                self._on_device[device] = MapTensors(
                    *(to_device(t, device) for t in self._concatenate())
                )
        return self._on_device[device]

    def _concatenate(self) -> MapTensors:
        factors = self.factors
        maps = torch.empty(0, CHUNK_ROWS, CHUNK_ROWS, dtype=torch.float32)
        if self.in_sizes == self.out_sizes:
            maps = torch.cat([template.build_chunk_operators() for template in factors]).float()
        terms = [
            template.entries.flatten()
            if template.entries is not None and template.is_dense
            else torch.repeat_interleave(torch.tensor(template.ranks))
            for template in factors
        ]
        term_lists = list(map(_group_indices, terms, self.map_counts))
        offsets = zip(factors, accumulate(self.orbit_counts, initial=0), strict=False)
        row_orbits = torch.tensor([offset + orbit for f, offset in offsets for orbit in f.orbits])
        lengths = self.out_sizes, self.map_counts, self.orbit_counts
        template_ids = torch.repeat_interleave(torch.tensor(self.map_counts))
        return MapTensors(
            maps,
            torch.cat([template.left.flatten() for template in factors]).double(),
            torch.cat([template.right.flatten() for template in factors]).double(),
            torch.cat(terms).int(),
            torch.cat([lists.ptr for lists in term_lists]),
            torch.cat([lists.rows for lists in term_lists]),
            row_orbits.int(),
            *_group_indices(row_orbits, self.num_orbits),
            torch.tensor([self.in_sizes, self.out_sizes, [sum(f.ranks) for f in factors]]).int(),
            torch.stack([compute_offsets(torch.tensor(axis)) for axis in lengths], 1).int(),
            torch.stack([torch.tensor(self.ranks), template_ids]).int(),
        )


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves `tensor` to `device`, casting float64 to float32 on MPS, which lacks float64."""
    needs_cast = device.type == "mps" and tensor.dtype == torch.float64
    return (tensor.float() if needs_cast else tensor).to(device)


def _group_indices(group_ids: Tensor, group_count: int) -> RowLists:
    return RowLists.group(group_ids.long(), torch.arange(len(group_ids)), group_count)
