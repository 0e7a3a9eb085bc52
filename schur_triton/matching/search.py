"""Finds the induced instances of templates in a set of graphs.

Partial matches are the columns of a `[matched vertices, matches]` array, and all grow by one
template vertex at a time. The search goes depth first over chunks of them, which bounds memory.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from schur_triton.data.graphs import Graphs
from schur_triton.matching.adjacency import ADJACENT, NONADJACENT, Adjacency
from schur_triton.matching.plan import Conditions, Prefix, Source, build_plan, build_search_trees
from schur_triton.templates.constraints import Constraint
from schur_triton.templates.template import Template, as_templates

DEFAULT_MAX_INSTANCES = 10_000_000

# The limit on one step's partial matches in one graph. The term per edge admits large sparse
# graphs: rings up to size 8 take about 100 per edge in a square grid.
_LIMIT_PER_INSTANCE = 10
_LIMIT_PER_EDGE = 200

# The vertices indexed at once, and the elements in one chunk of partial matches.
_CHUNK_VERTICES = 1 << 15
_CHUNK_ELEMENTS = 1 << 18

Progress = Callable[[list[Any]], Iterable[Any]]
Extensions = Iterator[tuple[Prefix, np.ndarray]]


class TooManyInstances(ValueError):
    """A graph has more instances or partial matches of a template than `max_instances` allows.

    Attributes:
        graph: The index of that graph.
    """

    graph: int


def find_instances(
    graphs: Graphs,
    templates: Sequence[Template],
    max_instances: int = DEFAULT_MAX_INSTANCES,
    progress: Progress = iter,
) -> list[Tensor]:
    """Finds each template's induced instances, exactly one for each vertex set.

    Args:
        graphs: The graphs to search, on the CPU.
        templates: The templates. Matching them in one call shares work between them.
        max_instances: The maximum number of instances of one template in one graph. It also limits
            the partial matches tried for one template vertex in one graph, to `10 * max_instances +
            200 * edges`.
        progress: Wraps the list of the search's chunks: `tqdm`, for example.

    Returns:
        For each template an int64 tensor `[instances, template vertices]` of global vertex indices,
        with columns in template order and rows sorted by graph. Within a graph, the result does not
        depend on the other graphs or templates.

    Raises:
        TooManyInstances: If a graph exceeds either limit.
        TypeError: If `templates` is not a non-empty sequence of `Template`, or a template has
            labels and `graphs.x` is floating-point.
        ValueError: If `max_instances` is negative, or `graphs.x` lacks a `label_column`.
    """
    if max_instances < 0:
        raise ValueError(f"max_instances must not be negative, not {max_instances}")
    templates = as_templates(templates)
    get_label_columns(graphs, templates)
    blocks = {template: [np.empty((0, template.num_vertices), np.int64)] for template in templates}
    graph_ranges = _split_chunks(graphs.vertex_ptr.diff().numpy(), _CHUNK_VERTICES)
    chunks = list(product(build_search_trees(templates).items(), graph_ranges))
    for (min_degree, roots), (first, last) in progress(chunks):
        search = _Search(graphs, first, last, min_degree, max_instances)
        for template, instances in search.run(roots):
            blocks[template].append(instances)
    return [torch.from_numpy(np.concatenate(blocks[template])) for template in templates]


def get_label_columns(graphs: Graphs, templates: Sequence[Template]) -> list[int]:
    """Validates and returns the columns of `graphs.x` that matching reads."""
    columns = sorted({c.column for t in templates for c in t.constraints if c.categories})
    if columns and graphs.x.is_floating_point():
        raise TypeError(f"labelled templates need integer categories in x, not {graphs.x.dtype}")
    if columns and columns[-1] >= graphs.x.shape[1]:
        raise ValueError(
            f"a template has label_column={columns[-1]}, but x has shape {list(graphs.x.shape)}"
        )
    return columns


class _Search:
    """The search through the graphs `first, ..., last - 1`, with work counters for each."""

    def __init__(
        self, graphs: Graphs, first: int, last: int, min_degree: int, max_instances: int
    ) -> None:
        self.adjacency = Adjacency(graphs, first, last, min_degree)
        self.first = first
        self.min_degree = min_degree
        self.max_instances = max_instances
        num_edges = graphs.edge_ptr[first : last + 1].diff().numpy()
        self.step_limit = _LIMIT_PER_INSTANCE * float(max_instances) + _LIMIT_PER_EDGE * num_edges
        self.totals: dict[object, np.ndarray] = defaultdict(lambda: np.zeros(last - first))

    def run(self, roots: dict[Conditions, Prefix]) -> Iterator[tuple[Template, np.ndarray]]:
        """Yields blocks of instances, each template's in the order of their graphs."""
        stack: list[Extensions] = [((root, self._match_root(c)) for c, root in roots.items())]
        while stack:
            if (extension := next(stack[-1], None)) is None:
                stack.pop()
                continue
            prefix, matches = extension
            if matches.size:
                for template in prefix.completes:
                    yield template, self._to_instances(template, matches)
                stack.append(self._extend(prefix, matches))

    def _match_root(self, root: Conditions) -> np.ndarray:
        mask = (self.adjacency.degree >= root.min_degree) & self.adjacency.get_mask(root.constraint)
        return np.flatnonzero(mask)[None]

    def _to_instances(self, template: Template, matches: np.ndarray) -> np.ndarray:
        totals = self.totals[template]
        totals += np.bincount(self.adjacency.graph[matches[0]], minlength=len(totals))
        self._check_limit(totals, self.max_instances, "instances", template)
        return self.adjacency.original[matches[np.argsort(build_plan(template).order)].T]

    def _extend(self, prefix: Prefix, matches: np.ndarray) -> Extensions:
        """Yields the matches that are one vertex longer, by chunk and prefix."""
        for source, children in prefix.branches.items():
            counts = np.maximum(self.adjacency.degree[matches[source.anchor]] - source.reserved, 0)
            totals, template = self.totals[prefix, source], next(iter(children.values())).template
            totals += np.bincount(self.adjacency.graph[matches[0]], counts, len(totals))
            self._check_limit(totals, self.step_limit, "partial matches", template)
            for begin, end in _split_chunks(counts, _CHUNK_ELEMENTS // len(matches)):
                yield from self._filter(matches[:, begin:end], counts[begin:end], source, children)

    def _filter(
        self,
        matches: np.ndarray,
        counts: np.ndarray,
        source: Source,
        children: dict[Conditions, Prefix],
    ) -> Extensions:
        """Tests, for each match, the first `counts` neighbours of its anchor."""
        adjacency = self.adjacency
        parents = np.repeat(np.arange(len(counts)), counts)
        shift = adjacency.start[matches[source.anchor]] - (np.cumsum(counts) - counts)
        candidates = adjacency.neighbours[shift[parents] + np.arange(len(parents))]

        # A bound common to all children is cheaper to apply before the rows are gathered.
        if common := set.intersection(*(set(conditions.above) for conditions in children)):
            selected = np.flatnonzero(candidates > matches[max(common)][parents])
            parents, candidates = parents[selected], candidates[selected]

        extended = np.vstack([matches.take(parents, axis=1), candidates])
        relation = adjacency.get_relations(candidates, extended[:-1], source.anchor)
        for conditions, child in children.items():
            expected = np.where(conditions.adjacent, ADJACENT, NONADJACENT).astype(relation.dtype)
            mask = (relation == expected[:, None]).all(0)
            if conditions.above:
                mask &= candidates > extended[conditions.above[-1]]
            if conditions.min_degree > self.min_degree:
                mask &= adjacency.degree[candidates] >= conditions.min_degree
            if conditions.constraint != Constraint():
                mask &= adjacency.get_mask(conditions.constraint)[candidates]
            yield child, extended.compress(mask, axis=1)

    def _check_limit(self, totals: np.ndarray, limit: Any, noun: str, template: Template) -> None:
        if (exceeded := totals > limit).any():
            graph = self.first + int(exceeded.argmax())
            error = TooManyInstances(
                f"graph {graph} has more {noun} of {template} than "
                f"max_instances={self.max_instances} allows; raise max_instances, or remove "
                "that template or that graph"
            )
            error.graph = graph
            raise error


def _split_chunks(sizes: np.ndarray, limit: int) -> Iterator[tuple[int, int]]:
    """Splits items into ranges whose sizes sum to at most `limit`, or that hold one item."""
    ends = np.cumsum(sizes)
    begin = 0
    while begin < len(sizes):
        end = max(int(ends.searchsorted(ends[begin] - sizes[begin] + limit, "right")), begin + 1)
        yield begin, end
        begin = end
