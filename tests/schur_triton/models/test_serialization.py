import json
import os
from pathlib import Path

import networkx as nx
import numpy as np
import pytest
import torch

from schur_triton import Template, load_model, save_model
from schur_triton.data import matched
from schur_triton.models import serialization
from schur_triton.templates import template
from tests.modes import DEVICE
from tests.schur_triton.molecules import MIXED, build_batch, new_model, trained_model


def test_round_trip_preserves_config_and_output(tmp_path):
    templates = Template.cycle(6), Template(nx.Graph([("b", "a"), ("a", "c")]))
    model = trained_model(templates=templates, head_norm=False, readout_scale=0.5)
    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors").to(DEVICE)
    assert loaded.config == model.config
    batch = build_batch(MIXED, templates)
    assert torch.equal(loaded(batch), model(batch))


def test_round_trip_preserves_constraints_under_other_eigenvectors(tmp_path, monkeypatch):
    pyridine = Template.from_smiles("n1ccccc1", {"C": 6, "N": {7, 15}})
    templates = Template.cycle(6), pyridine, Template.branched_ring(3, [0], exact=True)
    model = trained_model(templates=templates)
    batch = build_batch(MIXED, templates)
    expected = model(batch)
    save_model(model, tmp_path / "model.safetensors")

    def rotated_eigh(matrix, eigh=np.linalg.eigh):
        rotation = np.linalg.qr(np.random.default_rng(0).normal(size=matrix.shape))[0]
        values, vectors = eigh(rotation.T @ matrix @ rotation)
        return values, rotation @ vectors

    monkeypatch.setattr(np.linalg, "eigh", rotated_eigh)
    monkeypatch.setattr(template, "_get_spectrum", template._get_spectrum.__wrapped__)
    monkeypatch.setattr(matched, "get_spectra", matched.get_spectra.__wrapped__)
    loaded = load_model(tmp_path / "model.safetensors").to(DEVICE)
    assert loaded.config.templates == templates
    rotated = build_batch(MIXED, templates)
    assert not torch.allclose(rotated.buckets.constants.lefts, batch.buckets.constants.lefts)
    torch.testing.assert_close(loaded(rotated), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("wrap", [torch.compile, torch.nn.DataParallel])
def test_wrapped_model_loads_unwrapped(tmp_path, wrap):
    model = new_model(width=np.int64(8))
    weights = [parameter.cpu() for parameter in model.parameters()]
    model.blocks[0] = torch.compile(model.blocks[0])
    save_model(wrap(model), tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors")
    torch.testing.assert_close(list(loaded.parameters()), weights, rtol=0, atol=0)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    save_model(new_model(), path)
    before = path.read_bytes()

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        save_model(new_model(), path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == before


def test_size_limit_raises_os_error_and_saved_file_has_default_mode(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    save_model(model := new_model(), tmp_path / "model")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            save_model(model, tmp_path / "model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load_model(tmp_path / "model").config == model.config
    (tmp_path / "plain").touch()
    assert (tmp_path / "model").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_newer_and_corrupt_files_are_rejected(tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "FORMAT_VERSION", 99)
        save_model(new_model(), path)
    with pytest.raises(ValueError, match="has format 99"):
        load_model(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="not a valid schur-triton model file"):
        load_model(path)


STORED = Path(__file__).parents[2] / "stored"


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("*.safetensors")))
def test_earlier_formats_reproduce_stored_predictions(name):
    model = load_model(STORED / name).to(DEVICE)
    expected = json.loads((STORED / "predictions.json").read_text())[name]
    actual = model(build_batch(MIXED, model.config.templates))[:, 0]
    assert actual.tolist() == pytest.approx(expected, abs=1e-4)
