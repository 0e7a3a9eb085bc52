"""Every supported file format gives the same data, and an invalid file a specific error."""

import gzip
import tracemalloc
from datetime import datetime

import openpyxl
import pytest
import torch

from tests.train.tables import HEADER, ROWS, as_sdf, as_text, as_xlsx, load_table, write
from train.data.tables.table_file import open_table
from train.errors import UserError

TABLE = [HEADER, *ROWS]
CLEAN = as_text(TABLE)
COMMAS = [HEADER, *([name, smiles, logp.replace(".", ",")] for name, smiles, logp in ROWS)]
NUMBERS = [HEADER, *([name, smiles, float(logp)] for name, smiles, logp in ROWS)]
UNTIDY = [
    ["SMILES and logP; series 1", "", ""],
    ["", "", ""],
    ["Name", " SMILES ", "LogP", ""],
    *([name, f"{smiles}\xa0", f" {logp}", ""] for name, smiles, logp in ROWS[:9]),
    [],
    [" ", "", ""],
    *ROWS[9:],
]

VALID_FILES = {
    "windows.CSV": as_text(TABLE, end="\r\n").encode("utf-8-sig"),
    "old mac.csv": as_text(TABLE, end="\r"),
    "semicolons.csv": as_text(COMMAS, ";"),
    "semicolons and points.csv": "sep=;\n" + as_text(TABLE, ";"),
    "quoted commas.csv": as_text(COMMAS),
    "tabs.csv": as_text(COMMAS, "\t"),
    "bars.txt": as_text(TABLE, "|"),
    "untidy.csv": as_text(UNTIDY),
    "minus.csv": CLEAN.replace(",-", ",\N{MINUS SIGN}"),
    "index.csv": as_text([["", "a\nb", "Canonical_SMILES", "logp"], *([7, *r] for r in ROWS)]),
    "pandas.csv": as_text([["", *HEADER, "format"], *([7, *row, "SMILES"] for row in ROWS)]),
    "table.tsv.gz": gzip.compress(as_text(TABLE, "\t").encode()),
    "numbers.xlsx": as_xlsx([["notes"]], NUMBERS),
    "untidy.xlsx.gz": gzip.compress(as_xlsx(UNTIDY)),
    "spaces.smi": "# made up\nSMILES logp name\n" + "".join(f"{s} {y} {n}\n" for n, s, y in ROWS),
    "tabs.smi": as_text(TABLE, "\t", "\r\n"),
    "records.sdf.gz": gzip.compress(as_sdf(ROWS).replace("\n", "\r\n").encode()),
    "spaced.sdf": as_sdf(ROWS).replace("$$$$\n", "$$$$\n\n"),
    "untitled.sdf": as_sdf(["", *row[1:]] for row in ROWS).replace("$$$$\n", "$$$$\n\n"),
    "escaped.tab": "ID\tsmiles\tlogp\n" + "".join(f'"a \\"b\\""\t"{s}"\t{y}\n' for _, s, y in ROWS),
    "bindingdb.tsv": as_text([["name", "Ligand SMILES", "logp"], *ROWS], "\t"),
    "titled.csv": "List,of,all,my SMILES\n" + CLEAN,
    "commas.smi": as_text([row[1:] for row in TABLE]),
    "library.cxsmiles": as_text([["name", "CXSMILES", "logp"], *ROWS], "\t"),
    "pubchem.csv": as_text(
        [
            ["PUBCHEM_RESULT_TAG", "PUBCHEM_EXT_DATASOURCE_SMILES", "logp"],
            ["RESULT_TYPE", "", "FLOAT"],
            *ROWS,
        ]
    ),
    "unended.sdf": as_sdf(ROWS).removesuffix("\n\n$$$$\n"),
}


def assert_same_data(actual, expected):
    torch.testing.assert_close(vars(actual.graphs), vars(expected.graphs), rtol=0, atol=0)
    torch.testing.assert_close(actual.splits, expected.splits)


@pytest.fixture
def clean(tmp_path):
    return load_table(write(tmp_path / "clean.csv", CLEAN))


def test_reference_csv_is_parsed(clean):
    assert clean.graphs.y[:, 0].tolist() == pytest.approx([float(row[2]) for row in ROWS])
    assert clean.graphs.vertex_ptr[:4].tolist() == [0, 1, 4, 9]
    assert clean.source.lines.tolist() == list(range(2, len(ROWS) + 2))


@pytest.mark.parametrize("name", VALID_FILES)
def test_file_format_matches_reference_csv(tmp_path, clean, name):
    assert_same_data(load_table(write(tmp_path / name, VALID_FILES[name])), clean)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_non_utf8_file_requires_encoding_option(tmp_path, clean, encoding):
    path = write(tmp_path / "table.txt", as_text(TABLE, "\t", "\r\n").encode(encoding))
    with pytest.raises(UserError, match=r"not utf-8 text.*--encoding"):
        load_table(path)
    assert_same_data(load_table(path, encoding=encoding), clean)


@pytest.mark.parametrize("name", ["semicolons.csv", "spreadsheet_export.csv", "tabs.tsv"])
def test_sample_files_match_reference_csv(shared, name):
    assert_same_data(*(load_table(shared / "inputs" / file) for file in (name, "clean.csv")))


INVALID_FILES = {
    "empty.csv": ("\n", "is empty"),
    "header.csv": ("smiles,logp\n", "holds no molecules"),
    "headless.csv": (as_text(ROWS), "no column named 'smiles'.*--smiles-column"),
    "other.csv": (CLEAN.replace("logp", "pKa"), "no column named 'logp': 'name', 'smiles', 'pKa'"),
    "twice.csv": (CLEAN.replace("name", "logp"), "2 columns named 'logp'"),
    "two.csv": (CLEAN.replace("name,smiles", "Smiles,SMILES"), "2 SMILES columns"),
    "unquoted.csv": ("smiles,logp,\nC,1\nCC,1,5,\n", "line 3: the row has 3 cells"),
    "pushed.csv": ("smiles,logp,note\nC,1,\nCO,2,,\nCC,1,5,\n", "1 of 3.*\n.*line 4: .* 4 cells"),
    "slash.csv": ("smiles,logp\nC,1\nC/C=C\\C1,2\n", r"'C/C=C\\C1' cannot"),
    "quote.csv": ('smiles,logp\nC,1\n"CC,2\nCCC,3\n', "line 3: a quotation mark"),
    "mixed.csv": ("smiles;logp\nC;1,5\nCC;2,5\nCCC;1.200\n", "line 4: .*'1.200'.*decimal mark"),
    "thousands.tsv": ("smiles\tlogp\nC\t950\nCC\t1,200\n", "'1,200' could be .*--decimal ,"),
    "cut.csv.gz": (gzip.compress(CLEAN.encode())[:-30], "not a complete gzip file"),
    "plain.csv.gz": (CLEAN, "not a complete gzip file"),
    "text.xlsx": (CLEAN, "not a valid xlsx"),
    "old.xls": (CLEAN, r"Save it as one of .*\.xlsx"),
    "ditto.tsv": ('smiles\tlogp\tby\nC\t1\tA\nCN\t2\t"\nCC\t3\tB\nCO\t4\t"\n', "line 3: .* line 5"),
    "codes.tsv": ("structure\tcodes\tlogp\n" + "C\ta,b,c,d\t1\n" * 3, "line 1 holds 'structure'"),
    "long.csv.gz": (gzip.compress(b"smiles\n" + b"C" * 2**21), "line 2: .* limit of 1,000,000"),
    "joined.sdf": (as_sdf(ROWS).replace("$$$$\n", "", 1), r"line 1: the record has no \$\$\$\$"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_error_reports_cause(tmp_path, name):
    content, message = INVALID_FILES[name]
    with pytest.raises(UserError, match=message):
        load_table(write(tmp_path / name, content))


def test_name_without_smiles_is_not_parsed_as_smiles(tmp_path):
    def read_structures(text):
        return [row.structure for row in open_table(write(tmp_path / "m.smi", text)).rows()]

    assert read_structures("\tCO\n  CCO ethanol\n N\nCC\n") == ["", "CCO", "", "CC"]
    assert read_structures("  CO\n  CCO\n") == ["CO", "CCO"]


def test_decimal_option_sets_decimal_mark(tmp_path):
    path = write(tmp_path / "t.tsv", "smiles\tlogp\nC\t1,100\nCC\t1,200\nCO\t3\nCN\t4\n")
    assert load_table(path, decimal=",").graphs.y[:, 0].tolist() == pytest.approx([1.1, 1.2, 3, 4])


def read_cells(path):
    return [row.cells for row in open_table(path).rows()]


def test_smi_lines_with_an_extension_or_commas(tmp_path):
    racemate = "C[C@H](N)CO |&1:1|"
    path = write(tmp_path / "m.smi", f"{racemate} first one\n{racemate}\nCCO,third,1.5\n")
    assert read_cells(path) == [[racemate, "first one"], [racemate, ""], ["CCO", "third,1.5"]]
    write(path, f"smiles id logp\n{racemate} a 1\n")
    assert read_cells(path) == [[racemate, "a", "1"]]


def test_multiline_cell_is_not_parsed_as_rows(tmp_path):
    rows = [["CCO", "dry\nthen, weigh"], ["CCN", ""]]
    assert read_cells(write(tmp_path / "t.csv", [["smiles", "note"], *rows])) == rows


@pytest.mark.parametrize("name", ["t.csv", "t.smi", "t.sdf"])
def test_memory_does_not_grow_with_blank_lines(tmp_path, name):
    first = as_sdf(ROWS[:1]) if name == "t.sdf" else "smiles\nC\n"
    path = write(tmp_path / name, first + "\n" * 100_000)
    tracemalloc.start()
    try:
        assert len(read_cells(path)) == 1
        assert tracemalloc.get_traced_memory()[1] < 700_000
    finally:
        tracemalloc.stop()


def test_too_many_empty_rows_in_single_column_are_rejected(tmp_path):
    with pytest.raises(UserError, match="line 3: more than 10,000 empty rows"):
        read_cells(write(tmp_path / "t.csv", "smiles\nC\n" + "\n" * 10_001 + "C\n"))


def test_xlsx_identifiers_and_dates_are_read_as_shown_and_labels_are_not_rounded(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["id", "date", "smiles", "logp", "ki"])
    book.active.append([12, datetime(2024, 3, 1), "CCO", 0.125, 7])
    for cell, number_format in (("A2", '"CPD-"00000'), ("D2", "0.0"), ("E2", '0" nM"')):
        book.active[cell].number_format = number_format
    book.save(tmp_path / "t.xlsx")
    assert read_cells(tmp_path / "t.xlsx") == [["CPD-00012", "2024-03-01", "CCO", "0.125", "7"]]
