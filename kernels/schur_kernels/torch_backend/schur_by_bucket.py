"""The Schur map through its factors: `Z = RᵀT`, a weight for each row of Z, then `Y = L Z'`.

That is three batched matmuls a bucket, on strided views, for any number of maps. For the
projectors, L and R are both the eigenbasis. A dense template, or a bucket of many narrow instances,
takes one matmul by a matrix that merges all its weights.
"""

from collections.abc import Iterator
from itertools import compress, groupby
from typing import Any

import torch
from torch import Tensor

from schur_kernels.indexing.row_map import RowLists
from schur_kernels.schur_problem import BucketLayout, SchurProblem
from schur_kernels.torch_backend.gather import gather

# Copying fewer elements than this takes less time than a few more torch calls.
_MAX_COPY_ELEMENTS = 1 << 17
# The overhead of an instance's two small matmuls on a CPU, in multiplications.
_BMM_OVERHEAD = 8000


def forward(rows: Tensor, weight: Tensor, bias: Tensor | None, problem: SchurProblem) -> Tensor:
    out = rows.new_empty(problem.count_rows("outputs"), weight.shape[2])
    for bucket in problem.nonempty_buckets:
        op, result = _BucketOp(bucket, problem, weight), _view_outputs(out, bucket)
        inputs, matrices = op.reduce(_view_inputs(rows, bucket), "right"), op.build_matrices()
        op.multiply_and_expand(inputs, matrices, "left", result)
        if problem.saved_operands is not None:
            problem.saved_operands += [inputs, matrices]
        if bias is not None:
            result += bias.index_select(0, problem.constants.row_orbits[bucket.template_rows])
    return out


def backward(
    grad: Tensor, rows: Tensor, weight: Tensor, needs: list[bool], problem: SchurProblem
) -> list[Tensor]:
    """Returns the gradients that `needs` selects. `rows` is read only without saved operands."""
    needs_x, needs_weight, needs_bias = needs
    saved = problem.saved_operands
    grad_rows = rows.new_empty(problem.count_rows("inputs") if needs_x else 0, weight.shape[1])
    grad_weight = rows.new_zeros(weight.shape if needs_weight else 0)
    for index, bucket in enumerate(problem.nonempty_buckets):
        op = _BucketOp(bucket, problem, weight)
        grads = op.reduce(_view_outputs(grad, bucket), "left")
        if needs_x:
            matrices = saved[2 * index + 1] if saved else op.build_matrices()
            op.multiply_and_expand(grads, matrices.mT, "right", _view_inputs(grad_rows, bucket))
        if needs_weight:
            inputs = saved[2 * index] if saved else op.reduce(_view_inputs(rows, bucket), "right")
            op.add_weight_gradient(inputs, grads, grad_weight[op.maps])
    bias_grad = [compute_bias_gradient(grad, problem)] if needs_bias else []
    return [*compress((grad_rows, grad_weight), needs), *bias_grad]


def compute_bias_gradient(grad: Tensor, problem: SchurProblem) -> Tensor:
    """Sums the gradient of the instances' output rows over each orbit."""
    constants = problem.constants
    by_row = grad.new_zeros(len(constants.row_orbits), grad.shape[1])
    for bucket in problem.nonempty_buckets:
        torch.sum(_view_outputs(grad, bucket), 0, out=by_row[bucket.template_rows])
    return gather(by_row, RowLists(constants.orbit_ptr, constants.orbit_rows))


class _BucketOp:
    """The steps of the map on one bucket. A `side` is "left" for L, or "right" for R."""

    def __init__(self, bucket: BucketLayout, problem: SchurProblem, weight: Tensor) -> None:
        self.bucket, self.problem, self.shape = bucket, problem, bucket.shape
        first = bucket.first_map % len(weight)  # Shared weights are stored once.
        self.maps = slice(first, first + bucket.shape.maps)
        self.weights = weight[self.maps]
        self.is_merged = _should_merge(self.weights, bucket)

    def reduce(self, instances: Tensor, side: str) -> Tensor:
        """Returns `[factor columns, instances, channels]`, or if merged, a row an instance."""
        if self.is_merged:
            return instances.flatten(1)
        return _bmm(self._view_factor(side, instances.dtype).mT, instances).transpose(0, 1)

    def build_matrices(self) -> Tensor:
        """Returns the weights as one matrix, or one for each map, or one for each column."""
        if self.is_merged:
            return self._merge_weights()
        if _should_group_by_map(self.weights, self.bucket):
            return self.weights
        return self.weights.index_select(0, self.problem.constants.term_maps[self.bucket.terms])

    def multiply_and_expand(self, z: Tensor, matrices: Tensor, side: str, out: Tensor) -> None:
        """Multiplies `z`, a result of `reduce`, by `matrices` and then by the factor."""
        if self.is_merged:
            torch.mm(z, matrices, out=out.flatten(1))
            return
        mapped = z.new_empty(*z.shape[:2], matrices.shape[2])
        if len(matrices) == self.shape.rank:
            torch.bmm(z, matrices, out=mapped)
        else:
            for maps, rows, result in self._iterate_runs(z, mapped):
                torch.bmm(rows, matrices[maps], out=result)
        torch.bmm(self._view_factor(side, z.dtype), mapped.transpose(0, 1), out=out)

    def add_weight_gradient(self, inputs: Tensor, grads: Tensor, out: Tensor) -> None:
        """`inputs` and `grads` are results of `reduce`."""
        if self.is_merged:
            self._add_terms(self._compute_merged_gradient(inputs, grads), out)
        elif len(out) == self.shape.rank:
            out.baddbmm_(inputs.mT, grads)
        elif _should_group_by_map(out, self.bucket):
            for maps, rows, grad_rows in self._iterate_runs(inputs, grads):
                out[maps].baddbmm_(rows.mT, grad_rows)
        else:
            self._add_terms(_bmm(inputs.mT, grads), out)

    def _iterate_runs(self, *tensors: Tensor) -> Iterator[tuple[Any, ...]]:
        """Yields each run of maps of one rank, and each tensor's part as `[maps, -1, width]`."""
        first = column = 0
        for rank, run in groupby(self.problem.ranks[self.bucket.first_map :][: self.shape.maps]):
            maps = len(list(run))
            parts = (tensor[column : column + maps * rank] for tensor in tensors)
            shape = maps, rank * self.bucket.instances
            yield slice(first, first + maps), *(p.reshape(*shape, p.shape[2]) for p in parts)
            first, column = first + maps, column + maps * rank

    def _compute_merged_gradient(self, x: Tensor, grads: Tensor) -> Tensor:
        """Returns the gradient of each term's weight."""
        (inputs, outputs, *_), (_, in_channels, out_channels) = self.shape, self.weights.shape
        if self.bucket.instances < out_channels:
            # Repeating so few rows copies less than permuting the matmul's result does.
            sides = x.view(-1, 1, inputs, in_channels), grads.view(-1, outputs, 1, out_channels)
            x, grads = (side.expand(-1, outputs, inputs, -1).flatten(1, 2) for side in sides)
            by_entry = _bmm(x.permute(1, 2, 0), grads.transpose(0, 1))
        else:
            blocks = _mm(x.T, grads).view(inputs, in_channels, outputs, out_channels)
            by_entry = blocks.permute(2, 0, 1, 3).flatten(0, 1)
        if self.shape.is_dense:
            return by_entry
        return _mm(self._compute_entries().T, by_entry.flatten(1))

    def _add_terms(self, by_term: Tensor, out: Tensor) -> None:
        constants, terms = self.problem.constants, self.bucket.terms
        if out.is_cpu and out.itemsize >= 4:  # There `index_add_` is deterministic and accurate.
            out.index_add_(0, constants.term_maps[terms], by_term.reshape(-1, *out.shape[1:]))
            return
        first = self.bucket.first_map + self.bucket.template
        ptr = constants.map_ptr[first : first + len(out) + 1]
        out += gather(by_term.flatten(1), RowLists(ptr, constants.map_terms[terms])).view(out.shape)

    def _merge_weights(self) -> Tensor:
        """Returns a block matrix with the weight of each (input row, output row)."""
        (inputs, outputs, *_), (_, in_channels, out_channels) = self.shape, self.weights.shape
        term_maps = self.problem.constants.term_maps[self.bucket.terms]
        if self.shape.is_dense:
            # Selected row by row in the result's order, the weights are copied only once.
            channels = torch.arange(in_channels, device=term_maps.device)[:, None]
            rows = channels.add(term_maps.view(outputs, 1, -1).permute(2, 1, 0), alpha=in_channels)
            selected = self.weights.flatten(0, 1).index_select(0, rows.flatten())
            return selected.view(inputs * in_channels, outputs * out_channels)
        blocks = _mm(self._compute_entries(), self.weights.index_select(0, term_maps).flatten(1))
        blocks = blocks.view(outputs, inputs, in_channels, out_channels)
        return blocks.permute(1, 2, 0, 3).flatten(2).flatten(0, 1)

    def _compute_entries(self) -> Tensor:
        """Returns each term's coefficient for each (output row, input row)."""
        dtype = self.problem.constants.lefts.dtype
        left, right = (self._view_factor(side, dtype)[0] for side in ("left", "right"))
        return (left[:, None] * right).flatten(0, 1).to(self.weights.dtype)

    def _view_factor(self, side: str, dtype: torch.dtype) -> Tensor:
        """Returns the factor, expanded to `[instances, rows, rank]`."""
        (lefts, rights), (inputs, outputs, rank, *_) = self.problem.cast_factors(dtype), self.shape
        flat, rows = (lefts, outputs) if side == "left" else (rights, inputs)
        offset = flat.storage_offset() + getattr(self.bucket, side)
        return flat.as_strided((self.bucket.instances, rows, rank), (0, rank, 1), offset)


def _should_merge(weights: Tensor, bucket: BucketLayout) -> bool:
    """Whether one matmul by the merged weights is faster than three batched matmuls."""
    (inputs, outputs, rank, _, is_dense), (_, width, out_width) = bucket.shape, weights.shape
    if is_dense or bucket.instances < 4 * rank:
        return bool(is_dense)
    factored = rank * (inputs * width + width * out_width + outputs * out_width)
    return inputs * width * outputs * out_width <= 2 * factored + _BMM_OVERHEAD


def _should_group_by_map(weights: Tensor, bucket: BucketLayout) -> bool:
    """Whether grouping the rows by map copies less than repeating a weight for each column."""
    rank, (maps, in_channels, out_channels) = bucket.shape.rank, weights.shape
    is_large_copy = rank > 2 * maps and rank * in_channels * out_channels > _MAX_COPY_ELEMENTS
    return rank == maps or (is_large_copy and bucket.instances < out_channels)


def _view_inputs(rows: Tensor, bucket: BucketLayout) -> Tensor:
    return _view_instances(rows, bucket.in_row, bucket.instances, bucket.shape.inputs)


def _view_outputs(rows: Tensor, bucket: BucketLayout) -> Tensor:
    return _view_instances(rows, bucket.out_row, bucket.instances, bucket.shape.outputs)


def _view_instances(rows: Tensor, first: int, count: int, size: int) -> Tensor:
    # One call instead of a slice and a view: on a single molecule, call overhead dominates.
    (step, column), offset = rows.stride(), rows.storage_offset()
    shape, strides = (count, size, rows.shape[1]), (size * step, step, column)
    return rows.as_strided(shape, strides, offset + first * step)


def _mm(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out=left.new_empty(left.shape[0], right.shape[1]))


def _bmm(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm` with `out`, which exempts it from autocast."""
    return torch.bmm(left, right, out=left.new_empty(*left.shape[:2], right.shape[2]))
