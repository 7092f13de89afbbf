"""Which keys a block of queries sees, and which queries see a block of keys.

Query i of S is at position T - S + i, and sees the keys from its first one up to that position.
"""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.target import cdiv, custom_op, target_of

RUN = tl.constexpr(16)  # Keys that share an entry of `attention_viewers`. It divides every block.


@triton.jit
def read_first_keys(first_keys, batch, queries, S):
    """0 past the last query."""
    return tl.maximum(
        tl.load(first_keys + tl.cast(batch, tl.int64) * S + queries, queries < S, 0), 0
    )


@triton.jit
def keys_seen(first_keys, batch, first, S, T, BM: tl.constexpr):
    """For the block of queries from `first`: each one's first and last key, the range of keys that
    any of them sees, and the key from which on none is hidden by `first_keys`."""
    queries = first + tl.arange(0, BM)
    lasts, stop = queries + (T - S), tl.minimum(first + BM, S) + (T - S)
    if first_keys is None:
        firsts, start, shared = 0, 0, 0
    else:
        firsts = read_first_keys(first_keys, batch, queries, S)
        start = tl.min(tl.where((queries < S) & (firsts <= lasts), firsts, stop))
        shared = tl.max(firsts)
    return firsts, lasts, start, stop, shared


@triton.jit
def hide_keys(scores, first_keys, firsts, lasts, start, shared, least_last):
    """-inf where a query doesn't see a key. Most tiles are seen whole, and skip this."""
    if start < shared or start + scores.shape[1] - 1 > least_last:
        columns = tl.arange(0, scores.shape[1])[None, :]
        seen = columns <= (lasts - start)[:, None]
        if first_keys is not None:
            seen &= columns >= (firsts - start)[:, None]
        scores = tl.where(seen, scores, float("-inf"))
    return scores


@triton.jit
def queries_seeing(viewers, batch, first, S, T, BM: tl.constexpr):
    """For the block of keys from `first`: the range of queries that see any of them, and the query
    from which on `first_keys` may hide one."""
    start = tl.maximum(first - (T - S), 0)
    if viewers is None:
        stop, shared = S, S
    else:
        runs, total = first // RUN + tl.arange(0, BM // RUN), tl.cdiv(T, RUN)
        entries = viewers + (tl.cast(batch, tl.int64) * total + runs) * 2
        stop = tl.max(tl.load(entries, runs < total, 0))
        shared = tl.min(tl.load(entries + 1, runs < total, S))
    return start, stop, shared


@triton.jit(do_not_specialize=["S", "T"])
def attention_viewers_kernel(first_keys, viewers, S, T, RUNS: tl.constexpr, BLOCK: tl.constexpr):
    total = tl.cdiv(T, RUN)
    batch, block = tl.program_id(0) // tl.cdiv(total, RUNS), tl.program_id(0) % tl.cdiv(total, RUNS)
    runs = block * RUNS + tl.arange(0, RUNS)
    keys = (runs * RUN)[:, None]
    stop, shared = tl.zeros((RUNS, BLOCK), tl.int32), tl.zeros((RUNS, BLOCK), tl.int32) + S
    for first in range(tl.maximum(block * RUNS * RUN - (T - S), 0), S, BLOCK):
        queries = (first + tl.arange(0, BLOCK))[None, :]
        firsts, lasts = read_first_keys(first_keys, batch, queries, S), queries + (T - S)
        later = (queries < S) & (keys <= lasts)
        stop = tl.where(later & (firsts < keys + RUN) & (firsts <= lasts), queries + 1, stop)
        shared = tl.where(later & (firsts > keys), tl.minimum(shared, queries), shared)
    entries = viewers + (tl.cast(batch, tl.int64) * total + runs) * 2
    tl.store(entries, tl.max(stop, 1), runs < total)
    tl.store(entries + 1, tl.min(shared, 1), runs < total)


@custom_op("attention_viewers")
def viewers_op(first_keys: Tensor, keys: int) -> Tensor:
    """[B, runs of keys, 2]: where the queries that see any of a run end, and where those begin that
    are past its first key and don't see it. All heads share this one pass over `first_keys`."""
    (batch, queries), runs = first_keys.shape, cdiv(keys, RUN.value)
    viewers = first_keys.new_empty(batch, runs, 2, dtype=torch.int32)
    if target := target_of(first_keys):
        each = target.block // 512
        programs = batch * cdiv(runs, each)
        target.launch(
            attention_viewers_kernel, programs, first_keys, viewers, queries, keys, each, 512
        )
    return viewers
