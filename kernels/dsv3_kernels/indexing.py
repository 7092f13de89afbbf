"""Device helpers for the memory-bound kernels. Offsets are 64-bit: V3's pass 2³¹."""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def span(block, SIZE: tl.constexpr):
    """The indices in the given block of SIZE."""
    return tl.cast(block, tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def rectangle(width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's rows [ROWS, 1] and columns [1, COLUMNS] of a matrix of `width`."""
    across = tl.cdiv(width, COLUMNS)
    program = tl.program_id(0)
    return span(program // across, ROWS)[:, None], span(program % across, COLUMNS)[None, :]


@triton.jit
def read(matrix, rows, columns, mask):
    """A block of a strided matrix, zero where masked. It is widened to float32 at least."""
    pointer, row_stride, column_stride = matrix
    values = tl.load(pointer + rows * row_stride + columns * column_stride, mask, 0.0)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values
