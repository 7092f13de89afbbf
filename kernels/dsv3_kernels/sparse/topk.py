"""The indexer chooses: one kernel scores a chunk of queries, and another finds the best of each.

Nothing is sorted. The second kernel finds the score of the last key to be chosen, two bits in each
pass, by counting the keys that reach it. A last pass writes the chosen ones out in rising order.
"""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.chunks import queries_to_score
from dsv3_kernels.sparse.gathering import is_regular, products, relu, side
from dsv3_kernels.target import Target, cdiv, custom_op, dot_precision, power_of_two, target_of

LOWEST, HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


@triton.jit
def _visible(first_keys, last_keys, queries, live, T):
    """Each query's range of keys, and the range that holds them all. The ends are excluded."""
    low = tl.maximum(tl.load(first_keys + queries, live, 0), 0)
    high = tl.minimum(tl.load(last_keys + queries, live, -1), T - 1) + 1
    return low, high, tl.min(tl.where(low < high, low, T)), tl.max(tl.where(low < high, high, 0))


@triton.jit
def _ordered(scores):
    """Integers in the scores' order, with -0.0 as 0.0, and NaN the best."""
    bits = tl.maximum(scores, -3.4028234663852886e38).to(tl.int32, bitcast=True)
    return tl.where(scores != scores, HIGHEST, tl.where(bits < 0, -(bits & HIGHEST), bits))


@triton.jit
def _heads(queries, count, first, H, BQ: tl.constexpr, BH: tl.constexpr):
    """BH heads from `first` on of each of BQ queries, as rows of q, and which of them exist."""
    query, head = tl.arange(0, BQ * BH) // BH, first + tl.arange(0, BQ * BH) % BH
    return (queries + query) * H + head, (query < count) & (head < H)


@triton.jit(do_not_specialize=["S", "T", "first", "N", "each"])
def index_all_kernel(
    q, k, sequence_stride, key_stride, weights, first_keys, last_keys, out,
    S, T, first, N, each, pitch, H, W: tl.constexpr,
    BQ: tl.constexpr, BH: tl.constexpr, BM: tl.constexpr, BK: tl.constexpr, STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """Scores of the N queries from `first` on, in each sequence. A program takes `each` keys."""
    # Neighbouring programs take other queries of the same keys, which then come from L2.
    program, blocks, parts = tl.program_id(0), tl.cdiv(N, BQ), tl.cdiv(T, each)
    part, sequence = program // blocks % parts, (program // blocks // parts).to(tl.int64)
    own, few = program % blocks * BQ, tl.arange(0, BQ)
    queries, count = sequence * S + first + own, N - own
    _, _, low, high = _visible(first_keys, last_keys, queries + few, few < count, T)
    low, high = tl.maximum(low, part * each), tl.minimum(high, part * each + each)
    k += sequence * sequence_stride
    out += (sequence * N + own + few[None, :]) * pitch
    if low < high:
        if not STEP:
            columns = tl.arange(0, BK)[None, :]
            heads, live = _heads(queries, count, 0, H, BQ, BH)
            held = tl.load(q + heads[:, None] * W + columns, live[:, None] & (columns < W), 0.0)
            factors = tl.load(weights + heads, live, 0.0)[None, :]
        for start in range(low, high, BM):
            keys = start + tl.arange(0, BM)[:, None]
            rows, inside = k + keys.to(tl.int64) * key_stride, keys < high
            if STEP:
                scores = tl.zeros((BM, BQ), tl.float32)
                for head in range(0, H, BH):
                    heads, live = _heads(queries, count, head, H, BQ, BH)
                    dots = products(
                        rows, inside, q + heads[:, None] * W, live[:, None], W,
                        1, BM, BQ * BH, STEP, PRECISION,
                    )  # fmt: skip
                    terms = relu(dots) * tl.load(weights + heads, live, 0.0)[None, :]
                    scores += tl.sum(tl.where(live[None, :], terms, 0.0).reshape(BM, BQ, BH), 2)
            else:
                block = tl.load(rows + columns, inside & (columns < W), 0.0)
                terms = relu(tl.dot(block, held.T, input_precision=PRECISION)) * factors
                scores = tl.sum(terms.reshape(BM, BQ, BH), 2)
            tl.store(out + keys, _ordered(scores), inside & (few[None, :] < count))


@triton.jit(do_not_specialize=["S", "T", "K", "first", "N", "rows"])
def index_best_kernel(
    scores, first_keys, last_keys, out, S, T, K, first, N, rows, pitch,
    BQ: tl.constexpr, BT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * BQ + tl.arange(0, BQ)[:, None]
    query, live, across = row // N * S + first + row % N, row < rows, tl.arange(0, BT)[None, :]
    low, high, begin, end = _visible(first_keys, last_keys, query, live, T)
    begin = begin // BT * BT
    scores += row * pitch
    out += query * K

    # `reach` keys score `bar` or more, and `above` score more than the bar can still become.
    bar, above = tl.full((BQ, 1), LOWEST, tl.int32), tl.zeros((BQ, 1), tl.int32)
    reach, shift = tl.maximum(high - low, 0), tl.full((), 30, tl.int32)
    while (shift >= 0) & (tl.max(reach) > K):
        step = tl.full((), 1, tl.int32) << shift
        bars = bar + step, bar + step + step, bar + step + step + step
        one = tl.zeros((BQ, BT), tl.int32)
        two, three = one, one
        for start in range(begin, end, BT):
            keys = start + across
            found = tl.load(scores + keys, live & (keys < pitch))
            found = tl.where((keys >= low) & (keys < high), found, LOWEST)
            one += (found >= bars[0]).to(tl.int32)
            two += (found >= bars[1]).to(tl.int32)
            three += (found >= bars[2]).to(tl.int32)
        counts = one, two, three
        for i in tl.static_range(3):
            count = tl.sum(counts[i], 1, keep_dims=True)
            bar, reach = tl.where(count >= K, bars[i], bar), tl.where(count >= K, count, reach)
            above = tl.where(count >= K, above, tl.maximum(above, count))
        shift -= 2

    spare = tl.where(reach > K, K - above, K)  # Slots for the keys that are just at the bar.
    taken = tl.zeros((BQ, 1), tl.int32)
    for start in range(begin, end, BT):
        keys = start + across
        seen = (keys >= low) & (keys < high)
        found = tl.load(scores + keys, live & (keys < pitch))
        tied = (seen & (found == bar)).to(tl.int32)
        takes = ((seen & (found > bar)) | ((tied > 0) & (tl.cumsum(tied, 1) <= spare))).to(tl.int32)
        tl.store(out + taken + tl.cumsum(takes, 1) - 1, keys, takes > 0)
        spare -= tl.sum(tied, 1, keep_dims=True)
        taken += tl.sum(takes, 1, keep_dims=True)
    for start in range(0, K, BT):
        slots = start + across
        tl.store(out + slots, -1, live & (slots >= taken) & (slots < K))


def _tile(target: Target, k: Tensor, queries: int, heads: int) -> dict[str, Any]:
    """BM keys by the BH heads of BQ queries. The sum over heads then stays within four threads."""
    length, width = k.shape[1:]
    whole = {"BH": power_of_two(heads), "BK": side(width, 256), "STEP": 0}
    if not target.arch and max(heads, width) <= 256:
        columns = side(power_of_two(queries) * whole["BH"], 1024)
        return whole | {"BQ": max(columns // whole["BH"], 1), "BM": side(length, 256)}
    if not (target.arch and is_regular(k) and heads <= 128 and width <= 128):
        general = {"BQ": 2, "BH": 16, "BM": 32, "BK": 16, "STEP": 16}
        return general | {"num_stages": 1, "maxnreg": 255}
    columns = 256 if target.arch == 90 else 128
    whole["BH"] = side(heads, 128)
    return whole | {"BQ": columns // whole["BH"], "BM": 64, "num_warps": 4, "num_stages": 3}


@custom_op("index_topk")
def index_topk_op(
    q: Tensor, k: Tensor, weights: Tensor, first_keys: Tensor, last_keys: Tensor, top_k: int
) -> Tensor:
    (batch, queries, heads, width), length = q.shape, k.shape[1]
    out = first_keys.new_empty(batch, queries, top_k)
    if not (target := target_of(q)) or not out.numel():
        return out
    size, pitch = queries_to_score(batch, queries, length), cdiv(length, 16) * 16
    scores = out.new_empty(batch, size, pitch)
    tile = _tile(target, k, size, heads)
    # With few queries, no other program hides a load's latency, so each takes more at a time.
    warps = 16 if batch * size < target.processors else 8
    across = 32 * warps**2 if target.arch else side(length, 2048)
    down = 1 if target.arch else min(power_of_two(batch * size), target.block // across)
    for first in range(0, queries, size):
        count = min(size, queries - first)
        blocks = batch * cdiv(count, tile["BQ"])
        each = 4096 if blocks >= target.processors else 512  # A few queries must fill the GPU too.
        target.launch(
            index_all_kernel, blocks * cdiv(length, each),
            q, k, *k.stride()[:2], weights, first_keys, last_keys, scores,
            queries, length, first, count, each, pitch, heads,
            W=width, PRECISION=dot_precision(), **tile,
        )  # fmt: skip
        target.launch(
            index_best_kernel, cdiv(batch * count, down),
            scores, first_keys, last_keys, out, queries, length, top_k, first, count, batch * count,
            pitch, BQ=down, BT=across, num_warps=warps,
        )  # fmt: skip
    return out
