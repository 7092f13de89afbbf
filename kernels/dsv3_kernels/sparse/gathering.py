"""What the kernels over chosen keys share. Each query has its own keys, so its own products.

On a GPU a program takes one query, and its blocks are matrices. The interpreter pays by the
program, so there it takes BQ queries, and the same code runs on blocks with a leading dimension.
"""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.target import Target, dot_precision, power_of_two

SIZES = ["N", "S", "T", "K", "first"]  # A new one compiles nothing.
INTERPRETED_BLOCK = 2**18


@triton.jit
def queries_of(block, count, BQ: tl.constexpr):
    """One 64-bit index, or [BQ, 1, 1]. Past the end, the last query is done again."""
    if BQ == 1:
        query = tl.cast(block, tl.int64)
    else:
        query = tl.minimum(block * BQ + tl.arange(0, BQ), count - 1).to(tl.int64)[:, None, None]
    return query


@triton.jit
def zeros(BQ: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    if BQ == 1:
        block = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    else:
        block = tl.full((BQ, ROWS, COLUMNS), 0.0, tl.float32)
    return block


@triton.jit
def turned(x):
    return tl.trans(x, 1, 0) if len(x.shape) == 2 else tl.trans(x, 0, 2, 1)


@triton.jit
def relu(x):
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def chosen(indices, slots, K, T):
    """The keys in these slots, and which are in use. One outside the T keys is never read."""
    keys = tl.load(indices + slots, slots < K, -1)
    return keys, (keys >= 0) & (keys < T)


@triton.jit
def products(
    a, a_live, b, b_live, W,
    BQ: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """[BM, BN]: of the rows of width W that start at `a` [BM, 1] and at `b` [BN, 1]."""
    sums = zeros(BQ, BM, BN)
    for start in range(0, W, BK):
        columns = start + tl.arange(0, BK)[None, :]
        left = tl.load(a + columns, a_live & (columns < W), 0.0)
        right = tl.load(b + columns, b_live & (columns < W), 0.0)
        sums = tl.dot(left, turned(right), sums, input_precision=PRECISION)
    return sums


def is_regular(keys: Tensor, *widths: int) -> bool:
    """Whether the fast tiles can take rows of these keys, 16 bytes at a time."""
    sizes = *keys.stride()[:2], keys.shape[2], keys.storage_offset() * keys.itemsize, *widths
    return keys.itemsize == 2 and not any(size % 16 for size in sizes)


def side(size: int, most: int) -> int:
    """Of a block that `tl.dot` takes."""
    return min(max(power_of_two(size), 16), most)


def together(queries: int, *sides: int) -> int:
    """How many queries an interpreted program takes, if its blocks have any two of these sides."""
    second, longest = sorted(sides)[-2:]
    return max(min(power_of_two(queries), INTERPRETED_BLOCK // (second * longest)), 1)


def gemm_tile(
    target: Target, keys: Tensor, queries: int, rows: int, heads: int, depth: int
) -> dict[str, Any]:
    """BM rows by BN heads, BK deep. Heads are columns, so a few still fill a warpgroup's MMA."""
    tile: dict[str, Any] = {"BQ": 1, "PRECISION": dot_precision()}
    if not target.arch:
        sides = {"BM": side(rows, 256), "BN": side(heads, 128), "BK": side(depth, 256)}
        return tile | sides | {"BQ": together(queries, *sides.values())}
    if not is_regular(keys):
        return tile | {"BM": 32, "BN": 16, "BK": 16, "num_stages": 1, "maxnreg": 255}
    if target.arch in (90, 100):
        return tile | {"BM": 128, "BN": side(heads, 128), "BK": 64, "num_warps": 8, "num_stages": 3}
    return tile | {"BM": 128, "BN": side(heads, 64), "BK": 32, "num_warps": 8, "num_stages": 3}
