"""The two GEMMs that gather their tokens as they load, with SwiGLU in their epilogues.

The rows of their outputs past the last offset are left unwritten; no kernel reads them.
"""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.activation import activate, activate_grad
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
from dsv3_kernels.gemm.schedule import find_tile, row_programs, table_slots, tile_table
from dsv3_kernels.gemm.tiles import GATED_SLICE, Tile, candidates
from dsv3_kernels.target import cdiv, custom_op, strided, target_of


@triton.jit(do_not_specialize=["E", "M"])
def expert_up_kernel(
    x, gate, up, hidden, gate_out, up_out, offsets, E, M, N, K,
    GATE_T: tl.constexpr, UP_T: tl.constexpr, SLOTS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    table, tiles = tile_table(offsets, E, M, N, BM, BN, SLOTS)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        expert, first, count, n = find_tile(index, table, offsets, E, M, N, BM, BN)
        tokens = select(x, first, count, BM)
        g, u = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            block = load(tokens, k, K, BK)
            g = tl.dot(block, load_weight(gate, expert, n, k, N, K, BN, BK, GATE_T), g, PRECISION)
            u = tl.dot(block, load_weight(up, expert, n, k, N, K, BN, BK, UP_T), u, PRECISION)
        gs, us = slices(g, BS), slices(u, BS)
        for i in tl.static_range(BN // BS):
            if gate_out is not None:
                store(select(gate_out, first, count, BM), n + i * BS, N, gs[i])
                store(select(up_out, first, count, BM), n + i * BS, N, us[i])
            store(select(hidden, first, count, BM), n + i * BS, N, activate(gs[i], us[i]))


@triton.jit(do_not_specialize=["E", "M"])
def expert_down_grad_kernel(
    grad, down, gate_out, up_out, weights, pairs, d_gate, d_up, weighted, dots,
    offsets, E, M, N, K, TRANSPOSED: tl.constexpr, SLOTS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    table, tiles = tile_table(offsets, E, M, N, BM, BN, SLOTS)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        expert, first, count, n = find_tile(index, table, offsets, E, M, N, BM, BN)
        tokens = select(grad, first, count, BM)
        total = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            block = load_weight(down, expert, n, k, N, K, BN, BK, TRANSPOSED)
            total = tl.dot(load(tokens, k, K, BK), block, total, PRECISION)

        rows, live = first + tl.arange(0, BM), tl.arange(0, BM) < count
        weight = tl.load(weights + tl.load(pairs + rows, live, 0), live, 0.0).to(tl.float32)
        parts = slices(total.to(grad[0].dtype.element_ty), BS)
        gates, ups = select(gate_out, first, count, BM), select(up_out, first, count, BM)
        ahead = load(gates, n, N, BS), load(ups, n, N, BS)
        for i in tl.static_range(BN // BS):
            column = n + i * BS
            g, u, d = ahead[0].to(tl.float32), ahead[1].to(tl.float32), parts[i].to(tl.float32)
            if i + 1 < BN // BS:  # The next slice travels while this one is worked on.
                ahead = load(gates, column + BS, N, BS), load(ups, column + BS, N, BS)
            hidden = activate(g, u)
            # dy · (down h) = (dy down) · h: the routing weight's gradient needs no expert output.
            at = dots + rows.to(tl.int64) * tl.cdiv(N, BS) + column // BS
            tl.store(at, tl.sum(d * hidden, 1), live & (column < N))
            store(select(weighted, first, count, BM), column, N, hidden * weight[:, None])
            dg, du = activate_grad(d * weight[:, None], g, u)
            store(select(d_gate, first, count, BM), column, N, dg)
            store(select(d_up, first, count, BM), column, N, du)


@custom_op("expert_up")
def expert_up_op(
    x: Tensor, gate: Tensor, offsets: Tensor, tokens: Tensor, up: Tensor, keep: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """silu(g) * u, then g and u, for g and u the projections of x[tokens]; empty unless `keep`."""
    rows, (experts, n, k) = tokens.shape[0], gate.shape
    hidden = x.new_empty(rows, n)
    g, u = x.new_empty(rows if keep else 0, n), x.new_empty(rows if keep else 0, n)
    if target := target_of(x):
        transposed = is_transposed(gate), is_transposed(up)

        def run(tile: Tile) -> None:
            block = [tile.m, tile.slice]
            target.launch(
                expert_up_kernel, row_programs(target, tile, rows, experts, n),
                rows_operand(x, tile, [], tokens), weight_operand(gate, tile),
                weight_operand(up, tile), rows_operand(hidden, tile, block),
                rows_operand(g, tile, block) if keep else None,
                rows_operand(u, tile, block) if keep else None,
                offsets, experts, rows, n, k,
                *transposed, table_slots(experts), **tile.options(),
            )  # fmt: skip

        tiles = _halved(candidates(target, [x, gate, up, hidden], rows / experts), n, k)
        run(target.choose(("expert_up", x.dtype, gate.shape, transposed, keep), tiles, run))
    return hidden, g, u


@lru_cache(256)
def _halved(tiles: tuple[Tile, ...], n: int, k: int) -> tuple[Tile, ...]:
    """Two accumulators share the registers; without TMA, two tiles of pointers do too."""

    def halved(tile: Tile) -> Tile:
        width = tile.n // 2 if tile.tma else min(tile.n // 2, 64)
        return tile._replace(n=width, slice=GATED_SLICE).fitted(n, k)

    return tuple(map(halved, tiles))


@custom_op("expert_down_grad")
def expert_down_grad_op(
    grad: Tensor,
    down: Tensor,
    offsets: Tensor,
    tokens: Tensor,
    g: Tensor,
    u: Tensor,
    weights: Tensor,
    pairs: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Carry grad[tokens] back through `down`, given as [E, I, D], and through SwiGLU.

    Returns the gradients of g and u; the hidden rows times their routing weights, from which the
    gradient of `down` follows; and the routing weights' gradients, in one part for each slice.
    """
    rows, (experts, n, k) = tokens.shape[0], down.shape
    d_g, d_u, weighted = [g.new_empty(g.shape) for _ in range(3)]
    dots = g.new_empty(rows, cdiv(n, GATED_SLICE), dtype=torch.float32)
    if target := target_of(grad):
        transposed = is_transposed(down)

        def run(tile: Tile) -> None:
            target.launch(
                expert_down_grad_kernel, row_programs(target, tile, rows, experts, n),
                rows_operand(grad, tile, [], tokens), weight_operand(down, tile),
                strided(g), strided(u), weights, pairs,
                *[rows_operand(t, tile, [tile.m, tile.slice]) for t in (d_g, d_u, weighted)], dots,
                offsets, experts, rows, n, k,
                transposed, table_slots(experts), **tile.options(),
            )  # fmt: skip

        tiles = _roomy(candidates(target, [grad, down, g, u], rows / experts), n, k)
        run(target.choose(("expert_down_grad", grad.dtype, down.shape, transposed), tiles, run))
    return d_g, d_u, weighted, dots


@lru_cache(256)
def _roomy(tiles: tuple[Tile, ...], n: int, k: int) -> tuple[Tile, ...]:
    """The gradient's epilogue needs all the registers that a thread can have."""

    def roomy(tile: Tile) -> Tile:
        residents = min(tile.residents, 8 // tile.warps)
        width = tile.n if tile.tma or tile.warps == 8 else min(tile.n, 64)
        return tile._replace(n=width, slice=GATED_SLICE, residents=residents).fitted(n, k)

    return tuple(map(roomy, tiles))
