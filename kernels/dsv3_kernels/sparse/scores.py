"""One number for each chosen key, summed over the heads: the two sides of the indexer's loss."""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

from math import e, log, log2

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.sparse.gathering import (
    SIZES,
    chosen,
    gemm_tile,
    products,
    queries_of,
    relu,
    zeros,
)
from dsv3_kernels.target import Target, cdiv, custom_op, target_of


@triton.jit(do_not_specialize=[*SIZES, "H"])
def sparse_scores_kernel(
    q, k, sequence_stride, key_stride, indices, of_heads, out, scale, N, S, T, K, H, W,
    RESULT: tl.constexpr,
    BQ: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """`of_heads` [N, H] is the indexer's weights for "scores", and the log-sums for "mass".

    "log_sums" gives [N, blocks, H]: those of each block of BM keys, in base 2.
    """
    program, blocks = tl.program_id(0), tl.cdiv(K, BM)
    query, block = queries_of(program // blocks, N, BQ), program % blocks
    slots = block * BM + tl.arange(0, BM)[:, None]
    keys, used = chosen(indices + query * K, slots, K, T)
    rows = k + query // S * sequence_stride + keys.to(tl.int64) * key_stride
    total = zeros(BQ, BM, 1)
    for start in range(0, H, BN):
        down, heads = start + tl.arange(0, BN)[:, None], start + tl.arange(0, BN)[None, :]
        own = q + query * H * W + down * W
        dots = products(rows, used, own, down < H, W, BQ, BM, BN, BK, PRECISION)
        if RESULT == "log_sums":
            dots = tl.where(used, dots * scale, float("-inf"))
            top = tl.maximum(tl.max(dots, -2, keep_dims=True), -1e30)
            found = top + tl.log2(tl.sum(tl.exp2(dots - top), -2, keep_dims=True))
            tl.store(out + (query * blocks + block) * H + heads, found, heads < H)
        else:
            given = tl.load(of_heads + query * H + heads, heads < H, 0.0)
            terms = relu(dots) * given if RESULT == "scores" else tl.exp2(dots * scale - given)
            total += tl.sum(tl.where(heads < H, terms, 0.0), -1, keep_dims=True)
    if RESULT != "log_sums":
        tl.store(out + query * K + slots, tl.where(used, total, 0.0), slots < K)


def _run(
    target: Target, result: str, q: Tensor, k: Tensor, indices: Tensor,
    of_heads: Tensor | None = None, scale: float = 1.0,
) -> Tensor:  # fmt: skip
    (batch, queries, heads, width), slots = q.shape, indices.shape[2]
    tile = gemm_tile(target, k, batch * queries, slots, heads, width)
    blocks = cdiv(slots, tile["BM"])
    each = (blocks, heads) if result == "log_sums" else (slots,)
    out = q.new_empty(batch, queries, *each, dtype=torch.float32)
    target.launch(
        sparse_scores_kernel, cdiv(batch * queries, tile["BQ"]) * blocks,
        q, k, *k.stride()[:2], indices, of_heads, out, scale * log2(e),
        batch * queries, queries, k.shape[1], slots, heads, width, RESULT=result, **tile,
    )  # fmt: skip
    return out


@custom_op("index_scores")
def index_scores_op(q: Tensor, k: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
    if not (target := target_of(q)):
        return q.new_empty(indices.shape, dtype=torch.float32)
    return _run(target, "scores", q, k, indices, weights)


@custom_op("attention_mass")
def attention_mass_op(q: Tensor, latents: Tensor, indices: Tensor, scale: float) -> Tensor:
    """Two passes, since a head's probabilities can be added up only once its sum is known."""
    if not (target := target_of(q)):
        return q.new_empty(indices.shape, dtype=torch.float32)
    log_sums = _run(target, "log_sums", q, latents, indices, scale=scale)
    log_sums = log_sums.mul_(log(2)).logsumexp(2).mul_(log2(e))
    return _run(target, "mass", q, latents, indices, log_sums, scale=scale)
