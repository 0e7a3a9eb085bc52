"""The Schur map in torch: the gather and the scatter, around one of two implementations."""

from torch import Tensor

from schur_kernels.indexing.row_map import RowMap
from schur_kernels.schur_problem import SchurProblem
from schur_kernels.torch_backend import schur_by_bucket, schur_sparse
from schur_kernels.torch_backend.gather import gather


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, problem: SchurProblem) -> Tensor:
    rows = _apply_map(problem.gather, x)
    if plan := schur_sparse.find_plan(x, weight, problem):
        out = schur_sparse.forward(rows, weight, bias, plan, problem.saved_operands)
    else:
        out = schur_by_bucket.forward(rows, weight, bias, problem)
    return _apply_map(problem.scatter, out)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, needs: list[bool], problem: SchurProblem
) -> list[Tensor]:
    """Returns those gradients of x, weight and bias for which `needs` is true."""
    needs_x, needs_weight, _ = needs
    grad = _apply_map(problem.scatter and problem.scatter.T, grad)
    rows = _apply_map(problem.gather, x) if needs_weight and not problem.saved_operands else x
    if plan := schur_sparse.find_plan(x, weight, problem):
        grads = schur_sparse.backward(grad, rows, weight, needs, plan, problem.saved_operands or [])
    else:
        grads = schur_by_bucket.backward(grad, rows, weight, needs, problem)
    if needs_x:
        grads[0] = _apply_map(problem.gather and problem.gather.T, grads[0])
    return grads


def _apply_map(row_map: RowMap | None, x: Tensor) -> Tensor:
    if row_map:
        return gather(x, row_map.sources)
    # BLAS takes a column slice as it is. For other layouts torch loops over the instances.
    return x if x.stride(1) == 1 and x.stride(0) >= x.shape[1] else x.contiguous()
