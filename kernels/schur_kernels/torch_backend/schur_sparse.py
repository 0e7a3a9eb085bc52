"""The Schur map on a CPU, with the factors of all buckets as one sparse matrix on each side.

A batch of molecules has several small buckets, whose calls cost more than their arithmetic. Here
`Z = RᵀT` and `Y = L Z'` are one call each, and only the matmul by the weights is one a bucket.
Z has a row for each (bucket, column of the factors, instance), in that order.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from schur_kernels.indexing.row_map import RowLists
from schur_kernels.schur_problem import BucketLayout, SchurProblem
from schur_kernels.torch_backend.gather import gather

# With more entries in a sparse matrix, the dense matmuls of each bucket are faster.
_MAX_ENTRIES = 1 << 16
# The weights are copied for each column, and the copy should stay in the cache.
_MAX_WEIGHT_ELEMENTS = 1 << 18


class _SparseMatrix(NamedTuple):
    columns: Tensor
    row_starts: Tensor
    values: Tensor

    def multiply(self, x: Tensor) -> Tensor:
        # For an input that requires a gradient, embedding_bag would prepare its backward pass.
        rows = (x.detach() if x.requires_grad else x).contiguous()
        return torch.embedding_bag(rows, *self[:2], per_sample_weights=self.values)[0]


class _Factor:
    """The left or the right factors of all instances.

    Args:
        blocks: each bucket, with its first row, its rows per instance and its offset in `values`.
    """

    def __init__(self, values: Tensor, blocks: Sequence[tuple[BucketLayout, int, int, int]]):
        self._values, self._blocks = values, blocks

    @cached_property
    def reduction(self) -> _SparseMatrix:
        """From the instances' rows to those of Z."""
        return self._build_matrix(is_expansion=False)

    @cached_property
    def expansion(self) -> _SparseMatrix:
        return self._build_matrix(is_expansion=True)

    def _build_matrix(self, is_expansion: bool) -> _SparseMatrix:
        row_count = sum(b.instances * max(size, b.shape.rank) for b, _, size, _ in self._blocks)
        indices = torch.arange(row_count, dtype=torch.int32, device="cpu")
        chunks, z_row, start = [], 0, 0
        for bucket, first_row, size, offset in self._blocks:
            count, rank = bucket.instances, bucket.shape.rank
            offset += int(self._values.storage_offset())
            if is_expansion:
                shape = count, size, rank
                columns = indices.as_strided(shape, (1, 0, count), z_row)
                values = self._values.as_strided(shape, (0, rank, 1), offset)
            else:
                shape = rank, count, size
                columns = indices.as_strided(shape, (0, size, 1), first_row)
                values = self._values.as_strided(shape, (1, 0, rank), offset)
            end = start + count * size * rank
            row_starts = torch.arange(start, end, shape[2], dtype=torch.int32, device="cpu")
            chunks.append((columns.flatten(), row_starts, values.flatten()))
            z_row, start = z_row + count * rank, end
        return _SparseMatrix(*map(torch.cat, zip(*chunks, strict=True)))


class Plan:
    """The index tensors for one batch and one set of maps. All layers and both passes share it."""

    def __init__(self, problem: SchurProblem, dtype: torch.dtype, weight_count: int) -> None:
        self._constants = constants = problem.constants
        self._buckets = buckets = problem.nonempty_buckets
        lefts, rights = problem.cast_factors(dtype)
        left_blocks = [(b, b.out_row, b.shape.outputs, b.left) for b in buckets]
        right_blocks = [(b, b.in_row, b.shape.inputs, b.right) for b in buckets]
        self.left = _Factor(lefts, left_blocks)
        is_symmetric = left_blocks == right_blocks and torch.equal(lefts, rights)
        self.right = self.left if is_symmetric else _Factor(rights, right_blocks)
        self.ranks = [bucket.shape.rank for bucket in buckets]
        self.weight_indices = torch.cat(
            [constants.term_maps[b.terms] + b.first_map % weight_count for b in buckets]
        )

    @cached_property
    def row_orbits(self) -> Tensor:
        row_orbits = self._constants.row_orbits
        return torch.cat(
            [row_orbits[b.template_rows].repeat(b.instances) for b in self._buckets]
        ).long()

    @cached_property
    def orbit_rows(self) -> RowLists:
        rows = torch.arange(len(self.row_orbits), device="cpu")
        return RowLists.group(self.row_orbits, rows, len(self._constants.orbit_ptr) - 1)

    def split_buckets(self, z: Tensor) -> Iterator[Tensor]:
        """Yields each bucket's part of a contiguous Z, as `[columns, instances, channels]`."""
        channels, offset = z.shape[1], z.storage_offset()
        for bucket in self._buckets:
            shape = bucket.shape.rank, bucket.instances, channels
            yield z.as_strided(shape, (shape[1] * channels, channels, 1), offset)
            offset += shape[0] * shape[1] * channels

    def multiply_columns(self, z: Tensor, weights: Tensor) -> Tensor:
        """Multiplies each row of Z by the weight of its column."""
        out = z.new_empty(z.shape[0], weights.shape[2])
        operands = self.split_buckets(z), weights.split_with_sizes(self.ranks)
        for rows, matrices, result in zip(*operands, self.split_buckets(out), strict=True):
            torch.bmm(rows, matrices, out=result)
        return out


# The key is a batch's `Buckets.table`, so a plan is freed with its batch.
_plans = WeakIdKeyDictionary()


def find_plan(x: Tensor, weight: Tensor, problem: SchurProblem) -> Plan | None:
    """Returns None where one bucket at a time is faster."""
    if not x.is_cpu or x.itemsize < 4 or not weight.numel():
        return None
    plans = _plans.setdefault(problem.table, {})
    # The entry holds the constants, which prevents reuse of their id.
    key = id(problem.constants.lefts), x.dtype, weight.shape[0]
    if key not in plans:
        plan = Plan(problem, x.dtype, weight.shape[0]) if _is_sparse_faster(problem) else None
        plans[key] = plan, problem.constants
    plan = plans[key][0]
    fits = plan and sum(plan.ranks) * weight.shape[1] * weight.shape[2] <= _MAX_WEIGHT_ELEMENTS
    return plan if fits else None


def _is_sparse_faster(problem: SchurProblem) -> bool:
    buckets = problem.nonempty_buckets
    entries = sum(
        b.instances * b.shape.rank * max(b.shape.inputs, b.shape.outputs) for b in buckets
    )
    return (
        len(buckets) > 1 and entries <= _MAX_ENTRIES and not any(b.shape.is_dense for b in buckets)
    )


def forward(
    rows: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan, saved: list[Tensor] | None
) -> Tensor:
    """Maps the instances' rows. It appends the operands that `backward` needs to `saved`."""
    z = plan.right.reduction.multiply(rows)
    weights = weight.index_select(0, plan.weight_indices)
    if saved is not None:
        saved += [z, weights]
    out = plan.left.expansion.multiply(plan.multiply_columns(z, weights))
    return out if bias is None else out.add_(bias.index_select(0, plan.row_orbits))


def backward(
    grad: Tensor, rows: Tensor, weight: Tensor, needs: list[bool], plan: Plan, saved: list[Tensor]
) -> list[Tensor]:
    """Returns the gradients that `needs` selects. `rows` is read only if `saved` is empty."""
    needs_rows, needs_weight, needs_bias = needs
    z_grad, grads = plan.left.reduction.multiply(grad), []
    if needs_rows:
        weights = saved[1] if saved else weight.index_select(0, plan.weight_indices)
        grads.append(plan.right.expansion.multiply(plan.multiply_columns(z_grad, weights.mT)))
    if needs_weight:
        z = saved[0] if saved else plan.right.reduction.multiply(rows)
        by_column = weight.new_empty(sum(plan.ranks), *weight.shape[1:])
        operands = plan.split_buckets(z), plan.split_buckets(z_grad)
        for left, right, out in zip(*operands, by_column.split_with_sizes(plan.ranks), strict=True):
            torch.bmm(left.mT, right, out=out)
        grads.append(weight.new_zeros(weight.shape).index_add_(0, plan.weight_indices, by_column))
    if needs_bias:
        grads.append(gather(grad, plan.orbit_rows))
    return grads
