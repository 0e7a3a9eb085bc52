"""Placeholders, typos, bounds and outliers among a table's labels."""

import json
import math

import numpy as np
import pytest

from tests.train.runs import SMALL
from tests.train.tables import ROWS, load_table, read_csv, with_column, write
from train.cli.train import main
from train.data.tables.labels import read_labels
from train.errors import UserError
from train.predict import predict

WORDS = ["active", "inactive"] * 30
NUMBERS = [f"{index / 10}" for index in range(60)]


def read_column(cells, task=None, **options):
    return read_labels("y", cells, task, None, ",", **options)


@pytest.mark.parametrize("marker", ["ND", "n.d.", "-", "None", "?", "not tested"])
@pytest.mark.parametrize(
    ("cells", "task"), [(WORDS, "binary"), (["0", "1"] * 30, "binary"), (NUMBERS, "regression")]
)
def test_placeholder_is_a_missing_label(cells, task, marker):
    labels = read_column([*cells, *[marker] * 20])
    assert (labels.target.task, labels.errors, labels.missing_markers) == (task, {}, {marker: 20})
    assert np.isnan(labels.values).tolist() == [False] * 60 + [True] * 20


@pytest.mark.parametrize(
    ("cells", "task", "classes"),
    [
        ("+ -", None, ("-", "+")),
        ("none toxic", None, ("none", "toxic")),
        ("none low medium high", None, ("high", "low", "medium", "none")),
        ("none agonist antagonist", "multiclass", ("agonist", "antagonist", "none")),
        ("none low high", "binary", ("low", "high")),
    ],
)
def test_none_and_a_minus_sign_can_be_classes(cells, task, classes):
    assert read_column(cells.split() * 10, task).target.classes == classes


def test_ambiguous_none_is_rejected():
    with pytest.raises(UserError, match=r"class \(add --task multiclass\) or a missing label"):
        read_column(["none", "low", "high"] * 10)


@pytest.mark.parametrize(
    ("cells", "rare_labels", "task"),
    [
        (WORDS, ["0"], "binary"),
        (WORDS, ["see note"], "binary"),
        (WORDS, ["actve"] * 3, "binary"),
        (["0", "1"] * 30, ["11"], "binary"),
        (["0", "1"] * 30, ["-999"] * 9, "binary"),
        (["acid", "base", "neutral"] * 20, ["bsae"], "multiclass"),
        (NUMBERS, ["high"], "regression"),
        (NUMBERS, ["-9999.0", "999"], "regression"),
    ],
)
def test_rare_label_is_row_error_and_does_not_change_task(cells, rare_labels, task):
    labels = read_column([*cells, *rare_labels])
    assert (labels.target.task, labels.target.classes) == (task, read_column(cells).target.classes)
    assert list(labels.errors) == list(range(60, 60 + len(rare_labels)))
    assert repr(rare_labels[0]) in labels.errors[60]


@pytest.mark.parametrize(
    ("cells", "task", "class_count"),
    [
        ([*WORDS, "toxic"], "multiclass", 3),
        ([*WORDS, *["inconclusive"] * 5], None, 3),
        (["0", "1"] * 30 + ["2"], "regression", 0),
        (["0", "1", "2"] * 20, None, 0),
        (["5", "40", "99"] * 20, None, 0),
    ],
)
def test_valid_rare_classes_and_non_sentinel_values_are_accepted(cells, task, class_count):
    labels = read_column(cells, task)
    assert (labels.errors, len(labels.target.classes)) == ({}, class_count)


def test_data_version_1_parses_missing_markers_as_classes():
    assert read_column([*WORDS, "ND"], data_version=1).target.classes == (
        "active",
        "inactive",
        "ND",
    )


def test_censored_labels_report_bias_of_skipping(tmp_path, caplog):
    path = write(tmp_path / "t.csv", with_column("y", ["<-5", ">= 3", *NUMBERS]))
    advice = "2 of them hold a bound in 'y'. Skipping them loses the most extreme molecules"
    with pytest.raises(UserError, match=advice):
        load_table(path, ("y",))
    load_table(path, ("y",), skip_invalid=True)
    assert advice in caplog.text


def test_outlier_warning_includes_line_number(tmp_path, caplog):
    load_table(write(tmp_path / "t.csv", with_column("y", NUMBERS)), ("y",))
    assert "in line" not in caplog.text
    load_table(write(tmp_path / "t.csv", with_column("y", ["1", "-470", *NUMBERS])), ("y",))
    assert "-470 in line 3" in caplog.text


def test_skewed_labels_suggest_log10(tmp_path, caplog):
    cells = [10 ** (index / 3) for index in range(len(ROWS))]
    path = write(tmp_path / "t.csv", with_column("nM", cells))
    load_table(path, ("nM",))
    assert "add --log10 'nM'" in caplog.text
    dataset = load_table(path, ("nM",), log10=("nm",))
    assert dataset.targets[0].name == "log10_nM"
    assert dataset.graphs.y[:, 0].tolist() == pytest.approx(list(map(math.log10, cells)))
    with pytest.raises(UserError, match=r"line 2: .* '0', which has no logarithm"):
        load_table(write(path, with_column("nM", [0, *cells])), ("nM",), log10=("nM",))


@pytest.mark.parametrize(("offset", "scale"), [(0, 1e-9), (-1.5e6, 0.01)])
def test_training_is_invariant_to_label_scale_and_offset(tmp_path, capsys, offset, scale):
    cells = [repr(offset + scale * float(row[2])) for row in ROWS]
    path = write(tmp_path / "t.csv", with_column("y", cells))
    for target in ("logp", "y"):
        assert main([str(path), "--target", target, "--out", str(tmp_path / target), *SMALL]) == 0
    expected = scale * json.loads((tmp_path / "logp/result.json").read_text())["test"]
    printed = capsys.readouterr().out.splitlines()[-1].split()[2]
    assert float(printed) == pytest.approx(expected, rel=0.02, abs=0)
    rows = read_csv(tmp_path / "y/test_predictions.csv")
    predictions = predict(tmp_path / "y", [row["molecule"] for row in rows])["y_pred"]
    for actual in (predictions, [float(row["y_pred"]) for row in rows]):
        errors = np.array(actual) - [float(cells[int(row["line"]) - 2]) for row in rows]
        assert np.sqrt(np.mean(errors**2)) == pytest.approx(expected, rel=0.02, abs=0)


@pytest.mark.parametrize("cell", ["#VALUE!", "#DIV/0!", "#NAME?"])
def test_spreadsheet_error_is_never_a_class(cell):
    labels = read_column([*WORDS, *[cell] * 20])
    assert (labels.target.task, sorted(labels.errors)) == ("binary", list(range(60, 80)))
