import gc
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from tests.modes import DEVICE, ON_GPU
from train.runtime import cuda_graph


def test_gc_is_disabled_during_capture(monkeypatch):
    gc_states = []

    @contextmanager
    def capture(*_, **__):
        gc_states.append(gc.isenabled())
        yield
        gc_states.append(gc.isenabled())

    monkeypatch.setattr(cuda_graph, "torch", mock.MagicMock(**{"cuda.graph": capture}))
    step = cuda_graph.CudaGraphRunner(lambda x: x)
    step(mock.Mock(is_cuda=True))
    assert step._graph is not None
    assert gc_states == [False, False]
    assert gc.isenabled()


@pytest.mark.parametrize("copy_argument", [False, True])
def test_each_call_runs_the_function_once_on_the_current_argument(copy_argument):
    total, argument = torch.zeros(2, 1, device=DEVICE)
    step = cuda_graph.CudaGraphRunner(lambda x: 2 * total.add_(x), copy_argument)
    assert [step(argument.fill_(value)).item() for value in (1, 2, 3)] == [2, 6, 12]
    assert (step._graph is not None) == ON_GPU
