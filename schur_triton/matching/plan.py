"""Compiles templates into matching steps, and merges their common prefixes."""

from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import NamedTuple

import networkx as nx

from schur_triton.templates.constraints import Constraint, get_ranks
from schur_triton.templates.symmetry import find_automorphisms
from schur_triton.templates.template import Template


class Source(NamedTuple):
    """The origin of the candidates for a partial match's next vertex.

    Attributes:
        anchor: The position whose neighbours are the candidates.
        reserved: The number of its largest neighbours to skip, since later positions need them.
            Without this, a star of m leaves would reach its one instance through 2^m subsets.
    """

    anchor: int
    reserved: int


class Conditions(NamedTuple):
    """The conditions on a candidate vertex.

    Attributes:
        min_degree: The template vertex's degree.
        constraint: Its label and its degree in the graph.
        adjacent: For each earlier position, whether an edge joins the two.
        above: The positions whose vertices must be smaller, which breaks the template's symmetry.
            Their vertices increase in this order, so only the last is tested.
    """

    min_degree: int
    constraint: Constraint
    adjacent: tuple[bool, ...] = ()
    above: tuple[int, ...] = ()


class Plan(NamedTuple):
    """How to match one template: its vertices in search order, and a step for all but the first."""

    order: tuple[int, ...]
    root: Conditions
    steps: tuple[tuple[Source, Conditions], ...]


@dataclass(eq=False)
class Prefix:
    """The first steps of one or more plans: a node of the search tree.

    Attributes:
        template: One of the templates whose plans have this prefix.
        completes: The templates whose plans end here.
        branches: The longer prefixes, grouped so that each source is listed once.
    """

    template: Template
    completes: list[Template] = field(default_factory=list)
    branches: dict[Source, dict[Conditions, "Prefix"]] = field(default_factory=dict)


@lru_cache(maxsize=64)
def build_search_trees(templates: tuple[Template, ...]) -> dict[int, dict[Conditions, Prefix]]:
    """Merges the plans of the templates that have the same minimum degree.

    Returns:
        For each minimum degree, the root prefixes by their conditions.
    """
    trees: dict[int, dict[Conditions, Prefix]] = {}
    for template in dict.fromkeys(templates):
        _, root, steps = build_plan(template)
        roots = trees.setdefault(min(degree for _, degree in template.to_networkx().degree), {})
        prefix = roots.setdefault(root, Prefix(template))
        for source, conditions in steps:
            prefix = prefix.branches.setdefault(source, {}).setdefault(conditions, Prefix(template))
        prefix.completes.append(template)
    return trees


@cache
def build_plan(template: Template) -> Plan:
    """Returns the steps that find one embedding for each induced copy of the template."""
    graph = template.to_networkx()
    order = _order_vertices(graph)
    position_of = {vertex: position for position, vertex in enumerate(order)}
    neighbours = [frozenset(position_of[n] for n in graph[vertex]) for vertex in order]
    constraints = [template.constraints[vertex] for vertex in order]
    greater = find_automorphisms(neighbours, get_ranks(constraints)).greater

    steps = []
    for position, adjacent in enumerate(neighbours[1:], start=1):
        earlier = range(position)
        anchor = max(p for p in earlier if p in adjacent)
        source = Source(anchor, reserved=len(greater[position] & neighbours[anchor]))
        conditions = Conditions(
            min_degree=len(adjacent),
            constraint=constraints[position],
            adjacent=tuple(p in adjacent for p in earlier),
            above=tuple(p for p in earlier if position in greater[p]),
        )
        steps.append((source, conditions))
    return Plan(order, Conditions(len(neighbours[0]), constraints[0]), tuple(steps))


def _order_vertices(graph: nx.Graph) -> tuple[int, ...]:
    """Orders the vertices so that each has an earlier neighbour, the most constrained first."""
    core = nx.core_number(graph)
    position_of: dict[int, int] = {}

    def get_priority(vertex: int) -> tuple[int, ...]:
        positions = [position_of[n] for n in graph[vertex] if n in position_of]
        # Continuing from the latest vertex traverses a ring in order, so rings share prefixes.
        return len(positions), core[vertex], max(positions, default=0), graph.degree[vertex]

    for position in range(len(graph)):
        position_of[max((v for v in graph if v not in position_of), key=get_priority)] = position
    return tuple(position_of)
