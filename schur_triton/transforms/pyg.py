"""Instances stored on PyTorch Geometric's `Data`, so that each graph is matched once.

PyG itself is not imported, since that takes seconds.
"""

import copy
import hashlib
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from schur_triton.data.graphs import DirectedEdgeAttrError, Graphs
from schur_triton.data.overlaps import count_instances
from schur_triton.matching.search import DEFAULT_MAX_INSTANCES, find_instances
from schur_triton.templates.template import Template, as_templates

if TYPE_CHECKING:
    from torch_geometric.data import Data

# A dict, because PyG's transforms take a bare tensor of the right length for a node or an edge
# attribute. No name in it holds "index" or "batch", to which PyG would add offsets.
_ATTRIBUTE = "schur_instances"


class AddInstances:
    """A PyG `pre_transform` or `transform` that stores each graph's instances on it.

    `match(batch, templates)` then reads them from what PyG's loader yields. They are plain tensors,
    which load under `weights_only`.

    Args:
        templates: The templates that `match` will be called with, in the same order.
        max_instances: The maximum number of instances of one template in one graph, as in
            `find_instances`.

    Raises:
        TypeError: If `templates` is not a non-empty sequence of `Template`.
    """

    def __init__(
        self, templates: Sequence[Template], max_instances: int = DEFAULT_MAX_INSTANCES
    ) -> None:
        self.templates, self.max_instances = as_templates(templates), max_instances

    def __call__(self, data: "Data") -> "Data":
        """Returns a shallow copy of `data` with the attribute `schur_instances`.

        Args:
            data: One graph.

        Raises:
            TooManyInstances: If the graph exceeds `max_instances`.
            ValueError: If `data` holds several graphs, or is malformed.
        """
        graphs, _ = read_graphs(data, edge_attr=False)
        if len(graphs) > 1:
            raise ValueError("AddInstances takes one graph; pass a Batch to match() directly")
        instances = find_instances(graphs, self.templates, self.max_instances)
        counts, vertices = _get_keys(self.templates)
        data = copy.copy(data)
        data[_ATTRIBUTE] = getattr(data, _ATTRIBUTE, {}) | {
            counts: count_instances(graphs, instances).T,
            vertices: torch.cat([bucket.flatten() for bucket in instances]).int(),
        }
        return data

    def __repr__(self) -> str:
        """PyG compares this with that of the transform that made a processed data set."""
        return f"AddInstances({list(self.templates)})"


def read_graphs(data: "Data", edge_attr: bool) -> tuple[Graphs, torch.device]:
    """Returns the graphs of a `Data` or `Batch`, and its device. `y` may be of any kind."""
    if not hasattr(data, "stores") or hasattr(data, "edge_types"):
        raise TypeError(
            f"graphs must be Graphs, or a PyG Data or Batch, not a {type(data).__name__}; "
            "convert a list or a data set with Graphs.from_data"
        )
    store = data.stores[0]
    x, edge_index, ptr = store.get("x"), store.get("edge_index"), store.get("ptr")
    device = next((t.device for t in (edge_index, x, ptr) if t is not None), torch.device("cpu"))
    if edge_index is None:
        if "adj_t" in store or "adj" in store:
            raise ValueError("the graphs need an edge_index; a sparse adjacency is not read")
        edge_index = torch.empty(2, 0, dtype=torch.long)
    if (batch := store.get("batch")) is not None:
        ptr = _reconcile_ptr(ptr, batch)
    elif ptr is None:
        ptr = torch.tensor([0, store.num_nodes])
    try:
        graphs = Graphs.from_ptr(edge_index, ptr, x, store.get("edge_attr") if edge_attr else None)
    except DirectedEdgeAttrError as error:
        raise ValueError(f"{error}. If no SchurNet needs it, match with edge_attr=False") from None
    return graphs, device


def _reconcile_ptr(ptr: Tensor | None, batch: Tensor) -> Tensor:
    """`batch` takes precedence, since PyG leaves `ptr` stale in a subgraph and a nested batch."""
    graph_indices = batch.cpu().numpy()
    if graph_indices.ndim != 1 or (np.diff(graph_indices, prepend=0) < 0).any():
        raise ValueError("batch must hold each vertex's graph, sorted from 0, to give a ptr")
    graph_count = int(graph_indices[-1]) + 1 if len(graph_indices) else 1
    if ptr is not None and ptr.dim() == 1:
        # Only ptr shows the graphs at the end that have no vertex.
        bounds = ptr.cpu().numpy()
        if (np.diff(bounds) >= 0).all():
            graph_count = max(graph_count, len(bounds) - 1)
    return torch.from_numpy(graph_indices.searchsorted(np.arange(graph_count + 1)))


def read_stored_instances(
    data: "Data", graphs: Graphs, templates: tuple[Template, ...]
) -> list[Tensor] | None:
    """Returns the result of `find_instances` if `AddInstances` has stored it, or else None."""
    stored, keys = data.stores[0].get(_ATTRIBUTE), _get_keys(templates)
    if stored is None:
        return None
    if keys[0] not in stored:
        warnings.warn(
            "The stored instances are those of other templates, so each batch is matched again. "
            "Pass the same templates to AddInstances, and force_reload=True to the data set.",
            stacklevel=3,
        )
        return None

    # Stored by graph with local vertex indices; returned by template with global ones.
    counts, vertices = (stored[name].cpu().numpy() for name in keys)
    if len(counts) != len(graphs):
        raise ValueError(f"instances are stored for {len(counts)} graphs, not {len(graphs)}")
    sizes = [template.num_vertices for template in templates]
    lengths = counts * sizes
    vertices = vertices + graphs.vertex_ptr.numpy()[:-1].repeat(lengths.sum(1))
    template_ids = (np.arange(lengths.size) % len(sizes)).repeat(lengths.ravel())
    return [
        torch.from_numpy(vertices[template_ids == index].reshape(-1, size))
        for index, size in enumerate(sizes)
    ]


@lru_cache(maxsize=64)
def _get_keys(templates: tuple[Template, ...]) -> tuple[str, str]:
    """The keys hash the templates, so instances of other templates are never read."""
    digest = hashlib.sha256(repr(templates).encode()).hexdigest()[:16]
    return f"counts_{digest}", f"vertices_{digest}"
