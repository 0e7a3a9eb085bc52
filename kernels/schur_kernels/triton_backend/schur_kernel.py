"""The kernel for gather, Schur map and scatter in one pass. It also gives the input's gradient.

A chunk is up to `CHUNK_ROWS` rows: complete instances of one template.
"""

import triton
import triton.language as tl

from schur_kernels import maps
from schur_kernels.indexing import row_map
from schur_kernels.triton_backend.runtime.launch import kernel
from schur_kernels.triton_backend.runtime.primitives import (
    BUCKET_FIELDS,
    CHUNK,
    EIGENSPACE,
    ORBIT,
    ROW,
    VERTEX,
    add_listed_rows,
    find_entry,
    load_bucket_span,
    load_list_spans,
    load_tile,
    locate_tile,
    mask_if,
    round_operand,
    store_tile,
)

CHUNK_ROWS = tl.constexpr(maps.CHUNK_ROWS)
OWNED_ROWS = tl.constexpr(64)
# The one-hot columns of a template's orbits are padded to a multiple of this.
ORBIT_COLUMNS = tl.constexpr(8)
_NO_ROW = tl.constexpr(row_map.MAX_INDEX)


@kernel
def schur_kernel(
    x_ptr: tl.tensor,
    gather_offsets: tl.tensor,  # None, or the lists of x's rows for each instance row.
    gather_indices: tl.tensor,
    weight_ptr: tl.tensor,  # [maps, N, K]. None, to fill `projected` alone.
    bias_ptr: tl.tensor,
    output_ptr: tl.tensor,
    projected_ptr: tl.tensor,  # None, or for each bucket `[rows, P_b T of each map | orbits]`.
    scatter_offsets: tl.tensor,
    scatter_indices: tl.tensor,
    operators_ptr: tl.tensor,  # [maps, CHUNK_ROWS, CHUNK_ROWS]. None, for identities.
    row_orbits: tl.tensor,
    table: tl.tensor,
    bucket_count: tl.tensor,
    output_count: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    STRIDE_K: tl.constexpr,
    STRIDE_N: tl.constexpr,
    ENDING: tl.constexpr,
    SAVES_ORBITS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """ENDING is "store", or the scatter's kind: "owned" by one program a row, or "atomic"."""
    task, columns = locate_tile(N, BLOCK_N)
    lanes = tl.arange(0, BLOCK_M)
    if ENDING == "owned":
        # The program owns a run of output rows, and merges their sorted lists to visit each
        # chunk that feeds them. An instance on the border of two runs is computed by both.
        targets = task * OWNED_ROWS + tl.arange(0, OWNED_ROWS)
        cursor, stop = load_list_spans(scatter_offsets, targets, targets < output_count)
        pending = tl.load(scatter_indices + cursor, cursor < stop, other=_NO_ROW)
        next_row = tl.min(pending)
        total = tl.zeros((OWNED_ROWS, BLOCK_N), tl.float32)
        is_invalid = tl.zeros((OWNED_ROWS,), tl.int32)
        while next_row != _NO_ROW:
            bucket = find_entry(table + ROW, bucket_count, next_row, BUCKET_FIELDS)
            start, length = _locate_chunk(table, bucket, next_row)
            y = _map_chunk(
                (x_ptr, gather_offsets, gather_indices),
                (weight_ptr, bias_ptr),
                None,
                (operators_ptr, row_orbits, table),
                (bucket, start, length),
                columns,
                K,
                N,
                STRIDE_K,
                STRIDE_N,
                False,
                PRECISION,
                BLOCK_N,
                BLOCK_K,
            )
            y = round_operand(y.to(x_ptr.dtype.element_ty), PRECISION)
            y, has_nonfinite = _remove_nonfinite(y)
            # counts[t, r] is how often target t takes row r of the chunk.
            counts = tl.zeros((OWNED_ROWS, BLOCK_M), tl.float32)
            while next_row < start + length:
                in_chunk = pending < start + length
                chunk_rows = tl.where(in_chunk, pending - start, -1)
                counts += tl.where(chunk_rows[:, None] == lanes, 1.0, 0.0)
                cursor += in_chunk.to(tl.int32)
                pending = tl.load(scatter_indices + cursor, cursor < stop, other=_NO_ROW)
                next_row = tl.min(pending)
            is_invalid |= tl.max(tl.where(counts > 0, has_nonfinite[None, :], 0), 1)
            total = tl.dot(counts.to(y.dtype), y, total, PRECISION)
        total = tl.where(is_invalid[:, None] != 0, float("nan"), total)
        store_tile(output_ptr, targets, targets < output_count, columns, N, total)
    else:
        bucket = find_entry(table + CHUNK, bucket_count, task, BUCKET_FIELDS)
        size = _load_template_size(table, bucket)
        rows_before = (task - load_bucket_span(table, bucket, CHUNK)[0]) * (BLOCK_M // size * size)
        first_row, _ = load_bucket_span(table, bucket, ROW)
        start, length = _locate_chunk(table, bucket, first_row + rows_before)
        y = _map_chunk(
            (x_ptr, gather_offsets, gather_indices),
            (weight_ptr, bias_ptr),
            projected_ptr,
            (operators_ptr, row_orbits, table),
            (bucket, start, length),
            columns,
            K,
            N,
            STRIDE_K,
            STRIDE_N,
            SAVES_ORBITS,
            PRECISION,
            BLOCK_N,
            BLOCK_K,
        )
        rows, row_mask = start + lanes, lanes < length
        if ENDING == "atomic":
            first, last = load_list_spans(scatter_offsets, rows, row_mask)
            for offset in range(tl.max(last - first)):
                is_listed = first + offset < last
                targets = tl.load(scatter_indices + first + offset, is_listed, other=0)
                pointers = output_ptr + targets.to(tl.int64)[:, None] * N + columns[None, :]
                tl.atomic_add(
                    pointers, y, is_listed[:, None] & (columns < N)[None, :], sem="relaxed"
                )
        elif output_ptr is not None:
            store_tile(output_ptr, rows, row_mask, columns, N, y)


@triton.jit
def _load_template_size(table: tl.tensor, bucket: tl.tensor) -> tl.tensor:
    first_vertex, last_vertex = load_bucket_span(table, bucket, VERTEX)
    return last_vertex - first_vertex


@triton.jit
def _locate_chunk(table: tl.tensor, bucket: tl.tensor, row: tl.tensor) -> tl.tuple:
    """Returns the first row and the length of the chunk that starts with the instance of `row`."""
    size = _load_template_size(table, bucket)
    first_row, last_row = load_bucket_span(table, bucket, ROW)
    start = row - (row - first_row) % size
    return start, tl.minimum(tl.full((), CHUNK_ROWS, tl.int32) // size * size, last_row - start)


@triton.jit
def _remove_nonfinite(tile: tl.tensor) -> tl.tuple:
    """Returns the tile with zeros for NaN and infinity, and a flag for each row that had any.

    A matmul by a block-diagonal matrix would spread them to all rows, since 0 * NaN is NaN.
    """
    is_finite = tl.abs(tile.to(tl.float32)) < float("inf")
    return tl.where(is_finite, tile, tl.zeros_like(tile)), 1 - tl.min(is_finite.to(tl.int32), 1)


@triton.jit
def _load_projected_width(
    table: tl.tensor, bucket: tl.tensor, K: tl.constexpr, SAVES_ORBITS: tl.constexpr
) -> tl.tensor:
    first_map, last_map = load_bucket_span(table, bucket, EIGENSPACE)
    width = (last_map - first_map).to(tl.int64) * K
    if SAVES_ORBITS:
        first_orbit, last_orbit = load_bucket_span(table, bucket, ORBIT)
        width += tl.cdiv(last_orbit - first_orbit, ORBIT_COLUMNS) * ORBIT_COLUMNS
    return width


@triton.jit
def _locate_projected_row(
    table: tl.tensor, bucket: tl.tensor, row: tl.tensor, K: tl.constexpr, SAVES_ORBITS: tl.constexpr
) -> tl.tensor:
    """Returns the row's offset in `projected`, where each bucket starts on 16 elements."""
    blocks = tl.zeros((), tl.int64)
    for first in range(0, bucket, 32):
        previous = first + tl.arange(0, 32)
        in_range = tl.minimum(previous, bucket)
        first_row, last_row = load_bucket_span(table, in_range, ROW)
        sizes = (last_row - first_row) * _load_projected_width(table, in_range, K, SAVES_ORBITS)
        blocks += tl.sum(tl.where(previous < bucket, tl.cdiv(sizes, 16), 0))
    width = _load_projected_width(table, bucket, K, SAVES_ORBITS)
    return blocks * 16 + (row - load_bucket_span(table, bucket, ROW)[0]) * width


@triton.jit
def _map_chunk(
    source: tl.tuple,
    parameters: tl.tuple,
    projected: tl.tensor,
    constants: tl.tuple,
    chunk: tl.tuple,
    columns: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    STRIDE_K: tl.constexpr,
    STRIDE_N: tl.constexpr,
    SAVES_ORBITS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Returns these columns of `Σ_b P_b T W_b + bias`, in float32."""
    x, gather_offsets, gather_indices = source
    weight, bias = parameters
    operators, row_orbits, table = constants
    bucket, start, length = chunk
    dtype: tl.constexpr = x.dtype.element_ty
    COLUMN_BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    lanes, column_block = tl.arange(0, CHUNK_ROWS), tl.program_id(0) % COLUMN_BLOCKS
    rows, row_mask, size = start + lanes, lanes < length, _load_template_size(table, bucket)
    first_map, last_map = load_bucket_span(table, bucket, EIGENSPACE)
    if gather_offsets is not None:
        list_start, list_stop = load_list_spans(gather_offsets, rows, row_mask)
    if projected is not None:
        saved = projected + _locate_projected_row(table, bucket, start, K, SAVES_ORBITS)
        saved_width = _load_projected_width(table, bucket, K, SAVES_ORBITS)
        saved_rows = lanes[:, None] * saved_width.to(tl.int32)
    steps, local_columns = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_N)
    y = tl.zeros((CHUNK_ROWS, BLOCK_N), tl.float32)
    if bias is not None or SAVES_ORBITS:
        orbits = tl.load(row_orbits + load_bucket_span(table, bucket, VERTEX)[0] + lanes % size)
    if bias is not None:
        y += load_tile(bias, orbits, row_mask, columns, N).to(dtype).to(tl.float32)
    if SAVES_ORBITS:
        first_orbit, last_orbit = load_bucket_span(table, bucket, ORBIT)
        for first in range(0, last_orbit - first_orbit, ORBIT_COLUMNS):
            local_orbits = (first + tl.arange(0, ORBIT_COLUMNS))[None, :]
            one_hot = tl.where((orbits - first_orbit)[:, None] == local_orbits, 1.0, 0.0).to(dtype)
            pointers = saved + (last_map - first_map) * K + (saved_rows + local_orbits)
            tl.store(pointers, one_hot, mask_if(column_block == 0, row_mask[:, None]))
    has_nonfinite = tl.zeros((CHUNK_ROWS,), tl.int32)
    for first in tl.range(0, K, BLOCK_K, num_stages=1):
        inner = first + steps
        if gather_offsets is not None:
            zeros = tl.zeros((CHUNK_ROWS, BLOCK_K), tl.float32)
            tile = add_listed_rows(
                zeros, x, gather_indices, list_start, list_stop, inner, K, 1, 2
            ).to(dtype)
        else:
            tile = load_tile(x, rows, row_mask, inner, K)
        tile = round_operand(tile, PRECISION)
        if operators is not None:
            tile, flags = _remove_nonfinite(tile)
            has_nonfinite |= flags
        for index in range(first_map, last_map):
            component, wide_index = tile, tl.cast(index, tl.int64)
            if operators is not None:
                operator = operators + wide_index * (CHUNK_ROWS * CHUNK_ROWS)
                entries = lanes[:, None] * CHUNK_ROWS + lanes[None, :]
                component = tl.dot(tl.load(operator + entries), tile, None, PRECISION)
                component = round_operand(component.to(dtype), PRECISION)
            if projected is not None:
                # The stores are divided among the chunk's programs.
                is_assigned = (first // BLOCK_K) % COLUMN_BLOCKS == column_block
                mask = mask_if(is_assigned, row_mask[:, None] & (inner < K)[None, :])
                base = saved + ((index - first_map) * K + first)
                tl.store(base + (saved_rows + steps[None, :]), component, mask)
            if weight is not None:
                # A 64-bit base with 32-bit offsets from it takes half the registers.
                block = weight + wide_index * (K * N) + tl.cast(first, tl.int64) * STRIDE_K
                block += column_block.to(tl.int64) * (BLOCK_N * STRIDE_N)
                pointers = block + (steps[:, None] * STRIDE_K + local_columns[None, :] * STRIDE_N)
                w = tl.load(pointers, (inner < K)[:, None] & (columns < N)[None, :], other=0.0)
                y = tl.dot(component, w, y, PRECISION)
    if operators is not None:
        y += _mark_instances(has_nonfinite, size)[:, None]
    return y


@triton.jit
def _mark_instances(flags: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Returns NaN for each row of an instance that has a flag, and zero for the others."""
    lanes, marks = tl.arange(0, CHUNK_ROWS), tl.zeros((CHUNK_ROWS,), tl.float32)
    row = tl.min(tl.where(flags != 0, lanes, CHUNK_ROWS))
    while row < CHUNK_ROWS:
        first = row // size * size
        marks = tl.where((lanes >= first) & (lanes < first + size), float("nan"), marks)
        row = tl.min(tl.where((flags != 0) & (lanes >= first + size), lanes, CHUNK_ROWS))
    return marks
