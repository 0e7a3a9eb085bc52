"""The stage's Linear as a sum of one matmul for each part, with no concatenation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from schur_kernels.indexing.row_map import RowMap
from schur_kernels.stage_problem import Part
from schur_kernels.torch_backend.gather import gather
from schur_kernels.torch_backend.matmul import matmul, matmul_transposed

# Gathering one element costs about as much as this many multiplications in a matmul.
_GATHER_COST = 16


class Route(NamedTuple):
    """The map that a part goes through before its matmul, or after."""

    before: RowMap | None
    weighted: bool
    after: RowMap | None


def select_route(part: Part, out_channels: int) -> Route:
    """Rows that fan out, as a ring's sum does, are cheaper to multiply before their gather."""
    data, row_map, weighted = part
    if row_map and weighted:
        (source_count, in_channels), target_count = data.shape, row_map.num_targets
        saving = (target_count - source_count) * in_channels * out_channels
        if saving > _GATHER_COST * target_count * max(out_channels - in_channels, 0):
            return Route(None, True, row_map)
    return Route(row_map, weighted, None)


def gather_operands(
    routes: Sequence[Route], rows: Sequence[Tensor]
) -> tuple[list[Tensor], Tensor | None]:
    """Returns the left operand of each matmul, and the part that is not weighted."""
    operands = [
        gather(x, route.before.sources) if route.before else x
        for x, route in zip(rows, routes, strict=True)
    ]
    return operands, None if routes[-1].weighted else operands.pop()


def sum_matmuls(
    routes: Sequence[Route], operands: Sequence[Tensor], weight: Tensor, total: Tensor | None
) -> Tensor:
    """Returns the sum, plus `total`: a bias vector, or a matrix that this may overwrite."""
    terms = list(zip(operands, _split_columns(weight.t(), operands, 0), routes, strict=False))
    # A gather's result is a buffer that matmuls can add to in the same pass.
    for x, matrix, route in terms:
        if route.after:
            term = gather(matmul(x, matrix), route.after.sources)
            total = term if total is None else term.add_(total)
    for x, matrix, route in terms:
        if not route.after:
            total = matmul(x, matrix, total)
    assert total is not None
    return total


def compute_gradients(
    routes: Sequence[Route], operands: Sequence[Tensor], weight: Tensor, grad: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Returns the gradients of `weight` and of the weighted parts."""
    column_grads, row_grads = [], []
    for x, columns, route in zip(
        operands, _split_columns(weight, operands, 1), routes, strict=False
    ):
        matmul_grad = gather(grad, route.after.targets) if route.after else grad
        column_grads.append(matmul_transposed(matmul_grad, x))
        x_grad = matmul(matmul_grad, columns)
        row_grads.append(gather(x_grad, route.before.targets) if route.before else x_grad)
    return torch.cat(column_grads, 1) if len(operands) > 1 else column_grads[0], row_grads


def _split_columns(weight: Tensor, operands: Sequence[Tensor], dim: int) -> Sequence[Tensor]:
    if len(operands) == 1:
        return (weight,)
    return weight.split_with_sizes([x.shape[1] for x in operands], dim)
