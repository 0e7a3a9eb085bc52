"""Templates, with their constraints, symmetry and spectra."""
