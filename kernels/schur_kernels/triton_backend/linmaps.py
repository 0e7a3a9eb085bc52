"""The order-1 linmaps and their adjoint, in one launch for all buckets."""

import triton
import triton.language as tl
from torch import Tensor

from schur_kernels.triton_backend.runtime.launch import kernel, launch, make_dense
from schur_kernels.triton_backend.runtime.primitives import (
    BUCKET_FIELDS,
    INSTANCE,
    ROW,
    VERTEX,
    load_bucket_span,
    load_tile,
    locate_tile,
    store_tile,
)
from schur_kernels.triton_backend.runtime.tiles import Tile, count_blocks

_TILE = Tile(16, 64, 4)


def linmaps(x: Tensor, out: Tensor, table: Tensor, num_instances: int, adjoint: bool) -> None:
    channels = min(x.shape[1], out.shape[1])
    tile = _TILE.fit_to(channels)
    launch(
        linmaps_kernel,
        count_blocks(num_instances, tile.rows) * count_blocks(channels, tile.columns),
        *(make_dense(x), out, table, len(table) - 1),
        C=channels,
        ADJOINT=adjoint,
        **tile.get_constants(),
    )


@kernel
def linmaps_kernel(
    x_ptr: tl.tensor,
    output_ptr: tl.tensor,
    table: tl.tensor,
    bucket_count: tl.tensor,
    C: tl.constexpr,
    ADJOINT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The tensor with 2 * C channels is addressed as `[2 * rows, C]`."""
    task, columns = locate_tile(C, BLOCK_N)
    instances = task * BLOCK_M + tl.arange(0, BLOCK_M)
    bucket = _find_buckets(table, bucket_count, instances)
    first_instance, last_instance = load_bucket_span(table, bucket, INSTANCE)
    first_vertex, last_vertex = load_bucket_span(table, bucket, VERTEX)
    size = tl.where(instances < last_instance, last_vertex - first_vertex, 0)
    first = (load_bucket_span(table, bucket, ROW)[0] + (instances - first_instance) * size).to(
        tl.int64
    )
    max_size = tl.max(size)

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for vertex in range(max_size):
        rows = (first + vertex) * (2 if ADJOINT else 1)
        total += load_tile(x_ptr, rows, vertex < size, columns, C).to(tl.float32)
    for vertex in range(max_size):
        rows, mask = first + vertex, vertex < size
        if ADJOINT:
            row_values = load_tile(x_ptr, 2 * rows + 1, mask, columns, C)
            store_tile(output_ptr, rows, mask, columns, C, total + row_values)
        else:
            row_values = load_tile(x_ptr, rows, mask, columns, C)
            store_tile(output_ptr, 2 * rows, mask, columns, C, total)
            store_tile(output_ptr, 2 * rows + 1, mask, columns, C, row_values)


@triton.jit
def _find_buckets(table: tl.tensor, bucket_count: tl.tensor, instances: tl.tensor) -> tl.tensor:
    """Returns the last bucket that starts at or before each instance, so never an empty one."""
    bucket = instances * 0
    span = bucket_count
    while span > 1:
        half = span // 2
        start = tl.load(table + (bucket + half) * BUCKET_FIELDS + INSTANCE)
        bucket = tl.where(start <= instances, bucket + half, bucket)
        span -= half
    return bucket
