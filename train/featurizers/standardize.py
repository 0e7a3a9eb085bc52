"""A canonical form for all notations of a molecule, and the parent structure of a salt."""

import re
from contextlib import suppress
from functools import cache
from itertools import product

from rdkit import Chem
from rdkit.Chem import rdCIPLabeler
from rdkit.Chem.MolStandardize import rdMolStandardize

from train.featurizers.molecules import CIP_LABEL, IN_STEREO_GROUP, Features, list_atoms, list_bonds

# A canonical member is chosen among 2 ** count isomers. Further groups count as unspecified.
_MAX_STEREO_GROUPS = 6
# About 0.1 s. Only highly symmetric cages need more.
_MAX_CIP_ITERATIONS = 125_000

_ATROPISOMERS = {Chem.BondStereo.STEREOATROPCW, Chem.BondStereo.STEREOATROPCCW}
_CIS_OR_TRANS = {
    Chem.BondStereo.STEREOZ: Chem.BondStereo.STEREOCIS,
    Chem.BondStereo.STEREOE: Chem.BondStereo.STEREOTRANS,
}
# Removing hydrogen atoms sanitises the molecule again, even if it has none.
_KEEP_HYDROGENS = Chem.SmilesParserParams()
_KEEP_HYDROGENS.removeHs = False
_SALT_METAL = re.compile(r"\[(Li|Na|K|Rb|Cs|Mg|Ca|Ba|Zn)\]")
# Organic counter-ions, which can be larger than the parent. Neutral, and without stereochemistry.
_COUNTER_IONS = (
    *("CC(=O)O", "OC(=O)C(F)(F)F", "CS(=O)(=O)O", "OS(=O)(=O)C(F)(F)F", "OC(=O)C(=O)O"),
    *("OC(=O)C=CC(=O)O", "OC(=O)CCC(=O)O", "OC(=O)CC(O)C(=O)O", "OC(=O)C(O)C(O)C(=O)O"),
    *("OC(=O)CC(O)(CC(=O)O)C(=O)O", "OCC(O)C(O)C(O)C(O)C(=O)O", "OS(=O)(=O)c1ccccc1"),
    *("Cc1ccc(cc1)S(=O)(=O)O", "OS(=O)(=O)c1ccc2ccccc2c1", "CC1(C)C2CCC1(CS(=O)(=O)O)C(=O)C2"),
    "OC(=O)c1cc2ccccc2c(Cc2c(O)c(C(=O)O)cc3ccccc23)c1O",
    "Oc1c(cc(cc1[N+](=O)[O-])[N+](=O)[O-])[N+](=O)[O-]",
    *("CNCC(O)C(O)C(O)C(O)CO", "NC(CO)(CO)CO", "C1CCC(CC1)NC1CCCCC1", "CCN(CC)CC"),
    "CCCC[N+](CCCC)(CCCC)CCCC",
)


def standardize_molecule(molecule: Chem.Mol, features: Features, has_annotations: bool) -> Chem.Mol:
    """Removes atom maps, isotopes or hydrogen atoms, and adds what `features` require.

    That is CIP labels on the stereocentres and stereo bonds, a canonical atom order, or both.

    Parse `molecule` with its hydrogen atoms: RDKit's parsers can invert a double bond in a ring
    as they remove them.

    Args:
        has_annotations: False skips the search for atom maps, isotopes, hydrogen atoms and
            atropisomers.
    """
    if has_annotations:
        molecule = _remove_annotations(molecule)
    groups = [
        [atom.GetIdx() for atom in group.GetAtoms()]
        for group in molecule.GetStereoGroups()
        if group.GetGroupType() != Chem.StereoGroupType.STEREO_ABSOLUTE
    ]
    molecule, relative_atoms = _resolve_stereo_groups(molecule, groups)
    # A SMILES would lose the axis of an atropisomer. CIP labels do not depend on the atom order.
    needs_reordering = (
        not _has_atropisomer(molecule) if has_annotations else features != "ogb-cip-2"
    )
    if needs_reordering:
        molecule, relative_atoms = _reorder_canonically(molecule, relative_atoms)
    if features == "zinc-2":
        return molecule
    # On failure the centres have no label, and so count as unspecified.
    with suppress(RuntimeError):
        rdCIPLabeler.AssignCIPLabels(molecule, maxRecursiveIterations=_MAX_CIP_ITERATIONS)
    for atom in map(molecule.GetAtomWithIdx, relative_atoms):
        if atom.HasProp(CIP_LABEL):
            atom.SetProp(CIP_LABEL, atom.GetProp(CIP_LABEL).lower())
            atom.SetBoolProp(IN_STEREO_GROUP, True)
    return molecule


def find_parent(molecule: Chem.Mol) -> Chem.Mol:
    """Returns the neutral form of the main fragment, without counter-ions or solvent."""
    smiles = Chem.MolToSmiles(molecule)
    if _SALT_METAL.search(smiles):
        molecule = rdMolStandardize.MetalDisconnector().Disconnect(molecule)
    elif not re.search(r"[.+]|-\d*\]", smiles):
        return molecule
    fragments = Chem.GetMolFrags(molecule, asMols=True, sanitizeFrags=False)
    # With force, a betaine has the form that it has in its salts.
    neutral = list(map(rdMolStandardize.Uncharger(force=True).uncharge, fragments))
    parent = max(neutral, key=_rank_fragment) if len(neutral) > 1 else neutral[0]
    Chem.SanitizeMol(parent, catchErrors=True)
    Chem.FastFindRings(parent)
    return parent


def _rank_fragment(fragment: Chem.Mol) -> tuple[bool, bool, int, str]:
    is_organic = any(atom.GetAtomicNum() == 6 for atom in list_atoms(fragment))
    is_counter_ion = Chem.MolToSmiles(fragment, isomericSmiles=False) in _get_counter_ions()
    return is_organic, not is_counter_ion, fragment.GetNumAtoms(), Chem.MolToSmiles(fragment)


@cache
def _get_counter_ions() -> frozenset[str]:
    return frozenset(map(Chem.CanonSmiles, _COUNTER_IONS))


def _remove_annotations(molecule: Chem.Mol) -> Chem.Mol:
    molecule = Chem.Mol(molecule)
    for atom in list_atoms(molecule):
        atom.SetAtomMapNum(0)
        atom.SetIsotope(0)
    # Cis and trans refer to two given neighbours, which RemoveHs replaces correctly.
    for bond in list_bonds(molecule):
        bond.SetBondDir(Chem.BondDir.NONE)
        if stereo := _CIS_OR_TRANS.get(bond.GetStereo()):
            bond.SetStereo(stereo)
    options = Chem.RemoveHsParameters()
    options.removeDefiningBondStereo = options.removeDummyNeighbors = True
    options.removeNontetrahedralNeighbors = options.removeHydrides = True
    molecule = Chem.RemoveHs(molecule, options)
    Chem.SetDoubleBondNeighborDirections(molecule)
    Chem.AssignStereochemistry(molecule, cleanIt=True, force=True)
    return molecule


def _resolve_stereo_groups(
    molecule: Chem.Mol, groups: list[list[int]]
) -> tuple[Chem.Mol, list[int]]:
    """An AND or OR group gives only the configuration of its centres relative to each other.

    Returns the same isomer for every way to write the groups, and the indices of those centres.
    """
    if not groups:
        return molecule, []
    editable = Chem.RWMol(molecule)
    editable.SetStereoGroups([])
    relative = [group for group in groups if len(group) > 1]
    relative = relative if len(relative) <= _MAX_STEREO_GROUPS else []
    for index in (index for group in groups if group not in relative for index in group):
        editable.GetAtomWithIdx(index).SetChiralTag(Chem.ChiralType.CHI_UNSPECIFIED)
    isomers = {}
    for choice in product(*(([], group) for group in relative)):
        isomer = Chem.Mol(editable)
        for index in (index for group in choice for index in group):
            isomer.GetAtomWithIdx(index).InvertChirality()
        Chem.AssignStereochemistry(isomer, cleanIt=True, force=True)
        isomers[Chem.MolToSmiles(isomer)] = isomer
    # A meso compound is its own mirror image.
    relative_atoms = [index for group in relative for index in group] if len(isomers) > 1 else []
    return isomers[min(isomers)], relative_atoms


def _has_atropisomer(molecule: Chem.Mol) -> bool:
    return not _ATROPISOMERS.isdisjoint(map(Chem.Bond.GetStereo, list_bonds(molecule)))


def _reorder_canonically(molecule: Chem.Mol, indices: list[int]) -> tuple[Chem.Mol, list[int]]:
    """Returns the molecule as its canonical SMILES parses, and the new values of atom `indices`."""
    parsed = Chem.MolFromSmiles(Chem.MolToSmiles(molecule), _KEEP_HYDROGENS)
    if parsed is None or parsed.GetNumAtoms() != molecule.GetNumAtoms():
        return molecule, indices
    if indices:
        order = list(molecule.GetPropsAsDict(True, True)["_smilesAtomOutputOrder"])
        indices = list(map(order.index, indices))
    return parsed, indices
