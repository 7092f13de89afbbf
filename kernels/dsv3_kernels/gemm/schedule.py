"""Which tile a persistent program computes next. Group sizes never leave the device.

Each program builds the table of tiles from the offsets, in its registers, and so saves a launch.
"""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from dsv3_kernels.gemm.tiles import Tile
from dsv3_kernels.target import Target, cdiv, power_of_two

BAND = tl.constexpr(8)  # Row tiles that sweep the columns together.


def table_slots(experts: int) -> int:
    """One size holds every published model, so they share their compiled kernels."""
    return max(power_of_two(experts), 512)


def row_programs(target: Target, tile: Tile, rows: int, experts: int, width: int) -> int:
    """Each group may end in a partial tile, and so may the rows after the last group."""
    return tile.programs(target, min(rows // tile.m + experts + 1, rows) * cdiv(width, tile.n))


@triton.jit
def group_rows(offsets, expert, E, M):
    """An expert's first row and row count, kept within the M rows whatever the offsets hold."""
    first = tl.load(offsets + expert - 1, (expert > 0) & (expert < E), 0)
    end = tl.load(offsets + expert, expert < E, 0)
    first = tl.minimum(tl.maximum(first, 0), M)
    return first, tl.minimum(tl.maximum(end, first), M) - first


@triton.jit
def tile_table(offsets, E, M, N, BM: tl.constexpr, BN: tl.constexpr, SLOTS: tl.constexpr):
    """The number of tiles up to the end of each expert, and in all."""
    _, counts = group_rows(offsets, tl.arange(0, SLOTS), E, M)
    tiles = tl.cdiv(counts, BM) * tl.cdiv(N, BN)
    return tl.cumsum(tiles, 0), tl.sum(tiles, 0)


@triton.jit
def banded(index, down, across):
    """Order tiles so that those in flight form a rectangle, whose operands stay in L2."""
    top = index // (BAND * across) * BAND
    height = tl.maximum(tl.minimum(down - top, BAND), 1)
    within = index % (BAND * across)
    return top + within % height, within // height


@triton.jit
def find_tile(index, table, offsets, E, M, N, BM: tl.constexpr, BN: tl.constexpr):
    """A tile's expert, its first row, the rows from there to the group's end, its first column."""
    passed = table <= index
    expert = tl.sum(passed.to(tl.int32), 0)
    first, count = group_rows(offsets, expert, E, M)
    own_index = index - tl.max(tl.where(passed, table, 0), 0)
    row, column = banded(own_index, tl.cdiv(count, BM), tl.cdiv(N, BN))
    return expert, first + row * BM, count - row * BM, column * BN
