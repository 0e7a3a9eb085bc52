"""Molecules as graphs, and the default data set that is made of them."""

import logging

import pytest
import torch
from rdkit import Chem, RDConfig

from schur_triton.data.graphs import Graphs
from train.data import load
from train.data.benchmarks import nci
from train.errors import UserError
from train.featurizers.molecules import featurize_molecules, get_atom_types, get_bond_types
from train.featurizers.ogb_import import import_ogb


def featurize_smiles(*smiles, y=None):
    return featurize_molecules([Chem.MolFromSmiles(text) for text in smiles], y)


@pytest.mark.parametrize(
    "smiles", ["C", "[Na+]", "CC(=O)[O-].[Na+]", "Cl[C@H](/C=C/C)Br", "c1ccc2ccccc2c1"]
)
def test_features_match_ogb(smiles):
    ogb_graph = import_ogb("ogb.utils").smiles2graph(smiles)
    expected = Graphs.from_edge_index(
        torch.tensor(ogb_graph["edge_index"]),
        ogb_graph["num_nodes"],
        torch.tensor(ogb_graph["node_feat"]),
        torch.tensor(ogb_graph["edge_feat"]),
    )
    torch.testing.assert_close(vars(featurize_smiles(smiles)), vars(expected))


def test_molecules_without_bonds_keep_indices_and_labels():
    graphs = featurize_smiles("C", "CCO", "[Na+]", y=torch.tensor([1.0, 2.0, 3.0]))
    assert graphs.vertex_ptr.tolist() == [0, 1, 4, 5]
    assert graphs.edge_ptr.tolist() == [0, 0, 2, 2]
    assert graphs.edges.tolist() == [[1, 2], [2, 3]]
    assert graphs.y.tolist() == [[1], [2], [3]]


def test_empty_input_gives_empty_graphs():
    graphs = featurize_smiles()
    assert (len(graphs), graphs.x.shape, graphs.edge_attr.shape) == (0, (0, 9), (0, 3))


def test_unlisted_values_take_the_last_category():
    assert featurize_smiles("*C").x[0, 0] == get_atom_types()[0] - 1
    assert featurize_smiles("Cl[Pt@SP1](Cl)(N)N").x[1, 1] == get_atom_types()[1] - 1
    assert featurize_smiles("N->[Pt]").edge_attr[0, 0] == get_bond_types()[0] - 1


def test_atropisomer_takes_the_last_stereo_category_and_is_left_unchanged():
    molecule = Chem.MolFromSmiles("Cc1ccccc1-c1ccccc1C")
    expected = featurize_molecules([molecule])
    expected.edge_attr[expected.edges.tolist().index([6, 7]), 1] = get_bond_types()[1] - 1
    axis = molecule.GetBondBetweenAtoms(6, 7)
    axis.SetStereo(Chem.BondStereo.STEREOATROPCW)
    assert featurize_molecules([molecule]).edge_attr.equal(expected.edge_attr)
    assert axis.GetStereo() == Chem.BondStereo.STEREOATROPCW


@pytest.mark.parametrize("molecule", [None, Chem.Mol()])
def test_missing_or_empty_molecule_raises(molecule):
    with pytest.raises(ValueError, match="molecule 1 "):
        featurize_molecules([Chem.MolFromSmiles("C"), molecule])


def test_default_dataset_statistics_and_cache(monkeypatch):
    dataset = load(None)
    graphs, count = dataset.graphs, len(dataset.graphs)
    assert (dataset.name, dataset.metric, dataset.classification) == ("nci-5k", "mae", False)
    assert 4800 < count < 4950  # What RDKit accepts varies a little with its version.
    assert len(dataset.splits["val"]) == len(dataset.splits["test"]) == count // 10
    assert torch.cat(list(dataset.splits.values())).sort().values.equal(torch.arange(count))
    assert graphs.y.shape == (count, 1)
    assert float(graphs.y.std()) == pytest.approx(2.5, abs=0.1)
    assert (graphs.x < torch.tensor(dataset.vertex_types)).all()
    monkeypatch.setattr(nci, "_build_graphs", lambda *_: pytest.fail("built again"))
    assert load("NCI-5k").graphs.y.equal(graphs.y)


def test_default_dataset_drops_invalid_and_duplicate_molecules(
    tmp_path, monkeypatch, caplog, capfd
):
    aspirin, aspirin_again = "CC(=O)Oc1ccccc1C(=O)O", "OC(=O)C1=CC=CC=C1OC(C)=O"
    smiles = [aspirin, "C(C)(C)(C)(C)C", "C1CC", aspirin_again, *("C" * n for n in range(1, 10))]
    (tmp_path / "NCI").mkdir()
    (tmp_path / "NCI/first_5K.smi").write_text("".join(f"{text}\t7\n" for text in smiles))
    monkeypatch.setattr(RDConfig, "RDDataDir", str(tmp_path))
    with caplog.at_level(logging.INFO):
        dataset = load(None)
    assert caplog.messages == [
        "first_5K.smi: kept 10 molecules; left out 2 that RDKit rejects and 1 duplicates"
    ]
    assert capfd.readouterr() == ("", "")
    assert float(dataset.graphs.y[0]) == pytest.approx(1.31 - 1.58, abs=0.01)  # logP - SA
    assert {split: indices.tolist() for split, indices in dataset.splits.items()} == {
        "train": [2, 8, 4, 9, 1, 6, 7, 3],
        "val": [0],
        "test": [5],
    }


def test_missing_rdkit_data_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(RDConfig, "RDDataDir", str(tmp_path))
    with pytest.raises(UserError, match=r"first_5K\.smi is missing"):
        load(None)
