"""The gradients. With P the softmax, made again from its denominator, and D = Σ dO · O by row:

    dS = P (dO Vᵀ - D)      dQ = scale · dS K      dK = scale · dSᵀ Q      dV = Pᵀ dO

One kernel holds queries and sums over keys; the other holds keys and sums over queries. Both make
dS, which costs two products more than adding into dQ atomically, but gives each element one writer.
"""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.flash.forward import in_base_2
from dsv3_kernels.flash.operands import (
    accumulate,
    key_pieces,
    load,
    load_all,
    place,
    pointers,
    product,
    query_pieces,
    store_all,
    streams,
    zeros,
)
from dsv3_kernels.flash.tiles import Tile, Widths, heads_in_cache, launch_fastest
from dsv3_kernels.flash.visibility import hide_keys, keys_seen, queries_seeing, read_first_keys
from dsv3_kernels.target import cdiv, custom_op, target_of


@triton.jit(do_not_specialize=["B", "H", "S", "T", "band"])
def attention_query_grad_kernel(
    q, k0, k1, k_rope, v, out, grad, log_sums, d_q, deltas, first_keys, scale, scale2,
    B, H, S, T, band, PARTS: tl.constexpr,
    KW: tl.constexpr, KB: tl.constexpr, VW: tl.constexpr, VB: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    index, block, part = place(B * H, tl.cdiv(S, BM), band, PARTS)
    batch, head, first = index // H, index % H, (tl.cdiv(S, BM) - 1 - block) * BM
    here, rows = (batch, head, first, S), first + tl.arange(0, BM)
    delta = tl.zeros((BM,), tl.float32)
    for column in range(0, VW[0], VB[0]):
        outputs = load(out[0], here, column, VW[0], BM, VB[0]).to(tl.float32)
        delta += tl.sum(outputs * load(grad[0], here, column, VW[0], BM, VB[0]), 1)
    at = tl.cast(index, tl.int64) * S + rows
    tl.store(deltas + at, delta, (rows < S) & (part == 0))
    log_sum = tl.load(log_sums + at, rows < S, 0.0)
    queries, grads = load_all(q, here, 0, KW, BM, KB), load_all(grad, here, 0, VW, BM, VB)
    firsts, lasts, begin, stop, shared = keys_seen(first_keys, batch, first, S, T, BM)

    sums = zeros(BM, KB)  # Addresses that were kept across steps would spill; hence no LICM.
    for start in tl.range(begin, stop, BN, disable_licm=True):
        there = (batch, head, start, T)
        values = load_all((v,), there, 0, VW, BN, VB)
        d_shares = product((grad, here, grads), ((v,), there, values), VW, BM, BN, STEP, PRECISION)
        # Before sm_90 the keys are in registers from here to their second use, so they come last.
        keys = load_all((k0, k1, k_rope), there, part, KW, BN, KB)
        scores = product(
            (q, here, queries), ((k0, k1, k_rope), there, keys), KW, BM, BN, STEP, PRECISION
        )
        scores = hide_keys(scores, first_keys, firsts, lasts, start, shared, first + (T - S))
        shares = tl.exp2(scores * scale2 - log_sum[:, None])
        sums = accumulate(sums, shares * (d_shares - delta[:, None]), keys, KB, PRECISION)
    store_all(d_q, here, part, sums, scale, KW, BM, KB)


@triton.jit(do_not_specialize=["B", "H", "S", "T", "band"])
def attention_key_grad_kernel(
    k, v, q0, q1, q_rope, grad, log_sums, deltas, d_k, d_v, first_keys, viewers, scale, scale2,
    B, H, S, T, band, PARTS: tl.constexpr, STAGES: tl.constexpr,
    KW: tl.constexpr, KB: tl.constexpr, VW: tl.constexpr, VB: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    # Here a tile is transposed: its rows are keys, and its columns are queries.
    index, block, part = place(B * H, tl.cdiv(T, BM), band, PARTS)
    batch, head, first = index // H, index % H, block * BM
    here, rows = (batch, head, first, T), (first + tl.arange(0, BM))[:, None]
    keys, values = load_all(k, here, 0, KW, BM, KB), load_all(v, here, 0, VW, BM, VB)
    begin, stop, shared = queries_seeing(viewers, batch, first, S, T, BM)
    log_sums += tl.cast(index, tl.int64) * S
    deltas += tl.cast(index, tl.int64) * S

    key_sums, value_sums = zeros(BM, KB), zeros(BM, VB)
    # With its stages named, Triton also loads `first_keys` ahead, which no product reads.
    for start in tl.range(begin, stop, BN, num_stages=STAGES, disable_licm=True):
        there, columns = (batch, head, start, S), start + tl.arange(0, BN)
        grads = load_all((grad,), there, part, VW, BN, VB)
        if d_k is not None:
            d_shares = product(
                (v, here, values), ((grad,), there, grads), VW, BM, BN, STEP, PRECISION
            )
        queries = load_all((q0, q1, q_rope), there, part, KW, BN, KB)
        scores = product(
            (k, here, keys), ((q0, q1, q_rope), there, queries), KW, BM, BN, STEP, PRECISION
        )
        if first_keys is not None:
            firsts = read_first_keys(first_keys, batch, columns, S)
        if start + (T - S) < first + BM - 1 or start + BN > shared:
            # Counted from `start`, or Triton 3.6 spills on sm_90.
            seen = rows - (start + (T - S)) <= tl.arange(0, BN)[None, :]
            if first_keys is not None:
                seen &= rows >= firsts[None, :]
            scores = tl.where(seen, scores, float("-inf"))
        log_sum = tl.load(log_sums + columns, columns < S, 0.0)
        shares = tl.exp2(scores * scale2 - log_sum[None, :])
        if d_v is not None:
            value_sums = accumulate(value_sums, shares, grads, VB, PRECISION)
        if d_k is not None:
            delta = tl.load(deltas + columns, columns < S, 0.0)
            d_scores = shares * (d_shares - delta[None, :])
            key_sums = accumulate(key_sums, d_scores, queries, KB, PRECISION)
    if d_v is not None:
        store_all(d_v, here, part, value_sums, 1.0, VW, BM, VB)
    if d_k is not None:
        store_all(d_k, here, part, key_sums, scale, KW, BM, KB)


@custom_op("attention_query_grad")
def query_grad_op(
    q: Tensor,
    k: Tensor,
    k_rope: Tensor,
    v: Tensor,
    first_keys: Tensor | None,
    scale: float,
    log_sums: Tensor,
    grad: Tensor,
    out: Tensor,
) -> tuple[Tensor, Tensor]:
    """dQ, and D [B, H, S]."""
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    d_q, deltas = q.new_empty(q.shape), log_sums.new_empty(log_sums.shape)
    if target := target_of(q):
        widths = Widths.of(k, k_rope, v)
        held, streamed = query_pieces(q, widths), [*key_pieces(k, k_rope, widths), v]

        def run(tile: Tile) -> None:
            parts = tile.parts(widths[:3])
            target.launch(
                attention_query_grad_kernel, batch * heads * cdiv(queries, tile.m) * parts,
                pointers(*held), *streams(tile, widths, *streamed), pointers(out), pointers(grad),
                log_sums, pointers(*query_pieces(d_q, widths)), deltas, first_keys,
                scale, in_base_2(scale),
                batch, heads, queries, keys, heads_in_cache(keys, widths, q.itemsize), parts,
                **tile.options(widths),
            )  # fmt: skip

        launch_fastest(target, "query_grad", widths, (q, k, k_rope, v, grad), first_keys, run)
    return d_q, deltas


@custom_op("attention_key_grad")
def key_grad_op(
    q: Tensor,
    k: Tensor,
    k_rope: Tensor,
    v: Tensor,
    first_keys: Tensor | None,
    scale: float,
    log_sums: Tensor,
    grad: Tensor,
    deltas: Tensor,
    viewers: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """dK, each head's share of the rotary key's gradient in float32 [B, T, H, R], and dV."""
    (batch, keys, heads, _), queries = k.shape, q.shape[1]
    d_k, d_v = k.new_empty(k.shape), v.new_empty(v.shape)
    d_rope = k.new_empty(batch, keys, heads, k_rope.shape[2], dtype=torch.float32)
    if target := target_of(q):
        widths = Widths.of(k, k_rope, v)
        held, streamed = key_pieces(k, k_rope, widths), [*query_pieces(q, widths), grad]
        to_keys, to_values = pointers(*key_pieces(d_k, d_rope, widths)), pointers(d_v)

        def run(tile: Tile) -> None:
            parts = tile.parts(widths)
            apart = [(to_keys, None), (None, to_values)]
            for results in apart if tile.apart else [(to_keys, to_values)]:
                target.launch(
                    attention_key_grad_kernel, batch * heads * cdiv(keys, tile.m) * parts,
                    pointers(*held), pointers(v), *streams(tile, widths, *streamed),
                    log_sums, deltas, *results, first_keys, viewers, scale, in_base_2(scale),
                    batch, heads, queries, keys, heads_in_cache(queries, widths, q.itemsize), parts,
                    tile.stages, **tile.options(widths),
                )  # fmt: skip

        launch_fastest(target, "key_grad", widths, (q, k, k_rope, v, grad), first_keys, run)
    return d_k, d_rope, d_v
