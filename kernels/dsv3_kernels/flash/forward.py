"""The output, by a running softmax over blocks of keys."""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

from math import e, log2

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.flash.operands import (
    accumulate,
    key_pieces,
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
from dsv3_kernels.flash.visibility import hide_keys, keys_seen
from dsv3_kernels.target import cdiv, custom_op, target_of

# The running maximum starts finite, or a query that has seen no key yet would get NaN.
LOWEST = tl.constexpr(-3e38)


@triton.jit(do_not_specialize=["B", "H", "S", "T", "band"])
def attention_kernel(
    q, k0, k1, k_rope, v, out, log_sums, first_keys, scale, B, H, S, T, band, PARTS: tl.constexpr,
    KW: tl.constexpr, KB: tl.constexpr, VW: tl.constexpr, VB: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    index, block, part = place(B * H, tl.cdiv(S, BM), band, PARTS)
    batch, head, first = index // H, index % H, (tl.cdiv(S, BM) - 1 - block) * BM
    here = (batch, head, first, S)
    queries = load_all(q, here, 0, KW, BM, KB)
    firsts, lasts, begin, stop, shared = keys_seen(first_keys, batch, first, S, T, BM)

    top, total = tl.full((BM,), LOWEST, tl.float32), tl.zeros((BM,), tl.float32)
    sums = zeros(BM, VB)
    for start in range(begin, stop, BN):
        there = (batch, head, start, T)
        keys = load_all((k0, k1, k_rope), there, 0, KW, BN, KB)
        scores = product(
            (q, here, queries), ((k0, k1, k_rope), there, keys), KW, BM, BN, STEP, PRECISION
        )
        scores = hide_keys(scores, first_keys, firsts, lasts, start, shared, first + (T - S))
        higher = tl.maximum(top, tl.max(scores, 1) * scale)
        shares, fade = tl.exp2(scores * scale - higher[:, None]), tl.exp2(top - higher)
        total, top = total * fade + tl.sum(shares, 1), higher
        values = load_all((v,), there, part, VW, BN, VB)
        sums = accumulate((sums[0] * fade[:, None],), shares, values, VB, PRECISION)

    total = tl.where(total == 0, 1.0, total)  # A query that sees no key gets zeros.
    store_all(out, here, part, sums, (1 / total)[:, None], VW, BM, VB)
    rows = first + tl.arange(0, BM)
    at = log_sums + tl.cast(index, tl.int64) * S + rows
    tl.store(at, top + tl.log2(total), (rows < S) & (part == 0))


def in_base_2(scale: float) -> float:
    """The scale for `exp2`. All three kernels take it from the host, so that they round alike."""
    return scale * log2(e)


@custom_op("attention")
def attention_op(
    q: Tensor, k: Tensor, k_rope: Tensor, v: Tensor, first_keys: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """The output [B, S, H, V], and log₂ of each softmax's denominator [B, H, S], for scale > 0."""
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    out = q.new_empty(batch, queries, heads, v.shape[3])
    log_sums = q.new_empty(batch, heads, queries, dtype=torch.float32)
    if (target := target_of(q)) and out.numel():
        widths = Widths.of(k, k_rope, v)
        held, streamed = query_pieces(q, widths), [*key_pieces(k, k_rope, widths), v]

        def run(tile: Tile) -> None:
            parts = tile.parts(widths[3:])
            target.launch(
                attention_kernel, batch * heads * cdiv(queries, tile.m) * parts,
                pointers(*held), *streams(tile, widths, *streamed), pointers(out), log_sums,
                first_keys, in_base_2(scale), batch, heads, queries, keys,
                heads_in_cache(keys, widths, q.itemsize), parts, **tile.options(widths),
            )  # fmt: skip

        launch_fastest(target, "forward", widths, (q, k, k_rope, v), first_keys, run)
    return out, log_sums
