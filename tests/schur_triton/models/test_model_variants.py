"""Each setting of the model, alone and with others."""

import copy

import pytest
import torch

from schur_kernels import Rows, TransferPlan, gather, linmaps, overlap_map, transfer, transfer_names
from schur_triton import Capacity, ModelConfig, SchurNet, domains, load_model, pad, save_model
from schur_triton.models.message_passing import MessageRouter
from tests import oracle
from tests.modes import DEVICE, needs_triton
from tests.schur_triton.models.unfused import run_training_step, unfused
from tests.schur_triton.molecules import (
    BRANCHED,
    LABELLED,
    LIGHT,
    MIXED,
    RINGS,
    build_batch,
    build_noisy_model,
    molecule,
    new_model,
    permute_vertices,
)

COMBINED = {
    "schur_at": "both",
    "overlap": 1,
    "update": "add",
    "instance_overlap": 2,
    "pair_maps": "schur",
    "readout": "mean",
}
VARIANTS = [
    {"layer": "complete"},
    {"layer": "eigenvalue"},
    *({"schur_at": at} for at in ("state", "linmaps", "both", "mlp")),
    {"overlap": 1},
    {"update": "add"},
    {"instance_overlap": 1},
    {"instance_overlap": 2},
    *({"pair_maps": maps} for maps in ("linmaps", "schur", "complete")),
    {"readout": "mean"},
    {"wiring": "chain"},
    LIGHT,
    {"layer": "linmaps", "overlap": 1, "update": "add", "instance_overlap": 1},
    {"layer": "eigenvalue", "templates": LABELLED, "update": "add", "instance_overlap": 2},
    {"layer": "complete", "schur_at": "mlp", "update": "add", "instance_overlap": 1},
    {"folded": True, "schur_at": "both", "update": "add"},
    {"average_instances": True, "overlap": 1, "instance_overlap": 2},
    COMBINED,
]


def format_settings(settings):
    return ",".join(f"{k}={v}" if k != "templates" else "labelled" for k, v in settings.items())


@pytest.fixture(scope="module", params=VARIANTS, ids=format_settings)
def built(request):
    torch.manual_seed(0)
    model = build_noisy_model(**{"templates": BRANCHED, "head_norm": False} | request.param)
    return model, build_batch(MIXED, model.config.templates)


@pytest.fixture
def variant(built):
    return copy.deepcopy(built[0]), built[1]


def test_matches_unfused_reference_with_nonzero_gradients(variant):
    model, batch = variant
    expected = run_training_step(unfused, copy.deepcopy(model).train(), batch)
    actual = run_training_step(SchurNet.forward, model.train(), batch)
    torch.testing.assert_close(actual, expected)
    for (name, _), grad in zip(model.named_parameters(), actual[1:], strict=False):
        assert grad.abs().max() > 1e-9, name


def test_skipping_the_fold_preserves_the_training_step(variant, monkeypatch):
    model, batch = variant
    expected = run_training_step(SchurNet.forward, copy.deepcopy(model).train(), batch)
    monkeypatch.setattr("schur_triton.models.instance_update._should_fold", lambda *_: False)
    torch.testing.assert_close(run_training_step(SchurNet.forward, model.train(), batch), expected)


def test_no_grad_preserves_the_output(variant):
    model, batch = variant
    with torch.no_grad():
        actual = model(batch)
    torch.testing.assert_close(actual, model(batch))


def test_output_is_invariant_to_vertex_permutation(variant):
    model, batch = variant
    expected = model(batch)
    assert len(expected.unique()) == len(MIXED)
    shuffled = build_batch(
        [permute_vertices(molecule(smiles)) for smiles in MIXED], batch.templates
    )
    torch.testing.assert_close(model(shuffled), expected, rtol=1e-10, atol=1e-10)


def test_padding_preserves_the_training_step(variant):
    model, batch = variant
    padded = pad(batch, Capacity.of([batch]).doubled())
    expected = run_training_step(SchurNet.forward, copy.deepcopy(model).train(), batch)
    actual = run_training_step(lambda net, inputs: net(inputs)[: len(batch)], model.train(), padded)
    torch.testing.assert_close(actual, expected)


def test_trains_on_a_batch_with_no_ring(variant):
    model, batch = variant
    for smiles in (["CCO", "CN", "C"], ["C"]):
        prediction = model.train()(build_batch(smiles, batch.templates))
        prediction.sum().backward()
        assert prediction.shape == (len(smiles), 1)
        assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


def test_save_and_load_preserve_the_output(variant, tmp_path):
    model, batch = variant
    save_model(model, tmp_path / "model")
    loaded = load_model(tmp_path / "model").to(DEVICE)
    assert loaded.config == model.config
    torch.testing.assert_close(loaded(batch), model(batch), rtol=0, atol=0)


def test_supports_float32_and_autocast(variant):
    model, batch = variant
    expected = model(batch)
    torch.testing.assert_close(model.float()(batch), expected.float(), rtol=1e-3, atol=1e-3)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        actual = model(batch)
    assert actual.dtype == torch.bfloat16
    # The output layer's terms may cancel, so each molecule's tolerance scales with their size.
    assert ((actual - expected).abs() < 0.05 * model.embed_graphs(batch).abs().amax(1, True)).all()
    actual.sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("settings", [v for v in VARIANTS if len(v) == 1], ids=format_settings)
def test_variant_differs_from_default_with_common_weights(settings):
    default, model = (build_noisy_model(templates=BRANCHED, **s) for s in ({}, settings))
    weights, batch = model.state_dict(), build_batch(MIXED, BRANCHED)
    shared = {
        n: w
        for n, w in default.state_dict().items()
        if n in weights and weights[n].shape == w.shape
    }
    model.load_state_dict(weights | shared)
    assert not torch.allclose(model(batch), default(batch), atol=1e-4)


@pytest.mark.parametrize("overlap", [1, 2])
def test_edge_messages_are_the_transfers_of_that_overlap(overlap):
    batch = build_batch(MIXED)
    router = MessageRouter(batch, new_model(overlap=overlap).config, "auto")
    edges, rings = domains(batch, "edge"), domains(batch, "instance")
    e = torch.randn(batch.graphs.num_edges, 3, device=DEVICE)
    c = torch.randn(batch.buckets.num_rows, 3, device=DEVICE)
    inward = gather(e, overlap_map(edges, rings, 0, 1, overlap))
    actual = router.send_from_edges(Rows(e)).compute_linmaps(batch, "auto")
    torch.testing.assert_close(actual, linmaps(inward, batch.buckets))
    outward = gather(linmaps(c, batch.buckets), overlap_map(rings, edges, 1, 0, overlap))
    torch.testing.assert_close(
        torch.cat([*map(materialise, router.send_to_edges(Rows(c)))], 1), outward
    )


def test_messages_through_vertices_are_two_of_the_transfers():
    batch = build_batch(MIXED)
    router = MessageRouter(batch, new_model(instance_overlap=1).config, "auto")
    rings, c = domains(batch, "instance"), torch.randn(batch.buckets.num_rows, 3, device=DEVICE)
    transfers = transfer(c, TransferPlan.between(rings, rings, 1, 1)).split(3, 1)
    by_name = dict(zip(transfer_names(1, 1), transfers, strict=True))
    [actual] = router.send_between_instances(Rows(c))
    torch.testing.assert_close(
        materialise(actual), torch.cat([by_name["I->u"], by_name["a->a"]], 1)
    )


def materialise(part):
    return (part.rows if isinstance(part.rows, Rows) else Rows(part.rows)).gather(part.row_map)


def test_compiles_as_one_graph():
    model = new_model(depth=1, templates=BRANCHED[:2], layer="eigenvalue", **COMBINED).double()
    batch = build_batch(MIXED, BRANCHED[:2])
    expected = run_training_step(SchurNet.forward, copy.deepcopy(model), batch)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        run_training_step(lambda *_: compiled(batch), model, batch), expected
    )
    with torch.no_grad():
        torch.testing.assert_close(compiled.eval()(batch), model(batch))


@needs_triton
@pytest.mark.parametrize(("overrides", "training"), [(COMBINED, True), (LIGHT, False)])
def test_triton_matches_unfused_reference(overrides, training):
    templates = RINGS[:2]
    settings = {"depth": 1, "templates": templates, "head_norm": False} | overrides
    model = new_model("triton", **settings).train(training)
    reference = new_model(**settings).double().train(training)
    reference.load_state_dict(model.state_dict())
    batch = build_batch(["O=C1NC2OC12", "FC1=NS1"], templates)
    actual = run_training_step(SchurNet.forward, model, batch)
    for actual_value, expected_value in zip(
        actual, run_training_step(unfused, reference, batch), strict=True
    ):
        oracle.assert_matches(actual_value, expected_value.cpu(), "model")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"overlap": 3}, r"overlap must be one of \(1, 2\), not 3"),
        ({"schur_at": "complete"}, "schur_at must be one of"),
        ({"schur_at": "both", "layer": "linmaps"}, "schur_at needs a Schur map"),
        ({"schur_at": "mlp", "folded": True}, "folded needs a Linear"),
        ({"dropout": 1.0}, "dropout must be from 0 to below 1"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        ModelConfig((1,), (1,), **settings)
