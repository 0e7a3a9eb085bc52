"""The layout, constants and options of one Schur op call, as both backends take them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from schur_kernels.buckets import count_rows
from schur_kernels.indexing.row_map import RowMap
from schur_kernels.maps import CHUNK_ROWS, MapShape, MapTensors

# How a kernel applies `MapTensors.operators`.
FORWARD, TRANSPOSED, IDENTITY = range(3)


class BucketLayout(NamedTuple):
    """A bucket's offsets in the rows, and its template's offsets in the `MapTensors`."""

    template: int
    instances: int
    shape: MapShape
    in_row: int
    out_row: int
    left: int
    right: int
    first_map: int
    terms: slice
    template_rows: slice  # the template's output rows


@dataclass(eq=False)
class SchurProblem:
    table: Tensor
    constants: MapTensors
    gather: RowMap | None
    scatter: RowMap | None
    sizes: Sequence[int]  # each template's vertices
    flat_shapes: Sequence[int]  # each template's `MapShape`
    ranks: Sequence[int]
    orbit_counts: Sequence[int]
    counts: Sequence[int]
    deterministic: bool
    direction: int = FORWARD
    # If this is a list, the forward pass appends operands that the backward pass would recompute.
    saved_operands: list[Tensor] | None = None
    converted_operators: dict[Any, Tensor] | None = None  # Those of `InstanceMaps`, if untraced.
    bias_dtype: torch.dtype | None = None  # If an untraced call has a bias.
    packed: Any = None  # The kernels' `PackedWeight`, once there is one.
    _factors: dict[torch.dtype, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)

    @classmethod
    def from_op_arguments(
        cls, layout: list[Tensor], gather: list[Tensor], scatter: list[Tensor], *fields: Any
    ) -> Self:
        """The inverse of `as_op_arguments`. `fields` are those from `sizes` to `deterministic`."""
        inward, outward = (RowMap.from_tensors(t) if t else None for t in (gather, scatter))
        return cls(layout[0], MapTensors(*layout[1:]), inward, outward, *fields)

    def as_op_arguments(self) -> tuple[Any, ...]:
        """Flattens the problem to tensors and numbers. An absent row map is an empty list."""
        row_maps = [row_map.tensors() if row_map else [] for row_map in (self.gather, self.scatter)]
        sizes = self.sizes, self.flat_shapes, self.ranks, self.orbit_counts, self.counts
        return [self.table, *self.constants], *row_maps, *map(list, sizes), self.deterministic

    def get_shape_field(self, name: str) -> Sequence[int]:
        """Returns one field of each template's `MapShape`."""
        return self.flat_shapes[MapShape._fields.index(name) :: len(MapShape._fields)]

    def count_rows(self, name: str) -> int:
        return count_rows(self.get_shape_field(name), self.counts)

    @property
    def num_outputs(self) -> int:
        return self.scatter.num_targets if self.scatter else self.count_rows("outputs")

    @property
    def num_orbits(self) -> int:
        return self.constants.orbit_ptr.shape[0] - 1

    @property
    def fits_chunks(self) -> bool:
        """Whether the maps are of order 1, and each instance fits in a chunk."""
        sizes = zip(self.sizes, self.counts, strict=True)
        return self.sizes == self.get_shape_field("inputs") == self.get_shape_field(
            "outputs"
        ) and all(size <= CHUNK_ROWS or not count for size, count in sizes)

    def cast_factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Returns the left and the right factors, cast once for all buckets and both passes."""
        if dtype not in self._factors:
            self._factors[dtype] = self.constants.lefts.to(dtype), self.constants.rights.to(dtype)
        return self._factors[dtype]

    def adjoint(self) -> Self:
        """Returns the problem for the input's gradient, with row maps and operators transposed."""
        return replace(
            self,
            gather=self.scatter.T if self.scatter else None,
            scatter=self.gather.T if self.gather else None,
            direction=TRANSPOSED if self.direction == FORWARD else self.direction,
        )

    @cached_property
    def nonempty_buckets(self) -> list[BucketLayout]:
        buckets = []
        in_row = out_row = left = right = first_map = term = row = 0
        width = len(MapShape._fields)
        for template, count in enumerate(self.counts):
            shape = self.flat_shapes[template * width : (template + 1) * width]
            inputs, outputs, rank, maps, is_dense = shape
            terms = inputs * outputs if is_dense else rank
            if count:
                starts = in_row, out_row, left, right, first_map
                spans = slice(term, term + terms), slice(row, row + outputs)
                buckets.append(BucketLayout(template, count, MapShape(*shape), *starts, *spans))
            in_row, out_row = in_row + count * inputs, out_row + count * outputs
            left, right = left + outputs * rank, right + inputs * rank
            first_map, term, row = first_map + maps, term + terms, row + outputs
        return buckets
