import pytest
import torch

from tests.modes import BACKENDS, MODES


@pytest.fixture(params=MODES, ids=str)
def mode(request):
    torch.set_float32_matmul_precision("high" if request.param.precision == "tf32" else "highest")
    yield request.param
    torch.set_float32_matmul_precision("highest")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def poison_buffers(monkeypatch):
    """Fills new buffers with NaN, to detect elements that no program writes."""
    new_empty = torch.Tensor.new_empty

    def new_poisoned(self, *args, **kwargs):
        tensor = new_empty(self, *args, **kwargs)
        is_real = type(tensor) is torch.Tensor and tensor.is_floating_point()
        return tensor.fill_(torch.nan) if is_real else tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", new_poisoned)


@pytest.fixture
def schur_by_bucket(monkeypatch):
    """Makes the torch backend map one bucket at a time, as it does on a GPU."""
    monkeypatch.setattr("schur_kernels.torch_backend.schur_sparse.find_plan", lambda *_: None)
