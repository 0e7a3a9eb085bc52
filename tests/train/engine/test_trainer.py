import copy
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from schur_profiling.harness.launches import count_step
from schur_triton import PackedGraphs
from tests.modes import DEVICE, ON_GPU, needs_triton
from tests.schur_triton.molecules import CUBANE, LIGHT, MIXED, build_batch, new_model, trained_model
from tests.train.runtime.recording import RecordingRunner
from train.config.settings import Settings, build_settings
from train.data import Dataset
from train.engine.trainer import Trainer
from train.inference import predictor
from train.inference.predictor import Predictor
from train.optim import optimizer as optimizer_module
from train.optim.optimizer import Optimizer
from train.runtime import batch_runner, device_table
from train.runtime.cuda_graph import CudaGraphRunner
from train.runtime.environment import RuntimeEnvironment
from train.tasks.losses import compute_loss

DATASET = Dataset("test", None, {}, (20,), (13,), "rmse", None)
EXACT = RuntimeEnvironment(DEVICE, "auto", "fp32")
PADDED = replace(EXACT, uses_cuda_graphs=True)
SETTINGS = Settings(batch_size=8, epochs=3, lr=0.003)


def build_labelled_graphs(smiles):
    graphs = build_batch(smiles).to("cpu")
    return replace(graphs, graphs=replace(graphs.graphs, y=torch.randn(len(graphs), 1)))


@pytest.fixture(autouse=True)
def emulate_cuda_graphs(monkeypatch):
    if not ON_GPU:
        for module in (batch_runner, predictor):
            monkeypatch.setattr(module, "CudaGraphRunner", RecordingRunner)


def create_counted_trainer(*arguments):
    """Returns a `Trainer`, and a function that counts the CUDA graphs that it has captured."""
    runner_type, runners = batch_runner.CudaGraphRunner, []

    def create_runner(*args):
        runners.append(runner_type(*args))
        return runners[-1]

    def count_captures():
        return sum(bool(runner._graph if ON_GPU else runner.captured) for runner in runners)

    with mock.patch.object(batch_runner, "CudaGraphRunner", create_runner):
        return Trainer(*arguments), count_captures


def run_epochs(model, graphs, settings, runtime):
    model = copy.deepcopy(model)
    trainer, count_captures = create_counted_trainer(model, graphs, DATASET, settings, runtime)
    predict, history, captures = Predictor(model, graphs, runtime), [], []
    for _ in range(settings.epochs):
        batches = trainer.draw_batches()
        history.append(trainer.run_epoch(batches))
        trainer.refresh_statistics(batches)
        history.append(predict())
        captures.append(count_captures())
        trainer.end_epoch(0)
    return (history, model.state_dict()), captures


def step_optimizer(optimizer, grads):
    optimizer.flatten_gradients(grads)
    optimizer.update(optimizer.get_rates(1)[0])


def spy_on_uploads(monkeypatch, streams):
    """Forces streamed or resident batches. Returns a mock of the upload of one streamed batch."""
    for module in (batch_runner, predictor):
        monkeypatch.setattr(module, "has_free_memory", lambda *_: not streams)
    upload = mock.Mock(wraps=batch_runner.copy_to_device)
    monkeypatch.setattr(batch_runner, "copy_to_device", upload)
    return upload


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
@pytest.mark.parametrize("streams", [False, True])
def test_replayed_padded_epochs_match_eager_unpadded_epochs(monkeypatch, optimizer, streams):
    upload = spy_on_uploads(monkeypatch, streams)
    monkeypatch.setattr(device_table, "_ROW_COUNT", 3)  # An epoch takes two uploads.
    monkeypatch.setattr(predictor, "_PADDED_BATCH_ROWS", 300)
    model, graphs = new_model(depth=1, head_norm=False).double(), build_labelled_graphs(MIXED * 5)
    settings = replace(SETTINGS, optimizer=optimizer)
    actual, captures = run_epochs(model, graphs, settings, PADDED)
    torch.testing.assert_close(
        actual, run_epochs(model, graphs, settings, EXACT)[0], rtol=1e-4, atol=1e-5
    )
    assert captures == [2, 2, 2]
    # Each of 3 epochs streams 5 training batches, 5 for the statistics, and the evaluation's.
    assert upload.call_count > 3 * (5 + 5) if streams else upload.call_count == 0


def test_frozen_norms_keep_their_statistics_and_match_eager_under_replay():
    model = new_model(depth=1, head_norm=False, **LIGHT).double()
    graphs, settings = build_labelled_graphs(MIXED * 5), replace(SETTINGS, layer="eigenvalue")
    (history, state), captures = run_epochs(
        model, graphs, replace(settings, freeze_norms=0.7), PADDED
    )
    expected = run_epochs(model, graphs, replace(settings, freeze_norms=0.7), EXACT)[0]
    torch.testing.assert_close((history, state), expected, rtol=1e-4, atol=1e-5)
    assert captures == [2, 3, 3]

    trainer = Trainer(model, graphs, DATASET, replace(settings, freeze_norms=0.7), EXACT)
    norm, snapshots = model.vertex_share.norms[0], []
    for _ in range(3):
        trainer.run_epoch(batches := trainer.draw_batches())
        trainer.refresh_statistics(batches)
        trainer.end_epoch(0)
        snapshots.append((norm.running_mean.clone(), norm.weight.detach().clone()))
    assert snapshots[0][0].any()
    assert torch.equal(snapshots[0][0], snapshots[2][0])
    assert not torch.equal(snapshots[1][1], snapshots[2][1])


def test_muon_takes_the_shared_schur_weights_as_one_matrix():
    model = new_model(depth=1, **LIGHT)
    weight = model.blocks[0].instance_update.schur.weight
    settings = replace(SETTINGS, layer="eigenvalue", schedule="constant", weight_decay=0.0)
    optimizer, before = Optimizer(model, settings, 9, False), weight.detach().clone()
    step_optimizer(optimizer, [*map(torch.randn_like, optimizer.parameters)])
    singular = torch.linalg.svdvals((weight - before).flatten(0, 1)) / settings.lr
    assert ((singular > 0.6) & (singular < 1.3)).all()


@pytest.mark.parametrize("layer", ["schur", "eigenvalue"])
def test_muon_selects_the_mlp_weights_and_only_shared_schur_weights(layer):
    model = new_model(depth=1, layer=layer)
    optimizer = Optimizer(model, replace(SETTINGS, layer=layer), 9, False)
    suffixes = r"\.linears\.\d\.weight" + r"|\.schur\.weight" * (layer == "eigenvalue")
    expected = {p for name, p in model.named_parameters() if re.search(suffixes, name)}
    assert sum(map(len, optimizer.muon.momenta)) == len(expected)
    assert set(optimizer.parameters[: len(expected)]) == expected


def test_training_is_bitwise_deterministic():
    model, graphs = new_model(depth=1), build_labelled_graphs(MIXED * 3)
    first, second = (run_epochs(model, graphs, SETTINGS, PADDED)[0] for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_captured_training_equals_uncaptured(monkeypatch, precision):
    runtime = RuntimeEnvironment.choose(Settings(precision=precision))
    model, graphs = new_model(runtime.backend, depth=1, **LIGHT), build_labelled_graphs(MIXED * 5)
    settings = replace(SETTINGS, layer="eigenvalue", epochs=4, freeze_norms=0.5)
    captured, captures = run_epochs(model, graphs, settings, runtime)
    monkeypatch.setattr(
        CudaGraphRunner, "__call__", lambda self, argument: self._function(argument)
    )
    uncaptured, no_captures = run_epochs(model, graphs, settings, runtime)
    assert (captures, no_captures) == ([2, 2, 3, 3], [0] * 4)
    torch.testing.assert_close(captured, uncaptured, rtol=1e-4, atol=1e-5)


def test_the_capacity_covers_every_batch_of_the_run():
    graphs, settings = (
        build_labelled_graphs([CUBANE] * 7 + MIXED[1:] * 20),
        replace(SETTINGS, epochs=300),
    )
    trainer = Trainer(new_model(depth=1), graphs, DATASET, settings, PADDED)
    batches = [indices for _ in range(settings.epochs) for indices in trainer.draw_batches()]
    assert trainer.batch_runner.capacity == PackedGraphs(graphs).capacity_of(batches)


@pytest.mark.parametrize("streams", [False, True])
def test_batch_over_the_capacity_is_not_truncated(monkeypatch, streams):
    upload = spy_on_uploads(monkeypatch, streams)
    graphs, model = (
        build_labelled_graphs([CUBANE] * 7 + MIXED[1:] * 100),
        trained_model(depth=1).double(),
    )
    batches = [torch.arange(8, 16), torch.arange(8), torch.arange(4, 12), torch.arange(16, 24)]
    exact = Trainer(copy.deepcopy(model), graphs, DATASET, SETTINGS, EXACT)
    padded, count_captures = create_counted_trainer(model, graphs, DATASET, SETTINGS, PADDED)
    torch.testing.assert_close(padded.run_epoch(batches), exact.run_epoch(batches))
    assert padded.batch_runner.capacity.instances[1] < 7 * 6
    assert count_captures() == 1
    assert upload.call_count == (len(batches) if streams else 0)


def test_flat_optimizer_matches_torch_clipping_and_adam():
    model, batch = new_model(width=3, depth=1).double(), build_labelled_graphs(MIXED).to(DEVICE)
    reference = copy.deepcopy(model)
    settings = replace(SETTINGS, optimizer="adam", schedule="constant", max_grad_norm=2.0)
    flat, adam = (
        Optimizer(model, settings, 9, False),
        torch.optim.Adam(reference.parameters(), 0.003),
    )
    for scale in (100, 0.01, 100):
        loss, expected_loss = (
            scale * compute_loss("rmse", m(batch), batch.graphs.y) for m in (model, reference)
        )
        step_optimizer(flat, torch.autograd.grad(loss, flat.parameters))
        adam.zero_grad()
        expected_loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 2.0)
        adam.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-5, atol=1e-6)


def test_a_plateau_halves_the_rate():
    optimizer = Optimizer(new_model(), replace(SETTINGS, schedule="plateau"), 9, False)
    for _ in range(32):
        assert optimizer.lr == 0.003
        optimizer.steps_done += 1
        optimizer.end_epoch(1.0)
    assert optimizer.lr == 0.0015


@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_plateau_schedule_equals_torchs(monkeypatch, mode):
    monkeypatch.setattr(optimizer_module, "_PLATEAU_EPOCHS", 1)
    optimizer = Optimizer(
        new_model(depth=1), replace(SETTINGS, schedule="plateau"), 9, mode == "max"
    )
    adam = torch.optim.Adam([torch.zeros(1)], SETTINGS.lr)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(adam, mode, factor=0.5, patience=1)
    for validation in (1 + 1e-4 * torch.randn(80).cumsum(0)).tolist():
        optimizer.end_epoch(validation)
        scheduler.step(validation)
        assert optimizer.lr == pytest.approx(scheduler.get_last_lr()[0], rel=1e-6)
    assert optimizer.lr < 2e-8


def test_replayed_steps_follow_the_schedule():
    trainer = Trainer(
        new_model(depth=1), build_labelled_graphs(MIXED * 5), DATASET, SETTINGS, PADDED
    )
    rate, rates = trainer.optimizer.get_state_tensors()["rate"], []
    for _ in range(2):
        trainer.run_epoch(trainer.draw_batches(), lambda: rates.append(rate.item()))
        trainer.end_epoch(0)
    assert rates == pytest.approx([SETTINGS.lr * (1 - step / 15) for step in range(10)])


def test_a_model_without_batch_norm_needs_one_capture():
    model = new_model(depth=1, norm="layer").double()
    graphs, settings = build_labelled_graphs(MIXED * 3), replace(SETTINGS, freeze_norms=0.7)
    actual, captures = run_epochs(model, graphs, settings, PADDED)
    torch.testing.assert_close(
        actual, run_epochs(model, graphs, settings, EXACT)[0], rtol=1e-4, atol=1e-5
    )
    assert captures == [1, 1, 1]


@needs_triton
@pytest.mark.parametrize(
    "overrides", [{}, {"folded": True}, {"layer": "linmaps"}, {"layer": "eigenvalue"}], ids=str
)
def test_paper_preset_step_does_not_synchronize(monkeypatch, overrides):
    monkeypatch.undo()
    graphs = build_labelled_graphs(MIXED * 40)
    dataset = replace(DATASET, graphs=graphs.graphs, metric="mae")
    counts = count_step(dataset, graphs, build_settings("zinc", "paper", **overrides))
    assert counts.ours > 0
    assert counts.synchronisations == 0


@needs_triton
def test_step_with_ring_to_ring_messages_and_order_2_does_not_synchronize(monkeypatch):
    monkeypatch.undo()
    graphs = build_labelled_graphs(MIXED * 2)
    dataset = replace(DATASET, graphs=graphs.graphs, metric="mae")
    overrides = {"overlap": 1, "instance_overlap": 2, "pair_maps": "schur", "readout": "mean"}
    settings = build_settings("zinc", rings=SETTINGS.rings, depth=1, **overrides)
    assert count_step(dataset, graphs, settings).synchronisations == 0


def test_refreshed_statistics_match_the_current_weights():
    model, graphs = new_model(), build_labelled_graphs(MIXED * 60)
    in_training = copy.deepcopy(model)(graphs.to(DEVICE)).detach().cpu()
    predict = Predictor(model, graphs, EXACT)
    assert not torch.allclose(predict(), in_training, atol=0.05)
    Trainer(model, graphs, DATASET, SETTINGS, EXACT).refresh_statistics([torch.arange(len(graphs))])
    torch.testing.assert_close(predict(), in_training, rtol=0, atol=0.02)
    assert model.head.norms[0].momentum == 0.1


@pytest.mark.parametrize("runtime", [EXACT, PADDED])
def test_batches_without_rings_preserve_ring_statistics(runtime):
    model, graphs = new_model(), build_labelled_graphs(["C1CCNC1", "CCO", "CCCN"])
    model(graphs.to(DEVICE))
    ring_means = model.instance_embedding.norms[0].running_mean
    before = ring_means.clone()
    Trainer(model, graphs, DATASET, SETTINGS, runtime).refresh_statistics([torch.tensor([1, 2])])
    assert before.any()
    assert torch.equal(ring_means, before)
