"""Counts the FLOPs of matrix multiplications, inside this project's ops too."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# The index of each matmul's left operand in its arguments. The right operand follows it.
_LEFT_OPERAND = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1}


class _FlopCounter(TorchDispatchMode):
    """torch's `FlopCounterMode` counts neither inside custom ops nor in-place matmuls."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "schur_kernels":
            with self:
                body = torch.DispatchKeySet(torch.DispatchKey.CPU)
                return func.redispatch(body, *args, **kwargs or {})
        index = _LEFT_OPERAND.get(func.overloadpacket.__name__.rstrip("_"))
        if index is not None:
            self.flops += 2 * args[index].numel() * args[index + 1].shape[-1]
        return func(*args, **kwargs or {})


def count_flops(action: Callable[[], object]) -> int:
    """`action` must run on the CPU, with the torch backend."""
    with _FlopCounter() as counter:
        action()
    return counter.flops
