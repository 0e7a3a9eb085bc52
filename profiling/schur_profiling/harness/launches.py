"""Counts what a step on the Triton path would launch on a GPU, and its host synchronisations.

It runs the step on the CPU and skips the kernels. Each torch operator that computes counts as
one launch, and a `cat` as one for each 64 inputs. A GPU runs a few of them as two kernels.
"""

from contextlib import nullcontext
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from schur_kernels.gradients import DeferredGradient
from schur_kernels.spans import listening
from schur_triton import MatchedGraphs, SchurNet
from train.config.settings import Precision, Settings
from train.data import Dataset
from train.engine.prepare import build_model_config
from train.engine.trainer import Trainer
from train.runtime.environment import RuntimeEnvironment

_CAT_INPUTS = 64
_NO_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "promote_types"}
_SYNCHRONIZING_TAGS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


class LaunchCounter(TorchDispatchMode):
    """Counts torch's launches and synchronisations. `ours` counts Triton's launches."""

    ours = torch_launches = synchronisations = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        result = op(*args, **kwargs)
        is_empty = isinstance(result, torch.Tensor) and not result.numel()
        is_empty = is_empty or isinstance(result, DeferredGradient)  # It has no memory either.
        if op.namespace == "aten" and not (op.is_view or is_empty or name in _NO_LAUNCH):
            is_variadic = name in ("cat", "stack")
            self.torch_launches += -(-len(args[0]) // _CAT_INPUTS) if is_variadic else 1
            self.synchronisations += any(tag in op.tags for tag in _SYNCHRONIZING_TAGS)
        return result


def count_step(dataset: Dataset, graphs: MatchedGraphs, settings: Settings) -> LaunchCounter:
    """Counts the second step, since the first also uploads the epoch's batches."""
    from schur_kernels.triton_backend.runtime import launch

    counter = LaunchCounter()
    precision: Precision = "bf16" if settings.precision == "bf16" else "fp32"
    runtime = RuntimeEnvironment(torch.device("cpu"), "triton", precision, uses_cuda_graphs=True)
    model = SchurNet(build_model_config(dataset, settings), "triton")
    trainer = Trainer(model, graphs, dataset, settings, runtime)
    step_contexts = [nullcontext(), counter]

    def count_launch(*_: Any) -> None:
        counter.ours += 1

    def enter_span(name: str) -> Any:
        if name != "step":
            return nullcontext()
        counter.ours = 0
        return step_contexts.pop(0)

    # The ops take their traced form under a dispatch mode, which a real step does not.
    hide_mode = mock.patch.object(torch._C, "_len_torch_dispatch_stack", lambda: 0)
    with launch.replace_launches(count_launch), listening(enter_span), hide_mode:
        trainer.run_epoch([trainer.draw_batches()[0]] * 2)
    return counter
