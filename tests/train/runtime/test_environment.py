"""The choice of backend and of TF32. The GPU and the toolchain are mocked."""

import logging
import os
import subprocess
import sys
import sysconfig

import pytest
import torch

from schur_kernels import backend, resolve_backend
from tests.modes import DEVICE, needs_interpreter, needs_triton
from tests.schur_triton.molecules import MIXED, new_model
from tests.train.engine.test_trainer import EXACT, build_labelled_graphs
from train.config.settings import Settings
from train.errors import UserError
from train.inference.predictor import Predictor
from train.runtime import environment
from train.runtime.environment import RuntimeEnvironment, initialize_runtime

CUDA = torch.device("cuda")


@pytest.fixture
def supported_gpu(monkeypatch, tmp_path):
    (tmp_path / "gcc").touch(0o755)
    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    for variable in ("CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(sysconfig, "get_paths", lambda *_: {"include": str(tmp_path)})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(environment, "_resolve_device", lambda _: CUDA)
    monkeypatch.setattr(backend, "_find_gpu_error", backend._find_gpu_error.__wrapped__)


FAULTS = {
    "GPU has 7.5": lambda m, _: m.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5)),
    "ROCm": lambda m, _: m.setattr(torch.version, "hip", "7.0"),
    "gcc or clang was not found": lambda _, directory: (directory / "gcc").unlink(),
    "missing-cc was not found": lambda m, _: m.setenv("CC", "missing-cc"),
    "has no Python.h": lambda _, directory: (directory / "Python.h").unlink(),
}


@needs_triton
@pytest.mark.parametrize("reason", FAULTS)
def test_auto_is_torch_if_triton_cannot_run(supported_gpu, monkeypatch, tmp_path, caplog, reason):
    caplog.set_level(logging.INFO, "train")
    assert RuntimeEnvironment.choose(Settings()).backend == "triton"
    FAULTS[reason](monkeypatch, tmp_path)
    assert RuntimeEnvironment.choose(Settings(backend="torch")).backend == "torch"
    assert not caplog.messages
    assert RuntimeEnvironment.choose(Settings()).backend == resolve_backend("auto", CUDA) == "torch"
    (message,) = caplog.messages
    assert reason in message
    with pytest.raises(UserError, match=f"{reason}.*--backend torch"):
        RuntimeEnvironment.choose(Settings(backend="triton"))
    with pytest.raises(ValueError, match=reason):
        resolve_backend("triton", CUDA)


def test_the_choice_of_backend_compiles_without_a_graph_break(monkeypatch):
    def find_fault(_):
        return sysconfig.get_paths()["include"]

    def scale(x):
        return x * len(resolve_backend("auto", CUDA))

    monkeypatch.setattr(backend, "_find_gpu_error", find_fault)
    assert torch.compile(scale, backend="eager", fullgraph=True)(torch.ones(())) == len("torch")


@needs_interpreter
def test_choose_has_no_side_effects_and_initialize_runtime_enables_the_interpreter(monkeypatch):
    settings = Settings(device="cpu", backend="triton")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", "2")
        patch.setattr(torch.distributed, "init_process_group", lambda *_, **__: pytest.fail())
        runtime = RuntimeEnvironment.choose(settings)
    assert os.environ["TRITON_INTERPRET"] == "0"
    assert initialize_runtime(settings) == runtime
    assert os.environ["TRITON_INTERPRET"] == "1"


def get_precisions():
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision


@pytest.mark.parametrize(
    "allow_tf32",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
)
def test_the_callers_precision_is_overridden_and_restored(allow_tf32):
    model, graphs, precisions = new_model(depth=1), build_labelled_graphs(MIXED), []
    expected = Predictor(model, graphs, EXACT)()
    model.register_forward_hook(lambda *_: precisions.append(get_precisions()))
    try:
        allow_tf32()
        before = get_precisions()
        with torch.autocast(DEVICE.type, torch.bfloat16):
            assert torch.equal(Predictor(model, graphs, EXACT)(), expected)
        for precision in ("fp32", "tf32"):
            with RuntimeEnvironment(DEVICE, "torch", precision).use_training_precision():
                precisions.append(get_precisions())
        assert precisions == [("ieee", "ieee"), ("ieee", "ieee"), ("tf32", "ieee")]
        assert get_precisions() == before
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_run_with_warm_caches_imports_no_slow_package(run, arguments):
    assert run() == 0
    script = (
        "import sys; from train.cli.train import main; assert main(sys.argv[1:]) == 0; "
        "print({'torch._dynamo', 'torch_geometric', 'matplotlib', 'sklearn'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, *arguments("--no-plots", "--overwrite")]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.splitlines()[-1] == "set()"
