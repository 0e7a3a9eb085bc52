"""Duplicates of a molecule, and salts of one parent, are always in the same split."""

import json

import numpy as np
import pytest
import torch
from rdkit import Chem
from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

from tests.train.runs import SMALL
from tests.train.tables import ROWS, SMILES, load_table, read_csv, write
from tests.train.tiny_data import write_ogb
from train import experiment
from train.cli.train import main
from train.config.settings import Settings
from train.data import load
from train.data.folds import create_fold_datasets
from train.data.repeats import group_repeats
from train.data.splits import get_permutation, split_by_groups
from train.errors import UserError
from train.featurizers.molecules import featurize_molecules

PARENTS = [f"{'C' * length}{ring}" for length in range(1, 6) for ring in SMILES[8:13]]
# Row `index` has the parent `index // 3`.
FORMS = [form for smiles in PARENTS for form in (smiles, f"Cl.{smiles}", f"[CH3:1]{smiles[1:]}")]


@pytest.fixture
def table(tmp_path):
    rows = ([smiles, index % 7, index // 3 % 2] for index, smiles in enumerate(FORMS))
    return write(tmp_path / "t.csv", [["smiles", "y", "class"], *rows])


def assert_disjoint(splits, get_key):
    keys = [set(map(get_key, split.tolist())) for split in splits.values()]
    assert all(keys) and sum(map(len, keys)) == len(set.union(*keys))


@pytest.mark.parametrize("target", ["y", "class"])
def test_random_split_and_folds_group_rows_by_parent(table, target):
    dataset = load_table(table, (target,))
    _, folds = create_fold_datasets(dataset, 5)
    for variant in (dataset, *folds):
        assert_disjoint(variant.splits, lambda index: index // 3)
    tests = [fold.splits["test"] for fold in folds]
    assert sorted(torch.cat(tests).tolist()) == list(range(len(FORMS)))
    assert [len(test) for test in tests] == [15] * 5
    if target == "class":
        assert {int(dataset.graphs.y[test].sum()) for test in tests} == {6, 9}


def test_folds_group_rows_by_scaffold(table):
    dataset = load_table(table, ("y",), split="scaffold", folds=5)
    for fold in create_fold_datasets(dataset, 5)[1]:
        assert_disjoint(fold.splits, lambda index: MurckoScaffoldSmiles(PARENTS[index // 3]))
    with pytest.raises(UserError, match="more than the 5 groups"):
        create_fold_datasets(dataset, 6)


def test_graphs_without_structures_are_grouped_by_their_main_fragment():
    smiles = ["OC(=O)c1ccccc1", "[Na+].c1ccccc1C([O-])=O", "OC(=O)c1ccncc1", "OC(=O)C1CCCCC1"]
    graphs = featurize_molecules(list(map(Chem.MolFromSmiles, [*smiles, "n1ccc(cc1)C(O)=O"])))
    for has_ogb_features, expected in ((True, [0, 0, 2, 3, 2]), (False, [0, 1, 2, 3, 2])):
        groups = group_repeats(graphs, has_ogb_features, 2).tolist()
        assert list(map(groups.index, groups)) == expected


def test_benchmark_folds_group_duplicates(tmp_path):
    write_ogb(tmp_path, sizes=(100, 10, 10))  # Its graphs repeat after 60.
    subruns = experiment._plan_subruns(load("hiv", tmp_path), Settings(folds=3))
    assert_disjoint(subruns["fold-1"][0].splits, lambda index: index % 60)


def test_split_by_groups_preserves_groups_and_equals_permutation_without_duplicates():
    assert_disjoint(split_by_groups(torch.arange(100) // 3), lambda index: index // 3)
    splits = split_by_groups(torch.arange(105))
    assert [len(split) for split in splits.values()] == [85, 10, 10]
    assert torch.cat([*splits.values()]).equal(get_permutation(105))


def test_split_column_is_preserved_and_overlap_is_reported(tmp_path, capsys, caplog):
    split_names = ["train"] * 19 + ["val"] * 3 + ["test"] * 3
    rows = [
        [smiles, logp, split_name]
        for (_, smiles, logp), split_name in zip(ROWS, split_names, strict=True)
    ]
    rows += [["OCC", 0, "test"], ["NC(N)=O.Cl", 0, "test"]]
    path = write(tmp_path / "t.csv", [["smiles", "y", "set"], *rows])
    options = ["--target", "y", "--split-column", "set", "--out", str(tmp_path / "run")]
    assert main([str(path), *options, *SMALL]) == 0
    assert "2 of 5 test rows have their molecule" in caplog.text
    predictions = read_csv(tmp_path / "run/test_predictions.csv")
    expected = np.sqrt(
        np.mean([(float(r["y"]) - float(r["y_pred"])) ** 2 for r in predictions[:3]])
    )
    overlap = json.loads((tmp_path / "run/result.json").read_text())["test_overlap"]
    assert (len(predictions), overlap) == (
        5,
        {"rows": 2, "test_without": pytest.approx(expected, 1e-4)},
    )
    assert (
        f"2 rows whose molecule is in training too: {expected:.3f}"[:-1] in capsys.readouterr().out
    )


def test_data_version_1_assigns_folds_round_robin(table):
    dataset = load_table(table, ("y",), data_version=1)
    expected = get_permutation(len(FORMS))[::5]
    assert create_fold_datasets(dataset, 5)[1][0].splits["test"].equal(expected)
