"""Scores, bias, group limit, top-k and normalisation in one kernel, and its backward in another."""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.contracts import check_route
from dsv3_kernels.indexing import read, span
from dsv3_kernels.target import cdiv, check_floats, custom_op, power_of_two, strided, target_of


def route(
    logits: Tensor,
    bias: Tensor | None,
    *,
    top_k: int,
    n_group: int = 1,
    topk_group: int = 1,
    scoring: str = "sigmoid",
    normalize: bool = True,
    scale: float = 1.0,
    group_score: str = "top2",
) -> tuple[Tensor, Tensor]:
    """Choose experts: logits [T, E] -> float32 weights and int64 experts, both [T, top_k].

    The bias [E] steers the choice and stays out of the weights. Only the best `topk_group` of
    `n_group` groups may be chosen from; a group scores the sum of its best two, or with
    `group_score="max"` its best. Ties go to the lower index. Differentiable in `logits`.
    """
    check_route(logits, bias, top_k, n_group, topk_group, scoring, normalize, scale, group_score)
    check_floats(logits)
    bias = None if bias is None else bias.detach().contiguous()
    softmax, top2 = scoring == "softmax", group_score == "top2"
    return route_op(logits, bias, top_k, n_group, topk_group, top2, softmax, normalize, scale)


@triton.jit
def _scores(logits, tokens, experts, T, real, SOFTMAX: tl.constexpr):
    x = read(logits, tokens, experts.to(tl.int64), (tokens < T) & real)
    if SOFTMAX:
        top = tl.max(tl.where(real & (x == x), x, float("-inf")), 1, keep_dims=True)
        powers = tl.where(real, tl.exp(x - top), 0.0)
        scores = powers / tl.sum(powers, 1, keep_dims=True)
    else:
        scores = tl.where(real, tl.sigmoid(x), 0.0)
    return scores


@triton.jit
def _best(merit, free, index):
    """The best free merit along the last axis, and its lowest index. NaN wins, so that it shows."""
    merit = tl.where(free, tl.where(merit == merit, merit, float("inf")), float("-inf"))
    best = tl.max(merit, -1, keep_dims=True)
    return best, tl.min(tl.where(free & (merit == best), index, 2**30), -1, keep_dims=True)


@triton.jit
def _limit_groups(merit, N_GROUP, SIZE, TOPK_GROUP, TOP2):
    """merit [tokens, groups, members], with -inf in all but the best groups."""
    groups = tl.arange(0, merit.shape[1])[None, :]
    members = tl.arange(0, merit.shape[2])[None, None, :]
    score, first = _best(merit, members < SIZE, members)
    if TOP2 and SIZE > 1:
        second, _ = _best(merit, (members < SIZE) & (members != first), members)
        score += second
    score = tl.reshape(score, (merit.shape[0], merit.shape[1]))
    dropped = tl.broadcast_to(groups < N_GROUP, score.shape)
    for _ in tl.static_range(TOPK_GROUP):
        dropped &= groups != _best(score, dropped, groups)[1]
    return tl.where(dropped[:, :, None], float("-inf"), merit)


@triton.jit(do_not_specialize=["T"])
def route_kernel(
    logits, bias, weights, chosen, T, scale,
    K: tl.constexpr, N_GROUP: tl.constexpr, SIZE: tl.constexpr, TOPK_GROUP: tl.constexpr,
    TOP2: tl.constexpr, SOFTMAX: tl.constexpr, NORMALIZE: tl.constexpr,
    BT: tl.constexpr, GROUPS: tl.constexpr, MEMBERS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    # Both the groups and their members are padded to a power of two.
    tokens = span(tl.program_id(0), BT)[:, None]
    lanes = tl.arange(0, GROUPS * MEMBERS)[None, :]
    real = (lanes // MEMBERS < N_GROUP) & (lanes % MEMBERS < SIZE)
    experts = lanes // MEMBERS * SIZE + lanes % MEMBERS
    scores = _scores(logits, tokens, experts, T, real, SOFTMAX)
    merit = scores
    if bias is not None:
        merit += tl.load(bias + experts, real, 0.0).to(tl.float32)
    if TOPK_GROUP < N_GROUP:
        grouped = tl.reshape(merit, (BT, GROUPS, MEMBERS))
        merit = tl.reshape(_limit_groups(grouped, N_GROUP, SIZE, TOPK_GROUP, TOP2), scores.shape)

    slots = tl.arange(0, SLOTS)[None, :]
    ids, picked = tl.zeros((BT, SLOTS), tl.int32), tl.zeros((BT, SLOTS), tl.float32)
    free = tl.broadcast_to(real, scores.shape)
    for k in range(K):
        expert = _best(merit, free, experts)[1]
        hit = real & (experts == expert)
        free &= ~hit
        ids = tl.where(slots == k, expert, ids)
        picked = tl.where(slots == k, tl.sum(tl.where(hit, scores, 0.0), 1, keep_dims=True), picked)
    if NORMALIZE:
        picked /= tl.sum(picked, 1, keep_dims=True) + 1e-20
    tl.store(weights + tokens * K + slots, picked * scale, (tokens < T) & (slots < K))
    tl.store(chosen + tokens * K + slots, ids, (tokens < T) & (slots < K))


@triton.jit(do_not_specialize=["T"])
def route_grad_kernel(
    grad, logits, chosen, more, out, T, scale,
    E: tl.constexpr, K: tl.constexpr, SOFTMAX: tl.constexpr, NORMALIZE: tl.constexpr,
    BT: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    tokens, experts = span(tl.program_id(0), BT)[:, None], tl.arange(0, LANES)[None, :]
    scores = _scores(logits, tokens, experts, T, experts < E, SOFTMAX)
    d = tl.zeros_like(scores)
    taken = tl.zeros(scores.shape, tl.int1)
    for k in tl.static_range(K):
        hit = experts == tl.load(chosen + tokens * K + k, tokens < T, -1)
        d = tl.where(hit, scale * read(grad, tokens, tl.cast(k, tl.int64), tokens < T), d)
        taken |= hit
    if NORMALIZE:  # w = s / Σs, so ds = (dw - Σ dw·w) / Σs.
        picked = tl.where(taken, scores, 0.0)
        total = tl.sum(picked, 1, keep_dims=True) + 1e-20
        d = tl.where(taken, (d - tl.sum(d * picked, 1, keep_dims=True) / total) / total, 0.0)
    if SOFTMAX:
        d = scores * (d - tl.sum(d * scores, 1, keep_dims=True))
    else:
        d *= scores * (1 - scores)
    if more is not None:
        d += tl.load(more + tokens * E + experts, (tokens < T) & (experts < E), 0.0)
    tl.store(out + tokens * E + experts, d, (tokens < T) & (experts < E))


@custom_op("route")
def route_op(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    n_group: int,
    topk_group: int,
    top2: bool,
    softmax: bool,
    normalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    weights = logits.new_empty(tokens, top_k, dtype=torch.float32)
    chosen = logits.new_empty(tokens, top_k, dtype=torch.int64)
    if target := target_of(logits):
        size = experts // n_group
        groups, members = power_of_two(n_group), power_of_two(size)
        block = max(target.block // 4 // (groups * members), 1)
        target.launch(
            route_kernel, cdiv(tokens, block), strided(logits), bias, weights, chosen, tokens,
            scale, top_k, n_group, size, topk_group, top2, softmax, normalize,
            block, groups, members, power_of_two(top_k),
        )  # fmt: skip
    return weights, chosen


@custom_op("route_grad")
def route_grad_op(
    grad: Tensor,
    logits: Tensor,
    chosen: Tensor,
    softmax: bool,
    normalize: bool,
    scale: float,
    more: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The logits' gradient, plus `more` of it from elsewhere (contiguous), rounded to `dtype`."""
    out = logits.new_empty(logits.shape, dtype=dtype)
    if target := target_of(logits):
        tokens, experts = logits.shape
        block = max(target.block // 4 // power_of_two(experts), 1)
        target.launch(
            route_grad_kernel, cdiv(tokens, block), strided(grad), strided(logits), chosen, more,
            out, tokens, scale, experts, chosen.shape[1], softmax, normalize,
            block, power_of_two(experts),
        )  # fmt: skip
    return out


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.options = inputs[-3:]
    ctx.set_materialize_grads(False)  # Or a launch would fill a gradient for the integer output.


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple:
    d_logits = None if grad is None else route_grad_op(grad, *ctx.saved_tensors, *ctx.options)
    return d_logits, *[None] * 8


route_op.register_autograd(_backward, setup_context=_save)
