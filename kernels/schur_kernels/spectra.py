"""The eigenspaces and orbits of templates, which define the Schur map."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from schur_kernels.maps import Factors, InstanceMaps


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The eigenspaces and vertex orbits of one template on m vertices.

    Attributes:
        basis: `[m, m]`, orthonormal eigenvectors as columns, eigenspace after eigenspace.
        multiplicities: the dimension of each eigenspace. Each has one weight matrix.
        orbits: the orbit index of each vertex, from 0. Each orbit has one bias vector.

    Raises:
        ValueError: if these disagree on m, an orbit is negative or a multiplicity is not positive.
    """

    basis: Tensor
    multiplicities: tuple[int, ...]
    orbits: tuple[int, ...]

    def __post_init__(self) -> None:
        size = len(self.orbits)
        if not size or self.basis.shape != (size, size) or sum(self.multiplicities) != size:
            raise ValueError(
                f"basis {list(self.basis.shape)}, multiplicities {self.multiplicities} and "
                f"orbits {self.orbits} disagree on the number of vertices"
            )
        if min(self.orbits) < 0 or min(self.multiplicities) < 1:
            raise ValueError("orbits must not be negative, and multiplicities must be positive")


class Spectra(InstanceMaps):
    """The spectra of several templates, whose maps are the projectors onto the eigenspaces.

    Build it once for all batches. Eigenspaces and orbits are indexed in template order, along the
    first axis of `schur`'s `weight` and `bias`.

    Args:
        spectra: each template's `Spectrum`.

    Attributes:
        sizes: the number of vertices of each template.
        num_eigenspaces: the length of `weight`.
        num_orbits: the length of `bias`.

    Raises:
        ValueError: if `spectra` is empty.
    """

    def __init__(self, spectra: Sequence[Spectrum]) -> None:
        if not spectra:
            raise ValueError("spectra must hold at least one template")
        super().__init__([Factors(s.basis, s.basis, s.multiplicities, s.orbits) for s in spectra])
        self.spectra, self.sizes = tuple(spectra), self.in_sizes
        self.eigenspace_counts, self.num_eigenspaces = self.map_counts, self.num_weights
