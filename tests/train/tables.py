"""Small tables of molecules, in each supported file format."""

import csv
import io

import openpyxl
from rdkit import Chem
from rdkit.Chem import Crippen

from train.config.settings import Settings
from train.data import load

SMILES = [
    *("C", "CCO", "[Na+].CC(=O)[O-]", "C[C@H](N)C(=O)O", "C/C=C/CO", "NC(N)=O", "CCCCCl"),
    *("C12C3C4C1C5C2C3C45", "C1CC1", "C1CCOC1", "C1CCNCC1", "c1ccsc1", "c1ccc2ccccc2c1"),
    *(f"{group}c1cc{atom}cc1" for atom in "cn" for group in ("C", "O", "N", "Cl", "CC", "OC")),
]
HEADER = ["name", "smiles", "logp"]
ROWS = [
    [f"é {index}, µ", smiles, f"{Crippen.MolLogP(Chem.MolFromSmiles(smiles)):.3f}"]
    for index, smiles in enumerate(SMILES)
]


def as_text(rows, separator=",", end="\n"):
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=end).writerows(rows)
    return text.getvalue()


def as_xlsx(*sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def as_sdf(rows):
    return "".join(
        f"{name}{Chem.MolToMolBlock(Chem.MolFromSmiles(smiles))}>  <logp>  (1)\n{logp}\n\n$$$$\n"
        for name, smiles, logp in rows
    )


def write(path, content):
    """Takes bytes, text or rows."""
    content = as_text(content) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def with_column(name, cells):
    return [[*HEADER, name], *([*row, cell] for row, cell in zip(ROWS, cells, strict=False))]


def load_table(path, target=("logp",), **options):
    return load(str(path), settings=Settings(target=target, **options))


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))
