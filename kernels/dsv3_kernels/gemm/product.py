"""out[rows of e] = x[rows of e] @ w[e].T: the forward GEMM, and with w.mT the input gradient."""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

from functools import lru_cache

import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.gemm.operands import (
    is_transposed,
    load,
    load_weight,
    rows_operand,
    select,
    slices,
    store,
    weight_operand,
)
from dsv3_kernels.gemm.schedule import find_tile, group_rows, row_programs, table_slots, tile_table
from dsv3_kernels.gemm.tiles import MANY, Tile, candidates, family_of
from dsv3_kernels.target import Target, custom_op, target_of


@triton.jit(do_not_specialize=["E", "M"])
def grouped_mm_kernel(
    x, w, x2, w2, out, offsets, E, M, N, K,
    TRANSPOSED: tl.constexpr, TRANSPOSED2: tl.constexpr, SLOTS: tl.constexpr,
    FLATTEN: tl.constexpr, IN_TURN: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    table, tiles = tile_table(offsets, E, M, N, BM, BN, SLOTS)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=FLATTEN):
        expert, first, count, n = find_tile(index, table, offsets, E, M, N, BM, BN)
        rows = select(x, first, count, BM)
        if x2 is not None:
            rows2 = select(x2, first, count, BM)
        total = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            weight = load_weight(w, expert, n, k, N, K, BN, BK, TRANSPOSED)
            total = tl.dot(load(rows, k, K, BK), weight, total, PRECISION)
            if x2 is not None and not IN_TURN:
                weight = load_weight(w2, expert, n, k, N, K, BN, BK, TRANSPOSED2)
                total = tl.dot(load(rows2, k, K, BK), weight, total, PRECISION)
        if IN_TURN:
            for k in range(0, K, BK):
                weight = load_weight(w2, expert, n, k, N, K, BN, BK, TRANSPOSED2)
                total = tl.dot(load(rows2, k, K, BK), weight, total, PRECISION)
        result, parts = select(out, first, count, BM), slices(total, BS)
        for i in tl.static_range(BN // BS):
            store(result, n + i * BS, N, parts[i])

    last, count = group_rows(offsets, E - 1, E, M)
    for first in range(last + count + tl.program_id(0) * BM, M, tl.num_programs(0) * BM):
        for n in range(0, N, BS):
            store(select(out, first, M - first, BM), n, N, tl.zeros((BM, BS), tl.float32))


@custom_op("grouped_mm")
def grouped_mm_op(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    """x [M, K], w [E, N, K] -> [M, N], zero past the last offset."""
    out = x.new_empty(x.shape[0], w.shape[1])
    if target := target_of(x):
        _launch(target, out, offsets, x, w)
    return out


@custom_op("grouped_mm_pair")
def grouped_mm_pair_op(x: Tensor, w: Tensor, offsets: Tensor, x2: Tensor, w2: Tensor) -> Tensor:
    """The sum of two products of the same shapes, in one accumulator."""
    out = x.new_empty(x.shape[0], w.shape[1])
    if target := target_of(x):
        _launch(target, out, offsets, x, w, x2, w2)
    return out


def _launch(
    target: Target,
    out: Tensor,
    offsets: Tensor,
    x: Tensor,
    w: Tensor,
    x2: Tensor | None = None,
    w2: Tensor | None = None,
) -> None:
    rows, (experts, n, k) = x.shape[0], w.shape
    transposed = is_transposed(w), w2 is not None and is_transposed(w2)
    # From sm_90 on, two products chained in one loop would drain the tensor cores on every step.
    # Before, nothing drains, and the pointers of two loops would not fit the registers.
    in_turn = x2 is not None and family_of(target, MANY) >= 90

    def run(tile: Tile) -> None:
        target.launch(
            grouped_mm_kernel, row_programs(target, tile, rows, experts, n),
            rows_operand(x, tile, [tile.m, tile.k]), weight_operand(w, tile),
            None if x2 is None else rows_operand(x2, tile, [tile.m, tile.k]),
            None if w2 is None else weight_operand(w2, tile),
            rows_operand(out, tile, [tile.m, tile.slice]), offsets, experts, rows, n, k,
            *transposed, table_slots(experts), tile.flatten, in_turn, **tile.options(),
        )  # fmt: skip

    operands = [t for t in (x, w, x2, w2, out) if t is not None]
    tiles = candidates(target, operands, rows / experts, may_flatten=x2 is None)
    tiles = _fitted(tiles, n, k, 1 if x2 is None or in_turn else 2)
    run(target.choose(("grouped_mm", x.dtype, w.shape, transposed, x2 is None), tiles, run))


@lru_cache(256)
def _fitted(tiles: tuple[Tile, ...], n: int, k: int, products: int) -> tuple[Tile, ...]:
    """The `products` that one step computes share the room for its operands."""
    fitted = [tile.fitted(n, k) for tile in tiles]
    return tuple(tile._replace(k=tile.k // products) for tile in fitted)
