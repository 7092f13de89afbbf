"""Attention of a few new tokens over the latent cache, split along the cache's length.

All heads read the same keys, and the values are those keys' first C columns. So a program loads
each block of the cache once, and multiplies it twice with a whole block of heads. A few sequences
can't fill a GPU, so each is cut into parts, whose softmaxes a second kernel merges. The cuts are
made on the device: the launch depends on shapes alone, and can be replayed from a CUDA graph.
"""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

from math import e, log2
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.contracts import check_attend_latent
from dsv3_kernels.indexing import span
from dsv3_kernels.target import (
    Target,
    cdiv,
    check_floats,
    custom_op,
    dot_precision,
    power_of_two,
    target_of,
)

LEAST_PART = 128  # Keys. A shorter part would write more than it reads.
MAX_WIDTH = 1024  # Of the latent, whose sums stay in registers.


def attend_latent(q: Tensor, cache: Tensor, positions: Tensor, latent: int, scale: float) -> Tensor:
    """softmax(scale · q cacheᵀ) cache[..., :latent], up to each query's position: [B, S, H, C].

    q is [B, S, H, C+R], cache [B, L, C+R] and positions [B, S]. It has no gradient. The cache is
    not read past a sequence's last position.
    """
    check_floats(q)
    check_attend_latent(q, cache, positions, latent)
    if latent > MAX_WIDTH:
        raise ValueError(f"a latent of {latent} is over this kernel's {MAX_WIDTH}; use its twin")
    return attend_latent_op(q, cache, positions, latent, scale)


@triton.jit
def _split(
    first, count, ROWS: tl.constexpr,
    C: tl.constexpr, R: tl.constexpr, BC: tl.constexpr, BR: tl.constexpr,
):  # fmt: skip
    """The latent and the rotary columns of `count` rows, padded with zeros.

    Only the address of the first row is 64-bit arithmetic, which saves registers.
    """
    rows, c, r = tl.arange(0, ROWS)[:, None], tl.arange(0, BC)[None, :], tl.arange(0, BR)[None, :]
    latent = tl.load(first + (rows * (C + R) + c), (rows < count) & (c < C), 0.0)
    return latent, tl.load(first + (rows * (C + R) + C + r), (rows < count) & (r < R), 0.0)


@triton.jit(do_not_specialize=["S", "H", "L", "parts"])
def attend_latent_kernel(
    q, cache, sequence_stride, positions, out, log_sums, scale, S, H, L, parts,
    C: tl.constexpr, R: tl.constexpr, BC: tl.constexpr, BR: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, PRECISION: tl.constexpr, UNCHAINED: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs take other heads of the same keys, which then come from L2.
    program, blocks = tl.program_id(0), tl.cdiv(S * H, BM)
    part, sequence = program // blocks % parts, (program // blocks // parts).to(tl.int64)
    first, rows = program % blocks * BM, tl.arange(0, BM)
    count = S * H - first
    last = tl.load(positions + sequence * S + (first + rows) // H, rows < count, 0)
    last = tl.minimum(last, L - 1).to(tl.int32)
    shortest, length = tl.min(tl.where(rows < count, last, L)) + 1, tl.max(last) + 1
    each = tl.cdiv(tl.cdiv(length, parts), BN) * BN
    stop = tl.minimum(part * each + each, length)

    q_latent, q_rope = _split(q + (sequence * S * H + first) * (C + R), count, BM, C, R, BC, BR)
    cache += sequence * sequence_stride
    top = tl.full((BM,), -1e30, tl.float32)  # Finite, or a row that sees no key would be NaN.
    total, sums = tl.zeros((BM,), tl.float32), tl.zeros((BM, BC), tl.float32)
    for start in tl.range(part * each, stop, BN, disable_licm=UNCHAINED):
        keys = cache + tl.cast(start, tl.int64) * (C + R)
        latents, k_rope = _split(keys, stop - start, BN, C, R, BC, BR)
        scores = tl.dot(q_rope, k_rope.T, input_precision=PRECISION)
        seen = tl.arange(0, BN)[None, :] <= last[:, None] - start
        if UNCHAINED:
            # Where Triton sees one product feed another, it divides the first among warpgroups by
            # rows alone, so two would both make all 64. Scaling keeps these two apart, and the
            # branch hides their sum from the third.
            scores = scores * scale + tl.dot(q_latent, latents.T, input_precision=PRECISION) * scale
            if start + BN > shortest:
                scores = tl.where(seen, scores, float("-inf"))
        else:
            scores = tl.dot(q_latent, latents.T, scores, input_precision=PRECISION)
            scores = tl.where(seen, scores * scale, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        total, top = total * fade + tl.sum(shares, 1), higher
        sums *= fade[:, None]
        sums = tl.dot(shares.to(latents.dtype), latents, sums, input_precision=PRECISION)

    place, columns = (sequence * parts + part) * S * H + first, tl.arange(0, BC)[None, :]
    tl.store(log_sums + place + rows, top + tl.log2(total), rows < count)
    mean = sums * (1 / tl.maximum(total, 1e-30))[:, None]
    live = (rows[:, None] < count) & (columns < C)
    tl.store(out + place * C + rows[:, None] * C + columns, mean, live)


@triton.jit(do_not_specialize=["N", "M", "parts"])
def merge_parts_kernel(
    means, log_sums, out, N, M, parts,
    C: tl.constexpr, BC: tl.constexpr, BT: tl.constexpr, BP: tl.constexpr,
):  # fmt: skip
    """`means` [B, parts, M, C], each weighted by its share of the softmax's denominator."""
    rows, columns = span(tl.program_id(0), BT)[:, None, None], span(0, BC)[None, None, :]
    starts = rows + (rows.to(tl.int32) // M).to(tl.int64) * (parts - 1) * M
    top = tl.full((BT, 1, 1), -1e30, tl.float32)
    total, sums = tl.zeros((BT, 1, 1), tl.float32), tl.zeros((BT, 1, BC), tl.float32)
    for first in range(0, parts, BP):
        part = first + tl.arange(0, BP)[None, :, None]
        live, places = (rows < N) & (part < parts), starts + part.to(tl.int64) * M
        logs = tl.load(log_sums + places, live, float("-inf"))
        higher = tl.maximum(top, tl.max(logs, 1, keep_dims=True))
        shares, fade = tl.exp2(logs - higher), tl.exp2(top - higher)
        values = tl.load(means + places * C + columns, live & (columns < C), 0.0)
        sums = sums * fade + tl.sum(shares * values, 1, keep_dims=True)
        total, top = total * fade + tl.sum(shares, 1, keep_dims=True), higher
    tl.store(out + rows * C + columns, sums / total, (rows < N) & (columns < C))


def _tile(target: Target, rows: int, latent: int, regular: bool) -> dict[str, Any]:
    """BM heads by BN keys. A thread holds BM × latent / threads sums, and has 255 registers."""
    if not target.arch:
        return {"BM": min(max(power_of_two(rows), 16), 256), "BN": 64}
    if not regular or latent > 512:
        return {"BM": 16, "BN": 16, "num_warps": 8, "num_stages": 1, "maxnreg": 255}
    if rows <= 16 or target.arch not in (80, 90, 100):  # The others have 99 KiB of shared memory.
        return {"BM": 16, "BN": 32, "num_warps": 4, "num_stages": 3}
    if rows > 32 and target.arch >= 90:
        return {"BM": 64, "BN": 32, "num_warps": 8, "num_stages": 3}
    return {"BM": 32, "BN": 32, "num_warps": 8, "num_stages": 3}


@custom_op("attend_latent")
def attend_latent_op(
    q: Tensor, cache: Tensor, positions: Tensor, latent: int, scale: float
) -> Tensor:
    out = q.new_empty(*q.shape[:3], latent)
    if not (target := target_of(q)) or not out.numel():
        return out
    batch, queries, heads, width = q.shape
    q, positions = q.contiguous(), positions.contiguous()
    cache = cache if cache[0].is_contiguous() else cache.contiguous()
    rows, length = batch * queries * heads, cache.shape[1]
    regular = q.itemsize == 2 and latent % 16 == width % 16 == 0
    tile = _tile(target, queries * heads, latent, regular)
    programs = batch * cdiv(queries * heads, tile["BM"])
    residents = 2 if tile.get("num_warps") == 4 else 1
    room = target.processors * residents // programs  # The parts that would fill the GPU.
    parts = min(max(room, 1), cdiv(length, LEAST_PART))
    # Whether to merge doesn't depend on the length, so that a new length compiles nothing.
    means = q.new_empty(parts * rows, latent, dtype=torch.float32) if room > 1 else out
    log_sums = q.new_empty(parts * rows, dtype=torch.float32)
    across = {"C": latent, "BC": max(power_of_two(latent), 16)}
    target.launch(
        attend_latent_kernel, programs * parts,
        q, cache, cache.stride(0), positions, means, log_sums, scale * log2(e),
        queries, heads, length, parts,
        R=width - latent, BR=max(power_of_two(width - latent), 16),
        PRECISION=dot_precision(), UNCHAINED=target.arch == 90 and tile["BM"] == 64,
        **across, **tile,
    )  # fmt: skip
    if room > 1:
        down = max(target.block // 8 // across["BC"], 1)
        arguments = means, log_sums, out, rows, queries * heads, parts
        target.launch(merge_parts_kernel, cdiv(rows, down), *arguments, **across, BT=down, BP=8)
    return out
