"""Attention over the chosen latents, with an online softmax.

A program takes a block of one query's heads. It gathers each block of latents into shared memory
once, and multiplies it twice: as keys, and its first C columns as values.
"""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

from math import e, log, log2
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.sparse.gathering import (
    SIZES,
    chosen,
    is_regular,
    products,
    queries_of,
    side,
    together,
    turned,
    zeros,
)
from dsv3_kernels.target import Target, cdiv, custom_op, dot_precision, target_of

Results = tuple[Tensor, Tensor]
PARTS, LEAST_PART = 8, 128  # The second is in keys.


@triton.jit
def _columns(rows, live, FIRST: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(rows + (FIRST + columns), live & (columns < COUNT), 0.0)


@triton.jit(do_not_specialize=[*SIZES, "H"])
def sparse_attention_kernel(
    q, latents, sequence_stride, key_stride, indices, out, log_sums, scale, N, S, T, K, H,
    C: tl.constexpr, R: tl.constexpr, BC: tl.constexpr, BR: tl.constexpr,
    BQ: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, STEP: tl.constexpr,
    PRECISION: tl.constexpr, UNCHAINED: tl.constexpr,
):  # fmt: skip
    """With a STEP, a program makes the scores that many columns at a time, for BC of the values."""
    # Neighbouring programs take other heads of the same keys, which then come from L2.
    program, blocks, parts = tl.program_id(0), tl.cdiv(H, BM), (C + BC - 1) // BC
    query, part = queries_of(program // blocks // parts, N, BQ), program // blocks % parts
    heads = program % blocks * BM + tl.arange(0, BM)[:, None]
    columns = part * BC + tl.arange(0, BC)[None, :]
    q += query * H * (C + R) + heads * (C + R)
    latents += query // S * sequence_stride
    indices += query * K
    if not STEP:
        q_latent, q_rope = _columns(q, heads < H, 0, C, BC), _columns(q, heads < H, C, R, BR)
    total, sums = zeros(BQ, BM, 1), zeros(BQ, BM, BC)
    top = total - 1e30  # Finite, or a block with no key would give NaN.
    for start in tl.range(0, K, BN, disable_licm=UNCHAINED):
        keys, used = chosen(indices, start + tl.arange(0, BN)[:, None], K, T)
        _, seen = chosen(indices, start + tl.arange(0, BN)[None, :], K, T)
        rows = latents + keys.to(tl.int64) * key_stride
        if STEP:
            scores = products(q, heads < H, rows, used, C + R, BQ, BM, BN, STEP, PRECISION) * scale
            values = tl.load(rows + columns, used & (columns < C), 0.0)
        else:
            values, k_rope = _columns(rows, used, 0, C, BC), _columns(rows, used, C, R, BR)
            scores = tl.dot(q_rope, turned(k_rope), input_precision=PRECISION) * scale
            scores += tl.dot(q_latent, turned(values), input_precision=PRECISION) * scale
        # As in decoding, a branch hides from Triton that one product feeds the next, so that the
        # warpgroups share the scores' columns. Otherwise each would make them all.
        if not UNCHAINED or K > 0:
            scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, -1, keep_dims=True))
        shares, fade = tl.exp2(scores - higher), tl.exp2(top - higher)
        total, top = total * fade + tl.sum(shares, -1, keep_dims=True), higher
        sums = tl.dot(shares.to(values.dtype), values, sums * fade, input_precision=PRECISION)

    tl.store(log_sums + query * H + heads, top + tl.log2(total), (heads < H) & (part == 0))
    mean = sums * (1 / tl.where(total == 0, 1.0, total))
    tl.store(out + query * H * C + (heads * C + columns), mean, (heads < H) & (columns < C))


def _tile(target: Target, latents: Tensor, shape: tuple[int, int, int], width: int) -> dict:
    """BM heads by BN keys. A stage of the pipeline goes to the indices for each one of latents."""
    (queries, heads, slots), rotary = shape, latents.shape[2] - width
    tile: dict[str, Any] = {"BQ": 1, "BC": side(width, 512), "BR": side(rotary, 64), "STEP": 0}
    fits = width <= 512 and rotary <= 64
    if not target.arch and fits:
        tile |= {"BM": side(heads, 128), "BN": side(slots, 256)}
        return tile | {"BQ": together(queries, *(tile[key] for key in ("BM", "BN", "BC", "BR")))}
    if not (fits and is_regular(latents, width)):
        general = {"BM": 16, "BN": 32, "BC": side(width, 128), "STEP": 16}
        return tile | general | {"num_stages": 1, "maxnreg": 255}
    if target.arch == 90:
        return tile | {"BM": 64, "BN": 64, "num_warps": 8, "num_stages": 3}
    if target.arch == 100 and heads > 32:
        return tile | {"BM": 64, "BN": 32, "num_warps": 8, "num_stages": 5}
    if target.arch in (80, 100) and heads > 16:  # The others have 99 KiB of shared memory.
        return tile | {"BM": 32, "BN": 32, "num_warps": 8, "num_stages": 5}
    return tile | {"BM": 16, "BN": 32, "num_warps": 8, "num_stages": 5}


def _attend(q: Tensor, latents: Tensor, indices: Tensor, value: int, scale: float) -> Results:
    batch, queries, heads, width = q.shape
    out = q.new_empty(batch, queries, heads, value)
    log_sums = q.new_empty(batch, queries, heads, dtype=torch.float32)
    if (target := target_of(q)) and out.numel():
        count, slots = batch * queries, indices.shape[2]
        tile = _tile(target, latents, (count, heads, slots), value)
        programs = cdiv(count, tile["BQ"]) * cdiv(heads, tile["BM"]) * cdiv(value, tile["BC"])
        target.launch(
            sparse_attention_kernel, programs,
            q, latents, *latents.stride()[:2], indices, out, log_sums, scale * log2(e),
            count, queries, latents.shape[1], slots, heads,
            C=value, R=width - value, PRECISION=dot_precision(),
            UNCHAINED=target.arch >= 90 and tile["BM"] == 64, **tile,
        )  # fmt: skip
    return out, log_sums


@custom_op("sparse_attention")
def sparse_attention_op(
    q: Tensor, latents: Tensor, indices: Tensor, value_width: int, scale: float
) -> tuple[Tensor, Tensor]:
    """The result, and the base 2 logarithm of each softmax's denominator.

    A few queries, as in decoding, can't fill a GPU. Each then runs as PARTS queries with a share of
    its keys, whose softmaxes are merged.
    """
    (batch, queries, slots), target = indices.shape, target_of(q)
    few = target and 0 < batch * queries * PARTS <= target.processors
    if not few or slots % PARTS or slots < PARTS * LEAST_PART:
        return _attend(q, latents, indices, value_width, scale)
    copies, shares = q.repeat_interleave(PARTS, 1), indices.view(batch, -1, slots // PARTS)
    found = _attend(copies, latents, shares, value_width, scale)
    means, logs = (x.unflatten(1, (queries, PARTS)) for x in found)
    logs = logs.mul_(log(2)).clamp_(min=-1e30)  # Finite, or a query with no key would give NaN.
    out = (means * logs.softmax(2)[..., None]).sum(2)
    return out.to(q.dtype), logs.logsumexp(2).mul_(log2(e))
