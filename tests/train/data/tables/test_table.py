"""Invalid rows, labels and splits of tables."""

import math

import numpy as np
import pytest
from rdkit import Chem
from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

from tests.train.tables import HEADER, ROWS, SMILES, load_table, with_column, write
from train.data.splits import complete_split
from train.data.tables import table
from train.data.tables.labels import read_labels
from train.errors import UserError
from train.featurizers import structures
from train.featurizers.structures import parse_structures
from train.tasks.targets import Target

NAN = math.nan


def test_invalid_rows_are_reported_by_line_and_optionally_skipped(tmp_path, capfd):
    invalid_rows = {
        "the SMILES 'C1CC' cannot be parsed": ("C1CC", "1"),
        "the SMILES is empty": ("", "1"),
        "valence": ("C(C)(C)(C)(C)C", "1"),
        "'CC O' cannot": ("CC O", "1"),
        "the character 'é'": ("CCé", "1"),
        "the column 'logp' holds '<0.1', which is not a number": ("CCN", "<0.1"),
        "holds 'high'": ("CCS", "high"),
        "holds 'inf'": ("CCF", "inf"),
        "holds '1e99'": ("CCI", "1e99"),
    }
    rows = [
        HEADER,
        ["two\nlines", "C", "0.5"],
        [],
        *(["", *r] for r in invalid_rows.values()),
        *ROWS[1:],
    ]
    path = write(tmp_path / "bad.csv", rows)
    with pytest.raises(UserError, match="--skip-invalid") as raised:
        load_table(path)
    dataset = load_table(path, skip_invalid=True)
    assert list(dataset.source.skipped) == list(range(5, 5 + len(invalid_rows)))
    for (line, reason), expected in zip(dataset.source.skipped.items(), invalid_rows, strict=True):
        assert expected in reason and f"line {line}: {reason}" in str(raised.value)
    assert dataset.graphs.y[:, 0].tolist() == pytest.approx([0.5, *(float(r[2]) for r in ROWS[1:])])
    sizes = [Chem.MolFromSmiles(smiles).GetNumAtoms() for smiles in SMILES]
    assert dataset.graphs.vertex_ptr.diff().tolist() == sizes
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("smiles", "message"),
    [
        ("C" * 2001, "2,001 heavy atoms; the limit is 2,000"),
        ("C1CC1" * 301, "301 rings; the limit is 300"),
        ("C" * 10**6, "1,000,000 characters"),
    ],
    ids=["atoms", "rings", "characters"],
)
def test_oversized_molecule_is_rejected_before_ring_perception(monkeypatch, smiles, message):
    get_options = structures._get_parser_options
    monkeypatch.setattr(
        structures,
        "_get_parser_options",
        lambda sanitize, *_: pytest.fail("sanitized") if sanitize else get_options(sanitize),
    )
    assert message in parse_structures([smiles], "smiles", "ogb").errors[0]


def test_size_limit_is_inclusive_and_valence_overflow_is_row_error():
    errors = parse_structures(["C" * 2000, "[Fe]" + "(C)" * 200], "smiles", "ogb").errors
    assert not errors[0] and "an atom with too many bonds" in errors[1]


def test_chirality_feature_is_invariant_to_smiles_notation():
    alanines = ["C[C@H](N)C(=O)O", "N[C@@H](C)C(=O)O", "C[C@@H](N)C(=O)O"]
    centres = parse_structures(alanines, "smiles", "ogb-cip").arrays.x[1::6, 1].tolist()
    assert centres[0] == centres[1] != centres[2]


@pytest.mark.parametrize(
    ("cells", "requested_task", "task", "classes", "values"),
    [
        ("1.5 NA 2e1", None, "regression", (), [1.5, NAN, 20]),
        ("1 0.0 #N/A", None, "binary", ("0", "1"), [1, 0, NAN]),
        ("1 0", "regression", "regression", (), [1, 0]),
        ("1 -1", "binary", "binary", ("-1", "1"), [1, 0]),
        ("TRUE False true", None, "binary", ("False", "TRUE"), [1, 0, 1]),
        ("Active inactive", None, "binary", ("inactive", "Active"), [1, 0]),
        ("BBB+ BBB-", None, "binary", ("BBB-", "BBB+"), [1, 0]),
        ("blocker non-blocker", None, "binary", ("non-blocker", "blocker"), [1, 0]),
        ("b c a", None, "multiclass", ("a", "b", "c"), [1, 2, 0]),
        ("10 2 3 2.0", "multiclass", "multiclass", ("2", "3", "10"), [2, 0, 1, 0]),
        ("1 2A 2B", "multiclass", "multiclass", ("1", "2A", "2B"), [0, 1, 2]),
    ],
)
def test_task_is_inferred_from_labels(cells, requested_task, task, classes, values):
    labels = read_labels("y", cells.split(), requested_task, None, ",")
    assert (labels.target, labels.errors) == (Target("y", task, classes), {})
    np.testing.assert_array_equal(labels.values, values)


@pytest.mark.parametrize(
    ("cells", "requested_task", "message"),
    [
        ("NA nan", None, "no label"),
        ("5nM 7nM >10nM", None, "text such as '5nM'"),
        ("0 1 2", "binary", "3 distinct labels"),
        (" ".join(SMILES[0] * n for n in range(1, 102)), None, "101 distinct labels"),
    ],
    ids=range(4),
)
def test_invalid_target_column_is_rejected(cells, requested_task, message):
    with pytest.raises(UserError, match=message):
        read_labels("y", cells.split(), requested_task, None, ",")


@pytest.mark.parametrize(
    ("classes", "invalid_row"),
    [(("0", "1"), ["mean", "", "", "0.48"]), (("no", "yes"), [*HEADER, "y"])],
)
def test_task_inference_ignores_skipped_rows(tmp_path, classes, invalid_row):
    path = write(tmp_path / "t.csv", [*with_column("y", classes * len(ROWS)), invalid_row])
    assert load_table(path, ("y",), skip_invalid=True).targets == (Target("y", "binary", classes),)


def test_smiles_column_without_molecules_is_reported(tmp_path):
    with pytest.raises(UserError, match="Check --smiles-column"):
        load_table(write(tmp_path / "t.csv", [HEADER, *ROWS]), smiles_column="name")


def test_scaling_uses_non_missing_training_labels(tmp_path):
    cells = [["", "NA", str(1000 + n * n)][n % 3] for n in range(len(ROWS))]
    dataset = load_table(write(tmp_path / "t.csv", with_column("mp", cells)), ("logp", "mp"))
    train = dataset.graphs.y[dataset.splits["train"], 1].numpy()
    target = dataset.targets[1]
    assert (target.mean, target.scale) == pytest.approx((np.nanmean(train), np.nanstd(train)))
    single_target = load_table(tmp_path / "t.csv", ("mp",))
    assert len(single_target.graphs) == 8 and set(single_target.source.skipped.values()) == {
        "the row has no label"
    }


def test_random_split_is_stratified_and_groups_duplicates():
    groups = np.r_[np.arange(900), np.arange(100)]
    strata = groups >= 870
    split_ids, other = (
        complete_split(np.zeros(1000, int), groups, strata, seed) for seed in (0, 1)
    )
    assert np.bincount(split_ids).tolist() == [800, 100, 100]
    assert np.bincount(split_ids[strata]).tolist() == [24, 3, 3]
    assert (split_ids[:100] == split_ids[900:]).all() and (split_ids != other).any()


def test_scaffold_splits_are_disjoint(tmp_path):
    dataset = load_table(write(tmp_path / "t.csv", [HEADER, *ROWS]), split="scaffold")
    scaffolds = [
        {MurckoScaffoldSmiles(SMILES[n]) for n in split} for split in dataset.splits.values()
    ]
    assert all(scaffolds) and sum(map(len, scaffolds)) == len(set.union(*scaffolds))


def test_split_column_is_used_and_empty_split_is_filled_from_training(tmp_path):
    split_names = ["Test "] * 5 + ["TRAIN"] * 20
    dataset = load_table(
        write(tmp_path / "t.csv", with_column("Set", split_names)), split_column="set"
    )
    assert sorted(dataset.splits["test"].tolist()) == [0, 1, 2, 3, 4]
    assert [len(split) for split in dataset.splits.values()] == [18, 2, 5]
    split_names[1] = "tset"
    with pytest.raises(UserError, match="line 3: the split is 'tset'"):
        load_table(write(tmp_path / "t.csv", with_column("Set", split_names)), split_column="set")


def test_cache_hits_until_file_is_modified(tmp_path, monkeypatch):
    path = write(tmp_path / "t.csv", [HEADER, *ROWS])
    atoms = load_table(path).graphs.num_vertices
    with monkeypatch.context() as patch:
        patch.setattr(table, "parse_structures", lambda *_, **__: pytest.fail("parsed again"))
        assert load_table(path).graphs.num_vertices == atoms
    write(path, path.read_text("utf-8").replace("CCCCCl", "CCCCl"))
    assert load_table(path).graphs.num_vertices == atoms - 1
