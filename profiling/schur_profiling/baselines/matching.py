"""Counts the instances of templates with networkx."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import pairwise

import networkx as nx

from schur_triton import Graphs, Template


def to_networkx(graphs: Graphs) -> list[nx.Graph]:
    """Returns networkx graphs, without the isolated vertices, which lie in no ring."""
    edges = graphs.edges.tolist()
    return [nx.from_edgelist(edges[begin:end]) for begin, end in pairwise(graphs.edge_ptr.tolist())]


def count_with_networkx(graphs: list[nx.Graph], templates: Sequence[Template]) -> list[int]:
    """Returns instance counts: by `chordless_cycles` if all templates are rings, else by VF2."""
    sizes = [template.num_vertices for template in templates]
    if not all(map(_is_ring, templates)):
        return list(map(sum, count_with_vf2(graphs, templates)))
    counts = Counter(len(ring) for g in graphs for ring in nx.chordless_cycles(g, max(sizes)))
    return [counts[size] for size in sizes]


@cache
def _is_ring(template: Template) -> bool:
    return template.num_vertices > 2 and template == Template.cycle(template.num_vertices)


def count_with_vf2(graphs: list[nx.Graph], templates: Sequence[Template]) -> list[list[int]]:
    """Returns `[templates][graphs]`. VF2 prunes its search with the degree constraints."""
    for graph in graphs:
        nx.set_node_attributes(graph, dict(graph.degree), "degree")
    counts = []
    for template in templates:
        pattern = template.to_networkx()
        degrees = dict(enumerate(constraint.degree for constraint in template.constraints))
        nx.set_node_attributes(pattern, degrees, "degree")
        matchers = (nx.isomorphism.GraphMatcher(graph, pattern, _has_degree) for graph in graphs)
        counts.append([len(set(map(frozenset, m.subgraph_isomorphisms_iter()))) for m in matchers])
    return counts


def _has_degree(vertex: dict[str, int], expected: dict[str, int]) -> bool:
    return expected["degree"] in (-1, vertex["degree"])
