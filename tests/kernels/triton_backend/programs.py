"""Detects out-of-bounds accesses and data races in Triton's interpreter."""

from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves


class AccessChecker:
    """Checks one launch's accesses: each is within an argument, and ordered after any conflict.

    Barriers divide a program into phases, within which its threads run in any order. Two programs
    are never ordered.
    """

    def __init__(self, arguments):
        tensors = [t for t in tree_leaves(arguments) if isinstance(t, torch.Tensor) and t.numel()]
        self.extents = sorted(map(_get_extent, tensors), key=lambda bounds: bounds[0] - bounds[1])
        self.accesses = defaultdict(list)

    def start(self, program):
        self.program, self.phases = program, {program: 0}

    def barrier(self):
        self.phases[self.program] += 1

    def load(self, pointers, mask):
        self._check_access(pointers, mask, "load", ["store", "add"])

    def store(self, pointers, mask):
        self._check_access(pointers, mask, "store", ["load", "store"])

    def add(self, pointers, mask):
        self._check_access(pointers, mask, "add", ["load", "store"])

    def _check_access(self, pointers, mask, kind, conflicts):
        addresses = set(pointers.data[mask.data != 0].tolist())
        if not addresses:
            return
        low, high = min(addresses), max(addresses)
        extent = next(
            (bounds for bounds in self.extents if bounds[0] <= low and high <= bounds[1]), None
        )
        assert extent, f"program {self.program}'s {kind} is out of bounds"
        for other in conflicts:
            for program, phase, other_addresses in self.accesses[extent, other]:
                assert phase < self.phases.get(program, 0) or addresses.isdisjoint(
                    other_addresses
                ), f"program {self.program}'s {kind} races with program {program}'s {other}"
        self.accesses[extent, kind].append((self.program, self.phases[self.program], addresses))


def _get_extent(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + last * tensor.itemsize


@contextmanager
def check_memory_accesses(select):
    """Runs and checks the programs `select(range(programs))` of each launch. A GPU runs all."""
    from triton.runtime.interpreter import interpreter_builder as builder

    from schur_kernels.triton_backend.runtime import launch, tables

    run_kernel, get_offset, table_tensors = launch.run_kernel, tables.get_offset, []

    def record_offset(tensor, base):
        """A tensor in a launch's table counts as its argument."""
        table_tensors.append(tensor)
        return get_offset(tensor, base)

    def wrap_method(name, callback):
        def method(*arguments):
            callback(*arguments)
            return getattr(type(builder), name)(builder, *arguments)

        return {name: method}

    def run(kernel, programs, arguments, constants):
        checker, order = AccessChecker((arguments, table_tensors)), select(range(programs))
        table_tensors.clear()

        def start(index, *_):
            builder.grid_dim, builder.grid_idx = (programs, 1, 1), (order[index], 0, 0)
            checker.start(order[index])

        with mock.patch.multiple(
            builder,
            set_grid_idx=start,
            **wrap_method("create_barrier", checker.barrier),
            **wrap_method(
                "create_masked_load", lambda pointers, mask, *_: checker.load(pointers, mask)
            ),
            **wrap_method(
                "create_masked_store", lambda pointers, _, mask, *__: checker.store(pointers, mask)
            ),
            **wrap_method(
                "create_atomic_rmw", lambda _, pointers, __, mask, *___: checker.add(pointers, mask)
            ),
        ):
            run_kernel(kernel, len(order), arguments, constants)

    with (
        launch.replace_launches(run_kernel if torch.cuda.is_available() else run),
        mock.patch.object(tables, "get_offset", record_offset),
    ):
        yield
