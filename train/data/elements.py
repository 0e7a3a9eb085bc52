"""The chemical element of each category in column 0 of a data set's `x`."""

from train.data.dataset import Dataset
from train.featurizers.molecules import ZINC_ATOMS, get_atom_types

# Each category's element, as published with the set. ZINC also distinguishes charges and hydrogens.
_SYMBOLS = {
    "zinc": " ".join(name.rstrip("H23+-") for name in ZINC_ATOMS),
    "MUTAG": "C N O F I Cl Br",
    "PTC_MR": "In P O N Na C Cl S Br F K Cu Zn I Ba Sn Pb Ca",
}


def get_element_categories(dataset: Dataset) -> dict[str, list[int]] | None:
    """Returns each element's categories, or None if the data set does not publish them."""
    if (name := dataset.name.removesuffix("-full")) not in _SYMBOLS:
        return get_ogb_elements() if dataset.vertex_types == get_atom_types() else None
    symbols = _SYMBOLS[name].split()
    # A TU set's categories are ranks among the labels present, so a partial copy would shift them.
    if dataset.vertex_types != (len(symbols),):
        return None
    return {key: [i for i, symbol in enumerate(symbols) if symbol == key] for key in symbols}


def get_ogb_elements() -> dict[str, list[int]]:
    """Returns each element's category in OGB's first atom feature: the atomic number minus 1."""
    from rdkit import Chem

    return {Chem.GetPeriodicTable().GetElementSymbol(index + 1): [index] for index in range(118)}
