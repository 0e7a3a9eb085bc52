"""Each layer, as a module on a batch, with its baseline in eager torch on index tensors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from schur_kernels import Domains, TransferPlan, linmap_names
from schur_profiling.baselines import layers
from schur_profiling.cases.op_cases import Case, build_op_case
from schur_profiling.harness.agreement import Op
from schur_profiling.harness.choices import LAYERS
from schur_profiling.harness.machine import get_matmul_dtype
from schur_triton import (
    CompleteConv,
    EigenvalueConv,
    MatchedGraphs,
    SchurConv,
    Template,
    TensorConv,
    TransferConv,
    domains,
)
from schur_triton.data.matched import Level
from schur_triton.nn.map_bases import compute_eigenvalue_terms
from train.runtime.environment import RuntimeEnvironment

_ORDER_1 = {"schur": SchurConv, "complete": CompleteConv, "eigenvalue": EigenvalueConv}


class Indices(NamedTuple):
    """The baseline's representation of a batch."""

    instances: Sequence[Tensor]  # `[template vertices, instances]` for each template
    edge_index: Tensor


# From a batch's indices to a function of x, the weight and the bias. The flag is true if the
# function will be called many times, which amortises more preparation.
Prepare = Callable[[Indices, bool], Op]


class Layer(NamedTuple):
    module: nn.Module
    prepare_baseline: Prepare
    x: Tensor


def build_layer(name: str, batch: MatchedGraphs, width: int, runtime: RuntimeEnvironment) -> Layer:
    """The numbers in `name` are orders.

    Layers of order 1 map vertices to vertices. Transfers map instances to instances, or at order 0
    edges to instances.
    """
    kind, *numbers = name.split("-")
    orders = (int(numbers[0]), int(numbers[-1])) if numbers else (1, 1)
    templates, backend = batch.templates, runtime.backend
    like = torch.empty(0, dtype=get_matmul_dtype(runtime), device=batch.buckets.device)
    source: Level = "instance" if orders[0] else "edge"
    module: nn.Module
    if kind == "transfer":
        module = TransferConv(width, width, source, "instance", *orders, backend=backend)
        prepare = _prepare_transfer(source, orders)
    elif orders == (1, 1):
        module, source = _ORDER_1[kind](width, width, templates, backend=backend), "vertex"
        prepare = _prepare_on_vertices(module, like)
    elif kind == "schur":
        module = TensorConv(width, width, templates, backend=backend)
        prepare = _prepare_by_bucket(module, [layers.SecondOrderSchur(t, like) for t in templates])
    else:
        module = TensorConv(width, width, templates, "linmaps", *orders, backend=backend)
        names = linmap_names(*orders)
        prepare = _prepare_by_bucket(module, [layers.Linmaps(names, t, like) for t in templates])
    nn.init.normal_(module.to(like).get_parameter("bias"))
    x = like.new_empty(domains(batch, source).num_rows(orders[0]), width).normal_()
    return Layer(module, prepare, x.requires_grad_())


def build_case(name: str, batch: MatchedGraphs, width: int, runtime: RuntimeEnvironment) -> Case:
    """Returns the case of the op or layer `name`, with both sides' indices precomputed."""
    if name not in LAYERS:
        return build_op_case(name, batch, width, runtime)
    module, prepare, x = build_layer(name, batch, width, runtime)
    instances = [batch.instances(template).T.contiguous() for template in batch.templates]
    op = prepare(Indices(instances, batch.graphs.edges.T), True)
    parameters = tuple(module.parameters())
    return Case(lambda x: module(x, batch), lambda x: op(x, *parameters), [x], parameters)


def _prepare_transfer(source: Level, orders: tuple[int, int]) -> Prepare:
    def prepare(indices: Indices, is_reused: bool) -> Op:
        senders = receivers = Domains.from_buckets([index.T for index in indices.instances])
        if source == "edge":
            ends = indices.edge_index
            senders = Domains.from_buckets([ends[:, ends[0] < ends[1]].T])
        plan_class = TransferPlan if is_reused else layers.UnsortedPlan
        return layers.Transfer(plan_class.between(senders, receivers, *orders, weighted=True))

    return prepare


def _prepare_on_vertices(conv: SchurConv, like: Tensor) -> Prepare:
    def is_dense(template: Template) -> bool:
        has_more_maps = template.num_equivariant_maps > template.num_eigenspaces
        return isinstance(conv, CompleteConv) and has_more_maps

    templates, terms = conv.templates, None
    ops = [(layers.OrbitWeights if is_dense(t) else layers.Eigenbasis)(t, like) for t in templates]
    maps = [t.num_equivariant_maps if is_dense(t) else t.num_eigenspaces for t in templates]
    orbits = [t.num_orbits for t in templates]
    if isinstance(conv, EigenvalueConv):
        terms = compute_eigenvalue_terms(templates, conv.degree, conv.max_eigenvalue).to(like)

    def forward(instances: Sequence[Tensor], x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if terms is not None:
            weight, bias = torch.tensordot(terms, weight, 1), bias.expand(sum(orbits), -1)
        out = x.new_zeros(len(x), weight.shape[2])
        for op, index, *parameters in zip(
            ops, instances, weight.split(maps), bias.split(orbits), strict=True
        ):
            if index.numel():
                op(out, x, index, *parameters)
        return out

    return lambda indices, _: lambda *tensors: forward(indices.instances, *tensors)


def _prepare_by_bucket(layer: TensorConv, ops: Sequence[Op]) -> Prepare:
    maps = layer.maps

    def forward(instances: Sequence[Tensor], x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        counts = [index.shape[1] for index in instances]
        rows = [count * size for count, size in zip(counts, maps.in_sizes, strict=True)]
        weights = [weight] * len(ops) if maps.shared else weight.split(maps.map_counts)
        biases = [bias] * len(ops) if maps.shared else bias.split(maps.orbit_counts)
        parts = zip(ops, counts, x.split(rows), weights, biases, strict=True)
        results = [
            op(part.unflatten(0, (count, -1)), *parameters).reshape(-1, weight.shape[2])
            for op, count, part, *parameters in parts
            if count
        ]
        return torch.cat(results) if len(results) > 1 else results[0]

    return lambda indices, _: lambda *tensors: forward(indices.instances, *tensors)
