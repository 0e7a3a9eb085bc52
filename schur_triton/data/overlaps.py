"""The row maps between vertices, edges and matched instances.

They are built for each batch of a PyG loader, so in NumPy, which has less overhead per call.
"""

from functools import cache
from multiprocessing.pool import ThreadPool

import numpy as np
import torch
from torch import Tensor

from schur_kernels.indexing.row_map import MAX_INDEX
from schur_triton.data.graphs import Graphs
from schur_triton.templates.template import Template

MAPS = ("vertex_to_edge", "vertex_to_instance", "edge_to_instance")

# The pair count above which sorting the maps in parallel outweighs starting the threads.
_MIN_PARALLEL_PAIRS = 1 << 18


def build_overlap_tensors(
    graphs: Graphs, templates: tuple[Template, ...], instances: list[Tensor]
) -> dict[str, Tensor]:
    """Returns "instance_counts", and each map's `RowMap.tensors` as "name.0" to "name.3"."""
    buckets = [bucket.numpy() for bucket in instances]
    row_vertex = np.concatenate(buckets, axis=None)
    rows = np.arange(len(row_vertex))

    # An instance is induced, so its edges are its template's. Looking those up is much cheaper than
    # `overlap_map`, which would test every edge at each of its vertices.
    endpoints, offset = [np.empty(0, np.int64)], 0
    for template, bucket in zip(templates, buckets, strict=True):
        if bucket.size:
            first_rows = rows[offset : offset + bucket.size : bucket.shape[1], None]
            endpoints.append(first_rows + _get_endpoints(template))
            offset += bucket.size
    end_rows = np.concatenate(endpoints, axis=None)
    edge_index = torch.from_numpy(row_vertex.take(end_rows).reshape(-1, 2).T)
    try:
        edge_rows = graphs.find_edge_rows(edge_index)
    except ValueError:
        raise ValueError(
            "a stored instance has an edge that edge_index lacks; apply AddInstances after "
            "every transform that changes the graph"
        ) from None

    num_vertices, num_edges, num_rows = graphs.num_vertices, graphs.num_edges, len(rows)
    if max(2 * num_edges, len(end_rows), num_vertices, num_rows) > MAX_INDEX:
        raise ValueError(f"a map holds at most {MAX_INDEX} rows and pairs; match fewer graphs")
    edge_ends, inner_edges = graphs.edges.numpy().ravel(), edge_rows.numpy().repeat(2)
    by_row, by_edge, vertex_edges, vertex_rows = _group_in_parallel(
        (end_rows, inner_edges, num_rows),
        (inner_edges, end_rows, num_edges),
        (edge_ends, np.arange(num_edges, dtype=np.int32).repeat(2), num_vertices),
        (row_vertex, rows, num_vertices),
    )
    to_edge, to_instance = _split_evenly(edge_ends, 2), _split_evenly(row_vertex, 1)
    maps = to_edge + vertex_edges, to_instance + vertex_rows, by_row + by_edge
    return {"instance_counts": count_instances(graphs, instances)} | {
        f"{name}.{part}": torch.from_numpy(array)
        for name, arrays in zip(MAPS, maps, strict=True)
        for part, array in enumerate(arrays)
    }


def count_instances(graphs: Graphs, instances: list[Tensor]) -> Tensor:
    """Returns `[templates, graphs]`: the number of instances in each graph."""
    # Rows are sorted by graph, which is all that a search for a graph's first vertex needs.
    starts = graphs.vertex_ptr.numpy()
    ptr = np.array([bucket.numpy()[:, 0].searchsorted(starts) for bucket in instances])
    return torch.from_numpy(ptr[:, 1:] - ptr[:, :-1])


@cache
def _get_endpoints(template: Template) -> np.ndarray:
    return np.array(template.edges, np.int64).ravel()


def _split_evenly(members: np.ndarray, length: int) -> list[np.ndarray]:
    """Returns the `RowLists` that splits `members` into consecutive lists of `length`."""
    return [np.arange(0, len(members) + 1, length, dtype=np.int32), members.astype(np.int32)]


def _group_in_parallel(*jobs: tuple[np.ndarray, np.ndarray, int]) -> list[list[np.ndarray]]:
    threads = min(torch.get_num_threads(), len(jobs))
    if threads == 1 or sum(len(keys) for keys, _, _ in jobs) < _MIN_PARALLEL_PAIRS:
        return [_group_by_key(*job) for job in jobs]
    # Unlike an executor, this pool also works once the main thread has ended.
    with ThreadPool(threads) as pool:
        return pool.starmap(_group_by_key, jobs)


def _group_by_key(keys: np.ndarray, members: np.ndarray, key_count: int) -> list[np.ndarray]:
    """`RowLists.group`, in NumPy."""
    ptr = np.zeros(key_count + 1, np.int32)
    np.bincount(keys, minlength=key_count).cumsum(out=ptr[1:])
    pairs = keys << 32
    pairs |= members
    pairs.sort()
    return [ptr, pairs.astype(np.int32)]
