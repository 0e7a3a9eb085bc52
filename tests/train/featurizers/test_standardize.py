"""All notations of a molecule give one graph, and distinct molecules give distinct graphs."""

import random
from itertools import combinations, pairwise

import networkx as nx
import pytest
from rdkit import Chem
from rdkit.Chem.rdEnumerateStereoisomers import StereoEnumerationOptions, StereoisomerEnumerator

from tests.train.tables import read_csv
from train.featurizers.structures import parse_structures

FEATURES = ["ogb-cip-2", "ogb-2", "zinc-2"]
TESTOSTERONE = "C[C@]12CC[C@H]3[C@@H](CCC4=CC(=O)CC[C@]34C)[C@@H]1CC[C@@H]2O"
MOLECULES = [
    *(TESTOSTERONE, "C[C@H](N)CO", "N[C@H]1CC[C@@H](O)CC1", "C1CC[C@H]2CCCC[C@@H]2C1"),
    *(r"C1=C\CCCCCCCC/1", r"C/C=C/C=C\C(=O)O", "C=CCl", "CC[S@](C)=O", "CC(=N)CC"),
    *("Cc1ccccc1O", "c1ccc2c(c1)ccc1ncccc12", "C[C@H]([NH3+])C(=O)[O-]", "c1cc[nH]c1"),
]


def hash_graphs(texts, features="ogb-cip-2", notation="smiles"):
    """Returns for each text its error, or a hash that isomorphic graphs share."""
    parsed = parse_structures(texts, notation, features)
    graphs = parsed.arrays.graphs()
    graph = nx.Graph()
    graph.add_nodes_from((index, {"x": str(row)}) for index, row in enumerate(graphs.x.tolist()))
    for (start, end), row in zip(graphs.edges.tolist(), graphs.edge_attr.tolist(), strict=True):
        graph.add_edge(start, end, attr=str(row))
    bounds = graphs.vertex_ptr.tolist()
    hashes = (
        nx.weisfeiler_lehman_graph_hash(graph.subgraph(range(*pair)).copy(), "attr", "x", 8)
        for pair in pairwise(bounds)
    )
    return [error or next(hashes) for error in parsed.errors]


def generate_notations(smiles, generator):
    """Random atom orders: plain, Kekulé, with atom maps, with hydrogens and with deuterium."""
    original = Chem.MolFromSmiles(smiles)
    mapped, with_hydrogens, deuterated = (
        Chem.Mol(original),
        Chem.AddHs(original),
        Chem.AddHs(original),
    )
    map_numbers = generator.sample(range(1, 1000), original.GetNumAtoms())
    for atom, number in zip(mapped.GetAtoms(), map_numbers, strict=True):
        atom.SetAtomMapNum(number)
    for atom in deuterated.GetAtoms():
        if atom.GetAtomicNum() == 1 and generator.random() < 0.3:
            atom.SetIsotope(2)
    variants = (original, False), (original, True), (mapped, False), (with_hydrogens, False)
    return [
        Chem.MolToRandomSmilesVect(molecule, 1, generator.randrange(1, 2**31), kekuleSmiles=kekule)[
            0
        ]
        for molecule, kekule in (*variants, (deuterated, False))
    ]


def find_inconsistent(molecules, features):
    generator = random.Random(0)
    notations = ([smiles, *generate_notations(smiles, generator)] for smiles in molecules)
    return [texts for texts in notations if len(set(hash_graphs(texts, features))) > 1]


@pytest.fixture
def real_molecules(shared):
    rows = read_csv(shared / "data/bbbp/raw/BBBP.csv")
    return [row["smiles"] for row in rows if set(row["smiles"]) & set("@/")][::12]


@pytest.mark.parametrize("features", FEATURES)
def test_graph_is_invariant_to_notation(features):
    assert find_inconsistent(MOLECULES, features) == []


@pytest.mark.parametrize("features", FEATURES)
def test_graph_of_bbbp_molecule_is_invariant_to_notation(real_molecules, features):
    assert find_inconsistent(real_molecules, features) == []


@pytest.mark.parametrize("add_hydrogens", [False, True])
def test_molblock_gives_the_graph_of_its_smiles(add_hydrogens):
    molecules = map(Chem.MolFromSmiles, MOLECULES)
    blocks = [Chem.MolToMolBlock(Chem.AddHs(m) if add_hydrogens else m) for m in molecules]
    assert hash_graphs(blocks, notation="molblock") == hash_graphs(MOLECULES)


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize(
    "notations",
    [
        ("C[C@H](N)CO", "[CH3:5][C@H:4]([NH2:3])[CH2:2][OH:1]"),
        ("CC(C)O", "[CH3:1][C@H:2]([CH3:3])[OH:4]", "[13CH3][C@H](C)O"),
        ("C=CCl", "[H]/C=C/Cl"),
        (r"C1=C\CCCCCCCC/1", r"[H]/C1=C(\[H])CCCCCCCC1"),
        ("COc1ccccc1", "[2H]C([2H])([2H])Oc1ccccc1"),
        ("CCO", "C[C@H]([2H])O"),
        ("CC(=N)CC", "[H]/N=C(/C)CC"),
        ("CC(N)CO", "C[C@H](N)CO |&1:1|", "C[C@@H](N)CO |&1:1|", "C[C@@H](N)CO |o1:1|"),
        ("C[C@H](N)CO", "C[C@H](N)CO |a:1|"),
        ("C[C@H](N)[C@H](C)O |&1:1,3|", "C[C@@H](N)[C@@H](C)O |&1:1,3|"),
        ("N[C@H]1CC[C@H](O)CC1", "N[C@@H]1CC[C@@H](O)CC1 |&1:1,4|"),
    ],
)
def test_equivalent_notations_give_equal_graphs(notations, features):
    assert len(set(hash_graphs(notations, features))) == 1


def test_racemates_of_diastereomers_differ_from_each_other_and_from_their_enantiomers():
    isomers = ["C[C@H](N)[C@H](C)O", "C[C@H](N)[C@@H](C)O", "C[C@@H](N)[C@@H](C)O"]
    racemates = [f"{smiles} |&1:1,3|" for smiles in isomers[:2]]
    assert len(set(hash_graphs([*isomers, *racemates, "CC(N)C(C)O"]))) == 6


def assert_stereoisomers_differ(smiles):
    options = StereoEnumerationOptions()
    options.onlyUnassigned, options.maxIsomers, options.randomSeed = False, 64, 1
    isomers = iter(StereoisomerEnumerator(Chem.MolFromSmiles(smiles), options, False).next, None)
    by_inchi = {Chem.MolToInchi(isomer): Chem.MolToSmiles(isomer) for isomer in isomers}
    hashes = dict(zip(by_inchi.values(), hash_graphs([*by_inchi.values()]), strict=True))
    assert [pair for pair in combinations(hashes, 2) if hashes[pair[0]] == hashes[pair[1]]] == []
    return len(hashes)


@pytest.mark.parametrize(
    ("smiles", "isomer_count"),
    [
        ("N[C@H]1CC[C@@H](O)CC1", 2),
        ("O[C@H]1C[C@@H](N)C1", 2),
        ("C1CC[C@H]2CCCC[C@H]2C1", 2),
        ("C[C@H]1C[C@H](C)C[C@H](C)C1", 2),
        ("O[C@H]1[C@H](O)[C@@H](O)[C@H](O)[C@@H](O)[C@@H]1O", 9),
        ("C1=CCCCCCCCC1", 2),
    ],
)
def test_ring_isomers_are_different_graphs(smiles, isomer_count):
    assert assert_stereoisomers_differ(smiles) == isomer_count


def test_stereoisomers_of_real_molecules_are_different_graphs(real_molecules):
    assert sum(map(assert_stereoisomers_differ, real_molecules[::6])) > 50


def test_data_version_1_features_are_unchanged():
    isomers = ["N[C@H]1CC[C@@H](O)CC1", "N[C@H]1CC[C@H](O)CC1"]
    assert parse_structures(isomers, "smiles", "ogb-cip").arrays.x[1::8, 1].tolist() == [3, 3]
    assert parse_structures(["[2H]OC"], "smiles", "ogb").arrays.num_atoms.tolist() == [3]


def test_abbreviation_in_an_atom_alias_is_an_error():
    block = Chem.MolToMolBlock(Chem.MolFromSmiles("Cc1ccccc1"))
    blocks = [block.replace("M  END", f"A    1\n{alias}\nM  END") for alias in ("OMe", "CH3")]
    errors = parse_structures(blocks, "molblock", "ogb-cip-2").errors
    assert "atom 1 is C but has the alias 'OMe'" in errors[0] and not errors[1]


@pytest.mark.parametrize("identity", ["molecule", "scaffold"])
def test_salts_have_the_identity_of_their_parent(identity):
    families = [
        ("NC1CC1", "NC1CC1.Cl", "[Cl-].[NH3+]C1CC1", "NC1CC1.Cc1ccc(cc1)S(=O)(=O)O"),
        ("OC(=O)c1ccccc1", "[Na+].[O-]C(=O)c1ccccc1", "[Na]OC(=O)c1ccccc1", "O.OC(=O)c1ccccc1"),
        ("c1ccncc1", "c1cc[nH+]cc1.[Br-]", "[cH:1]1ccncc1", "c1ccncc1.c1ccncc1"),
        ("[O-]C(=O)C[N+]1(C)CCCC1", "OC(=O)C[N+]1(C)CCCC1.[Cl-]"),
    ]
    identities = [
        set(parse_structures(family, "smiles", "ogb-cip-2", identity).identities)
        for family in families
    ]
    assert [len(family) for family in identities] == [1] * 4 and len(set.union(*identities)) == 4
