"""Device code that the quantisers share: find a 128×128 tile, round it, and write it out."""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.fp8 import formats
from dsv3_kernels.gemm.schedule import group_rows
from dsv3_kernels.target import Target, target_of

TILE = tl.constexpr(formats.TILE)
LARGEST = tl.constexpr(formats.LARGEST)
LEAST_SCALE = tl.constexpr(formats.LEAST_SCALE)


def fp8_target(x: Tensor) -> Target | None:
    if (target := target_of(x)) and 0 < target.arch < 89:
        raise ValueError(
            f"The FP8 kernels need a GPU of sm_89 or later, and this one is sm_{target.arch}. "
            "Their twins, which the torch backend uses, round alike on any device."
        )
    return target


@triton.jit
def rows_of_tile(tile, offsets, E, M, SLOTS: tl.constexpr):
    """The first row of a tile of columns, and the rows from there to its group's end."""
    if offsets is None:
        first, count = tile * TILE, M - tile * TILE
    else:
        groups = tl.arange(0, SLOTS)
        starts, _ = group_rows(offsets, groups, E, M)
        group = tl.sum(((groups < E) & (starts // TILE + groups <= tile)).to(tl.int32), 0) - 1
        start, size = group_rows(offsets, group, E, M)
        done = (tile - start // TILE - group) * TILE
        first, count = start + done, size - done
    return first, count


@triton.jit
def magnitude(x):
    """As an integer, which orders like the float, but whose maximum doesn't skip a NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def scale_for(largest, POWER_OF_TWO: tl.constexpr):
    scale = tl.div_rn(largest.to(tl.float32, bitcast=True), LARGEST)
    scale = tl.where(scale < LEAST_SCALE, LEAST_SCALE, scale)
    if POWER_OF_TWO:
        bits = magnitude(scale)
        bits = tl.where(bits < 0x7F800000, (bits + 0x7FFFFF) & 0x7F800000, bits)
        scale = bits.to(tl.float32, bitcast=True)
    return scale


@triton.jit
def rounded(x, scale, POWER_OF_TWO: tl.constexpr):
    if POWER_OF_TWO:  # Its inverse is exact, which spares a division for each value.
        x *= tl.div_rn(1.0, scale)
    else:
        x = tl.div_rn(x, tl.broadcast_to(scale, x.shape))
    # sm_89 casts by way of float16. Keeping its 10 bits, the last one sticky, makes that exact.
    bits = x.to(tl.int32, bitcast=True)
    bits = (bits | ((bits & 0x1FFF) + 0x1FFF)) & -0x2000
    return bits.to(tl.float32, bitcast=True).to(tl.float8e4nv)


@triton.jit
def read_scaled(values, scales, rows, block, live, K):
    """One tile of each of `rows`, a column of indices, from contiguous FP8 rows."""
    columns = (block * TILE + tl.arange(0, TILE))[None, :]
    x = tl.load(values + rows * K + columns, live & (columns < K), 0.0).to(tl.float32)
    x *= tl.load(scales + rows * tl.cdiv(K, TILE) + block, live, 0.0)
    return tl.where(columns < K, x, 0.0)


@triton.jit
def write_rows(x, values, scales, rows, block, live, K, POWER_OF_TWO: tl.constexpr):
    columns = block * TILE + tl.arange(0, TILE)[None, :]
    x = tl.where(columns < K, x, 0.0)
    scale = scale_for(tl.max(magnitude(x), 1, keep_dims=True), POWER_OF_TWO)
    tl.store(values + rows * K + columns, rounded(x, scale, POWER_OF_TWO), live & (columns < K))
    tl.store(scales + rows * tl.cdiv(K, TILE) + block, scale, live)


@triton.jit
def write_columns(x, values, scales, tile, tiles, first, K, POWER_OF_TWO: tl.constexpr):
    """x is 128 rows, zero past their group's end, of the columns from `first` on."""
    columns = (first + tl.arange(0, x.shape[1]))[None, :].to(tl.int64)
    scale = scale_for(tl.max(magnitude(x), 0, keep_dims=True), POWER_OF_TWO)
    at = values + (columns * tiles + tile) * TILE + tl.arange(0, TILE)[:, None]
    tl.store(at, rounded(x, scale, POWER_OF_TWO), columns < K)
    tl.store(scales + tl.cast(tile, tl.int64) * K + columns, scale, columns < K)
