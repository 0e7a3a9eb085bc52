"""Two ranks on the loopback."""

import copy
import math
import os
import signal
from dataclasses import replace

import pytest
import torch

from schur_triton import load_model, match
from tests.schur_triton.molecules import new_model
from tests.train.engine.test_trainer import DATASET, SETTINGS, build_labelled_graphs
from tests.train.runs import read_outcome, read_run, run_cli, start_processes, wait_for_exit_codes
from tests.train.runtime.recording import RecordingRunner
from tests.train.tiny_data import write_zinc
from train.data import load
from train.distributed.context import DistributedContext
from train.engine import trainer as trainer_module
from train.engine.trainer import Trainer
from train.runtime import batch_runner
from train.runtime.environment import RuntimeEnvironment
from train.tasks.losses import compute_loss

CPU = torch.device("cpu")


def _check_steps():
    context = DistributedContext.start_process_group(CPU)
    graphs = build_labelled_graphs(["C1CCNC1", "C1CC1C", "c1ccccc1", "CCO", "CCCN"]).to(CPU)
    graphs.graphs.y.copy_(torch.tensor([[1], [math.nan], [math.nan], [3], [-2]]))
    torch.manual_seed(context.rank)
    initial_model = new_model(depth=1, head_norm=False).to(CPU).double()
    settings = replace(SETTINGS, max_grad_norm=1e9)
    batch_runner.CudaGraphRunner = trainer_module.CudaGraphRunner = RecordingRunner
    final_states = []
    for replays in (False, True):
        model = copy.deepcopy(initial_model)
        runtime = RuntimeEnvironment(CPU, "torch", "fp32", replays, context)
        trainer = Trainer(model, graphs, DATASET, settings, runtime)
        # Uneven shards, with uneven labels and no ring on rank 1; an empty shard; no label there.
        for batch in map(torch.tensor, ([0, 1, 2, 3, 4], [0], [3, 4, 1, 2], [4, 0, 3])):
            # As in any data-parallel step, each shard is normalised separately.
            shards = [graphs.select(shard) for shard in batch.tensor_split(2) if len(shard)]
            prediction = torch.cat([model(shard) for shard in shards])
            loss = compute_loss("rmse", prediction, graphs.graphs.y[batch])
            grads = torch.autograd.grad(loss, trainer.optimizer.parameters, materialize_grads=True)
            assert trainer.run_epoch([batch]).item() == pytest.approx(loss.item(), rel=1e-5)
            expected = torch.cat([grad.flatten() for grad in grads])
            torch.testing.assert_close(trainer.optimizer.grad, expected, rtol=1e-4, atol=1e-5)

        replicas = [copy.deepcopy(model) for _ in range(2)]
        trainer.refresh_statistics([torch.arange(5)])
        torch.testing.assert_close(*context.all_gather(_get_float_state(model)), rtol=0, atol=0)
        for replica, shard in zip(replicas, torch.arange(5).tensor_split(2), strict=True):
            local_trainer = Trainer(
                replica, graphs, DATASET, settings, RuntimeEnvironment(CPU, "torch", "fp32")
            )
            local_trainer.refresh_statistics([shard])
        pooled, first, second = map(_get_float_state, (model, *replicas))
        ring_mean_key = "instance_embedding.norms.0.running_mean"
        vertex_variance_key = "blocks.0.vertex_update.norms.0.running_var"
        torch.testing.assert_close(pooled[ring_mean_key], first[ring_mean_key])
        mean = (first[vertex_variance_key] + second[vertex_variance_key]) / 2
        torch.testing.assert_close(pooled[vertex_variance_key], mean)
        final_states.append(pooled)
    torch.testing.assert_close(*final_states, rtol=1e-3, atol=1e-4)


def _get_float_state(model):
    return {
        name: tensor for name, tensor in model.state_dict().items() if tensor.is_floating_point()
    }


def test_shards_reduce_to_the_batch_gradient_and_statistics():
    with start_processes(_check_steps, ranks=2) as workers:
        assert wait_for_exit_codes(workers) == [0, 0]


def _run_cli_with_a_signal_on_rank_1(argv):
    if os.environ["RANK"] == "1":
        gradient = Trainer._compute_gradient
        Trainer._compute_gradient = lambda *args: (
            signal.raise_signal(signal.SIGTERM) or gradient(*args)
        )
    run_cli(argv)


def test_two_ranks_count_each_graph_once_stop_together_and_resume(arguments, root, tmp_path):
    write_zinc(root, sizes=(33, 5, 1))
    options = ["--epochs", "4", "--batch-size", "11", "--dropout", "0.3"]
    for function, argv, status in (
        (run_cli, arguments(*options, out="reference"), 0),
        (_run_cli_with_a_signal_on_rank_1, arguments(*options), 143),
        (run_cli, ["--resume", str(tmp_path / "run")], 0),
        (run_cli, arguments(*options, "--overwrite", data="none"), 1),
    ):
        with start_processes(function, argv, ranks=2) as workers:
            assert wait_for_exit_codes(workers) == [status] * 2
    assert read_outcome(tmp_path / "run")[1:3] == read_outcome(tmp_path / "reference")[1:3]

    epochs, result = read_run(tmp_path / "run")
    assert (len(epochs), result["processes"]) == (4, 2)
    model, dataset = load_model(tmp_path / "run" / "model.safetensors"), load("zinc", root)
    for split in ("val", "test"):
        batch = match(dataset.graphs, model.config.templates).select(dataset.splits[split])
        error = dataset.score(model(batch), batch.graphs.y)
        assert result[split] == pytest.approx(error, abs=1e-6)
