import copy
import itertools

import networkx as nx
import pytest
import torch

from schur_triton import ModelConfig, SchurNet, Template
from schur_triton.models.embedding import CategoryEmbedding
from schur_triton.models.instance_update import fold_weights
from tests import oracle
from tests.modes import BACKENDS, DEVICE, needs_triton
from tests.schur_triton.models.unfused import run_training_step, unfused
from tests.schur_triton.molecules import (
    BICYCLE,
    BRANCHED,
    CUBANE,
    LABELLED,
    MIXED,
    NAPHTHALENE,
    RINGS,
    build_batch,
    build_noisy_model,
    molecule,
    new_model,
    permute_vertices,
    trained_model,
)


def test_paper_model_has_the_authors_size():
    parameters = SchurNet(ModelConfig((28,), (4,))).parameters()
    # The authors' model has a bias for each of 21 eigenspaces; this one, for each of 6 rings.
    assert round((sum(p.numel() for p in parameters) + 4 * 15 * 512) / 1e6, 2) == 9.08


@pytest.mark.parametrize("layer", ["schur", "linmaps"])
def test_trained_prediction_is_invariant_to_vertex_permutation(layer):
    templates = (*RINGS, Template(nx.star_graph(3)), Template(nx.path_graph(4)))
    model = trained_model(layer=layer, templates=templates).double()
    if layer == "schur":
        assert model.blocks[0].instance_update.schur.bias.abs().mean() > 0.01
    molecules = [molecule(s) for s in (CUBANE, BICYCLE, NAPHTHALENE, "O=C1CCC2CC12", "c1ccncc1O")]
    expected = model(build_batch(molecules, templates))
    assert len(expected.unique()) == len(molecules)
    for _ in range(5):
        actual = model(build_batch(map(permute_vertices, molecules), templates))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-10)


def test_prediction_is_invariant_to_fragment_order():
    batch = build_batch(["CC(=O)[O-].[Na+]", "[Na+].CC(=O)[O-]", "CC(=O)[O-]"])
    assert batch.graphs.vertex_ptr.tolist() == [0, 5, 10, 14]
    first, second, without_sodium = trained_model()(batch)
    torch.testing.assert_close(first, second)
    assert abs(first - without_sodium) > 1e-4


def test_batched_prediction_matches_single_graph_prediction():
    model = trained_model()
    single = {s: model(build_batch([s])) for s in ("c1ccccc1", "CCO", "C", "[Na+]")}
    for order in itertools.chain(*(itertools.permutations(single, count) for count in (2, 4))):
        torch.testing.assert_close(model(build_batch(order)), torch.cat([single[s] for s in order]))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("smiles", [["CCO", "C"], ["C", "[Na+]"], ["CC"], ["C"]], ids=str)
def test_training_without_rings_or_bonds(backend, smiles):
    model = new_model(backend, depth=1)
    before = copy.deepcopy(model.state_dict())
    prediction = model(build_batch(smiles))
    prediction.square().mean().backward()
    assert prediction.shape == (len(smiles), 1)
    assert prediction.isfinite().all()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)
    ring_state = [name for name in before if "instance_update" in name or "instance_emb" in name]
    assert any("running_var" in name for name in ring_state)
    assert all(torch.equal(model.state_dict()[name], before[name]) for name in ring_state)


@pytest.mark.parametrize(
    "settings", [{}, {"layer": "linmaps"}, {"head_norm": False, "readout_scale": 0.1}], ids=str
)
@pytest.mark.parametrize("width", [8, 40])
def test_fused_step_matches_unfused_loss_gradients_and_statistics(settings, width):
    model, batch = trained_model(width=width, **settings).double().train(), build_batch(MIXED * 2)
    expected = run_training_step(unfused, copy.deepcopy(model), batch)
    torch.testing.assert_close(run_training_step(SchurNet.forward, model, batch), expected)


@pytest.mark.parametrize("layer", ["schur", "complete", "eigenvalue"])
@pytest.mark.parametrize("templates", [BRANCHED, LABELLED], ids=["branched", "labelled"])
def test_each_layer_folds_to_the_unfused_model(layer, templates):
    model = build_noisy_model(layer=layer, templates=templates).train()
    batch = build_batch(MIXED * 2, templates)
    expected = run_training_step(unfused, copy.deepcopy(model), batch)
    torch.testing.assert_close(run_training_step(SchurNet.forward, model, batch), expected)


@needs_triton
@pytest.mark.parametrize("layer", ["schur", "linmaps"])
def test_triton_training_step_matches_float64_reference(layer):
    model, batch = new_model("triton", layer=layer), build_batch(MIXED)
    reference = new_model(layer=layer).double()
    reference.load_state_dict(model.state_dict())
    actual, expected = (
        run_training_step(SchurNet.forward, model, batch),
        run_training_step(unfused, reference, batch),
    )
    for actual_value, expected_value in zip(actual, expected, strict=True):
        oracle.assert_matches(actual_value, expected_value.cpu(), "model")


@pytest.mark.parametrize("layer", ["schur", "complete", "eigenvalue"])
@pytest.mark.parametrize("templates", [BRANCHED, LABELLED], ids=["branched", "labelled"])
def test_folded_parameters_represent_the_same_function(layer, templates):
    model, batch = (
        build_noisy_model(layer=layer, templates=templates),
        build_batch(MIXED, templates),
    )
    direct = build_noisy_model(layer=layer, templates=templates, folded=True)
    weights = model.state_dict()
    updates = [block.instance_update for block in model.blocks]
    for index, folded in enumerate(fold_weights(updates, batch.buckets.num_rows)):
        for name, value in zip(
            ("mlp.linears.0.weight", "schur.weight", "schur.bias"), folded, strict=True
        ):
            if value is not None:
                weights[f"blocks.{index}.instance_update.{name}"] = value
    direct.load_state_dict(weights)
    torch.testing.assert_close(direct(batch), unfused(model, batch))


def test_wide_model_folds_only_for_large_batches():
    updates = [block.instance_update for block in new_model(width=128, depth=1).blocks]
    assert fold_weights(updates, rows=24) == [None]
    assert fold_weights(updates, rows=10_000) != [None]


def test_lookup_and_one_hot_embeddings_agree():
    small, large = CategoryEmbedding("x", (3, 4), 5), CategoryEmbedding("x", (3, 4000), 5)
    small.weight.data = large.weight.data[:7]
    features = torch.tensor([[2, 0], [0, 3]])
    expected = torch.stack([small.weight[2] + small.weight[3], small.weight[0] + small.weight[6]])
    for embedding in (small, large):
        torch.testing.assert_close(embedding(features, [(0, 2), (0, 3)]), expected)


def test_linmaps_is_the_same_model_without_the_schur_map():
    model, linmaps_model = trained_model().double(), new_model(layer="linmaps").double().eval()
    weights = {name: value for name, value in model.state_dict().items() if ".schur." not in name}
    for name, value in weights.items():
        if name.endswith("instance_update.mlp.linears.0.weight"):
            weights[name] = torch.cat([value[:, :8], value[:, -16:]], 1)
    linmaps_model.load_state_dict(weights)
    batch = build_batch(MIXED)
    assert not torch.allclose(model(batch), linmaps_model(batch))
    for block in model.blocks:
        for parameter in block.instance_update.schur.parameters():
            torch.nn.init.zeros_(parameter)
    torch.testing.assert_close(model(batch), linmaps_model(batch))


def test_trains_under_bfloat16_autocast():
    model, batch = trained_model(), build_batch(MIXED)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        actual = model(batch)
    assert actual.dtype == torch.bfloat16
    torch.testing.assert_close(actual.float(), model(batch), rtol=0.1, atol=0.1)
    model.zero_grad()
    actual.sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.blocks[0].parameters())


def test_unknown_categories_are_rejected_on_the_host():
    model = new_model()
    with pytest.raises(
        ValueError, match="column 0 of x holds 78, but the valid categories are 0 to 19"
    ):
        model(build_batch(["Cl[Pt@SP1](Cl)(N)N"]))
    data = molecule("CC")
    data.edge_attr = -data.edge_attr
    with pytest.raises(ValueError, match="column 0 of edge_attr holds -1"):
        model(build_batch([data]))
    data.x = data.x.float()
    with pytest.raises(ValueError, match=r"x must be integers of shape \[rows, 1\]"):
        model(build_batch([data]))
