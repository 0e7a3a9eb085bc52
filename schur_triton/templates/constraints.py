"""A template's constraints on the vertices that it matches: a label, a degree, or both."""

import operator
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import networkx as nx

from schur_triton.templates.symmetry import Neighbours, find_automorphisms

Label = int | Collection[int] | None


class Constraint(NamedTuple):
    """The constraint on one vertex. The default accepts any vertex.

    Attributes:
        categories: The allowed values, sorted. Empty for any.
        column: The column of `x` that holds the category.
        degree: The degree in the host graph, or -1 for any.
    """

    categories: tuple[int, ...] = ()
    column: int = 0
    degree: int = -1

    def overlaps(self, other: "Constraint") -> bool:
        """Returns whether one vertex could satisfy both constraints."""
        common = set(self.categories) & set(other.categories)
        labels_agree = not self.categories or not other.categories or bool(common)
        return labels_agree and (self.degree == other.degree or -1 in (self.degree, other.degree))


def parse_constraints(
    neighbours: Neighbours,
    labels: Sequence[Label] | None,
    degrees: Sequence[int | None] | None,
    label_column: int,
) -> tuple[Constraint, ...]:
    """Validates the arguments of `Template`, and returns each vertex's constraint."""
    size, column = len(neighbours), _as_index("label_column", label_column)
    constraints = []
    pairs = zip(_as_list("labels", labels, size), _as_list("degrees", degrees, size), strict=True)
    for vertex, (label, degree) in enumerate(pairs):
        categories = _parse_label(f"labels[{vertex}]", label)
        if degree is not None and _as_index(f"degrees[{vertex}]", degree) < len(neighbours[vertex]):
            raise ValueError(
                f"degrees[{vertex}] is {degree}, but that vertex has {len(neighbours[vertex])} "
                "neighbours in the template itself"
            )
        degree = -1 if degree is None else int(degree)
        constraints.append(Constraint(categories, column if categories else 0, degree))
    if len(set(constraints)) > 1:
        _check_unambiguous(neighbours, constraints)
    return tuple(constraints)


def get_ranks(constraints: Sequence[Constraint]) -> list[int]:
    """Returns each constraint's index among the sorted distinct constraints."""
    distinct = sorted(set(constraints))
    return [distinct.index(constraint) for constraint in constraints]


def _as_list(name: str, values: Any, size: int) -> list[Any]:
    if values is None:
        return [None] * size
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Sequence):
        raise TypeError(f"{name} must be a sequence in vertex order, not a {type(values).__name__}")
    if len(values) != size:
        raise ValueError(f"{name} has {len(values)} entries, but the template has {size} vertices")
    return list(values)


def _parse_label(name: str, label: Label) -> tuple[int, ...]:
    if label is None:
        return ()
    values = label if isinstance(label, Iterable) else [label]
    if not (categories := tuple(sorted({_as_index(name, value) for value in values}))):
        raise ValueError(f"{name} is empty, so no vertex could have it; None accepts any vertex")
    return categories


def _as_index(name: str, value: Any) -> int:
    try:
        integer = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if integer < 0:
        raise ValueError(f"{name} must not be negative, not {integer}")
    return integer


def _check_unambiguous(neighbours: Neighbours, constraints: Sequence[Constraint]) -> None:
    """Rejects constraints that let one vertex set match in ways that no automorphism relates.

    Two such matches differ by an automorphism of the unconstrained graph that maps each vertex to
    one with an overlapping constraint. This refines the orbits that those automorphisms could have.
    """
    vertices = range(len(neighbours))
    pairs = [
        (u, v) for u, v in combinations(vertices, 2) if constraints[u].overlaps(constraints[v])
    ]
    while True:
        linked = nx.empty_graph(vertices)
        linked.add_edges_from(pairs)
        colour = {v: n for n, part in enumerate(nx.connected_components(linked)) for v in part}
        orbit = find_automorphisms(neighbours, [colour[v] for v in vertices]).tuple_orbits(1)
        remaining = [(u, v) for u, v in pairs if orbit[u] == orbit[v]]
        if remaining == pairs:
            break
        pairs = remaining
    for u, v in pairs:
        if constraints[u] != constraints[v]:
            raise ValueError(
                f"vertices {u} and {v} of the template are symmetric, and their labels and degrees "
                "overlap without being equal, so a match could depend on how a graph is numbered; "
                "give them constraints that are equal or that exclude each other"
            )
