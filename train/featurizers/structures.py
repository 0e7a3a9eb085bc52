"""Parses SMILES and molblocks into feature arrays, with an error message for each failure."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import batched
from typing import Literal, NamedTuple

from rdkit import Chem, rdBase
from rdkit.Chem.Scaffolds import MurckoScaffold

from train.featurizers import molecules
from train.featurizers.molecules import Features, MoleculeArrays, StructureError, is_standardized
from train.featurizers.standardize import find_parent, standardize_molecule

MAX_ATOMS = 2_000
MAX_RINGS = 300
MAX_LENGTH = 50_000
CHUNK_SIZE = 256

Notation = Literal["smiles", "molblock"]
Identity = Literal["molecule", "scaffold"]

# A SMILES has a character for each atom and two for each ring.
_MAX_UNCHECKED_LENGTH = min(MAX_ATOMS, 2 * MAX_RINGS)
_STEREO_SYMBOL = re.compile(r"[@/\\]")
# An extension, or a bracket atom with an isotope, an atom map or hydrogen itself.
_ANNOTATION = re.compile(r"\||\[(\d|#|H[^a-z])|:\d+\]")


class ParsedChunk(NamedTuple):
    """A parsed chunk of structures.

    Attributes:
        arrays: The features of the structures that have no error.
        errors: For each structure, its error message, or "".
        identities: For each structure, the canonical SMILES of its molecule or scaffold, or "".
            With standardised features it is that of the parent structure.
    """

    arrays: MoleculeArrays
    errors: list[str]
    identities: list[str]


def split_into_chunks[Item](items: Iterable[Item]) -> Iterator[list[Item]]:
    return map(list, batched(items, CHUNK_SIZE))


def parse_structures(
    texts: Sequence[str], notation: Notation, features: Features, identity: Identity | None = None
) -> ParsedChunk:
    """Parses and featurizes `texts`. `identity` selects what `ParsedChunk.identities` holds."""
    encoded, errors, identities = [], [""] * len(texts), [""] * len(texts)
    with rdBase.BlockLogs():
        for index, text in enumerate(texts):
            try:
                molecule, has_stereo = _parse_structure(text, notation, features)
                encoded.append(molecules.encode_molecule(molecule, features, has_stereo))
            except StructureError as error:
                errors[index] = str(error)
                continue
            if identity:
                parent = find_parent(molecule) if is_standardized(features) else molecule
                identities[index] = _compute_identity(parent, identity)
    return ParsedChunk(molecules.concatenate_molecules(encoded, features), errors, identities)


def quote_text(text: str) -> str:
    """Truncates and quotes `text`. Backslashes are not escaped, so a SMILES stays searchable."""
    return repr(text if len(text) <= 60 else f"{text[:57]}...").replace("\\\\", "\\")


def is_valid_smiles(text: str) -> bool:
    return not parse_structures([text], "smiles", "ogb").errors[0]


def _parse_structure(text: str, notation: Notation, features: Features) -> tuple[Chem.Mol, bool]:
    """Returns the molecule, and whether it may specify stereochemistry."""
    parse = _parse_smiles if notation == "smiles" else _parse_molblock
    if not is_standardized(features):
        return parse(text, keep_hydrogens=False), True
    molecule = parse(text, keep_hydrogens=True)
    if notation == "smiles":
        has_annotations = bool(_ANNOTATION.search(text))
        has_stereo = bool(_STEREO_SYMBOL.search(text))
    else:
        _check_aliases(molecule)
        smiles = Chem.MolToSmiles(molecule)
        has_stereo = "@" in smiles or any(map(Chem.Bond.GetStereo, molecules.list_bonds(molecule)))
        has_annotations = has_stereo or bool(_ANNOTATION.search(smiles))
    # OGB's features of such a molecule do not depend on its notation. ZINC's Kekulé form does.
    if not (has_annotations or has_stereo or features == "zinc-2"):
        return molecule, False
    try:
        return standardize_molecule(molecule, features, has_annotations), True
    except (ValueError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise StructureError(f"RDKit cannot standardise the molecule: {reason}") from error


def _check_aliases(molecule: Chem.Mol) -> None:
    """RDKit ignores the text that a drawing shows for an atom, such as OMe on a carbon."""
    for atom in molecules.list_atoms(molecule):
        if atom.HasProp("molFileAlias") and atom.GetAtomicNum():
            alias, symbol = atom.GetProp("molFileAlias").strip(), atom.GetSymbol()
            if not re.fullmatch(rf"(H\d?)?{symbol}H?\d*[-+]?|\d*", alias):
                raise StructureError(
                    f"atom {atom.GetIdx() + 1} is {symbol} but has the alias {quote_text(alias)}; "
                    "expand the abbreviations in the drawing"
                )


@cache
def _get_parser_options(sanitize: bool, keep_hydrogens: bool = True) -> "Chem.SmilesParserParams":
    options = Chem.SmilesParserParams()
    # Otherwise RDKit parses text after a space as a name, and reads "CC O" as ethane.
    options.parseName = False
    options.sanitize, options.removeHs = sanitize, not keep_hydrogens
    return options


def _parse_smiles(text: str, keep_hydrogens: bool) -> Chem.Mol:
    text = text.strip()
    if not text:
        raise StructureError("the SMILES is empty")
    if len(text) > MAX_LENGTH:
        raise StructureError(
            f"the SMILES has {len(text):,} characters; the limit is {MAX_LENGTH:,}"
        )
    # RDKit stops at such a character, and returns the atoms before it.
    if non_ascii := re.search("[^ -~]", text):
        raise StructureError(f"the SMILES {quote_text(text)} holds the character {non_ascii[0]!r}")
    if len(text) > _MAX_UNCHECKED_LENGTH:
        _check_size(Chem.MolFromSmiles(text, _get_parser_options(sanitize=False)))
    molecule = Chem.MolFromSmiles(text, _get_parser_options(True, keep_hydrogens))
    if molecule is None or not molecule.GetNumAtoms():
        problem = _describe_error(Chem.MolFromSmiles(text, _get_parser_options(sanitize=False)))
        raise StructureError(f"the SMILES {quote_text(text)} {problem}")
    return molecule


def _parse_molblock(text: str, keep_hydrogens: bool) -> Chem.Mol:
    unsanitized = Chem.MolFromMolBlock(text, sanitize=False)
    _check_size(unsanitized)
    molecule = Chem.MolFromMolBlock(text, removeHs=not keep_hydrogens)
    if molecule is None or not molecule.GetNumAtoms():
        raise StructureError(f"the structure {_describe_error(unsanitized)}")
    return molecule


def _check_size(mol: Chem.Mol | None) -> None:
    """Runs before RDKit's ring perception, which is very slow on huge molecules."""
    if mol is None or (mol.GetNumAtoms() <= MAX_ATOMS and mol.GetNumBonds() <= MAX_RINGS):
        return
    atoms = mol.GetNumHeavyAtoms() + sum(not a.GetAtomicNum() for a in mol.GetAtoms())
    rings = mol.GetNumBonds() - mol.GetNumAtoms() + len(Chem.GetMolFrags(mol))
    for count, limit, unit in ((atoms, MAX_ATOMS, "heavy atoms"), (rings, MAX_RINGS, "rings")):
        if count > limit:
            raise StructureError(f"the molecule has {count:,} {unit}; the limit is {limit:,}")


def _describe_error(unsanitized: Chem.Mol | None) -> str:
    if unsanitized is not None and not unsanitized.GetNumAtoms():
        return "has no atoms"
    try:
        problems = () if unsanitized is None else Chem.DetectChemistryProblems(unsanitized)
    except RuntimeError:  # RDKit keeps a valence in one byte.
        return "has an atom with too many bonds"
    if not problems:
        return "cannot be parsed"
    return f"is not a valid molecule: {' '.join(problems[0].Message().split())[:120]}"


def _compute_identity(molecule: Chem.Mol, identity: Identity) -> str:
    if identity == "molecule":
        return Chem.MolToSmiles(molecule)
    return Chem.MolToSmiles(MurckoScaffold.GetScaffoldForMol(molecule), isomericSmiles=False)
