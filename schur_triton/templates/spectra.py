"""Converts templates to the `Spectra` that the kernels take."""

from functools import lru_cache

from schur_kernels import Spectra, Spectrum
from schur_triton.templates.template import Template


@lru_cache(maxsize=64)
def get_spectra(templates: tuple[Template, ...]) -> Spectra:
    return Spectra([Spectrum(t.basis, t.multiplicities, t.orbits) for t in templates])
