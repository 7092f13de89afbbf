"""Each query's largest logit, which QK-Clip needs: the forward pass without softmax or values."""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.contracts import check_attention
from dsv3_kernels.flash.operands import (
    key_pieces,
    load_all,
    place,
    pointers,
    product,
    query_pieces,
    streams,
)
from dsv3_kernels.flash.tiles import Tile, Widths, heads_in_cache, launch_fastest
from dsv3_kernels.flash.visibility import hide_keys, keys_seen
from dsv3_kernels.target import cdiv, check_floats, custom_op, target_of


@triton.jit(do_not_specialize=["B", "H", "S", "T", "band"])
def max_logits_kernel(
    q, k0, k1, k_rope, out, first_keys, scale, B, H, S, T, band, KW: tl.constexpr, KB: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    index, block, _ = place(B * H, tl.cdiv(S, BM), band, 1)
    batch, head, first = index // H, index % H, (tl.cdiv(S, BM) - 1 - block) * BM
    here = (batch, head, first, S)
    queries = load_all(q, here, 0, KW, BM, KB)
    firsts, lasts, begin, stop, shared = keys_seen(first_keys, batch, first, S, T, BM)

    top = tl.full((BM,), float("-inf"), tl.float32)
    for start in range(begin, stop, BN):
        there = (batch, head, start, T)
        keys = load_all((k0, k1, k_rope), there, 0, KW, BN, KB)
        scores = product(
            (q, here, queries), ((k0, k1, k_rope), there, keys), KW, BM, BN, STEP, PRECISION
        )
        scores = hide_keys(scores, first_keys, firsts, lasts, start, shared, first + (T - S))
        top = tl.maximum(top, tl.max(scores, 1))

    rows = first + tl.arange(0, BM)
    tl.store(out + (tl.cast(batch, tl.int64) * S + rows) * H + head, top * scale, rows < S)


@custom_op("max_logits")
def max_logits_op(
    q: Tensor, k: Tensor, k_rope: Tensor, first_keys: Tensor | None, scale: float
) -> Tensor:
    """float32 [B, S, H], for scale > 0."""
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    out = q.new_empty(batch, queries, heads, dtype=torch.float32)
    if (target := target_of(q)) and out.numel():
        no_values = k[..., :0]
        widths = Widths.of(k, k_rope, no_values)
        held, streamed = query_pieces(q, widths), [*key_pieces(k, k_rope, widths), no_values]

        def run(tile: Tile) -> None:
            options = {key: x for key, x in tile.options(widths).items() if key not in ("VW", "VB")}
            target.launch(
                max_logits_kernel, batch * heads * cdiv(queries, tile.m),
                pointers(*held), *streams(tile, widths, *streamed)[:3], out, first_keys, scale,
                batch, heads, queries, keys, heads_in_cache(keys, widths, q.itemsize), **options,
            )  # fmt: skip

        launch_fastest(target, "max_logits", widths, (q, k, k_rope), first_keys, run)
    return out


def max_logits(
    q: Tensor,
    k: Tensor,
    k_rope: Tensor,
    scale: float | None = None,
    first_keys: Tensor | None = None,
) -> Tensor:
    """The largest scaled logit of each query and head in `attention`: float32 [B, S, H].

    It is -inf for a query that sees no key, and has no gradient.
    """
    check_attention(q, k, k_rope, k, scale, first_keys)
    check_floats(q, k, k_rope)
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    if scale <= 0:  # The kernel scales after it takes the maximum.
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    first_keys = None if first_keys is None else first_keys.contiguous()
    return max_logits_op(q.detach(), k.detach(), k_rope.detach(), first_keys, scale)
