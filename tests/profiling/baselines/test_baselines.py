"""The baselines compute what `SchurNet` does, so that timing against them is fair."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from schur_kernels import schur
from schur_profiling.baselines.gine import to_data_list
from schur_profiling.baselines.model import BaselineBatch, BaselineNet
from schur_profiling.baselines.trainers import BaselineTrainer, CapturedTrainer
from schur_profiling.harness.flops import count_flops
from schur_triton import Capacity, Graphs, PackedGraphs, Template, pad
from tests.modes import DEVICE
from tests.schur_triton.molecules import LIGHT, MIXED, build_batch, new_model
from train.config.settings import Settings
from train.errors import UserError
from train.runtime.environment import RuntimeEnvironment


def compute_results(model, batch, graphs):
    """Returns the predictions and loss, then the gradients and running statistics by name."""
    prediction = model(batch)[:graphs]
    loss = (prediction - torch.arange(graphs).to(prediction)[:, None]).square().mean()
    names, parameters = zip(*model.named_parameters(), strict=True)
    grads = torch.autograd.grad(loss, parameters, allow_unused=True, materialize_grads=True)
    statistics = {name: value for name, value in model.state_dict().items() if "running" in name}
    return prediction, loss, dict(zip(names, grads, strict=True)), statistics


@pytest.mark.parametrize(
    ("molecules", "padded"), [(MIXED, False), (MIXED, True), (["CCO", "CCN", "CC"], False)]
)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"layer": "linmaps"},
        {"layer": "eigenvalue", "wiring": "chain", "readout": "additive"},
        LIGHT,
        {"norm": "layer"},
        {"norm": "rms"},
        {"folded": True},
        {"readout": "mean"},
        {"head_norm": False, "readout_scale": 0.05, "output_mean": (2,), "output_scale": (3,)},
    ],
)
def test_baseline_matches_loss_gradients_and_statistics(settings, molecules, padded):
    model = new_model(**settings).double()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    baseline = BaselineNet(model.config).to(DEVICE, torch.float64)
    baseline.load_state_dict(model.state_dict())
    batch = build_batch(molecules)
    inputs = pad(batch, Capacity.of([batch]).doubled()) if padded else batch
    actual = compute_results(baseline, BaselineBatch.from_graphs(inputs, DEVICE), len(batch))
    torch.testing.assert_close(
        actual, compute_results(model, batch, len(batch)), rtol=1e-8, atol=1e-8
    )


@pytest.mark.parametrize(
    ("name", "value"), [("layer", "complete"), ("overlap", 1), ("average_instances", True)]
)
def test_unimplemented_setting_is_rejected(name, value):
    with pytest.raises(UserError, match=f"does not implement {name} = {value}"):
        BaselineNet(new_model(**{name: value}).config)


@pytest.mark.parametrize("frozen", [False, True])
def test_compiled_model_reuses_one_block_and_matches_eager_losses(monkeypatch, frozen):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    backend = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    templates = (Template.cycle(3), Template.cycle(6))
    config = new_model(templates=templates, head_norm=False, **LIGHT).config
    graphs = build_batch(MIXED, templates).to("cpu")
    graphs = replace(graphs, graphs=replace(graphs.graphs, y=torch.randn(len(graphs), 1)))
    settings = Settings(batch_size=3, lr=1e-4, precision="fp32", freeze_norms=float(frozen))
    arguments = graphs, "mae", settings, RuntimeEnvironment.choose(settings)
    # The third batch holds cubane, which exceeds this capacity.
    batches = [torch.tensor(item) for item in ([1, 2, 3], [4, 5], [0, 2, 5], [2, 3, 5])]
    monkeypatch.setattr(BaselineTrainer, "draw_batches", lambda _: batches[:2] + batches[3:])
    compiled = CapturedTrainer(BaselineNet(config), *arguments, compiled=True)
    assert not PackedGraphs(graphs).fits(batches[2], compiled.capacity)
    eager = BaselineTrainer(BaselineNet(config), *arguments)
    eager.model.load_state_dict(compiled.model.state_dict())
    for indices in batches:
        losses = (trainer.run_epoch([indices]) for trainer in (compiled, eager))
        torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
    assert backend.frame_count == 3  # The embedding, a block and the read-out.
    for baseline in (compiled, eager):
        assert baseline.model.instance_embedding.norms[0].running_mean.any() != frozen


def test_data_list_has_the_same_graphs_with_bidirectional_edges():
    graphs = build_batch(MIXED).graphs.to("cpu")
    graphs = replace(graphs, y=torch.randn(len(graphs), 2))
    items = to_data_list(graphs)
    assert sum(item.num_edges for item in items) == 2 * graphs.num_edges
    assert all(item.is_undirected() for item in items)
    torch.testing.assert_close(vars(Graphs.from_data(items)), vars(graphs))


def test_flop_count_matches_torch_on_the_baseline():
    batch = build_batch(MIXED).to("cpu")
    model = BaselineNet(new_model().config).float()

    def step():
        model(BaselineBatch.from_graphs(batch, torch.device("cpu"))).sum().backward()

    with FlopCounterMode(display=False) as reference:
        step()
    assert count_flops(step) == reference.get_total_flops() > 0


def test_flop_count_includes_custom_ops_and_in_place_matmuls():
    buckets = build_batch(["C1CC1", "C1CC1"]).buckets.to("cpu")
    x, weight = torch.randn(6, 5), torch.randn(buckets.spectra.num_eigenspaces, 5, 7)
    matmul_flops = 2 * 6 * 5 * 7
    assert count_flops(partial(torch.zeros(6, 7).addmm_, x, weight[0])) == matmul_flops
    changes_of_basis = 2 * 3 * 6 * (5 + 7)
    assert count_flops(partial(schur, x, buckets, weight)) == matmul_flops + changes_of_basis
