"""Launches the Schur map's kernel, for instances that fit in a chunk."""

from typing import Any

import torch
from torch import Tensor

from schur_kernels.buckets import count_chunks
from schur_kernels.gradients import Gradient, OuterProduct, RowTerm, WeightTerm
from schur_kernels.schur_problem import IDENTITY, TRANSPOSED, SchurProblem
from schur_kernels.triton_backend.gather import gather
from schur_kernels.triton_backend.runtime.launch import launch, make_dense
from schur_kernels.triton_backend.runtime.tiles import count_blocks, get_tile
from schur_kernels.triton_backend.schur_kernel import ORBIT_COLUMNS, OWNED_ROWS, schur_kernel
from schur_kernels.triton_backend.weights import PackedWeight, pack_weight


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, problem: SchurProblem) -> Tensor:
    packed, projected = get_packed_weight(weight, x.dtype, problem), None
    # With a scatter, a chunk may be visited by several programs or by none.
    if problem.saved_operands is not None and problem.scatter is None:
        projected = _allocate_projected(x, problem, bias is not None)
        problem.saved_operands.append(projected)
    weights = packed.transposed, packed.precision
    return apply_maps(x, *weights, problem, bias, projected, saves_orbits=bias is not None)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, needs: list[bool], problem: SchurProblem
) -> list[Gradient | Tensor]:
    needs_x, needs_weight, needs_bias = needs
    packed, adjoint = get_packed_weight(weight, x.dtype, problem), problem.adjoint()
    grad = gather(grad, adjoint.gather.sources) if adjoint.gather else make_dense(grad)
    grads: list[Gradient | Tensor] = []
    if needs_x:
        lists = adjoint.scatter.sources if adjoint.scatter else None
        adjoint.gather = adjoint.scatter = None
        rows = apply_maps(grad, packed.values, packed.precision, adjoint)
        grads.append(Gradient.describe(x, RowTerm(rows, lists)))
    if not needs_weight and not needs_bias:
        return grads
    if problem.saved_operands:
        projected, has_orbits = problem.saved_operands[0], problem.bias_dtype is not None
    else:
        projected, has_orbits = _allocate_projected(x, problem, needs_bias), needs_bias
        apply_maps(x, None, packed.precision, problem, None, projected, has_orbits)
    _, in_channels, out_channels = weight.shape
    weight_blocks, bias_blocks, first_map, first_orbit = [], [], 0, 0
    layouts = _list_projected_buckets(problem, in_channels, has_orbits)
    grad_rows = grad.split_with_sizes([row_count for _, row_count, _ in layouts])
    buckets = zip(
        layouts, grad_rows, problem.get_shape_field("maps"), problem.orbit_counts, strict=True
    )
    for (offset, row_count, width), right, map_count, orbit_count in buckets:
        height, offset = map_count * in_channels, offset + int(projected.storage_offset())
        left = projected.as_strided((row_count, height), (width, 1), offset)
        weight_blocks.append(
            OuterProduct(left, right, first_map * in_channels * out_channels, height)
        )
        if needs_bias:
            start = offset + height if row_count else offset
            one_hot = projected.as_strided((row_count, width - height), (width, 1), start)
            bias_blocks.append(
                OuterProduct(one_hot, right, first_orbit * out_channels, orbit_count)
            )
        first_map, first_orbit = first_map + map_count, first_orbit + orbit_count
    if needs_weight:
        grads.append(Gradient.describe(weight, WeightTerm(weight_blocks, packed.precision)))
    if needs_bias:
        term, shape = WeightTerm(bias_blocks, packed.precision), (first_orbit, out_channels)
        grads.append(
            Gradient([term], torch.Size(shape), problem.bias_dtype or weight.dtype, weight.device)
        )
    return grads


def get_packed_weight(weight: Tensor, dtype: torch.dtype, problem: SchurProblem) -> PackedWeight:
    problem.packed = pack_weight(weight, dtype, problem.packed)
    return problem.packed


def apply_maps(
    x: Tensor,
    weight: Tensor | None,
    precision: str,
    problem: SchurProblem,
    bias: Tensor | None = None,
    projected: Tensor | None = None,
    saves_orbits: bool = False,
) -> Any:
    """`weight` is `[maps, out_channels, in_channels]`. Without it, only `projected` is filled."""
    x, in_channels = make_dense(x), x.shape[1]
    out_channels = 1 if weight is None else weight.shape[1]
    shape = problem.num_outputs, out_channels
    tasks = sum(count_chunks(problem.sizes, problem.counts))
    lists: Any = None, None
    if weight is None or problem.scatter is None:
        ending, out = "store", None if weight is None else x.new_empty(shape)
    elif problem.deterministic:
        ending, lists, out = "owned", problem.scatter.sources, x.new_empty(shape)
        tasks = count_blocks(problem.num_outputs, OWNED_ROWS.value)
    else:
        ending, lists = "atomic", problem.scatter.targets
        out = x.new_zeros(shape, dtype=torch.float32)
    tile = get_tile("schur", x, precision).fit_to(out_channels, in_channels)
    if in_channels % 8 or (weight is not None and out_channels % 8):
        # Unaligned loads hold an address for each element.
        tile = tile.fit_to(32, 16)
    elif ending == "owned":
        tile = tile.fit_to(tile.columns, 32)  # It has a second accumulator.
    gather_lists = problem.gather.sources if problem.gather else (None, None)
    operators = _get_operators(problem, x.dtype, precision)
    launch(
        schur_kernel,
        tasks * count_blocks(out_channels, tile.columns),
        *(x, *gather_lists, weight, make_dense(bias)),
        *(out, projected, *lists, operators, problem.constants.row_orbits),
        *(problem.table, len(problem.sizes), problem.num_outputs),
        K=in_channels,
        N=out_channels,
        STRIDE_K=1 if weight is None else weight.stride(2),
        STRIDE_N=1 if weight is None else weight.stride(1),
        ENDING=ending,
        SAVES_ORBITS=saves_orbits and projected is not None,
        PRECISION=precision,
        **tile.get_constants(),
    )
    return None if out is None else out.to(x.dtype)


def _get_operators(problem: SchurProblem, dtype: torch.dtype, precision: str) -> Tensor | None:
    """Returns the maps as tensor cores read them, so that they need not pass through registers."""
    if problem.direction == IDENTITY:
        return None
    operators, cache = problem.constants.operators, problem.converted_operators
    key = operators.device, dtype, precision, problem.direction
    if cache is not None and key in cache:
        return cache[key]
    converted = (operators.mT if problem.direction == TRANSPOSED else operators).contiguous()
    if precision == "tf32":
        converted = ((converted.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    converted = converted.to(dtype)
    # A tensor computed during a capture has values only after the graph is replayed.
    if cache is not None and not (converted.is_cuda and torch.cuda.is_current_stream_capturing()):
        if converted.is_cuda:
            torch.cuda.current_stream(converted.device).synchronize()  # Other streams will read it.
        cache[key] = converted
    return converted


def _list_projected_buckets(
    problem: SchurProblem, in_channels: int, has_orbits: bool
) -> list[tuple[int, int, int]]:
    """Returns each bucket's offset, rows and width, matching `_locate_projected_row`."""
    layouts, offset, padding = [], 0, ORBIT_COLUMNS.value
    templates = problem.sizes, problem.counts, problem.get_shape_field("maps"), problem.orbit_counts
    for size, count, map_count, orbit_count in zip(*templates, strict=True):
        width = map_count * in_channels + has_orbits * count_blocks(orbit_count, padding) * padding
        layouts.append((offset, size * count, width))
        offset += count_blocks(size * count * width, 16) * 16
    return layouts


def _allocate_projected(x: Tensor, problem: SchurProblem, has_orbits: bool) -> Tensor:
    offset, row_count, width = _list_projected_buckets(problem, x.shape[1], has_orbits)[-1]
    return x.new_empty(offset + row_count * width)
