"""RDKit molecules as graphs, with the atom and bond features that a model was trained on."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from schur_triton.data.graphs import Graphs
from train.featurizers.ogb_import import import_ogb

if TYPE_CHECKING:
    from rdkit import Chem

_OGB_FEATURES = "ogb.utils.features"

# "ogb-cip" is OGB's with R and S for clockwise and anticlockwise, which follow the order of the
# atoms. Those ending in "-2" are read from `standardize_molecule`'s result. The others are read
# from the molecule as written, for the runs of data version 1.
Features = Literal["ogb", "ogb-cip", "zinc", "ogb-2", "ogb-cip-2", "zinc-2"]

# The index of the stereo feature, in both `x` and `edge_attr`. Category 0 is "unspecified".
STEREO_COLUMN = 1

# Properties of a standardised molecule's atoms. Bonds have the first too.
CIP_LABEL, IN_STEREO_GROUP = "_CIPCode", "_inStereoGroup"
# The labels r and s, which distinguish cis from trans on a ring, take OGB's last two categories.
_ATOM_STEREO = {"R": 1, "S": 2, "r": 3, "s": 4}
_BOND_STEREO = {"Z": 1, "z": 1, "E": 2, "e": 2, "M": 3, "m": 3, "P": 4, "p": 4}

# For each column: OGB's name, RDKit's method, and a format string for its values.
_ATOM_COLUMNS = (
    ("atomic_num", "GetAtomicNum", "atomic number {}"),
    ("chirality", "GetChiralTag", "chirality {}"),
    ("degree", "GetTotalDegree", "an atom of degree {}"),
    ("formal_charge", "GetFormalCharge", "formal charge {}"),
    ("numH", "GetTotalNumHs", "an atom with {} hydrogens"),
    ("number_radical_e", "GetNumRadicalElectrons", "an atom with {} radical electrons"),
    ("hybridization", "GetHybridization", "hybridisation {}"),
    ("is_aromatic", "GetIsAromatic", "an atom with aromatic = {}"),
    ("is_in_ring", "IsInRing", "an atom with in_ring = {}"),
)
_BOND_COLUMNS = (
    ("bond_type", "GetBondType", "bond type {}"),
    ("bond_stereo", "GetStereo", "bond stereo {}"),
    ("is_conjugated", "GetIsConjugated", "a bond with conjugated = {}"),
)

# ZINC's atom types in their published order: the element, the hydrogens that a Kekulé SMILES
# writes out, and the charge.
ZINC_ATOMS = (
    *("C", "O", "N", "F", "CH", "S", "Cl", "O-", "NH+", "Br", "NH3+", "NH2+", "N+", "N-", "S-"),
    *("I", "P", "OH+", "NH-", "O+", "S+", "PH", "PH2", "CH2-", "P+", "SH+", "CH-", "PH+"),
)


class MoleculeArrays(NamedTuple):
    """The arguments of `Graphs.from_arrays`, in a compact form that can be concatenated."""

    num_atoms: np.ndarray
    num_bonds: np.ndarray
    ends: np.ndarray
    x: np.ndarray
    edge_attr: np.ndarray

    def graphs(self, y: Tensor | None = None) -> Graphs:
        num_atoms, num_bonds, ends, x, edge_attr = map(torch.from_numpy, self)
        return Graphs.from_arrays(num_atoms, num_bonds, ends.T, x, edge_attr, y)

    def select(self, mask: np.ndarray) -> "MoleculeArrays":
        """Returns the molecules of the boolean `mask`, `[molecules]`."""
        atoms, bonds = mask.repeat(self.num_atoms), mask.repeat(self.num_bonds)
        masks = mask, mask, bonds, atoms, bonds
        return MoleculeArrays(*(array[mask] for array, mask in zip(self, masks, strict=True)))


class StructureError(ValueError):
    """A structure cannot be parsed, or the features have no category for a part of it."""


def select_features(family: Literal["ogb", "ogb-cip", "zinc"], data_version: int) -> Features:
    return family if data_version == 1 else cast(Features, f"{family}-2")


def is_standardized(features: Features) -> bool:
    return features.endswith("-2")


def get_atom_types() -> tuple[int, ...]:
    """Returns the number of categories of each atom feature."""
    return tuple(import_ogb(_OGB_FEATURES).get_atom_feature_dims())


def get_bond_types() -> tuple[int, ...]:
    """Returns the number of categories of each bond feature."""
    return tuple(import_ogb(_OGB_FEATURES).get_bond_feature_dims())


def has_ogb_types(vertex_types: tuple[int, ...], edge_types: tuple[int, ...]) -> bool:
    # The length comes first, so that other data never imports ogb.
    return len(vertex_types) == 9 and (vertex_types, edge_types) == (
        get_atom_types(),
        get_bond_types(),
    )


def describe_category(features: Features, name: str, column: int, category: int) -> str:
    """Names a category of "x" or "edge_attr", as in "element U"."""
    from rdkit import Chem

    if features.startswith("zinc"):
        return f"atom type {ZINC_ATOMS[category]}" if name == "x" else f"bond order {category}"
    if (name, column) == ("x", 0):
        atomic_number = (category + 1) % get_atom_types()[0]
        return f"element {Chem.GetPeriodicTable().GetElementSymbol(atomic_number)}"
    feature, _, description = (_ATOM_COLUMNS if name == "x" else _BOND_COLUMNS)[column]
    value = import_ogb(_OGB_FEATURES).allowable_features[f"possible_{feature}_list"][category]
    return description.format(str(value).lower().replace("misc", "other"))


def featurize_molecules(molecules: Sequence["Chem.Mol"], y: Tensor | None = None) -> Graphs:
    """Returns a graph with OGB's features for each molecule, with its atoms in RDKit's order.

    A value that OGB does not list, such as a dummy atom, takes that feature's last category.
    """
    for index, molecule in enumerate(molecules):
        if molecule is None or not molecule.GetNumAtoms():
            raise ValueError(f"molecule {index} is None or has no atoms")
    encoded = [encode_molecule(molecule, "ogb", has_stereo=True) for molecule in molecules]
    return concatenate_molecules(encoded, "ogb").graphs(y)


class EncodedMolecule(NamedTuple):
    """One molecule: a byte string for each feature column, and the bonds' atom indices."""

    x: list[bytes]
    edge_attr: list[bytes]
    ends: list[list[int]]


def list_atoms(molecule: "Chem.Mol") -> list["Chem.Atom"]:
    """Faster than `GetAtoms`, whose iterator is written in Python."""
    return list(map(molecule.GetAtomWithIdx, range(molecule.GetNumAtoms())))


def list_bonds(molecule: "Chem.Mol") -> list["Chem.Bond"]:
    return list(map(molecule.GetBondWithIdx, range(molecule.GetNumBonds())))


def encode_molecule(molecule: "Chem.Mol", features: Features, has_stereo: bool) -> EncodedMolecule:
    """Reads one feature at a time, which is three times as fast as ogb's per-atom function.

    With `has_stereo=False`, the stereo columns are not read and are "unspecified".
    """
    from rdkit import Chem

    if is_zinc := features.startswith("zinc"):
        # ZINC predates RDKit's canonical kekulization, which reproduces 64% of its graphs, not 95%.
        Chem.Kekulize(molecule := Chem.Mol(molecule), canonical=False)
    atoms, bonds = list_atoms(molecule), list_bonds(molecule)
    ends = [list(map(end, bonds)) for end in (Chem.Bond.GetBeginAtomIdx, Chem.Bond.GetEndAtomIdx)]
    if is_zinc:
        atom_categories = _encode_zinc_atoms(atoms)
        if not set(orders := bytes(map(Chem.Bond.GetBondType, bonds))) <= {1, 2, 3}:
            raise StructureError("ZINC has single, double and triple bonds only")
        return EncodedMolecule([atom_categories], [orders], ends)
    x, edge_attr = (
        [
            bytes(map(categories.__getitem__, map(read, items)))
            if has_stereo or column != STEREO_COLUMN
            else bytes(len(items))
            for column, (read, categories) in enumerate(readers)
        ]
        for items, readers in zip((atoms, bonds), _get_ogb_readers(), strict=True)
    )
    if features != "ogb" and any(tags := x[STEREO_COLUMN]):
        x[STEREO_COLUMN] = bytes(map(partial(_encode_chirality, features), atoms, tags))
    if features != "ogb" and any(tags := edge_attr[STEREO_COLUMN]):
        if is_standardized(features):
            tags = bytes(_BOND_STEREO.get(_get_cip_label(bond), 0) for bond in bonds)
        else:  # A molblock can mark a bond as "either", where a SMILES leaves it unspecified.
            tags = tags.replace(bytes([get_bond_types()[STEREO_COLUMN] - 1]), b"\0")
        edge_attr[STEREO_COLUMN] = tags
    return EncodedMolecule(x, edge_attr, ends)


def concatenate_molecules(
    molecules: Sequence[EncodedMolecule], features: Features
) -> MoleculeArrays:
    def stack_columns(blocks: Iterable[list[bytes]], column_count: int) -> np.ndarray:
        content = bytearray().join(map(b"".join, zip(*blocks, strict=True)))
        return np.frombuffer(content, np.uint8).reshape(column_count, -1).T.copy()

    widths = (1, 1) if features.startswith("zinc") else (len(_ATOM_COLUMNS), len(_BOND_COLUMNS))
    blocks = (molecule.x for molecule in molecules), (molecule.edge_attr for molecule in molecules)
    ends = [[atom for molecule in molecules for atom in molecule.ends[side]] for side in (0, 1)]
    return MoleculeArrays(
        np.array([len(molecule.x[0]) for molecule in molecules], np.int64),
        np.array([len(molecule.edge_attr[0]) for molecule in molecules], np.int64),
        np.array(ends, np.int32).T.copy(),
        *map(stack_columns, blocks, widths),
    )


class _CategoryIndex(dict[Any, int]):
    """Maps RDKit's values to their indices in one of OGB's lists, which names them as text."""

    def __init__(self, values: list[Any]) -> None:
        self._indices = {str(value): index for index, value in enumerate(values)}

    def __missing__(self, value: Any) -> int:
        return self.setdefault(value, self._indices.get(str(value), len(self._indices) - 1))


@cache
def _get_ogb_readers() -> list[list[tuple[Callable[[Any], Any], _CategoryIndex]]]:
    """For atoms and for bonds: each feature's method, and its categories."""
    from rdkit.Chem import Atom, Bond

    ogb_values = import_ogb(_OGB_FEATURES).allowable_features
    return [
        [
            (getattr(item_type, method), _CategoryIndex(ogb_values[f"possible_{name}_list"]))
            for name, method, _ in columns
        ]
        for item_type, columns in ((Atom, _ATOM_COLUMNS), (Bond, _BOND_COLUMNS))
    ]


def _encode_chirality(features: Features, atom: "Chem.Atom", tag: int) -> int:
    """Converts OGB's chiral `tag`, in which 1 and 2 are tetrahedral, to that of `features`."""
    if features == "ogb-2":  # OGB's tags cannot express a relative configuration.
        return 0 if tag and atom.HasProp(IN_STEREO_GROUP) else tag
    if tag not in (1, 2):
        return tag
    if features == "ogb-cip":  # No R or S, as in 1,4-dimethylcyclohexane, is OGB's "other".
        return {"R": 1, "S": 2}.get(_get_cip_label(atom), 3)
    return _ATOM_STEREO.get(_get_cip_label(atom), 0)


def _get_cip_label(item: "Chem.Atom | Chem.Bond") -> str:
    return item.GetProp(CIP_LABEL) if item.HasProp(CIP_LABEL) else ""


def _encode_zinc_atoms(atoms: list["Chem.Atom"]) -> bytes:
    from rdkit.Chem import Atom

    readers = Atom.GetSymbol, Atom.GetTotalNumHs, Atom.GetFormalCharge, Atom.GetChiralTag
    return bytes(map(_encode_zinc_atom, *(map(read, atoms) for read in readers)))


@cache
def _encode_zinc_atom(symbol: str, hydrogens: int, charge: int, chirality: int) -> int:
    explicit = hydrogens if charge or chirality or symbol == "P" else 0
    name = symbol + {0: "", 1: "H"}.get(explicit, f"H{explicit}") + "+" * charge + "-" * -charge
    if name not in ZINC_ATOMS:
        raise StructureError(f"ZINC has no atom type {name}")
    return ZINC_ATOMS.index(name)
