"""Plans all the P-tensor maps between two lists of domains as a few sums of rows.

Each map is a reduction and a broadcast, and the maps share them: 63 maps from order 2 to order 2
need 12 reductions and 13 broadcasts. A sum over a full domain is computed once per domain, so
the work for a pair of domains depends only on the vertices that they share.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, chain, product
from typing import Literal, NamedTuple, Self, get_args

import torch
from torch import Tensor

from schur_kernels.indexing.index_pairs import IndexPairs, build_row_maps
from schur_kernels.indexing.overlap import Domains, iterate_intersections
from schur_kernels.indexing.patterns import FREE, FULL, SHARED, factor_patterns, select_letters
from schur_kernels.indexing.ragged import compute_offsets, get_segment_ids
from schur_kernels.indexing.row_map import RowMap

Aggr = Literal["sum", "mean"]


class Section(NamedTuple):
    """The reduced tensors of one order: each of `items` has a row for each reduction."""

    items: int
    reductions: int
    broadcasts: int


@dataclass(frozen=True, eq=False)
class TransferPlan:
    """The index structures of `transfer`. Build one with `between` or `within`.

    Building it synchronizes with the device, so reuse it across layers.

    Attributes:
        num_maps: the number of maps, which is the length of `transfer`'s `weight`.
        weighted: whether `transfer` requires a weight.
        inward: the gathers that are applied first.
        divisor: for a mean, `[reduced rows, 1]`, the divisor of their result.
        sections: the layout of the reduced rows, if the weights apply to them. If empty, `outward`
            gives each target a row for each map.
        outward: the gathers that are applied last.
    """

    num_maps: int
    weighted: bool
    inward: tuple[RowMap, ...]
    divisor: Tensor | None
    sections: tuple[Section, ...]
    outward: tuple[RowMap, ...]

    _build_steps = staticmethod(build_row_maps)

    @classmethod
    def between(
        cls,
        source: Domains,
        target: Domains,
        source_order: int,
        target_order: int,
        min_overlap: int = 1,
        aggr: Aggr = "sum",
        weighted: bool = False,
    ) -> Self:
        """Plans the maps of `transfer_names`, from each source to each target that it overlaps.

        Args:
            source: the input's domains.
            target: the output's domains.
            source_order: the order of the input, from 0 to 3.
            target_order: the order of the output, from 0 to 3.
            min_overlap: the minimum number of vertices that two domains must share.
            aggr: "sum", or "mean" to average within each reduction and over each target's sources.
            weighted: whether `transfer` will get a weight. It is then applied to the reduced rows
                if those are fewer.

        Returns:
            The plan, on the domains' device.

        Raises:
            ValueError: if the devices differ, or an order, `min_overlap` or `aggr` is invalid.
        """
        if source.ptr.device != target.ptr.device:
            raise ValueError(f"target is on {target.ptr.device}, but source on {source.ptr.device}")
        empty = source.ptr.new_empty(0, dtype=torch.long)
        parts = [
            (s, t, ptr.diff()) for s, t, ptr in iterate_intersections(source, target, min_overlap)
        ]
        *rows, shared = map(torch.cat, zip((empty, empty, empty), *parts, strict=True))
        sides = list(map(_Side.from_domains, (source, target), rows, (shared, shared)))
        return cls._build(sides, (source_order, target_order), aggr, weighted)

    @classmethod
    def within(
        cls,
        sizes: Tensor,
        source_order: int,
        target_order: int,
        aggr: Aggr = "sum",
        weighted: bool = False,
    ) -> Self:
        """Plans the maps of `linmap_names`, from each domain to itself.

        Args:
            sizes: integer `[domains]`, the number of vertices of each domain.
            source_order: the order of the input, from 0 to 3.
            target_order: the order of the output, from 0 to 3.
            aggr: "sum", or "mean" to average within each reduction.
            weighted: as in `between`.

        Returns:
            The plan, on the device of `sizes`.

        Raises:
            ValueError: if a size is not a positive integer, or an order or `aggr` is invalid.
        """
        if sizes.dim() != 1 or sizes.is_floating_point() or (sizes < 1).any():
            raise ValueError("sizes must be a vector of positive integers")
        sizes = sizes.long()
        domain, position = _enumerate_tuples(sizes, "a")
        side = _Side(sizes, torch.arange(len(sizes)).to(domain), sizes, position["a"])
        return cls._build([side, side], (source_order, target_order), aggr, weighted)

    @classmethod
    def _build(
        cls, sides: list["_Side"], orders: tuple[int, int], aggr: Aggr, weighted: bool
    ) -> Self:
        check_aggr(aggr)
        (source, target), (source_order, target_order), steps = sides, orders, cls._build_steps
        patterns = factor_patterns(source_order, target_order, overlapping=source is not target)
        reductions, broadcasts = zip(*patterns, strict=True)
        sections = tuple(
            Section(int((source.shared**rank).sum()), len(reductions[rank]), len(broadcasts[rank]))
            for rank in range(len(reductions))
        )
        num_maps = sum(s.reductions * s.broadcasts for s in sections)
        slots, reduced = _assign_slots(reductions, sections)
        inward = source.build_pairs(source_order, [(slot, 0) for slot in chain(*slots)], reduced)
        divisor = _compute_divisor(source, target, reductions) if aggr == "mean" else None

        matmul_rows = sum(s.items * s.reductions * s.broadcasts for s in sections)
        if weighted and matmul_rows < num_maps * int((target.sizes**target_order).sum()):
            slots, mapped = _assign_slots(broadcasts, sections)
            uses = [(slot, 0) for slot in chain(*slots)]
            outward = [step.T for step in reversed(target.build_pairs(target_order, uses, mapped))]
            return cls(num_maps, True, steps(inward), divisor, sections, steps(outward))

        maps = [
            slot._replace(pattern=broadcast)
            for group in zip(slots, broadcasts, strict=True)
            for slot, broadcast in product(*group)
        ]
        uses = list(zip(maps, range(num_maps), strict=True))
        outward = [step.T for step in reversed(target.build_pairs(target_order, uses, reduced))]
        if divisor is None:
            return cls(num_maps, weighted, steps(inward + outward), None, (), ())
        return cls(num_maps, weighted, steps(inward), divisor, (), steps(outward))

    def to(self, device: torch.device | str) -> Self:
        """Returns the same plan on `device`."""
        return replace(
            self,
            inward=tuple(step.to(device) for step in self.inward),
            divisor=None if self.divisor is None else self.divisor.to(device),
            outward=tuple(step.to(device) for step in self.outward),
        )


def check_aggr(aggr: Aggr) -> None:
    if aggr not in get_args(Aggr):
        raise ValueError(f"aggr must be one of {get_args(Aggr)}, not {aggr!r}")


class _Slot(NamedTuple):
    """A reduction, which for item n of its section goes to the row `first + n * step`."""

    pattern: str
    first: int
    step: int


def _assign_slots(
    patterns: tuple[list[str], ...], sections: tuple[Section, ...]
) -> tuple[list[list[_Slot]], int]:
    """Returns each section's slots, and the total number of reduced rows."""
    rows = (len(group) * section.items for group, section in zip(patterns, sections, strict=True))
    *offsets, total = accumulate(rows, initial=0)
    return [
        [_Slot(pattern, first + slot, len(group)) for slot, pattern in enumerate(group)]
        for group, first in zip(patterns, offsets, strict=True)
    ], total


class _Side(NamedTuple):
    """The sources' or the targets' side of the pairs of domains."""

    sizes: Tensor  # of each domain
    domain: Tensor  # of each pair
    shared: Tensor  # the number of vertices that each pair shares
    position: Tensor  # of each of those in its domain

    @classmethod
    def from_domains(cls, domains: Domains, rows: Tensor, shared: Tensor) -> "_Side":
        ptr, domain = domains.ptr.long(), domains.get_domain_ids().long()[rows]
        return cls(ptr.diff(), domain[compute_offsets(shared)[:-1]], shared, rows - ptr[domain])

    def build_pairs(
        self, order: int, uses: list[tuple[_Slot, int]], num_reduced: int
    ) -> list[IndexPairs]:
        """Returns the sums over full domains, then those over intersections.

        Each row of the tensor is split into lanes. `uses` pairs each slot with its lane.
        """
        lanes = max(lane for _, lane in uses) + 1
        domain_sums, intersection_sums = [], []
        offsets: dict[tuple[str, int], int] = {}
        total = 0
        for (pattern, first, step), lane in uses:
            free = select_letters(pattern, FREE + SHARED)
            # Reductions that differ only in their operation on the intersection share a prefix.
            prefix = pattern.translate(str.maketrans(free, FREE[: len(free)])), lane
            if prefix not in offsets:
                tuples = _enumerate_tuples(self.sizes, free + select_letters(pattern, FULL))
                rows, sums = (_index_rows(self.sizes, *tuples, axes) for axes in (pattern, free))
                domain_sums.append((rows * lanes + lane, total + sums))
                offsets[prefix] = total
                total += int((self.sizes ** len(free)).sum())
            pair, local = _enumerate_tuples(self.shared, free)
            starts = compute_offsets(self.shared)[pair]
            positions = {letter: self.position[starts + index] for letter, index in local.items()}
            sums = _index_rows(self.sizes, self.domain[pair], positions, free)
            item_axes = "".join(sorted(select_letters(pattern, FREE)))
            items = _index_rows(self.shared, pair, local, item_axes)
            intersection_sums.append((offsets[prefix] + sums, first + items * step))
        num_rows = lanes * int((self.sizes**order).sum())
        first_step = IndexPairs.concatenate(domain_sums, num_rows, total)
        return [first_step, IndexPairs.concatenate(intersection_sums, total, num_reduced)]


def _enumerate_tuples(sizes: Tensor, axes: str) -> tuple[Tensor, dict[str, Tensor]]:
    """Enumerates the index tuples of each segment: the segment ids, and each letter's indices."""
    ptr = compute_offsets(sizes ** len(axes))
    segments = get_segment_ids(ptr, int(ptr[-1]))
    size, rest = sizes[segments], torch.arange(len(segments), device=ptr.device) - ptr[segments]
    positions = {}
    for letter in reversed(axes):
        positions[letter], rest = rest % size, rest // size
    return segments, positions


def _index_rows(sizes: Tensor, segments: Tensor, positions: dict[str, Tensor], axes: str) -> Tensor:
    """Returns the row index of each tuple in a tensor with these `axes`."""
    size, within = sizes[segments], torch.zeros_like(segments)
    for letter in axes:
        within = within * size + positions[letter]
    return compute_offsets(sizes ** len(axes))[segments] + within


def _compute_divisor(source: _Side, target: _Side, reductions: tuple[list[str], ...]) -> Tensor:
    in_degrees = target.domain.bincount(minlength=len(target.sizes))[target.domain]
    full, shared = source.sizes[source.domain], source.shared
    sections = []
    for rank, patterns in enumerate(reductions):
        powers = ([len(select_letters(p, letters)) for letters in (SHARED, FULL)] for p in patterns)
        terms = [in_degrees * shared**i * full**j for i, j in powers]
        sections.append(torch.stack(terms, 1).repeat_interleave(shared**rank, 0).flatten())
    return torch.cat(sections)[:, None].float()
