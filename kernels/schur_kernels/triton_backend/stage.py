"""Launches the stage's kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from schur_kernels.gradients import (
    ColumnSumTerm,
    Gradient,
    MatmulTerm,
    OuterProduct,
    RowTerm,
    WeightTerm,
)
from schur_kernels.stage_problem import Norm, StageOutputs
from schur_kernels.triton_backend.gather import flatten_terms, stage_gradient_kernel
from schur_kernels.triton_backend.linear import linear_backward_kernel, linear_kernel
from schur_kernels.triton_backend.norm_kernels import (
    batch_norm_backward_kernel,
    batch_norm_kernel,
    row_norm_kernel,
)
from schur_kernels.triton_backend.runtime.launch import describe_row_mask, launch, make_dense
from schur_kernels.triton_backend.runtime.tiles import (
    Tile,
    count_blocks,
    get_tile,
    round_up_to_power_of_2,
)
from schur_kernels.triton_backend.weights import PackedWeight

# Beyond this many partial sums a column, torch reduces them once for all programs.
MAX_PARTIALS = 512
# The elements in a tile of full rows.
_ROW_TILE_SIZE = 2048


class SavedStage(NamedTuple):
    """What the gradient of a stage's norm and ReLU needs."""

    z: Tensor
    statistics: Tensor | None
    norm: Norm
    mask: Tensor | None

    @property
    def kind(self) -> str:
        """Both modes of a BatchNorm read `statistics`."""
        return "batch" if self.norm.kind == "frozen" else self.norm.kind

    def get_arguments(self, partials: Tensor) -> tuple[Any, ...]:
        norm = self.norm
        tensors = map(make_dense, (self.z, norm.weight, norm.bias, self.statistics))
        flag = int(norm.kind == "batch")
        return *tensors, partials, flag, *_get_scalars(norm), *describe_row_mask(self.mask, self.z)


def forward(
    inputs: Sequence[Tensor],
    weight: PackedWeight,
    addend: Tensor | None,
    residual: Tensor | None,
    norm: Norm,
    mask: Tensor | None,
    outputs: StageOutputs,
) -> None:
    """Fills `outputs`. The inputs have one width, and the norm's tensors are contiguous."""
    update, total, z, statistics = outputs
    (row_count, channels), inner_size = update.shape, inputs[0].shape[1]
    tile = _get_matmul_tile(update, weight.precision, inner_size, norm)
    tile_count = _count_row_tiles(row_count, tile)
    has_epilogue = norm.kind != "batch" and not (norm.is_per_row and tile.columns < channels)
    if z is None and not has_epilogue:
        z = update.new_empty(update.shape)
    results = update, make_dense(residual), total
    affine = make_dense(norm.weight), make_dense(norm.bias)
    running = norm.running_mean, norm.running_var, statistics
    moments: tuple[Any, ...] = (None, None, None)
    if norm.kind == "batch":
        shapes = (tile_count, 2, channels), (1 + tile_count,)
        buffers = (update.new_empty(shape, dtype=torch.float32) for shape in shapes)
        moments = *buffers, norm.num_batches_tracked
    launch(
        linear_kernel,
        tile_count * count_blocks(channels, tile.columns),
        *(weight.values, tuple(map(make_dense, inputs)), make_dense(addend), z),
        *((*results, *affine, *running) if has_epilogue else (None,) * 8),
        *(*moments, *_get_scalars(norm), *describe_row_mask(mask, update), row_count),
        K=inner_size,
        N=channels,
        NORM=norm.kind,
        **_describe_weight(weight.values, weight.precision),
        **tile.get_constants(),
    )
    if norm.kind == "batch":
        if tile_count > MAX_PARTIALS:
            moments = *_merge_moments(*moments[:2]), moments[2]
        tile = get_tile("batch_norm", update, weight.precision).fit_to(channels)
        momentum = -1.0 if norm.momentum is None else float(norm.momentum)
        launch(
            batch_norm_kernel,
            _count_row_tiles(row_count, tile) * count_blocks(channels, tile.columns),
            *(z, *results, *affine, *running, *moments, float(norm.eps), momentum),
            *(moments[0].shape[0], row_count),
            C=channels,
            **tile.get_constants(),
        )
    elif not has_epilogue:
        tile = _get_full_row_tile(channels)
        launch(
            row_norm_kernel,
            count_blocks(row_count, tile.rows),
            *(z, *results, *affine, float(norm.eps), row_count),
            C=channels,
            NORM=norm.kind,
            **tile.get_constants(),
        )


def backward(
    update_grad: Gradient | None,
    total_grad: Gradient | None,
    inputs: Sequence[Tensor],
    weight: Tensor,
    packed: PackedWeight,
    saved: SavedStage,
    needs_inputs: bool,
) -> list[Gradient | Tensor | None]:
    """Returns the gradients of the weight, gamma, beta, the addend, the residual and the inputs."""
    norm, precision = saved.norm, packed.precision
    z_grad, residual_grad, partials = _backpropagate(update_grad, total_grad, saved, precision)
    norm_grads: Sequence[Gradient | Tensor | None]
    if norm.kind == "batch":
        z_grad, *norm_grads = _backpropagate_statistics(z_grad, partials, saved, precision)
    else:
        norm_grads = [
            None if vector is None else Gradient.describe(vector, ColumnSumTerm(partials[:, index]))
            for index, vector in enumerate((norm.weight, norm.bias))
        ]
    blocks = [
        OuterProduct(z_grad, make_dense(x), index * x.shape[1], weight.shape[0])
        for index, x in enumerate(inputs)
    ]
    term = MatmulTerm(z_grad, packed.transposed, precision)
    input_grads: Sequence[Gradient | Tensor | None] = [None] * len(inputs)
    if needs_inputs and len(inputs) == 1:
        input_grads = [Gradient.describe(inputs[0], term)]
    elif needs_inputs:
        parts = zip(inputs, multiply(term, len(inputs)), strict=True)
        input_grads = [Gradient.describe(x, RowTerm(part)) for x, part in parts]
    weight_grad = Gradient.describe(weight, WeightTerm(blocks, precision))
    return [weight_grad, *norm_grads, z_grad, residual_grad, *input_grads]


def multiply(term: MatmulTerm, part_count: int = 1) -> list[Tensor]:
    """Returns the matmul's result as `part_count` dense matrices of one width."""
    row_count, channels = term.values.shape[0], term.weight.shape[0] // part_count
    # Each part starts on 16 bytes.
    padded_rows = count_blocks(row_count, 16) * 16 if part_count > 1 else row_count
    out = term.values.new_empty(part_count * padded_rows, channels)
    tile = get_tile("linear", out, term.precision).fit_to(channels, term.values.shape[1])
    _launch_matmul(out, term, part_count, tile, "", (None,) * 10)
    if part_count == 1:
        return [out]
    return [out[part * padded_rows :][:row_count] for part in range(part_count)]


def convert_to_row_terms(gradient: Gradient | None) -> list[RowTerm]:
    terms: list[Any] = gradient.terms if gradient else []
    return [RowTerm(multiply(t)[0]) if isinstance(t, MatmulTerm) else t for t in terms]


def _launch_matmul(
    out: Tensor, term: MatmulTerm, part_count: int, tile: Tile, kind: str, epilogue: Sequence[Any]
) -> None:
    (row_count, inner_size), channels = term.values.shape, out.shape[1]
    launch(
        linear_backward_kernel,
        _count_row_tiles(row_count, tile) * part_count * count_blocks(channels, tile.columns),
        *(out, term.values, term.weight, *epilogue, row_count, count_blocks(row_count, 16)),
        K=inner_size,
        N=channels,
        PARTS=part_count,
        NORM=kind,
        **_describe_weight(term.weight, term.precision),
        **tile.get_constants(),
    )


def _backpropagate(
    update_grad: Gradient | None, total_grad: Gradient | None, saved: SavedStage, precision: str
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Returns the result of `backpropagate`, the residual's gradient, and the partial sums."""
    z, norm, (row_count, channels) = saved.z, saved.norm, saved.z.shape
    out = z.new_empty(z.shape)

    def allocate_partials(tile: Tile) -> Tensor:
        return z.new_empty(_count_row_tiles(row_count, tile), 2, channels, dtype=torch.float32)

    terms = update_grad.terms if update_grad and not total_grad else []
    if len(terms) == 1 and isinstance(term := terms[0], MatmulTerm):
        tile = get_tile("fused_gradient", z, precision).fit_to(channels, term.values.shape[1])
        if not norm.is_per_row or tile.columns >= channels:
            partials = allocate_partials(tile)
            _launch_matmul(out, term, 1, tile, saved.kind, saved.get_arguments(partials))
            return out, None, partials
    residual_terms, update_terms = map(convert_to_row_terms, (total_grad, update_grad))
    residual_grad = residual_sum = None
    if len(residual_terms) == 1 and residual_terms[0].lists is None:
        residual_grad = residual_terms[0].values
    elif residual_terms:
        residual_grad = residual_sum = z.new_empty(z.shape)
    if residual_sum is None:
        residual_terms, update_terms = [], residual_terms + update_terms
    tile = get_tile("stage_gradient", z, precision).fit_to(channels)
    if norm.is_per_row and tile.columns < channels:
        tile = _get_full_row_tile(channels)
    partials = allocate_partials(tile)
    pointers, gathered = flatten_terms(residual_terms, update_terms)
    launch(
        stage_gradient_kernel,
        partials.shape[0] * count_blocks(channels, tile.columns),
        *(out, residual_sum, pointers, *saved.get_arguments(partials), row_count),
        C=channels,
        RESIDUAL_TERMS=len(residual_terms),
        TERMS=len(residual_terms) + len(update_terms),
        GATHERED=gathered,
        NORM=saved.kind,
        PRECISION=precision,
        **tile.get_constants(),
    )
    return out, residual_grad, partials


def _backpropagate_statistics(
    grad: Tensor, partials: Tensor, saved: SavedStage, precision: str
) -> list[Tensor]:
    """Returns the gradients of `z`, the BatchNorm's weight and its bias."""
    (row_count, channels), weight = grad.shape, make_dense(saved.norm.weight)
    if partials.shape[0] > MAX_PARTIALS:
        partials = partials.sum(0, keepdim=True)
    z_grad, vectors = grad.new_empty(grad.shape), [weight.new_empty(channels) for _ in range(2)]
    tile = get_tile("batch_norm", grad, precision).fit_to(channels)
    launch(
        batch_norm_backward_kernel,
        _count_row_tiles(row_count, tile) * count_blocks(channels, tile.columns),
        *(z_grad, grad, make_dense(saved.z), weight, make_dense(saved.statistics), partials),
        *(*vectors, *describe_row_mask(saved.mask, grad), partials.shape[0], row_count),
        C=channels,
        PRECISION=precision,
        **tile.get_constants(),
    )
    return [z_grad, *vectors]


def _merge_moments(moments: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the moments and the counts as those of a single tile."""
    weights, (means, squares) = counts[1:, None], moments.unbind(1)
    count = weights.sum()
    mean = (weights * means).sum(0) / count.clamp(min=1)
    squares = torch.addcmul(squares, weights, (means - mean).square_()).sum(0)
    return torch.stack([mean, squares])[None], torch.stack([counts[0], count])


def _get_matmul_tile(out: Tensor, precision: str, inner_size: int, norm: Norm) -> Tile:
    tile, channels = get_tile("linear", out, precision), out.shape[1]
    if norm.is_per_row and tile.columns < channels <= 2 * tile.columns and tile.warps <= 4:
        # Twice the warps hold full rows in as many registers each.
        tile = tile._replace(columns=2 * tile.columns, warps=2 * tile.warps, stages=2)
    return tile.fit_to(channels, inner_size)


def _get_full_row_tile(channels: int) -> Tile:
    columns = round_up_to_power_of_2(channels)
    return Tile(max(_ROW_TILE_SIZE // columns, 1), columns, 8 if columns <= 4096 else 16)


def _count_row_tiles(row_count: int, tile: Tile) -> int:
    """Returns at least 1, since an empty input still stores statistics and gradients."""
    return max(count_blocks(row_count, tile.rows), 1)


def _describe_weight(weight: Tensor, precision: str) -> dict[str, Any]:
    return {"STRIDE_N": weight.stride(0), "STRIDE_K": weight.stride(1), "PRECISION": precision}


def _get_scalars(norm: Norm) -> tuple[float, float | None]:
    return float(norm.eps), None if norm.clamp is None else float(norm.clamp)
