"""The gradients of attention and of the indexer's scores, without atomics.

Any query may have chosen a key, so its gradient has no natural owner. For each chunk of queries:

1. `sparse_logit_grad` makes the products again, and writes their gradients.
2. `sparse_query_grad` multiplies those by the gathered keys.
3. A batched matmul sums over the heads, which gives a row for each pair of a query and a key.
4. A stable sort groups the pairs by key, and `sparse_key_grad` adds each key's rows in that order.
"""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

from math import e, log2

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.chunks import padded_heads, queries_to_differentiate
from dsv3_kernels.indexing import rectangle
from dsv3_kernels.sparse.gathering import (
    SIZES,
    chosen,
    gemm_tile,
    products,
    queries_of,
    relu,
    turned,
    zeros,
)
from dsv3_kernels.target import Target, cdiv, custom_op, power_of_two, target_of

LOG2_E = tl.constexpr(log2(e))


@triton.jit(do_not_specialize=SIZES)
def sparse_logit_grad_kernel(
    q, k, sequence_stride, key_stride, indices, of_heads, given, out, owners, d_weights,
    scale, first, N, S, T, K, H, PADDED, W, SOFTMAX: tl.constexpr,
    BQ: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """For the N queries from `first` on, to which all but `k` have been cut.

    Of the indexer: q is [N, PADDED, W] and `out` [N, K, PADDED]; `of_heads` is the weights, and
    `given` the scores' gradient. With SOFTMAX the result's gradient follows q as more heads, as the
    probabilities do in `out`; `of_heads` is the log-sums, and `given` [N, H] is result · gradient.
    """
    program, across, blocks = tl.program_id(0), tl.cdiv(PADDED, BN), tl.cdiv(K, BM)
    query, block = queries_of(program // across // blocks, N, BQ), program // across % blocks
    start, slots = program % across * BN, block * BM + tl.arange(0, BM)[:, None]
    down, heads = start + tl.arange(0, BN)[:, None], start + tl.arange(0, BN)[None, :]
    keys, used = chosen(indices + query * K, slots, K, T)
    sequence, pitch = (first + query) // S, PADDED * (2 if SOFTMAX else 1)
    owner = tl.where(used, sequence * T + keys, -1)
    tl.store(owners + query * K + slots, owner, (slots < K) & (start == 0))
    rows = k + sequence * sequence_stride + keys.to(tl.int64) * key_stride
    q += query * pitch * W + down * W
    out += (query * K + slots) * pitch + heads
    inside, live = (slots < K) & (heads < PADDED), used & (heads < H)
    if SOFTMAX:
        dots, d_shares = zeros(BQ, BM, BN), zeros(BQ, BM, BN)
        for column in range(0, W, BK):
            columns = column + tl.arange(0, BK)[None, :]
            latents = tl.load(rows + columns, used & (columns < W), 0.0)
            own = tl.load(q + columns, (down < H) & (columns < W), 0.0)
            grad = tl.load(q + PADDED * W + columns, (down < H) & (columns < W), 0.0)
            dots = tl.dot(latents, turned(own), dots, input_precision=PRECISION)
            d_shares = tl.dot(latents, turned(grad), d_shares, input_precision=PRECISION)
        log_sums = tl.load(of_heads + query * H + heads, heads < H, 0.0)
        shares = tl.where(live, tl.exp2(dots * (scale * LOG2_E) - log_sums), 0.0)
        tl.store(out + PADDED, shares, inside)
        d_dots = shares * scale * (d_shares - tl.load(given + query * H + heads, heads < H, 0.0))
    else:
        dots = products(rows, used, q, down < H, W, BQ, BM, BN, BK, PRECISION)
        grad = tl.load(given + query * K + slots, used, 0.0)
        part = tl.sum(relu(dots) * grad, -2, keep_dims=True)
        tl.store(d_weights + (query * blocks + block) * H + heads, part, heads < H)
        weights = tl.load(of_heads + query * H + heads, heads < H, 0.0)
        d_dots = tl.where(live & (dots > 0), grad * weights, 0.0)
    tl.store(out, d_dots, inside)


@triton.jit(do_not_specialize=SIZES)
def sparse_query_grad_kernel(
    d_dots, k, sequence_stride, key_stride, indices, out, first, N, S, T, K, H, PADDED, pitch, W,
    BQ: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """BM columns by BN heads of `out` [N, H, W], from `d_dots` [N, K, pitch]."""
    program, across, blocks = tl.program_id(0), tl.cdiv(H, BN), tl.cdiv(W, BM)
    query, block = queries_of(program // across // blocks, N, BQ), program // across % blocks
    heads = program % across * BN + tl.arange(0, BN)[None, :]
    columns = block * BM + tl.arange(0, BM)[:, None]
    k += (first + query) // S * sequence_stride
    sums = zeros(BQ, BM, BN)
    for start in range(0, K, BK):
        slots = start + tl.arange(0, BK)[:, None]
        keys, used = chosen(indices + query * K, start + tl.arange(0, BK)[None, :], K, T)
        rows = tl.load(k + keys.to(tl.int64) * key_stride + columns, used & (columns < W), 0.0)
        at = d_dots + (query * K + slots) * pitch + heads
        grads = tl.load(at, (slots < K) & (heads < PADDED), 0.0)
        sums = tl.dot(rows, grads, sums, input_precision=PRECISION)
    tl.store(out + query * H * W + (heads * W + columns), sums, (heads < H) & (columns < W))


@triton.jit(do_not_specialize=["T"])
def sparse_key_grad_kernel(
    pairs, order, starts, totals, T, W, BT: tl.constexpr, BC: tl.constexpr, BP: tl.constexpr
):
    """Key t adds to its total the rows order[starts[t] : starts[t + 1]] of `pairs`."""
    keys, columns = rectangle(W, BT, BC)
    begin, end = tl.load(starts + keys, keys < T, 0), tl.load(starts + keys + 1, keys < T, 0)
    live = (begin < end) & (columns < W)
    sums = tl.load(totals + keys * W + columns, live, 0.0)
    for done in range(0, tl.max(end - begin), BP):
        for more in tl.static_range(BP):  # Their loads overlap.
            at = begin + done + more
            rows = tl.load(order + at, at < end, 0)
            sums += tl.load(pairs + rows * W + columns, live & (at < end), 0.0).to(tl.float32)
    tl.store(totals + keys * W + columns, sums, live)


def _add_by_key(target: Target, pairs: Tensor, owners: Tensor, totals: Tensor) -> None:
    count, width = totals.shape
    owners, order = owners.flatten().sort(stable=True)
    keys = torch.arange(count + 1, dtype=owners.dtype, device=owners.device)
    starts = torch.searchsorted(owners, keys, out_int32=True)
    down, across = (8, 128) if target.arch else target.rectangle(width)
    down = down if target.arch else min(down, power_of_two(count))
    target.launch(
        sparse_key_grad_kernel, cdiv(count, down) * cdiv(width, across),
        pairs, order, starts, totals, count, width, BT=down, BC=across, BP=8,
    )  # fmt: skip


def _gradients(
    q: Tensor, k: Tensor, indices: Tensor, of_heads: Tensor, grad: Tensor,
    out: Tensor | None = None, scale: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Of q, k and the indexer's weights. With attention's `out`, the last is not filled."""
    (batch, queries, heads, width), length, slots = q.shape, k.shape[1], indices.shape[2]
    d_q, d_weights = q.new_empty(q.shape), of_heads.new_empty(of_heads.shape)
    if not (target := target_of(q)):
        return d_q, k.new_empty(k.shape), d_weights
    if not (q.numel() and slots and length):
        return d_q.zero_(), k.new_zeros(k.shape), d_weights.zero_()
    size, padded = queries_to_differentiate(q.shape, length, slots), padded_heads(heads)
    pitch = padded if out is None else 2 * padded
    totals = k.new_zeros(batch * length, width, dtype=torch.float32)
    operands, d_dots = q.new_zeros(size, pitch, width), q.new_empty(size, slots, pitch)
    pairs, owners = q.new_empty(size, slots, width), indices.new_empty(size, slots)
    by_keys = gemm_tile(target, k, size, slots, heads, width)
    by_columns = gemm_tile(target, k, size, width, heads, slots)
    if by_columns.get("num_stages", 1) > 1:  # The indices take as many stages as the keys.
        by_columns["num_stages"] = 2 * by_columns["num_stages"] - 1
    blocks = cdiv(slots, by_keys["BM"])
    parts = of_heads.new_empty(size, blocks, heads) if out is None else None
    for first in range(0, batch * queries, size):
        count = min(size, batch * queries - first)

        def cut(x: Tensor, first: int = first) -> Tensor:
            return x.flatten(0, 1)[first : first + size]

        operands[:count, :heads] = cut(q)
        given = cut(grad)
        if out is not None:
            operands[:count, padded : padded + heads, : out.shape[3]] = given
            given = given.to(torch.float32, copy=True).mul_(cut(out)).sum(-1)
        keys, sizes = (k, *k.stride()[:2], cut(indices)), (first, count, queries, length, slots)
        target.launch(
            sparse_logit_grad_kernel,
            cdiv(count, by_keys["BQ"]) * blocks * cdiv(padded, by_keys["BN"]),
            operands, *keys, cut(of_heads), given, d_dots, owners, parts,
            scale, *sizes, heads, padded, width, SOFTMAX=out is not None, **by_keys,
        )  # fmt: skip
        programs = cdiv(width, by_columns["BM"]) * cdiv(heads, by_columns["BN"])
        target.launch(
            sparse_query_grad_kernel, cdiv(count, by_columns["BQ"]) * programs,
            d_dots, *keys, cut(d_q), *sizes, heads, padded, pitch, width, **by_columns,
        )  # fmt: skip
        if parts is not None:
            torch.sum(parts[:count], 1, out=cut(d_weights))
        torch.bmm(d_dots[:count], operands[:count], out=pairs[:count])
        _add_by_key(target, pairs, owners[:count], totals)
    return d_q, totals.view(k.shape).to(k.dtype), d_weights


@custom_op("sparse_attention_grad")
def sparse_attention_grad_op(
    q: Tensor, latents: Tensor, indices: Tensor, out: Tensor, log_sums: Tensor, grad: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    return _gradients(q, latents, indices, log_sums, grad, out, scale)[:2]


@custom_op("index_scores_grad")
def index_scores_grad_op(
    q: Tensor, k: Tensor, weights: Tensor, indices: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return _gradients(q, k, indices, weights, grad)
