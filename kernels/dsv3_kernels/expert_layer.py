"""The fused expert layer: five launches forward, six backward.

Backward keeps the input and the two up-projections g and u; no gathered copy of the input and no
expert's output. As in `grouped`, each gradient has its own node, which `_Layer` feeds by slots:

    x, weights ── InputGrads ──── dg, du, dots ─────────┐
    gate ──────── WeightGrad ──── dg ────── Junction ───┤
    up ────────── WeightGrad ──── du ────── Junction ───┼── Layer ── y
    down ──────── DownGrad ────── dy, w·h ─ Junctions ──┘

A weight with a sink has no branch: `_Layer` calls the sink, whichever gradients were asked for.
A recorded graph would lose these nodes, so it gets the unfused kernels, and no sink is called.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsv3_kernels.activation import swiglu_op
from dsv3_kernels.contracts import Sinks, check_experts
from dsv3_kernels.gemm.gated import expert_down_grad_op, expert_up_op
from dsv3_kernels.gemm.product import grouped_mm_op, grouped_mm_pair_op
from dsv3_kernels.gemm.tiles import GATED_SLICE
from dsv3_kernels.gemm.weight_grad import weight_grad_add_op, weight_grad_op
from dsv3_kernels.grouped import WeightGrad, refuse_second_order, slot
from dsv3_kernels.moving import combine_op, combine_with_sums_op, gather_op
from dsv3_kernels.registration import recording
from dsv3_kernels.sorting import sort_with_tokens
from dsv3_kernels.target import cdiv, check_floats


def experts(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    *,
    size: int | None = None,
    sinks: Sinks = (None, None, None),
) -> Tensor:
    """y[t] = Σ_k weights[t, k] · down[e] (silu(gate[e] x[t]) * up[e] x[t]), with e = ids[t, k].

    An id of -1 is skipped. `size`, if the host knows it, is the number of pairs that are not.
    """
    check_experts(x, weights, ids, gate, up, down)
    check_floats(x, weights)
    (offsets, pairs, rows), tokens = sort_with_tokens(ids, gate.shape[0])
    tokens, weights = tokens if size is None else tokens[:size], weights.contiguous()
    if recording():
        gathered = gather_op(x, pairs, rows, tokens.shape[0])
        hidden = swiglu_op(*[grouped_mm_op(gathered, w, offsets) for w in (gate, up)])
        return combine_op(grouped_mm_op(hidden, down, offsets), weights, pairs, rows)
    inputs = x, weights, gate, up, down
    if not (torch.is_grad_enabled() and any([t.requires_grad for t in inputs])):  # noqa: C419
        return _forward(*inputs, offsets, pairs, rows, tokens, keep=False)[0]

    detached = [t.detach() for t in inputs]
    to_inputs = _InputGrads.apply(x, weights, *detached[2:4], offsets, rows, tokens)
    to_weights: list[Tensor | None] = [None] * 4  # One slot for gate, one for up, two for down.
    for i, w in enumerate((gate, up)):
        if sinks[i] is None:
            to_weights[i] = _Junction.apply(WeightGrad.apply(w, detached[0], offsets, tokens), x)
    if sinks[2] is None:
        to_down = _DownGrad.apply(down, offsets, tokens, x.shape[0])
        to_weights[2:] = [_Junction.apply(each, x) for each in to_down]
    if not to_inputs[0].requires_grad:  # Then only the weights can make backward reach the sinks.
        for i, w in enumerate((gate, up, down)):
            if sinks[i] is not None:
                to_weights[i] = w
    return _Layer.apply(*to_inputs, *to_weights, *detached, offsets, pairs, rows, tokens, *sinks)


def _forward(
    x: Tensor,
    weights: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    offsets: Tensor,
    pairs: Tensor,
    rows: Tensor,
    tokens: Tensor,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    hidden, g, u = expert_up_op(x, gate, offsets, tokens, up, keep)
    return combine_op(grouped_mm_op(hidden, down, offsets), weights, pairs, rows), g, u


class _Layer(torch.autograd.Function):
    """Takes 7 slots, the 9 tensors of `_forward`, and 3 sinks."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, weights, gate, up, down, offsets, pairs, rows, tokens = arguments[7:16]
        y, g, u = _forward(x, weights, gate, up, down, offsets, pairs, rows, tokens, keep=True)
        ctx.save_for_backward(x, weights, down, offsets, pairs, tokens, g, u)
        ctx.sinks = arguments[16:]
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple:
        refuse_second_order()
        x, weights, down, offsets, pairs, tokens, g, u = ctx.saved_tensors
        dy = dy.contiguous()
        dg, du, weighted, dots = expert_down_grad_op(
            dy, down.mT, offsets, tokens, g, u, weights, pairs
        )
        gate_sink, up_sink, down_sink = ctx.sinks
        for sink, d in ((gate_sink, dg), (up_sink, du)):
            if sink is not None:
                sink(partial(weight_grad_add_op, d, x, offsets, None, tokens))
        if down_sink is not None:
            down_sink(partial(weight_grad_add_op, dy, weighted, offsets, tokens, None))
        to_gate, to_up = dg if gate_sink is None else None, du if up_sink is None else None
        to_down = (dy, weighted) if down_sink is None else (None, None)
        return dg, du, dots, to_gate, to_up, *to_down, *[None] * 12


class _InputGrads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        gate: Tensor,
        up: Tensor,
        offsets: Tensor,
        rows: Tensor,
        tokens: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(gate, up, offsets, rows)
        size, width = tokens.shape[0], gate.shape[1]
        dots = slot(x, size, cdiv(width, GATED_SLICE), torch.float32)
        return slot(x, size, width), slot(x, size, width), dots

    @staticmethod
    def backward(ctx: Any, dg: Tensor, du: Tensor, dots: Tensor) -> tuple:
        gate, up, offsets, rows = ctx.saved_tensors
        d_rows = grouped_mm_pair_op(dg, gate.mT, offsets, du, up.mT)
        return *combine_with_sums_op(d_rows, dots, rows), None, None, None, None, None


class _DownGrad(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, down: Tensor, offsets: Tensor, tokens: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(offsets, tokens)
        return slot(down, count, down.shape[1]), slot(down, tokens.shape[0], down.shape[2])

    @staticmethod
    def backward(ctx: Any, dy: Tensor, weighted: Tensor) -> tuple:
        offsets, tokens = ctx.saved_tensors
        return weight_grad_op(dy, weighted, offsets, tokens, None), None, None, None


class _Junction(torch.autograd.Function):
    """Ties a weight's slot to x, and does no work.

    A zero-bubble schedule starts its second pass from the first node on the way from a weight that
    also depends on the inputs. Without this one that would be `_Layer`, whose GEMM would run twice.
    """

    @staticmethod
    def forward(ctx: Any, inner: Tensor, x: Tensor) -> Tensor:
        return slot(inner, inner.shape[0], inner.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        return grad, None
