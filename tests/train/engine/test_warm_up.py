"""Compilation and verification of the Triton kernels, before the first step."""

import copy
import logging
from dataclasses import replace

import pytest
import torch

from tests.modes import DEVICE, ON_GPU, needs_triton
from tests.schur_triton.molecules import LIGHT, MIXED, new_model
from tests.train.engine.test_trainer import DATASET, SETTINGS, build_labelled_graphs
from train.engine import trainer as trainer_module
from train.engine.backend_check import check_auxiliary_kernels
from train.engine.trainer import Trainer
from train.engine.warm_up import warm_up_kernels
from train.errors import UserError
from train.inference.predictor import Predictor
from train.runtime.environment import RuntimeEnvironment

FREEZING = replace(SETTINGS, layer="eigenvalue", epochs=2, freeze_norms=0.5)


def create_trainer(backend, precision="fp32"):
    model = new_model(backend, depth=1, dropout=0.3, head_norm=False, **LIGHT)
    runtime = RuntimeEnvironment(DEVICE, backend, precision, uses_cuda_graphs=True)
    graphs = build_labelled_graphs(["C1CCNC1", "CC1CC1", "CCO"])
    return Trainer(model, graphs, DATASET, FREEZING, runtime), runtime


def test_launching_and_checking_leave_the_state_unchanged():
    trainer, _ = create_trainer("torch")
    expected = copy.deepcopy(trainer.get_checkpoint())
    trainer.launch_kernels()
    trainer.check_backend()
    torch.testing.assert_close(trainer.get_checkpoint().tensors, expected.tensors, rtol=0, atol=0)
    assert trainer.get_checkpoint().values == expected.values
    assert trainer.model.config.dropout == 0.3


def test_a_gradient_that_is_not_finite_fails_the_check():
    trainer, _ = create_trainer("torch")
    trainer.model.output.bias.register_hook(lambda grad: grad * torch.nan)
    with pytest.raises(UserError, match=r"1 of \d+ tensors .* the gradient of output.bias"):
        trainer.check_backend()


@needs_triton
def test_a_run_launches_no_kernel_variant_that_was_not_launched_before_it(monkeypatch):
    from schur_kernels.triton_backend.runtime import launch

    variants = set()

    def record_variant(kernel, _, arguments, constants):
        dtypes = [getattr(argument, "dtype", type(argument)) for argument in arguments]
        variants.add(repr((kernel.fn.__name__, dtypes, constants)))

    monkeypatch.setattr(launch, "run_kernel", record_variant)
    trainer, runtime = create_trainer("triton", "tf32")
    predict = Predictor(trainer.model, build_labelled_graphs(MIXED * 2), runtime)
    trainer.launch_kernels()
    predict.launch_kernels()
    expected = variants.copy()
    variants.clear()
    for _ in range(FREEZING.epochs):
        trainer.run_epoch(batches := trainer.draw_batches())
        trainer.refresh_statistics(batches)
        predict()
        trainer.end_epoch(0)
    assert variants
    assert variants == expected


@needs_triton
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"] if ON_GPU else ["fp32"])
def test_the_kernels_pass_the_check(precision, caplog):
    caplog.set_level(logging.INFO, "train")
    trainer, runtime = create_trainer("triton", precision)
    warm_up_kernels(trainer, [Predictor(trainer.model, build_labelled_graphs(MIXED), runtime)])
    assert "checked against the torch backend" in caplog.messages[-1]


@needs_triton
def test_a_broken_kernel_fails_the_check(monkeypatch):
    from schur_kernels.triton_backend.runtime import launch

    run_kernel = launch.run_kernel

    def run_broken_kernel(kernel, programs, arguments, constants):
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        originals = [tensor.clone() for tensor in tensors]
        run_kernel(kernel, programs, arguments, constants)
        if torch._C._current_graph_task_id() >= 0:  # In the backward pass.
            for tensor, original in zip(tensors, originals, strict=True):
                if tensor.is_floating_point() and not torch.equal(tensor, original):
                    tensor.data.mul_(0.8)

    monkeypatch.setattr(launch, "run_kernel", run_broken_kernel)
    monkeypatch.setattr(trainer_module, "_BACKEND_CHECK_ATTEMPTS", 1)
    with pytest.raises(UserError, match=r"the gradient of \w+\..*--backend torch"):
        create_trainer("triton")[0].check_backend()


@needs_triton
@pytest.mark.parametrize("name", ["table", "Muon"])
def test_an_auxiliary_kernel_that_writes_nothing_is_reported(name):
    from schur_kernels.triton_backend.runtime import launch

    run_kernel = launch.run_kernel

    def skip_kernel(kernel, *arguments):
        if name.lower() not in kernel.fn.__name__:
            run_kernel(kernel, *arguments)
        elif name == "table":
            arguments[1][0].zero_()

    check_auxiliary_kernels(DEVICE, (16, 64))
    with launch.replace_launches(skip_kernel), pytest.raises(UserError, match=f"{name} kernel"):
        check_auxiliary_kernels(DEVICE, (16, 64))
