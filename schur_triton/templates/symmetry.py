"""Orbits of a small graph's automorphism group, found without listing the group's elements.

A graph is its `neighbours`, a set for each vertex. Automorphisms must preserve a colouring of the
vertices, so a vertex is held fixed by assigning it a unique colour.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from networkx.utils import UnionFind

Neighbours = Sequence[frozenset[int]]
Colours = list[int]


class Group(NamedTuple):
    """The automorphisms of a coloured graph.

    Attributes:
        generators: Fewer automorphisms than there are vertices, each as the vertices' images.
        greater: For vertex `i`, the rest of its orbit under the automorphisms that fix
            `0, ..., i - 1`. Of all the embeddings that differ by an automorphism, exactly one
            gives each of these vertices a greater image than `i`.
    """

    generators: tuple[tuple[int, ...], ...]
    greater: tuple[frozenset[int], ...]

    def tuple_orbits(self, length: int) -> np.ndarray:
        """Returns `[vertices] * length`: each tuple's orbit, indexed by first appearance."""
        shape = (len(self.greater),) * length
        tuples = np.arange(len(self.greater) ** length)
        images = [tuples.reshape(shape)[np.ix_(*[g] * length)].ravel() for g in self.generators]
        # Propagate the minimum tuple index through each orbit until a fixed point.
        minimum, previous = tuples, tuples - 1
        while not np.array_equal(minimum, previous):
            previous = minimum
            for image in images:
                minimum = np.minimum(minimum, minimum[image])
            minimum = minimum[minimum]
        return (np.cumsum(minimum == tuples) - 1)[minimum].reshape(shape)


def find_automorphisms(neighbours: Neighbours, colours: Colours) -> Group:
    vertices = range(len(neighbours))
    chain = [_refine_colours(neighbours, colours)]
    for vertex in vertices[:-1]:
        chain.append(_fix_vertex(neighbours, chain[-1], vertex))

    # Start at the smallest stabiliser: orbits merged at one level stay merged in larger ones.
    generators: list[tuple[int, ...]] = []
    greater, orbits = [], UnionFind(vertices)
    for vertex in reversed(vertices):
        generators += _complete_orbit(neighbours, chain[vertex], vertex, orbits)
        greater.append(frozenset(v for v in vertices[vertex + 1 :] if orbits[v] == orbits[vertex]))
    return Group(tuple(generators), tuple(reversed(greater)))


def _complete_orbit(
    neighbours: Neighbours, colours: Colours, vertex: int, orbits: UnionFind
) -> Iterator[tuple[int, ...]]:
    """Merges `orbits` until the orbit of `vertex` is complete. Yields the automorphisms used."""
    fixed = _fix_vertex(neighbours, colours, vertex)
    tested = [vertex]
    for other, colour in enumerate(colours):
        if colour != colours[vertex] or any(orbits[v] == orbits[other] for v in tested):
            continue
        image = _find_automorphism(neighbours, fixed, _fix_vertex(neighbours, colours, other))
        if image is None:
            tested.append(other)
            continue
        for source, target in image.items():
            orbits.union(source, target)
        yield tuple(image[v] for v in range(len(colours)))


def _find_automorphism(
    neighbours: Neighbours, source: Colours, target: Colours
) -> dict[int, int] | None:
    """Returns an automorphism that maps one refined colouring to the other, if one exists."""
    if sorted(source) != sorted(target):
        return None
    # Pairing each colour's vertices in order succeeds immediately in cliques and stars.
    vertices = range(len(neighbours))
    by_colour = [sorted(vertices, key=colours.__getitem__) for colours in (source, target)]
    image = dict(zip(*by_colour, strict=True))
    if all({image[n] for n in neighbours[v]} == neighbours[image[v]] for v in vertices):
        return image

    vertex = next((v for v in vertices if source.count(source[v]) > 1), None)
    if vertex is None:
        return None
    fixed = _fix_vertex(neighbours, source, vertex)
    for other in vertices:
        if target[other] == source[vertex]:
            result = _find_automorphism(neighbours, fixed, _fix_vertex(neighbours, target, other))
            if result is not None:
                return result
    return None


def _fix_vertex(neighbours: Neighbours, colours: Colours, vertex: int) -> Colours:
    """Assigns `vertex` a unique colour in a refined colouring, and refines again."""
    if colours.count(colours[vertex]) == 1:
        return colours
    return _refine_colours(neighbours, [-1 if v == vertex else c for v, c in enumerate(colours)])


def _refine_colours(neighbours: Neighbours, colours: Colours) -> Colours:
    """Runs colour refinement. The new colours do not depend on the vertex order."""
    while True:
        signatures = [
            (colour, *sorted(colours[n] for n in adjacent))
            for colour, adjacent in zip(colours, neighbours, strict=True)
        ]
        new_colours = {signature: index for index, signature in enumerate(sorted(set(signatures)))}
        is_stable = len(new_colours) == len(set(colours))
        colours = [new_colours[signature] for signature in signatures]
        if is_stable:
            return colours
