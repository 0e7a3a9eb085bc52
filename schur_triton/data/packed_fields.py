"""A matched set's arrays as fields of 32-bit words, each sorted by graph."""

from dataclasses import dataclass

import torch
from torch import Tensor

from schur_triton.data.matched import MatchedGraphs

# NaN as a float32, and twice over as a float64.
_NAN = 0x7FF80000


@dataclass(frozen=True, eq=False)
class Field:
    """An array, or one bucket's slice of it.

    Attributes:
        array: The array's name.
        per: The number of words per graph, vertex, edge and instance of each template.
        words: The content, in int32.
        target: The field that the words index, as a scalar or for each word. 0 for none.
        filler: The padding value. None is the first padding position of the target.
        extra: The number of words beyond `word_counts`. An array of offsets has one.
        first: The offset of the first word in the array.
    """

    array: str
    word_counts: Tensor
    words: Tensor
    target: Tensor
    fill_value: int | None
    extra: int
    offset: int


def get_graph_sizes(matched: MatchedGraphs) -> Tensor:
    """Returns `[3 + templates, graphs]`: 1, and the vertex, edge and instance counts."""
    graphs = matched.graphs
    sizes = [torch.ones(len(graphs)).long(), graphs.vertex_ptr.diff(), graphs.edge_ptr.diff()]
    return torch.cat([torch.stack(sizes), matched.instance_counts]).long()


def build_fields(matched: MatchedGraphs) -> list[Field]:
    """Lists whose lengths depend only on the layout, such as edge endpoints, get no offsets."""
    graphs, templates = matched.graphs, matched.templates
    units = torch.eye(3 + len(templates), dtype=torch.long)
    (graph, vertex, edge), instance = units[:3], units[3:]
    rows = instance * torch.tensor([[t.num_vertices] for t in templates])
    inner_endpoints = instance * torch.tensor([[2 * len(t.edges)] for t in templates])
    totals = get_graph_sizes(matched).sum(1)
    fields: list[Field] = []

    def add_field(
        array: str,
        word_counts: Tensor,
        words: Tensor | None = None,
        target: Tensor | int = 0,
        fill_value: int | None = 0,
        extra: int = 0,
    ) -> int:
        """Adds a field per row of `word_counts`, by default of ones. Returns the first's index."""
        index, offset = len(fields), 0
        for counts in torch.atleast_2d(word_counts):
            count = int(counts @ totals)
            values = torch.ones(count) if words is None else words[offset : offset + count]
            pointee = torch.as_tensor(target)
            fields.append(Field(array, counts, values.int(), pointee, fill_value, extra, offset))
            offset += count
        return index

    add_field("null", 0 * graph)
    to_graph, to_vertex = add_field("live.graph", graph), add_field("live.vertex", vertex)
    to_edge, to_first_bucket = add_field("live.edge", edge), add_field("live.instance", rows)
    for name, unit, fill_value in (("x", vertex, 0), ("edge_attr", edge, 0), ("y", graph, _NAN)):
        words = as_words(getattr(graphs, name))
        add_field(name, unit * words.shape[1], words.flatten(), fill_value=fill_value)
    add_field("instance_counts", graph.expand_as(instance), matched.instance_counts.flatten())
    add_field("vertex_ptr", graph, graphs.vertex_ptr, to_vertex, None, extra=1)
    add_field("edge_ptr", graph, graphs.edge_ptr, to_edge, None, extra=1)
    add_field("graph_of", vertex, matched.vertex_to_graph.targets.rows, to_graph, None)
    for name, pairs, source, to_source in (
        ("vertex_to_edge", 2 * edge[None], vertex, to_vertex),
        ("vertex_to_instance", rows, vertex, to_vertex),
        ("edge_to_instance", inner_endpoints, edge, to_edge),
    ):
        row_map = getattr(matched, name)
        ptr, target_rows = row_map.targets
        bucket = torch.bucketize(target_rows, matched.buckets.row_ptr[1:].contiguous(), right=True)
        target = to_edge if name == "vertex_to_edge" else to_first_bucket + bucket
        add_field(f"{name}.sources", pairs, row_map.sources.rows, to_source, None)
        to_lists = add_field(f"{name}.targets", pairs.sum(0), target_rows, target)
        add_field(f"{name}.ptr", source, ptr, to_lists, None, extra=1)
    return fields


def as_words(features: Tensor) -> Tensor:
    wide = features.to(_widen_dtype(features.dtype))
    words = wide.flatten().view(torch.int32) if wide.numel() else wide.new_empty(0).int()
    return words.view(len(wide), wide.shape[1] * wide.itemsize // 4)


def from_words(words: Tensor, rows: int, like: Tensor) -> Tensor:
    return words.view(_widen_dtype(like.dtype)).view(rows, like.shape[1]).to(like.dtype)


def _widen_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int32)
