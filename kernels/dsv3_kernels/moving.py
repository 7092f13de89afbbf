"""Copy tokens to their sorted rows, and sum them back. Each is the other's backward.

Both read at random and write in order, so each element has one writer and no sum uses atomics.
"""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.contracts import Order
from dsv3_kernels.indexing import read, rectangle, span
from dsv3_kernels.target import Target, cdiv, custom_op, power_of_two, strided, target_of


def gather(x: Tensor, order: Order, size: int | None = None) -> Tensor:
    """x [T, D] -> each row's token [size or T * K, D]. The rows of skipped pairs are zero."""
    if x.ndim != 2 or x.shape[0] != order.rows.shape[0]:
        raise ValueError(f"x must be [{order.rows.shape[0]}, D] as sorted, not {list(x.shape)}")
    return gather_op(x, order.pairs, order.rows, order.pairs[:size].shape[0])


def combine(rows: Tensor, order: Order, weights: Tensor | None = None) -> Tensor:
    """Sum each token's rows, times its weights [T, K], in float32 -> [T, D]."""
    if weights is not None and weights.shape != order.rows.shape:
        raise ValueError(f"weights must be {list(order.rows.shape)}, not {list(weights.shape)}")
    weights = None if weights is None else weights.contiguous()
    return combine_op(rows, weights, order.pairs, order.rows)


@triton.jit(do_not_specialize=["size"])
def gather_kernel(
    x, pairs, rows, out, size, D, K: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr
):
    row, columns = rectangle(D, BT, BD)
    pair = tl.load(pairs + row, row < size, 0).to(tl.int64)
    kept = tl.load(rows + pair, row < size, -1) >= 0
    values = read(x, pair // K, columns, kept & (columns < D))
    tl.store(out + row * D + columns, values, (row < size) & (columns < D))


@triton.jit(do_not_specialize=["T", "size", "P"])
def combine_kernel(
    values, weights, rows, out, parts, sums, T, size, D, P,
    K: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr, BP: tl.constexpr,
):  # fmt: skip
    tokens, columns = rectangle(D, BT, BD)
    total = tl.zeros((BT, BD), tl.float32)
    for k in tl.static_range(K):
        row = tl.load(rows + tokens * K + k, tokens < T, -1).to(tl.int64)
        kept = (row >= 0) & (row < size)
        term = read(values, row, columns, kept & (columns < D))
        if weights is not None:
            term *= tl.load(weights + tokens * K + k, kept, 0.0).to(term.dtype)
        total += term
    tl.store(out + tokens * D + columns, total, (tokens < T) & (columns < D))
    if parts is not None:  # noqa: SIM102 (The outer test is made when compiling.)
        if tl.program_id(0) % tl.cdiv(D, BD) == 0:
            _sum_parts(parts, rows, sums, tokens, T, size, P, K, BP)


@triton.jit
def _sum_parts(parts, rows, sums, tokens, T, size, P, K: tl.constexpr, BP: tl.constexpr):
    part = tl.arange(0, BP)[None, :]
    for k in range(K):
        row = tl.load(rows + tokens * K + k, tokens < T, -1).to(tl.int64)
        terms = tl.load(parts + row * P + part, (row >= 0) & (row < size) & (part < P), 0.0)
        tl.store(sums + tokens * K + k, tl.sum(terms, 1, keep_dims=True), tokens < T)


@triton.jit(do_not_specialize=["N", "size"])
def combine_grad_kernel(
    grad, values, weights, pairs, rows, d_values, d_weights, N, size, D,
    K: tl.constexpr, BT: tl.constexpr, BD: tl.constexpr,
):  # fmt: skip
    # All N pairs are visited, so that the skipped ones get their zero gradient too.
    row = span(tl.program_id(0), BT)[:, None]
    pair = tl.load(pairs + row, row < N, 0).to(tl.int64)
    kept = (tl.load(rows + pair, row < N, -1) >= 0) & (row < size)
    weight = tl.load(weights + pair, kept, 0.0)
    dots = tl.zeros((BT, 1), tl.float64 if d_values.dtype.element_ty == tl.float64 else tl.float32)
    for block in range(tl.cdiv(D, BD)):
        columns = span(block, BD)[None, :]
        d = read(grad, pair // K, columns, kept & (columns < D))
        dots += tl.sum(d * read(values, row, columns, kept & (columns < D)), 1, keep_dims=True)
        tl.store(d_values + row * D + columns, d * weight, (row < size) & (columns < D))
    tl.store(d_weights + pair, dots, row < N)


@custom_op("gather")
def gather_op(x: Tensor, pairs: Tensor, rows: Tensor, size: int) -> Tensor:
    out = x.new_empty(size, x.shape[1])
    if target := target_of(x):
        width = x.shape[1]
        down, across = target.rectangle(width)
        target.launch(
            gather_kernel, cdiv(size, down) * cdiv(width, across),
            strided(x), pairs, rows, out, size, width, rows.shape[1], down, across,
        )  # fmt: skip
    return out


@custom_op("combine")
def combine_op(values: Tensor, weights: Tensor | None, pairs: Tensor, rows: Tensor) -> Tensor:
    out = values.new_empty(rows.shape[0], values.shape[1])
    if target := target_of(values):
        _combine(target, values, weights, rows, out)
    return out


@custom_op("combine_with_sums")
def combine_with_sums_op(values: Tensor, parts: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """An unweighted combine, and in the same launch the sum [T, K] of each pair's parts."""
    out, sums = values.new_empty(rows.shape[0], values.shape[1]), parts.new_empty(rows.shape)
    if target := target_of(values):
        _combine(target, values, None, rows, out, parts, sums)
    return out, sums


def _combine(
    target: Target,
    values: Tensor,
    weights: Tensor | None,
    rows: Tensor,
    out: Tensor,
    parts: Tensor | None = None,
    sums: Tensor | None = None,
) -> None:
    (tokens, top_k), (size, width) = rows.shape, values.shape
    down, across = target.rectangle(width)
    count = 0 if parts is None else parts.shape[1]
    target.launch(
        combine_kernel, cdiv(tokens, down) * cdiv(width, across),
        strided(values), weights, rows, out, parts, sums, tokens, size, width, count,
        top_k, down, across, power_of_two(count), num_warps=8,
    )  # fmt: skip


@custom_op("combine_grad")
def combine_grad_op(
    grad: Tensor, values: Tensor, weights: Tensor, pairs: Tensor, rows: Tensor
) -> tuple[Tensor, Tensor]:
    d_values, d_weights = values.new_empty(values.shape), weights.new_empty(weights.shape)
    if target := target_of(values):
        down, across = target.rectangle(values.shape[1])
        target.launch(
            combine_grad_kernel, cdiv(pairs.numel(), down),
            strided(grad), strided(values), weights, pairs, rows, d_values, d_weights,
            pairs.numel(), *values.shape, rows.shape[1], down, across, num_warps=8,
        )  # fmt: skip
    return d_values, d_weights


def _save_gather(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])


def _gather_backward(ctx: Any, grad: Tensor) -> tuple:
    return combine_op(grad, None, *ctx.saved_tensors), None, None, None


def _save_combine(ctx: Any, inputs: tuple, output: Tensor) -> None:
    values, weights, pairs, rows = inputs
    ctx.save_for_backward(None if weights is None else values, weights, pairs, rows)
    ctx.size = values.shape[0]


def _combine_backward(ctx: Any, grad: Tensor) -> tuple:
    values, weights, pairs, rows = ctx.saved_tensors
    if weights is None:
        return gather_op(grad, pairs, rows, ctx.size), None, None, None
    return *combine_grad_op(grad, values, weights, pairs, rows), None, None


gather_op.register_autograd(_gather_backward, setup_context=_save_gather)
combine_op.register_autograd(_combine_backward, setup_context=_save_combine)
