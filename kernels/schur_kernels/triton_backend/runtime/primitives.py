"""Device functions that several kernels share. Row offsets are 64-bit throughout."""

import triton
import triton.language as tl

from schur_kernels.buckets import BucketStart

# The columns of `Buckets.table`.
ROW, INSTANCE, CHUNK, VERTEX, EIGENSPACE, ORBIT = (
    tl.constexpr(BucketStart._fields.index(name))
    for name in ("row", "instance", "chunk", "vertex", "eigenspace", "orbit")
)
BUCKET_FIELDS = tl.constexpr(len(BucketStart._fields))


@triton.jit
def load_bucket_span(table: tl.tensor, bucket: tl.tensor, COLUMN: tl.constexpr) -> tl.tuple:
    """Returns the bucket's start and stop offsets in this `COLUMN` of the table."""
    entry = table + bucket * BUCKET_FIELDS + COLUMN
    return tl.load(entry), tl.load(entry + BUCKET_FIELDS)


@triton.jit
def find_entry(
    starts: tl.tensor, entry_count: tl.tensor, item: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    """Returns the last entry that starts at or before the item, so never an empty one.

    It compares many at once: each step of a binary search would wait for memory.
    """
    index = tl.full((), -1, tl.int32)
    for first in range(0, entry_count, 128):
        entries = first + tl.arange(0, 128)
        mask = entries < entry_count
        index += tl.sum((mask & (tl.load(starts + entries * STRIDE, mask) <= item)).to(tl.int32))
    return index


@triton.jit
def locate_tile(C: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """Returns this program's task and columns. Neighbours share a task, and so its rows in L2."""
    BLOCKS: tl.constexpr = (C + BLOCK_N - 1) // BLOCK_N
    program = tl.program_id(0)
    return program // BLOCKS, program % BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def locate_rows(tile: tl.tensor, row_count: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """Returns a tile's rows and their mask. In 64 bits, a thread's rows share one address."""
    lanes = tl.arange(0, BLOCK_M)
    return tile.to(tl.int64) * BLOCK_M + lanes, lanes < row_count - tile * BLOCK_M


@triton.jit
def mask_if(flag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`flag & mask`, which Triton 3.9's interpreter would make an integer, and no mask."""
    return tl.where(flag, mask, False)


@triton.jit
def load_tile(
    data: tl.tensor, rows: tl.tensor, row_mask: tl.tensor, columns: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Reads from a dense matrix of C columns. Masked elements are zero."""
    pointers = data + rows.to(tl.int64)[:, None] * C + columns[None, :]
    return tl.load(pointers, row_mask[:, None] & (columns < C)[None, :], other=0.0)


@triton.jit
def store_tile(
    data: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
    tile: tl.tensor,
) -> None:
    pointers = data + rows.to(tl.int64)[:, None] * C + columns[None, :]
    tl.store(pointers, tile.to(data.dtype.element_ty), row_mask[:, None] & (columns < C)[None, :])


@triton.jit
def load_vector(data: tl.tensor, columns: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.load(data + columns, columns < C, other=0.0).to(tl.float32)


@triton.jit
def load_valid_mask(
    valid_mask: tl.tensor, has_mask: tl.tensor, rows: tl.tensor, row_mask: tl.tensor
) -> tl.tensor:
    return row_mask & (tl.load(valid_mask + rows, mask_if(has_mask != 0, row_mask), other=1) != 0)


@triton.jit
def load_list_spans(offsets: tl.tensor, rows: tl.tensor, row_mask: tl.tensor) -> tl.tuple:
    """Returns where each row's list starts and stops. A masked row has an empty list."""
    return tl.load(offsets + rows, row_mask, other=0), tl.load(
        offsets + rows + 1, row_mask, other=0
    )


@triton.jit
def add_listed_rows(
    total: tl.tensor,
    data: tl.tensor,
    indices: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    columns: tl.tensor,
    C: tl.constexpr,
    STEP: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Adds the rows `indices[start[i]:stop[i]:STEP]` of `data` to row i of `total`.

    UNROLL entries are taken at a time, so that their loads overlap.
    """
    length = stop - start
    for first in tl.range(0, tl.max(length), UNROLL * STEP, num_stages=1):
        for index in tl.static_range(UNROLL):
            mask = index * STEP < length - first
            rows = tl.load(indices + start + first + index * STEP, mask, other=0)
            total += load_tile(data, rows, mask, columns, C).to(tl.float32)
    return total


@triton.jit
def round_operand(tile: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Rounds to TF32. Tensor cores truncate the low 13 bits, which would bias every matmul."""
    if PRECISION == "tf32":
        # Half a unit is added as a float: as an integer it would carry a NaN into the sign bit.
        power = (tile.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)
        bits = tl.fma(power, 2.0**-11, tile).to(tl.int32, bitcast=True)
        tile = (bits & -0x2000).to(tl.float32, bitcast=True)
    return tile
