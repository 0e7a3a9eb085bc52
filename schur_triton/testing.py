"""An assertion that a layer is equivariant to vertex permutations."""

import copy
from collections.abc import Callable
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from schur_kernels.indexing.ragged import get_segment_ids
from schur_triton.data.graphs import Graphs
from schur_triton.data.matched import MatchedGraphs
from schur_triton.transforms.match import match

RowLevel = Literal["vertex", "edge", "instance", "graph"]


def assert_equivariant(
    layer: Callable[[Tensor, MatchedGraphs], Tensor],
    batch: MatchedGraphs,
    in_channels: int,
    source: RowLevel = "vertex",
    target: RowLevel | None = None,
    *,
    source_order: int = 1,
    target_order: int | None = None,
    trials: int = 8,
    dtype: torch.dtype = torch.float64,
    tolerance: float | None = None,
) -> None:
    """Asserts that permuting the graphs' vertices only permutes the rows of `layer(x, batch)`.

    Each trial permutes at random and matches again, which lists each instance under another
    automorphism. A module is checked as a copy in evaluation mode and in `dtype`, with noise on its
    parameters, so that a zero initialisation cannot hide an error.

    Args:
        layer: Maps `x`, `[source rows, in_channels]`, and a batch to `[target rows, channels]`.
        batch: Unpadded graphs, which must hold an instance of each template.
        in_channels: The number of channels of `x`.
        source: The level of the rows of `x`: "vertex", "edge", "instance" or "graph".
        target: The level of the output's rows. By default, `source`.
        source_order: Instances have a row for each tuple of this many vertices, which may be 0.
        target_order: The same for the output. By default `source_order` if `target` is "instance".
        trials: The number of random permutations.
        dtype: The dtype of `x` and of the module's copy.
        tolerance: The maximum error, as a fraction of the largest absolute output. By default, the
            square root of the machine epsilon of `dtype`.

    Raises:
        AssertionError: If the layer is not equivariant.
        ValueError: If an argument is out of range, a template has no instance, or the output's row
            count does not match `target`.
    """
    target = target or source
    if target_order is None:
        target_order = source_order if target == "instance" else 1
    levels = {"source": (source, source_order), "target": (target, target_order)}
    for name, (level, order) in levels.items():
        if level not in get_args(RowLevel):
            raise ValueError(f"{name} must be one of {get_args(RowLevel)}, not {level!r}")
        if order < 0:
            raise ValueError(f"{name}_order must be at least 0, not {order}")
        if order != 1 and level != "instance":
            raise ValueError(f"{name}_order={order} needs {name}='instance', not {level!r}")
    if trials < 1:
        raise ValueError(f"trials must be at least 1, not {trials}")
    for template, count in zip(batch.templates, batch.buckets.counts, strict=True):
        if not count:
            raise ValueError(f"batch has no instance of {template}, which would go unchecked")
    tolerance = torch.finfo(dtype).eps ** 0.5 if tolerance is None else tolerance
    device, generator = batch.buckets.device, torch.Generator().manual_seed(0)
    if isinstance(layer, nn.Module):
        layer = copy.deepcopy(layer).to(dtype).eval().requires_grad_(False)
        for parameter in layer.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.add_(noise.to(parameter), alpha=0.1)

    host_batch = batch.to("cpu")
    identity = torch.arange(batch.graphs.num_vertices)
    row_count = len(_order_rows(host_batch, identity, *levels["source"]))
    x = torch.randn(row_count, in_channels, generator=generator).to(device, dtype)

    def run_layer(matched: MatchedGraphs, old_index: Tensor) -> Tensor:
        inputs, outputs = (_order_rows(matched, old_index, *pair) for pair in levels.values())
        y = layer(x[inputs.argsort()], matched.to(device)).detach()
        if len(y) != len(outputs):
            raise ValueError(f"output has {len(y)} rows, but target={target!r} has {len(outputs)}")
        return y[outputs]

    expected = run_layer(host_batch, identity)
    max_error = tolerance * float(expected.abs().max())
    for _ in range(trials):
        graphs, old_index = _permute_vertices(host_batch.graphs, generator)
        actual = run_layer(match(graphs, batch.templates), old_index)
        if not (error := float((actual - expected).abs().max())) <= max_error:
            raise AssertionError(
                f"the layer is not equivariant: permuting the vertices changed an output by "
                f"{error:.3g}, where {max_error:.3g} is allowed"
            )


def _permute_vertices(graphs: Graphs, generator: torch.Generator) -> tuple[Graphs, Tensor]:
    """Permutes the vertices within each graph. Also returns each vertex's original index."""
    shuffled = torch.randperm(graphs.num_vertices, generator=generator)
    graph = get_segment_ids(graphs.vertex_ptr, graphs.num_vertices)
    old = shuffled[graph[shuffled].argsort(stable=True)]
    edge_index = old.argsort()[graphs.edges.T]
    features = graphs.x[old], graphs.edge_attr, graphs.y
    return Graphs.from_ptr(edge_index, graphs.vertex_ptr, *features), old


def _order_rows(batch: MatchedGraphs, old_index: Tensor, level: RowLevel, order: int) -> Tensor:
    """Lists a level's rows in an order that does not depend on the permutation."""
    if level == "graph":
        return torch.arange(len(batch))
    if level != "instance":
        vertices = old_index[:, None] if level == "vertex" else old_index[batch.graphs.edges]
        return _argsort_rows(vertices.sort().values)
    parts, offset = [], 0
    for template in batch.templates:
        vertices, columns = old_index[batch.instances(template)].sort()
        instances = _argsort_rows(vertices)
        rows = instances[:, None]
        for _ in range(order):
            rows = (rows[:, :, None] * template.num_vertices + columns[instances, None]).flatten(1)
        parts.append(offset + rows.flatten())
        offset += rows.numel()
    return torch.cat(parts)


def _argsort_rows(rows: Tensor) -> Tensor:
    """Returns the order that sorts distinct rows."""
    return rows.unique(dim=0, return_inverse=True)[1].argsort()
