"""The Schur map for instances that fit in no chunk, in three launches for all buckets.

`factor_kernel` takes each instance to `Z = RᵀT`, ordered by column of R, so that the rows
of one weight are contiguous. The Schur kernels then see a bucket of single rows for each weight.
`factor_kernel` then multiplies by L.
"""

from dataclasses import replace

import torch
import triton.language as tl
from torch import Tensor

from schur_kernels.gradients import Gradient, OuterProduct, WeightTerm
from schur_kernels.indexing.row_map import MAX_INDEX, RowMap
from schur_kernels.maps import CHUNK_ROWS, MapShape
from schur_kernels.schur_problem import IDENTITY, SchurProblem
from schur_kernels.torch_backend.schur_by_bucket import compute_bias_gradient
from schur_kernels.triton_backend.gather import gather
from schur_kernels.triton_backend.runtime.launch import get_precision, kernel, launch, make_dense
from schur_kernels.triton_backend.runtime.primitives import (
    BUCKET_FIELDS,
    INSTANCE,
    VERTEX,
    find_entry,
    load_bucket_span,
    load_tile,
    locate_tile,
    round_operand,
    store_tile,
)
from schur_kernels.triton_backend.runtime.tiles import count_blocks
from schur_kernels.triton_backend.schur import apply_maps, get_packed_weight

# A wider tile spills in full float32 with Triton 3.6.
_BLOCK = 32


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, problem: SchurProblem) -> Tensor:
    inner_problem = _build_weight_problem(problem)
    packed = get_packed_weight(weight, x.dtype, problem)
    reduced = _apply_factor(_apply_map(problem.gather, x), "inputs", problem, reduces=True)
    mapped = apply_maps(reduced, packed.transposed, packed.precision, inner_problem)
    return _apply_map(problem.scatter, _apply_factor(mapped, "outputs", problem, False, bias))


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, needs: list[bool], problem: SchurProblem
) -> list[Gradient | Tensor]:
    needs_x, needs_weight, needs_bias = needs
    adjoint, inner_problem = problem.adjoint(), _build_weight_problem(problem)
    packed = get_packed_weight(weight, x.dtype, problem)
    grad = _apply_map(adjoint.gather, grad)
    reduced = _apply_factor(grad, "outputs", problem, reduces=True)
    grads: list[Gradient | Tensor] = []
    if needs_x:
        mapped = apply_maps(reduced, packed.values, packed.precision, inner_problem)
        grads.append(_apply_map(adjoint.scatter, _apply_factor(mapped, "inputs", problem, False)))
    if needs_weight:
        inputs = _apply_factor(_apply_map(problem.gather, x), "inputs", problem, reduces=True)
        operands = (rows.split_with_sizes([*inner_problem.counts]) for rows in (inputs, reduced))
        blocks = [
            OuterProduct(left, right, index * weight.shape[1:].numel(), weight.shape[1])
            for index, (left, right) in enumerate(zip(*operands, strict=True))
        ]
        grads.append(Gradient.describe(weight, WeightTerm(blocks, packed.precision)))
    if needs_bias:
        grads.append(compute_bias_gradient(grad, problem).to(weight.dtype))
    return grads


def _apply_map(row_map: RowMap | None, x: Tensor) -> Tensor:
    return gather(x, row_map.sources) if row_map else x


def _build_weight_problem(problem: SchurProblem) -> SchurProblem:
    """Returns the second pass's problem. Its table is built on the device, for CUDA graphs."""
    if max(map(problem.count_rows, ("inputs", "rank", "outputs"))) > MAX_INDEX - CHUNK_ROWS:
        raise ValueError(f"buckets and maps need over {MAX_INDEX} rows; use a smaller batch")
    ranks, template_ids = problem.constants.ranks
    rows = problem.table[:, INSTANCE.value].diff().index_select(0, template_ids) * ranks
    ones = torch.ones_like(rows)
    lengths = torch.stack([rows, rows, (rows + (CHUNK_ROWS - 1)) // CHUNK_ROWS, *[ones] * 3], 1)
    table = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (0, 0, 1, 0))
    templates = zip(problem.counts, problem.get_shape_field("maps"), strict=True)
    instances = [count for count, maps in templates for _ in range(maps)]
    unit_sizes = [1] * len(instances)
    return replace(
        problem,
        table=table,
        gather=None,
        scatter=None,
        sizes=unit_sizes,
        flat_shapes=unit_sizes * len(MapShape._fields),
        ranks=unit_sizes,
        orbit_counts=unit_sizes,
        counts=[count * rank for count, rank in zip(instances, problem.ranks, strict=True)],
        direction=IDENTITY,
    )


def _apply_factor(
    x: Tensor, side: str, problem: SchurProblem, reduces: bool, bias: Tensor | None = None
) -> Tensor:
    """Multiplies by the factor of the "inputs" or of the "outputs", or by its transpose."""
    x, channels, constants = make_dense(x), x.shape[1], problem.constants
    in_sizes, out_sizes, ranks = constants.sizes
    factors, sizes = (
        (constants.rights, in_sizes) if side == "inputs" else (constants.lefts, out_sizes)
    )
    out = x.new_empty(problem.count_rows("rank" if reduces else side), channels)
    precision = get_precision(x.dtype)
    launch(
        factor_kernel,
        sum(problem.counts) * count_blocks(channels, _BLOCK),
        *(x, out, factors.to(x.dtype), sizes, ranks, int(reduces), make_dense(bias)),
        *(constants.row_orbits, problem.table, len(problem.counts)),
        C=channels,
        BLOCK=_BLOCK,
        PRECISION=precision,
        # Matmuls in full float32 keep their operands in registers, and spill with 4 warps.
        num_warps=8 if x.dtype == torch.float32 and precision == "ieee" else 4,
        num_stages=2,
    )
    return out


@kernel
def factor_kernel(
    x_ptr: tl.tensor,
    output_ptr: tl.tensor,
    factors: tl.tensor,  # [size, rank] for each template
    sizes: tl.tensor,
    ranks: tl.tensor,
    reduces: tl.tensor,
    bias_ptr: tl.tensor,
    row_orbits: tl.tensor,
    table: tl.tensor,
    bucket_count: tl.tensor,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    instance, columns = locate_tile(C, BLOCK)
    bucket = find_entry(table + INSTANCE, bucket_count, instance, BUCKET_FIELDS)
    row, reduced_row, entry = bucket * 0, bucket * 0, bucket * 0
    for previous in range(bucket):
        begin, end = load_bucket_span(table, previous, INSTANCE)
        previous_size, previous_rank = tl.load(sizes + previous), tl.load(ranks + previous)
        row += (end - begin) * previous_size
        reduced_row += (end - begin) * previous_rank
        entry += previous_size * previous_rank
    first, last = load_bucket_span(table, bucket, INSTANCE)
    size, rank = tl.load(sizes + bucket), tl.load(ranks + bucket)
    row += (instance - first) * size
    reduced_row += instance - first

    # Each side's first row, its length, and its steps through the rows and through the factor.
    to_z = reduces != 0
    in_row, out_row = tl.where(to_z, row, reduced_row), tl.where(to_z, reduced_row, row)
    inputs, outputs = tl.where(to_z, size, rank), tl.where(to_z, rank, size)
    in_step, out_step = tl.where(to_z, 1, last - first), tl.where(to_z, last - first, 1)
    in_pitch, out_pitch = tl.where(to_z, rank, 1), tl.where(to_z, 1, rank)
    for first_out in range(0, outputs, BLOCK):
        outer = first_out + tl.arange(0, BLOCK)
        mask = outer < outputs
        total = tl.zeros((BLOCK, BLOCK), tl.float32)
        for first_in in range(0, inputs, BLOCK):
            inner = first_in + tl.arange(0, BLOCK)
            entries = entry + outer[:, None] * out_pitch + inner[None, :] * in_pitch
            factor = tl.load(factors + entries, mask[:, None] & (inner < inputs)[None, :], 0.0)
            rows = in_row + inner * in_step
            tile = round_operand(load_tile(x_ptr, rows, inner < inputs, columns, C), PRECISION)
            total = tl.dot(round_operand(factor, PRECISION), tile, total, PRECISION)
        total = tl.where(to_z, round_operand(total, PRECISION), total)  # For `OuterProduct`.
        if bias_ptr is not None:
            orbits = tl.load(
                row_orbits + load_bucket_span(table, bucket, VERTEX)[0] + outer, mask, 0
            )
            bias = load_tile(bias_ptr, orbits, mask, columns, C).to(x_ptr.dtype.element_ty)
            total += bias.to(tl.float32)
        store_tile(output_ptr, out_row + outer * out_step, mask, columns, C, total)
