"""Predictions for molecules unlike the training data: bounded, never random, and flagged."""

import math
import random
import shutil
from types import SimpleNamespace

import pytest
import torch

from schur_triton import Graphs, load_model, match
from tests.train.runs import SMALL
from tests.train.tables import HEADER, ROWS, write
from train.cli.train import main
from train.config.settings import build_settings
from train.engine import prepare
from train.featurizers.structures import parse_structures
from train.predict import predict
from train.pyg import fit

CHAINS = [f"{'C' * length}{end}" for length in range(1, 9) for end in ("O", "N", "Cl", "F")]
DRUG_LIKE = [
    *("c1ccccc1", "Cc1ccncc1", "C1CC1", "c1ccc2ccccc2c1", "CC(=O)Oc1ccccc1C(=O)O"),
    *("CN1C(=O)CN=C(c2ccccc2)c2cc(Cl)ccc12", "CC12CCC3C(CCC4=CC(=O)CCC34C)C1CCC2O"),
]
FULLERENE = (
    "c12c3c4c5c1c1c6c7c2c2c8c3c3c9c4c4c%10c5c5c1c1c6c6c%11c7c2c2c7c8c3c3c8c9c4c4c9c%10c5c5c1c1c6"
    "c6c%11c2c2c7c3c3c8c4c4c9c5c1c1c6c2c3c41"
)
EXTREME = ["C12C3C4C1C5C2C3C45", "C1C2CC3CC1CC(C2)C3", FULLERENE, f"C1{'C' * 29}C1", "C" * 300]


def train_on(directory, molecules, labels, *options):
    """Validates and tests on the first two molecules, which are also trained on."""
    rows = [[*pair, "train"] for pair in zip(molecules, labels, strict=True)]
    rows += [[*row[:2], split] for row in rows[:2] for split in ("val", "test")]
    path = write(directory / "t.csv", [["smiles", "y", "set"], *rows])
    arguments = ["--target", "y", "--split-column", "set", "--out", str(directory / "run")]
    assert main([str(path), *arguments, "--no-plots", *options]) == 0
    return directory / "run"


@pytest.mark.parametrize(
    ("seed", "kind"), list(enumerate(["no ring", "one ring", "two rings", "one molecule"]))
)
def test_the_default_model_stays_bounded_after_any_small_set(tmp_path, seed, kind):
    generator = random.Random(seed)
    molecules = generator.sample(CHAINS, 20)
    molecules += {"one ring": ["C1CCCCC1"], "two rings": ["C1CCCCC1", "c1ccccc1"]}.get(kind, [])
    molecules = ["OC1CCCC1"] * 20 if kind == "one molecule" else molecules
    labels = [len(smiles) / 2 + generator.gauss(0, 0.3) for smiles in molecules]
    run = train_on(tmp_path, molecules, labels, "--seed", str(seed), "--epochs", "30")
    actual = predict(run, [*DRUG_LIKE, *EXTREME])["y_pred"]
    margin = 3 * (max(labels) - min(labels))
    assert actual[: len(DRUG_LIKE)].between(min(labels) - margin, max(labels) + margin).all()
    assert actual.abs().lt(1000).all()


def test_constant_labels_give_finite_predictions_from_python_and_an_error_in_a_table(
    tmp_path, capsys
):
    def convert(smiles):
        graphs = parse_structures([smiles], "smiles", "ogb").arrays.graphs()
        fields = {"num_nodes": len(graphs.x), "edge_index": graphs.edges.T, "edge_attr": None}
        return SimpleNamespace(x=None, y=torch.tensor([2.0]), **fields)

    data = list(map(convert, [*CHAINS[:20], "C1CCCCC1"]))
    result = fit(data, data[:2], data[:2], out=tmp_path / "fit", epochs=10, depth=2, plots=False)
    model = load_model(result.folder / "model.safetensors")
    graphs = Graphs.from_data(map(convert, [*DRUG_LIKE, *EXTREME]))
    assert model(match(graphs, model.config.templates)).abs().lt(1000).all()
    path = write(tmp_path / "t.csv", [["smiles", "y"], *([smiles, 2] for smiles in CHAINS)])
    assert main([str(path), "--target", "y", "--out", str(tmp_path / "run")]) == 1
    assert "too few to learn from" in capsys.readouterr().err


@pytest.mark.parametrize("data", ["zinc", "ogbg-molhiv", "nci-5k", "table.csv"])
def test_every_default_recipe_clamps(data):
    assert build_settings(data).norm_clamp == (32 if data == "zinc" else 8)


@pytest.mark.parametrize(
    ("rings", "options"),
    [
        ([], ""),
        (["C1CCCCC1", "OC1CCCCC1"], ""),
        (["C1CCCCC1", "OC1CCCCC1"], "--layer complete --pair-maps schur --rings 3-6"),
    ],
)
def test_no_prediction_depends_on_the_initial_value_of_an_untrained_weight(
    tmp_path, monkeypatch, rings, options
):
    molecules = [*CHAINS[:8], *rings]
    graphs = parse_structures(molecules, "smiles", "ogb-cip-2").arrays.graphs()
    build_model = prepare.SchurNet

    def build_with_other_untrained_weights(config, backend):
        model = build_model(config, backend)
        state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        loss = model(match(graphs, config.templates)).square().sum()
        weights = {name: p for name, p in model.named_parameters() if p.dim() > 1}
        gradients = torch.autograd.grad(loss, [*weights.values()], materialize_grads=True)
        for name, gradient in zip(weights, gradients, strict=True):
            is_sparse = name.endswith("_embedding.weight") or gradient.dim() == 3
            if is_sparse or (not rings and name.count("instance_")):
                state[name][~gradient.flatten(1).any(1)] += 1
        model.load_state_dict(state)
        return model

    def train_and_predict(name):
        (tmp_path / name).mkdir()
        run = train_on(tmp_path / name, molecules, range(len(molecules)), *SMALL, *options.split())
        return predict(run, [*DRUG_LIKE, "F[U](F)F", "*C", "C[N+](C)(C)C"])["y_pred"].tolist()

    expected = train_and_predict("reference")
    monkeypatch.setattr(prepare, "SchurNet", build_with_other_untrained_weights)
    assert train_and_predict("changed") == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def run_without_stereo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("flat")
    rows = [[n, s.translate(str.maketrans("", "", "/@")), y] for n, s, y in ROWS if len(s) != 18]
    path = write(directory / "t.csv", [HEADER, *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCHUR_CACHE", str(directory / "cache"))
        assert main([str(path), "--target", "logp", "--out", str(directory / "run"), *SMALL]) == 0
    return directory / "run"


def test_unseen_stereo_counts_as_unspecified(run_without_stereo):
    marked = ["C[C@H](N)CO", r"C/C=C\CO", "N[C@H]1CC[C@@H](O)CC1"]
    actual = predict(run_without_stereo, [*marked, "CC(N)CO", "CC=CCO", "NC1CCC(O)CC1"])
    assert actual["logp_pred"][:3].tolist() == pytest.approx(actual["logp_pred"][3:].tolist(), 1e-5)
    assert actual["warning"][:3].tolist() == actual["warning"][3:].tolist()


def test_warning_lists_features_absent_from_training(run_without_stereo):
    expected = {
        "CC[U]": "not in the training data: element U",
        "*c1ccccc1": "element *",
        "C1CCCCCC1": "ring size 7",
        "C" * 60: "outside the training data: 60 heavy atoms",
        FULLERENE: "31 rings",
    }
    actual = predict(run_without_stereo, ["CCc1ccccc1", "C1CC", *expected])
    assert actual["warning"][:2].tolist() == ["", ""]
    for warning, part in zip(actual["warning"][2:], expected.values(), strict=True):
        assert part in warning
    assert actual["logp_pred"][2:].map(math.isfinite).all()


def test_a_run_without_rings_gives_starting_weights_that_can_learn_rings(tmp_path):
    source = train_on(tmp_path, CHAINS[:8], range(8), *SMALL).rename(tmp_path / "source")
    run = train_on(tmp_path, DRUG_LIKE, range(7), *SMALL, "--init-from", str(source))
    for directory, is_trained in ((source, False), (run, True)):
        update = load_model(directory / "model.safetensors").blocks[0].instance_update
        assert [bool(linear.weight.any()) for linear in update.mlp.linears] == [is_trained] * 3


def test_no_prediction_depends_on_the_initial_row_of_a_rare_category(tmp_path, monkeypatch):
    molecules = [*CHAINS, "CCBr", "C[C@H](N)CO"]
    build_model = prepare.SchurNet

    def build_with_other_rare_rows(config, backend):
        model = build_model(config, backend)
        bromine, stereo = 34, config.vertex_types[0]
        model.vertex_embedding.weight.data[[bromine, stereo + 1, stereo + 2]] += 1
        return model

    def train_and_predict(name):
        (tmp_path / name).mkdir()
        labels = [index % 4 // 3 for index in range(3, len(molecules) + 3)]
        run = train_on(tmp_path / name, molecules, labels, *SMALL, "--negative-share", "0.2")
        return predict(run, molecules[-2:])["y_pred"].tolist()

    expected = train_and_predict("reference")
    monkeypatch.setattr(prepare, "SchurNet", build_with_other_rare_rows)
    assert train_and_predict("changed") == expected


def test_init_from_keeps_the_rows_that_earlier_runs_trained(tmp_path):
    def read_rows(run):
        bromine, iodine, uranium = 34, 52, 91
        weight = load_model(run / "model.safetensors").vertex_embedding.weight
        return weight[[bromine, iodine, uranium]]

    source = train_on(tmp_path, [*CHAINS[:8], "CBr", "CCBr"], range(10), *SMALL)
    expected = read_rows(source)
    options = [*SMALL, "--schedule", "constant"]
    for name in ("first", "second"):
        source = source.rename(tmp_path / name)
        source = train_on(tmp_path, CHAINS[:8], range(8), *options, "--init-from", str(source))
    shutil.rmtree(tmp_path / "second")
    assert main(["--resume", str(source), "--epochs", "4"]) == 0
    bromine, iodine, uranium = read_rows(source)
    assert bromine.equal(expected[0]) and not bromine.equal(iodine)
    assert iodine.equal(uranium) and not iodine.equal(expected[1])


def test_batch_size_one_trains(tmp_path):
    labels = [len(smiles) / 2 for smiles in CHAINS]
    options = ["--width", "8", "--depth", "1", "--epochs", "4", "--batch-size", "1"]
    actual = predict(train_on(tmp_path, CHAINS, labels, *options), CHAINS)["y_pred"]
    assert ((actual - labels) ** 2).mean() < 0.5 * torch.tensor(labels).var()
    assert load_model(tmp_path / "run/model.safetensors").config.norm == "layer"
