"""Bases of equivariant maps on each template, in the form that the Schur op takes."""

import math
from collections import defaultdict
from functools import cache, lru_cache
from itertools import product
from typing import Literal, get_args

import torch
from torch import Tensor

from schur_kernels import Factors, InstanceMaps, TransferPlan, transfer
from schur_kernels.indexing.patterns import MAX_ORDER
from schur_triton.templates.template import Template

Maps = Literal["schur", "complete", "linmaps"]
# An eigenspace for each axis of a tensor.
Index = tuple[int, ...]

# The maximum number of elements in one template's factors: 512 MB.
_MAX_ENTRIES = 1 << 26


@lru_cache(maxsize=64)
def build_instance_maps(
    templates: tuple[Template, ...], maps: Maps, in_order: int, out_order: int
) -> InstanceMaps:
    """Returns the basis `maps`, from tensors of `in_order` on each instance to `out_order`."""
    if maps not in get_args(Maps):
        raise ValueError(f"maps must be one of {get_args(Maps)}, not {maps!r}")
    for name, order in (("in_order", in_order), ("out_order", out_order)):
        if order not in range(MAX_ORDER + 1):
            raise ValueError(f"{name} must be from 0 to {MAX_ORDER}, not {order!r}")
    if maps == "schur" and in_order != out_order:
        raise ValueError(
            f"Schur maps keep the order, but in_order is {in_order} and out_order {out_order}; "
            "use maps='linmaps' or 'complete'"
        )
    build = {"schur": _build_schur, "complete": _build_complete, "linmaps": _build_linmaps}[maps]
    with torch.inference_mode(False), torch.device("cpu"):
        factors = [build(template, in_order, out_order) for template in templates]
    return InstanceMaps(factors, shared=maps == "linmaps")


def list_schur_indices(template: Template, order: int) -> list[tuple[Index, Index]]:
    """Lists Theorem 3's maps in weight order, as (output eigenspaces, input eigenspaces).

    The two tuples of a pair are permutations of each other.
    """
    by_type = defaultdict(list)
    for index in product(range(template.num_eigenspaces), repeat=order):
        by_type[tuple(sorted(index))].append(index)
    pairs = [(left, right) for indices in by_type.values() for left in indices for right in indices]
    if order > 1:
        # The torch backend applies consecutive maps of equal rank in one matmul.
        dimensions = template.multiplicities
        pairs.sort(key=lambda pair: math.prod(dimensions[space] for space in pair[0]))
    return pairs


def _build_schur(template: Template, order: int, _: int) -> Factors:
    rows = template.num_vertices**order
    _check_size(template, math.factorial(order) * rows * 2 * rows)
    spaces = template.basis.split(list(template.multiplicities), 1)

    @cache
    def get_basis(index: Index) -> Tensor:
        basis = torch.ones(1, 1, dtype=torch.float64)
        for space in index:
            basis = torch.kron(basis, spaces[space].contiguous())
        # With their axes sorted by eigenspace, all bases of one type transform alike.
        axes = sorted(range(order), key=index.__getitem__)
        basis = basis.view(rows, *(spaces[space].shape[1] for space in index))
        return basis.permute(0, *(1 + axis for axis in axes)).reshape(rows, -1)

    blocks = [
        (get_basis(left), get_basis(right)) for left, right in list_schur_indices(template, order)
    ]
    return Factors.from_blocks(blocks, _list_orbits(template, order))


def _build_complete(template: Template, in_order: int, out_order: int) -> Factors:
    """Theorems 2 and 4: a map for each orbit of (output tuple, input tuple)."""
    if in_order == out_order == 1 and template.num_equivariant_maps == template.num_eigenspaces:
        # The projectors are a basis too, as on rings and cliques, and need fewer matmuls.
        return _build_schur(template, 1, 1)
    inputs, outputs = template.num_vertices**in_order, template.num_vertices**out_order
    _check_size(template, inputs * outputs * (inputs + outputs))
    entries = template.tuple_orbits(out_order + in_order).view(outputs, inputs)
    return Factors.from_entries(entries, _list_orbits(template, out_order))


def _build_linmaps(template: Template, in_order: int, out_order: int) -> Factors:
    inputs, outputs = template.num_vertices**in_order, template.num_vertices**out_order
    plan = TransferPlan.within(torch.tensor([template.num_vertices]), in_order, out_order)
    _check_size(template, plan.num_maps * inputs * outputs)
    matrices = transfer(torch.eye(inputs, dtype=torch.float32), plan).split(inputs, 1)
    return Factors.from_matrices(matrices, [0] * outputs)


def _list_orbits(template: Template, order: int) -> list[int]:
    return template.tuple_orbits(order).flatten().tolist()


def _check_size(template: Template, entries: int) -> None:
    if entries > _MAX_ENTRIES:
        raise ValueError(
            f"templates holds {template}, whose maps at this order need {entries:,} elements, over "
            f"the limit of {_MAX_ENTRIES:,}; use a lower order or a smaller template"
        )


def compute_eigenvalue_terms(
    templates: tuple[Template, ...], degree: int, max_eigenvalue: float
) -> Tensor:
    """Returns `[eigenspaces, degree + 2]`: what each shared weight adds to each eigenspace's.

    The terms are the Chebyshev polynomials on `[0, max_eigenvalue]`, then m on the last eigenspace.
    """
    values = torch.tensor([v for t in templates for v in t.eigenvalues], dtype=torch.float64)
    scaled = 2 * values / max_eigenvalue - 1
    terms = [torch.ones_like(scaled), scaled]
    while len(terms) <= degree:
        terms.append(2 * scaled * terms[-1] - terms[-2])
    last = [m for t in templates for m in [0] * (t.num_eigenspaces - 1) + [t.num_vertices]]
    return torch.stack([*terms[: degree + 1], values.new_tensor(last)], 1)
