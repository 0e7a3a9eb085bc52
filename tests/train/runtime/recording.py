"""A CPU substitute for `train.runtime.cuda_graph.CudaGraphRunner`."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class RecordingRunner(TorchDispatchMode):
    """Emulates a CUDA graph: it repeats the second call's operators, on the same memory."""

    def __init__(self, function, copy_argument=True):
        super().__init__()
        self.function, self.calls, self.captured = function, [], False
        self.copy_argument = copy_argument

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in op.tags
        result = op(*args, **(kwargs or {}))
        if op.namespace != "profiler" and not op.is_view:
            self.calls.append((op, args, kwargs or {}, result))
        return result

    def __call__(self, argument):
        if not self.captured:
            self.captured = True
            return self.function(argument)
        if not self.calls:
            self.argument = argument.clone() if self.copy_argument else argument
            with self:
                self.result = self.function(self.argument)
            return self.result
        if self.copy_argument:
            self.argument.copy_(argument)
        with torch.no_grad():
            for op, args, kwargs, recorded in self.calls:
                fresh = tree_leaves(op(*args, **kwargs))
                for old, new in zip(tree_leaves(recorded), fresh, strict=True):
                    if isinstance(old, torch.Tensor):
                        old.data.copy_(new)
        return self.result
