"""`match`: converts graphs or PyG data to `MatchedGraphs`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from schur_kernels import RowMap
from schur_triton.data.graphs import Graphs
from schur_triton.data.matched import MatchedGraphs, assemble_batch
from schur_triton.data.overlaps import MAPS, build_overlap_tensors
from schur_triton.io.cache import load_or_build
from schur_triton.matching import search
from schur_triton.templates.template import Template, as_templates
from schur_triton.transforms.pyg import read_graphs, read_stored_instances

if TYPE_CHECKING:
    from torch_geometric.data import Data


def match(
    graphs: "Graphs | Data",
    templates: Sequence[Template],
    *,
    max_instances: int = search.DEFAULT_MAX_INSTANCES,
    cache: bool = False,
    edge_attr: bool = True,
    progress: search.Progress = iter,
) -> MatchedGraphs:
    """Finds the templates' induced instances, and builds their buckets and overlap maps.

    Args:
        graphs: `Graphs`, or a PyG `Batch` or `Data`. Instances that `AddInstances` has stored on
            PyG data are reused.
        templates: The templates, in bucket order.
        max_instances: The maximum number of instances of one template in one graph, as in
            `find_instances`.
        cache: Store the result on disk, keyed by these arguments and all data that matching reads.
        edge_attr: Whether to read `edge_attr` from PyG data. It must be equal in both directions.
        progress: As in `find_instances`.

    Returns:
        For `Graphs`, the matched set on the CPU. For PyG data, the matched batch on its device and
        without its `y`.

    Raises:
        TooManyInstances: If a graph exceeds `max_instances`.
        TypeError: If `graphs` or `templates` has another type.
        ValueError: If PyG data is malformed, as in `Graphs.from_ptr`, or its edges changed after
            `AddInstances`.
    """
    templates = as_templates(templates)
    if isinstance(graphs, Graphs):
        source, device, stored = graphs.to("cpu"), torch.device("cpu"), None
    else:
        source, device = read_graphs(graphs, edge_attr)
        stored = read_stored_instances(graphs, source, templates)

    def build() -> dict[str, Tensor]:
        instances = stored or search.find_instances(source, templates, max_instances, progress)
        return build_overlap_tensors(source, templates, instances)

    if cache and not stored:
        labels = source.x[:, search.get_label_columns(source, templates)]
        key = source.edges, source.vertex_ptr, labels, repr((templates, max_instances))
        tensors = load_or_build("matched-v2", key, build)
    else:
        tensors = build()
    maps = (RowMap.from_tensors([tensors[f"{name}.{part}"] for part in range(4)]) for name in MAPS)
    matched = assemble_batch(source, templates, tensors["instance_counts"], *maps)
    return matched.to(device)
