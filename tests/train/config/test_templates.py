import csv
from dataclasses import replace

import numpy as np
import pytest
from rdkit import Chem

from schur_triton import Template, find_instances, load_model, paper_templates
from tests.train.tiny_data import write_ogb, write_zinc
from train import describe
from train.cli import train as cli
from train.config.templates import parse_templates
from train.data import load
from train.data.elements import get_element_categories
from train.errors import UserError
from train.featurizers.molecules import featurize_molecules


def test_tokens_parse_to_ordered_unique_templates():
    tokens = ["ring:6,3-4", "clique:3-4", "star:5", "path:2", "shape:C1(CCCC1)N", "paper"]
    assert parse_templates(tokens, None) == (
        *map(Template.cycle, (3, 4, 6)),
        Template.clique(4),
        Template.star(5),
        Template.path(2),
        Template.branched_ring(5, [0]),
        Template.cycle(5),
        *paper_templates()[2:],
    )


@pytest.mark.parametrize(
    ("token", "elements", "message"),
    [
        ("rings:3", None, "'rings:3' is not one of ring:SIZES"),
        ("shape:", None, "is not one of"),
        ("ring:2-5", None, "rising range from 3 to 100"),
        ("shape:C1C", None, "not a SMILES"),
        ("smiles:CN", None, "name no elements; shape:CN takes any"),
        ("smiles:C[Se]", {"C": [0]}, "the element Se"),
        ("smiles:N1****1", {"N": [0]}, "depend on how a graph is numbered"),
    ],
)
def test_invalid_token_is_reported(token, elements, message):
    with pytest.raises(UserError, match=f"Cannot use the template .*{message}"):
        parse_templates([token], elements)


def test_element_categories_depend_on_the_dataset(tmp_path):
    write_zinc(tmp_path)
    write_ogb(tmp_path)
    zinc, hiv = load("zinc", tmp_path), load("hiv", tmp_path)
    assert get_element_categories(zinc)["N"] == [2, 8, 10, 11, 12, 13, 18]
    assert get_element_categories(replace(zinc, name="other")) is None
    graphs = featurize_molecules([Chem.MolFromSmiles(s) for s in ("c1ccccc1", "ClCc1ccncc1")])
    templates = parse_templates(["smiles:n1ccccc1", "smiles:ClC"], get_element_categories(hiv))
    assert [instances[:, 0].tolist() for instances in find_instances(graphs, templates)] == [
        [11],
        [6],
    ]


def test_zincs_elements_are_those_of_its_smiles(shared):
    zinc = load("zinc", shared / "data")
    symbol_of = {
        c: symbol for symbol, categories in get_element_categories(zinc).items() for c in categories
    }
    with np.load(shared / "data/ZINC/zinc12k.npz") as arrays:
        assert [symbol_of[c] for c in range(28)] == [t.split()[0] for t in arrays["atom_types"]]
    with (shared / "data/ZINC/zinc12k.csv").open() as file:
        molecules = [Chem.MolFromSmiles(row["smiles"]) for row in list(csv.DictReader(file))[:300]]
    pattern = Chem.MolFromSmarts("[#7]1~[#6]~[#6]~[#6]~[#6]~[#6]~1")
    [instances] = find_instances(
        zinc.graphs, parse_templates(["smiles:n1ccccc1"], get_element_categories(zinc))
    )
    in_sample = int((instances[:, 0] < zinc.graphs.vertex_ptr[300]).sum())
    assert (
        in_sample == sum(len(molecule.GetSubstructMatches(pattern)) for molecule in molecules) > 0
    )


@pytest.mark.parametrize(("rings", "sizes"), [([], []), (["--rings", "4"], [4])])
def test_the_trainer_saves_its_templates_with_the_model(tmp_path, rings, sizes):
    write_zinc(tmp_path)
    options = ["zinc", "--root", str(tmp_path), "--out", str(tmp_path / "run"), *rings]
    small = ["--epochs", "1", "--width", "4", "--depth", "1"]
    assert cli.main([*options, *small, "--templates", "star:4", "smiles:CO"]) == 0
    assert load_model(tmp_path / "run/model.safetensors").config.templates == (
        *map(Template.cycle, sizes),
        Template.star(4),
        Template.path(2).where([(0, 4, 23, 26), (1, 7, 17, 19)]),
    )


def test_describe_reproduces_table_4(capsys):
    assert describe.main([]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    # |Aut|, distinct eigenvalues, the sum of squared multiplicities, and the plain sum.
    assert [tuple(map(int, row[1:5])) for row in rows] == [
        (12, 4, 4, 4),
        (10, 3, 3, 3),
        (8, 3, 3, 3),
        (6, 2, 2, 2),
        (24, 3, 5, 3),
        (6, 3, 5, 3),
        (2, 3, 5, 3),
        (479001600, 2, 2, 2),
        (2, 6, 20, 6),
        (2, 7, 29, 7),
    ]


def test_the_drawing_has_a_panel_for_each_eigenvector(tmp_path, capsys):
    path = tmp_path / "spaces.svg"
    assert describe.main(["ring:4", "smiles:CN", "--draw", str(path)]) == 0
    assert path.read_text().count("λ = ") == 6
    assert path.read_text().count("λ = 2 ") == 2
    assert describe.main(["ring:4", "--draw", str(tmp_path / "spaces.doc")]) == 1
    assert "Cannot draw" in capsys.readouterr().err
