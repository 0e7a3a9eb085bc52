"""A fused Muon step (Jordan et al., 2024) for many small matrices, with a program for each."""

from collections.abc import Sequence
from itertools import chain

import torch
import triton
import triton.language as tl
from torch import Tensor

from schur_kernels.triton_backend.runtime import tables
from schur_kernels.triton_backend.runtime.launch import kernel, launch
from schur_kernels.triton_backend.runtime.tiles import count_blocks, round_up_to_power_of_2

# A program holds a matrix's Gram matrix in registers.
MAX_SHORT_SIDE = 128
_CHUNK = 64


class FusedMuon:
    """Steps float32 `[matrices, rows, columns]` stacks in place. It iterates in float16.

    Args:
        stacks: each one's weights, gradient and momentum. Their addresses must not change.
    """

    def __init__(self, stacks: Sequence[tuple[Tensor, Tensor, Tensor]]) -> None:
        self._stacks, self._base, rows = stacks, stacks[0][0], []
        for stack in stacks:
            is_tall = stack[0].shape[1] > stack[0].shape[2]
            wide = (tensor.mT if is_tall else tensor for tensor in stack)
            for matrices in zip(*wide, strict=True):
                layouts = [(tables.get_offset(m, self._base), *m.stride()) for m in matrices]
                rows.append([*matrices[0].shape, is_tall, *chain(*layouts)])
        short, long = (max(row[index] for row in rows) for index in range(2))
        short, long = max(round_up_to_power_of_2(short), 16), count_blocks(long, _CHUNK) * _CHUNK
        self.padded_shape = short, long
        self._table = tables.upload_table(rows, self._base.device)
        self._scratch = self._base.new_empty(len(rows), *self.padded_shape, dtype=torch.float16)

    def step(
        self,
        lr: Tensor,
        weight_decay: float,
        momentum: float,
        coefficients: tuple[float, float, float],
        iterations: int,
    ) -> None:
        matrix_count, short, long = self._scratch.shape
        launch(
            muon_kernel,
            matrix_count,
            *(self._base, self._scratch, self._table, lr, float(weight_decay), momentum),
            *coefficients,
            ITERATIONS=iterations,
            SHORT=short,
            LONG=long,
            CHUNK=_CHUNK,
            num_warps=8,
            num_stages=1,
        )


@kernel
def muon_kernel(
    base: tl.tensor,
    scratch_ptr: tl.tensor,  # [matrices, SHORT, LONG]
    table_ptr: tl.tensor,  # Both sides and whether it is tall; three times an offset and strides.
    lr: tl.tensor,
    weight_decay: tl.tensor,
    beta: tl.tensor,
    linear: tl.tensor,
    cubic: tl.tensor,
    quintic: tl.tensor,
    ITERATIONS: tl.constexpr,
    SHORT: tl.constexpr,
    LONG: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    entry = table_ptr + tl.program_id(0) * 12
    short_size, long_size = tl.load(entry).to(tl.int32), tl.load(entry + 1).to(tl.int32)
    rows, lanes = tl.arange(0, SHORT)[:, None], tl.arange(0, CHUNK)[None, :]
    buffer = scratch_ptr + tl.program_id(0).to(tl.int64) * (SHORT * LONG) + rows * LONG
    # The passes over float32 take narrower chunks, to stay within the registers.
    narrow = tl.arange(0, CHUNK // 2)[None, :]
    squares = tl.zeros((SHORT, CHUNK // 2), tl.float32)
    for first in range(0, long_size, CHUNK // 2):
        _, nesterov = _compute_momenta(base, entry, rows, first + narrow, beta)
        squares += nesterov * nesterov
    factor = 1.0 / tl.maximum(tl.sqrt(tl.sum(squares)), 1e-7)
    for first in range(0, tl.cdiv(long_size, CHUNK) * CHUNK, CHUNK // 2):
        momentum, nesterov = _compute_momenta(base, entry, rows, first + narrow, beta)
        tl.debug_barrier()
        pointers, mask = _locate_elements(base, entry, 2, rows, first + narrow)
        tl.store(pointers, momentum, mask)
        tl.store(buffer + first + narrow, (nesterov * factor).to(tl.float16))
    for _iteration in range(ITERATIONS):
        tl.debug_barrier()
        gram = tl.zeros((SHORT, SHORT), tl.float32)
        for first in range(0, long_size, CHUNK):
            x = tl.load(buffer + first + lanes)
            gram = tl.dot(x, tl.trans(x), gram)
        rounded = gram.to(tl.float16)
        polynomial = (quintic * tl.dot(rounded, rounded, gram * (cubic / quintic))).to(tl.float16)
        for first in range(0, long_size, CHUNK):
            x = tl.load(buffer + first + lanes)
            updated = tl.dot(polynomial, x, linear * x.to(tl.float32))
            tl.debug_barrier()
            tl.store(buffer + first + lanes, updated.to(tl.float16))
    tl.debug_barrier()
    ratio = long_size.to(tl.float32) / short_size.to(tl.float32)
    scale, rate = tl.where(tl.load(entry + 2) != 0, tl.sqrt(ratio), 1.0), tl.load(lr)
    for first in range(0, long_size, CHUNK // 2):
        pointers, mask = _locate_elements(base, entry, 0, rows, first + narrow)
        weight, update = tl.load(pointers, mask, other=0.0), tl.load(buffer + first + narrow)
        tl.debug_barrier()
        tl.store(
            pointers, weight - rate * (weight_decay * weight + scale * update.to(tl.float32)), mask
        )


@triton.jit
def _locate_elements(
    base: tl.tensor, entry: tl.tensor, TENSOR: tl.constexpr, rows: tl.tensor, columns: tl.tensor
) -> tl.tuple:
    """Returns pointers and a mask in the weights (0), the gradient (1) or the momentum (2)."""
    layout = entry + 3 + 3 * TENSOR
    pointers = base + tl.load(layout) + rows * tl.load(layout + 1) + columns * tl.load(layout + 2)
    return pointers, (rows < tl.load(entry)) & (columns < tl.load(entry + 1))


@triton.jit
def _compute_momenta(
    base: tl.tensor, entry: tl.tensor, rows: tl.tensor, columns: tl.tensor, beta: tl.tensor
) -> tl.tuple:
    """Returns the new momentum, and Nesterov's direction."""
    pointers, mask = _locate_elements(base, entry, 1, rows, columns)
    grad = (1.0 - beta) * tl.load(pointers, mask, other=0.0)
    pointers, mask = _locate_elements(base, entry, 2, rows, columns)
    momentum = beta * tl.load(pointers, mask, other=0.0) + grad
    return momentum, beta * momentum + grad
