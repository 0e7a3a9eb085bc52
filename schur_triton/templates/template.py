"""Templates: the small graphs that a Schur Net matches, with their spectra and orbits."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from schur_triton.templates.constraints import Constraint, Label, get_ranks, parse_constraints
from schur_triton.templates.smiles import read_smiles
from schur_triton.templates.symmetry import Group, Neighbours, find_automorphisms

# Far above float64 rounding in a Laplacian's eigenvalues, far below the gaps of small graphs.
_EIGENVALUE_TOLERANCE = 1e-9


@dataclass(frozen=True, init=False, repr=False)
class Template:
    """A connected simple graph, with its vertices indexed in the networkx graph's node order.

    Templates are immutable values. Two are equal when they have the same indexed edges and
    constraints, so isomorphic graphs in different orders are different templates.

    Args:
        graph: A connected, undirected graph with no self-loop and no edge weight.
        labels: For each vertex, the category that its match must have in `x`, a collection of such
            categories, or None for any.
        degrees: For each vertex, the degree that its match must have in its graph, or None.
        label_column: The column of `x` that holds the categories.

    Attributes:
        num_vertices: The number of vertices, `m`.
        edges: Each edge once as `(i, j)` with `i < j`, sorted.
        constraints: Each vertex's label and degree.

    Raises:
        TypeError: If `graph` is not a simple undirected `networkx.Graph`, or a constraint is not an
            integer.
        ValueError: If `graph` is empty, disconnected, weighted or has a self-loop; if a constraint
            cannot be satisfied; or if symmetric vertices have constraints that overlap but differ.
    """

    num_vertices: int
    edges: tuple[tuple[int, int], ...]
    constraints: tuple[Constraint, ...]

    def __init__(
        self,
        graph: nx.Graph,
        labels: Sequence[Label] | None = None,
        degrees: Sequence[int | None] | None = None,
        label_column: int = 0,
    ) -> None:
        _check_graph(graph)
        index = {node: i for i, node in enumerate(graph)}
        pairs = ((index[u], index[v]) for u, v in graph.edges)
        object.__setattr__(self, "num_vertices", len(index))
        object.__setattr__(self, "edges", tuple(sorted((min(p), max(p)) for p in pairs)))
        parsed = parse_constraints(_get_neighbours(self), labels, degrees, label_column)
        object.__setattr__(self, "constraints", parsed)

    @classmethod
    def from_edges(cls, edges: Iterable[Sequence[int]] | Tensor) -> Self:
        """Returns the template with these edges.

        Args:
            edges: `[edges, 2]` of vertex indices from 0. With no edge, the template is one vertex.

        Raises:
            ValueError: If an edge is not a pair, the indices have a gap, or the graph is
                disconnected or has a self-loop.
        """
        pairs = [tuple(map(int, edge)) for edge in edges]
        vertices = sorted({vertex for pair in pairs for vertex in pair})
        if any(len(pair) != 2 for pair in pairs):
            raise ValueError("edges must hold pairs of vertices; transpose an edge_index")
        if vertices != list(range(len(vertices))):
            raise ValueError(f"edges must number the vertices from 0 with no gap, not {vertices}")
        # With no edge, the only connected graph is one vertex.
        graph = nx.empty_graph(vertices or 1)
        graph.add_edges_from(pairs)
        return cls(graph)

    @classmethod
    def from_smiles(
        cls, smiles: str, elements: Mapping[str, Label] | None = None, label_column: int = 0
    ) -> Self:
        """Returns the graph of the heavy atoms. Bond orders and charges are not read.

        Args:
            smiles: A connected molecule or fragment.
            elements: The label of each element's symbol in your data, as in `{"C": 5, "N": 6}`. `*`
                matches any atom. By default, the template has no labels.
            label_column: The column of `x` that holds the labels.

        Raises:
            ValueError: If RDKit cannot parse `smiles`, `elements` lacks a symbol, or as in
                `Template`.
        """
        graph, symbols = read_smiles(smiles)
        if elements is None:
            return cls(graph)
        label_of = {"*": None, **elements}
        if unknown := [symbol for symbol in symbols if symbol not in label_of]:
            raise ValueError(f"no category is known for the element {unknown[0]} in {smiles!r}")
        return cls(graph, [label_of[symbol] for symbol in symbols], label_column=label_column)

    @classmethod
    def cycle(cls, size: int) -> Self:
        """Returns the ring on `size` vertices, indexed in order around it.

        Raises:
            ValueError: If `size` is below 3.
        """
        return cls(nx.cycle_graph(_check_size(3, size, "cycle")))

    @classmethod
    def path(cls, size: int) -> Self:
        """Returns the path on `size` vertices, indexed in order along it.

        Raises:
            ValueError: If `size` is below 1.
        """
        return cls(nx.path_graph(_check_size(1, size, "path")))

    @classmethod
    def star(cls, size: int) -> Self:
        """Returns the star on `size` vertices including its centre, 0, as the paper counts.

        Raises:
            ValueError: If `size` is below 1.
        """
        return cls(nx.star_graph(_check_size(1, size, "star") - 1))

    @classmethod
    def clique(cls, size: int) -> Self:
        """Returns the complete graph on `size` vertices.

        Raises:
            ValueError: If `size` is below 1.
        """
        return cls(nx.complete_graph(_check_size(1, size, "clique")))

    @classmethod
    def branched_ring(cls, size: int, branches: Sequence[int], exact: bool = False) -> Self:
        """Returns the ring `0, ..., size - 1`, followed by its leaves.

        Args:
            size: The number of ring vertices.
            branches: For each leaf, the ring vertex that it is attached to.
            exact: Match only rings that have no further branch.

        Raises:
            ValueError: If `size` is below 3, or a branch is not a ring vertex.
        """
        graph = cls.cycle(size).to_networkx()
        if not set(branches) <= set(graph):
            raise ValueError(f"branches must be ring vertices below {size}, not {list(branches)}")
        graph.add_edges_from((vertex, leaf) for leaf, vertex in enumerate(branches, start=size))
        return cls(graph, degrees=[d if exact and v < size else None for v, d in graph.degree])

    def where(
        self,
        labels: Sequence[Label] | None = None,
        degrees: Sequence[int | None] | None = None,
        label_column: int | None = None,
    ) -> Self:
        """Returns the same graph with new constraints. An argument left at None is unchanged.

        Args:
            labels: For each vertex, a category, a collection of categories, or None for any.
            degrees: For each vertex, its degree in the host graph, or None for any.
            label_column: The column of `x` that holds the categories.

        Raises:
            TypeError: If a constraint is not an integer.
            ValueError: As in `Template`.
        """
        arguments = {"labels": labels, "degrees": degrees, "label_column": label_column}
        changes: dict[str, Any] = {k: v for k, v in arguments.items() if v is not None}
        return type(self)(self.to_networkx(), **self.get_constraint_arguments() | changes)

    def get_constraint_arguments(self) -> dict[str, Any]:
        """Returns the non-default arguments of `where` that reproduce the constraints."""
        labels, columns, degrees = zip(*self.constraints, strict=True)
        arguments: dict[str, Any] = {}
        if any(labels):
            arguments["labels"] = [c[0] if len(c) == 1 else c or None for c in labels]
        if max(degrees) >= 0:
            arguments["degrees"] = [None if degree < 0 else degree for degree in degrees]
        if max(columns):
            arguments["label_column"] = max(columns)
        return arguments

    def __repr__(self) -> str:
        """An expression for the template. Caches take it as their key."""
        where = ", ".join(f"{k}={v}" for k, v in self.get_constraint_arguments().items())
        return f"Template.{_format_graph(self)}" + (f".where({where})" if where else "")

    def to_networkx(self) -> nx.Graph:
        """Returns a new graph on the nodes `0, ..., m - 1`."""
        graph = nx.empty_graph(self.num_vertices)
        graph.add_edges_from(self.edges)
        return graph

    @property
    def laplacian(self) -> Tensor:
        """`[m, m]` in float64: `L + diag(v)`, as in the paper's Remark 1.

        `v` ranks the distinct constraints within each orbit of the unconstrained graph, from 0. So
        constraints that break no symmetry leave `L` unchanged.
        """
        adjacency = nx.to_numpy_array(self.to_networkx())
        return torch.from_numpy(np.diag(adjacency.sum(1) + _get_potential(self)) - adjacency)

    @property
    def eigenvalues(self) -> tuple[float, ...]:
        """The distinct eigenvalues of `laplacian`, in decreasing order."""
        return _get_spectrum(self).eigenvalues

    @property
    def multiplicities(self) -> tuple[int, ...]:
        """The dimension of each eigenspace."""
        return _get_spectrum(self).multiplicities

    @property
    def num_eigenspaces(self) -> int:
        """The number of distinct eigenvalues, and so of a Schur layer's weights."""
        return len(self.eigenvalues)

    @property
    def constant_is_eigenspace(self) -> bool:
        """Whether the last eigenspace is exactly the constant vector."""
        return not _get_potential(self).any()

    @property
    def basis(self) -> Tensor:
        """`[m, m]` in float64: orthonormal eigenvectors as columns, grouped by eigenspace."""
        # A copy, since callers could otherwise change every equal template.
        return torch.from_numpy(_get_spectrum(self).basis.copy())

    @property
    def orbits(self) -> tuple[int, ...]:
        """Each vertex's orbit under the automorphisms that preserve the constraints."""
        return tuple(_get_group(self).tuple_orbits(1).tolist())

    @property
    def num_orbits(self) -> int:
        """The number of vertex orbits, and so of a Schur layer's biases."""
        return max(self.orbits) + 1

    def tuple_orbits(self, k: int) -> Tensor:
        """Returns the orbit of each k-tuple of vertices.

        Args:
            k: The tuple length.

        Returns:
            `[m] * k` in int64. Orbits are indexed from 0 by first appearance, in row-major order.

        Raises:
            ValueError: If `k` is negative.
        """
        if k < 0:
            raise ValueError(f"k must not be negative, not {k}")
        return torch.tensor(_get_group(self).tuple_orbits(k))

    @property
    def num_equivariant_maps(self) -> int:
        """The dimension of the first-order maps that commute with the automorphisms: Σκ²."""
        return int(self.tuple_orbits(2).max()) + 1

    @property
    def num_irreps(self) -> int:
        """The number of irreducible parts of the action on the vertices: Σκ."""
        # A generic Hermitian equivariant map has a distinct eigenvalue on each part.
        weights = np.random.default_rng(0).normal(size=(self.num_equivariant_maps, 2)) @ [1, 1j]
        generic = weights[self.tuple_orbits(2).numpy()]
        gaps = np.diff(np.linalg.eigvalsh(generic + generic.conj().T))
        return int((gaps > _EIGENVALUE_TOLERANCE).sum()) + 1

    @property
    def num_automorphisms(self) -> int:
        """The order of the group of automorphisms that preserve the constraints."""
        return math.prod(len(orbit) + 1 for orbit in _get_group(self).greater)


def paper_templates() -> tuple[Template, ...]:
    """Returns the 16 templates of the paper's Table 7: 5- and 6-rings with up to three branches.

    As in the authors' model, a branched ring matches only where it has no further branch. Where
    two branches share a vertex, that holds for this vertex alone.
    """
    common = [(0,), (0, 0), (0, 1), (0, 2), (0, 1, 2), (0, 1, 3)]
    templates = [Template.cycle(5), Template.cycle(6)]
    for size, branch_sets in ((5, common), (6, [*common, (0, 3), (0, 2, 4)])):
        for branches in branch_sets:
            ring = Template.branched_ring(size, branches, exact=True)
            if branches == (0, 0):
                ring = ring.where(degrees=[4] + [None] * (size + 1))
            templates.append(ring)
    return tuple(templates)


def as_templates(templates: Iterable[Template]) -> tuple[Template, ...]:
    """Validates an argument named `templates`, and returns it as a tuple."""
    result = tuple(templates) if isinstance(templates, Iterable) else ()
    if not result or not all(isinstance(template, Template) for template in result):
        raise TypeError(
            "templates must hold Template objects, at least one, as in [Template(graph)]; "
            f"not {templates!r}"
        )
    return result


def _check_graph(graph: nx.Graph) -> None:
    if not isinstance(graph, nx.Graph):
        raise TypeError(
            f"a template is made from a networkx Graph, not a {type(graph).__name__}; "
            "see also Template.from_edges and Template.from_smiles"
        )
    if graph.is_directed() or graph.is_multigraph():
        raise TypeError(
            f"a template must be simple and undirected, not a {type(graph).__name__}; "
            "convert it with networkx.Graph(graph)"
        )
    if len(graph) == 0:
        raise ValueError("a template needs at least one vertex")
    if loops := list(nx.nodes_with_selfloops(graph)):
        raise ValueError(f"a template must have no self-loop, but node {loops[0]!r} has one")
    if weighted := [edge for *edge, weight in graph.edges.data("weight", 1) if weight != 1]:
        raise ValueError(
            f"a template has no edge weights, but the edge {tuple(weighted[0])} has one; "
            "drop them with networkx.Graph(list(graph.edges))"
        )
    if (components := nx.number_connected_components(graph)) > 1:
        raise ValueError(f"a template must be connected, but the graph has {components} components")


class _Spectrum(NamedTuple):
    eigenvalues: tuple[float, ...]
    multiplicities: tuple[int, ...]
    basis: np.ndarray


@cache
def _get_spectrum(template: Template) -> _Spectrum:
    values, vectors = np.linalg.eigh(template.laplacian.numpy())
    if template.constant_is_eigenspace:
        # The constant eigenpair is known exactly; LAPACK's has rounding and either sign.
        values[0], vectors[:, 0] = 0.0, template.num_vertices**-0.5
    values, vectors = values[::-1], vectors[:, ::-1]
    spaces = np.split(values, np.flatnonzero(np.diff(values) < -_EIGENVALUE_TOLERANCE) + 1)
    return _Spectrum(
        tuple(float(space.mean()) for space in spaces), tuple(map(len, spaces)), vectors
    )


@cache
def _get_group(template: Template) -> Group:
    return find_automorphisms(_get_neighbours(template), get_ranks(template.constraints))


@cache
def _get_potential(template: Template) -> np.ndarray:
    orbit_of = _get_group(Template(template.to_networkx())).tuple_orbits(1)
    potential = np.zeros(template.num_vertices)
    for orbit in range(orbit_of.max() + 1):
        members = np.flatnonzero(orbit_of == orbit)
        potential[members] = get_ranks([template.constraints[v] for v in members])
    return potential


def _get_neighbours(template: Template) -> Neighbours:
    graph = template.to_networkx()
    return [frozenset(graph[vertex]) for vertex in graph]


@cache
def _format_graph(template: Template) -> str:
    size = template.num_vertices
    for family in ["cycle"] * (size >= 3) + ["path", "star", "clique"]:
        if getattr(Template, family)(size).edges == template.edges:
            return f"{family}({size})"
    graph = template.to_networkx()
    ring = sum(degree > 1 for _, degree in graph.degree)
    branches = [min(graph[leaf]) for leaf in range(ring, size)]
    is_candidate = ring >= 3 and all(vertex < ring for vertex in branches)
    if is_candidate and Template.branched_ring(ring, branches).edges == template.edges:
        return f"branched_ring({ring}, {branches})"
    return f"from_edges({list(template.edges)})"


def _check_size(minimum: int, size: int, family: str) -> int:
    if size < minimum:
        vertices = "vertex" if minimum == 1 else "vertices"
        raise ValueError(f"a {family} needs at least {minimum} {vertices}, not {size}")
    return size
