"""The fixed sizes that static compilation and CUDA graphs need."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from schur_triton.data.matched import MatchedGraphs


@dataclass(frozen=True)
class Capacity:
    """The sizes of a padded batch. It must exceed a batch by one graph, vertex and edge.

    Attributes:
        graphs: The number of graphs, including padding.
        vertices: The number of vertices, including padding.
        edges: The number of undirected edges, including padding.
        instances: The number of instances of each template.
    """

    graphs: int
    vertices: int
    edges: int
    instances: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "instances", tuple(self.instances))

    @classmethod
    def of(cls, batches: Iterable[MatchedGraphs]) -> Self:
        """Returns the smallest capacity that fits every batch.

        Args:
            batches: Unpadded batches, matched with the same templates.

        Raises:
            ValueError: If `batches` is empty, or the batches differ in their number of templates.
        """
        return cls.from_sizes(
            (len(b), b.graphs.num_vertices, b.graphs.num_edges, *b.buckets.counts) for b in batches
        )

    @classmethod
    def from_sizes(cls, sizes: Iterable[Sequence[int]]) -> Self:
        """As `of`, from each batch's `(graphs, vertices, edges, *instances)`."""
        graphs, vertices, edges, *instances = map(max, zip(*sizes, strict=True))
        return cls(graphs + 1, vertices + 1, edges + 1, tuple(instances))

    @property
    def sizes(self) -> tuple[int, ...]:
        """`(graphs, vertices, edges, *instances)`."""
        return self.graphs, self.vertices, self.edges, *self.instances

    def covers(self, other: "Capacity") -> bool:
        """Returns whether `other` has as many templates, and no size above this capacity's."""
        same_templates = len(self.instances) == len(other.instances)
        return same_templates and all(a >= b for a, b in zip(self.sizes, other.sizes, strict=True))

    def doubled(self) -> "Capacity":
        """Returns a capacity for as many graphs, with twice the vertices, edges and instances."""
        instances = tuple(2 * count + 1 for count in self.instances)
        return Capacity(self.graphs, 2 * self.vertices, 2 * self.edges, instances)
