"""The grouped GEMM and the expert layer, one expert at a time. These are oracles, and are slow."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv3_kernels.contracts import Sink, Sinks, check_experts, check_grouped_mm
from dsv3_kernels.registration import recording
from dsv3_kernels.twins.pointwise import swiglu
from dsv3_kernels.twins.sorting import combine, gather, sort


def grouped_mm(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    """Each expert's rows of x [M, K] times its w[e].T -> [M, N]; zero past offsets[-1]."""
    check_grouped_mm(x, w, offsets)
    if recording():  # The offsets must stay tensors, so each expert takes all rows, masked.
        row = torch.arange(x.shape[0], device=x.device)[:, None]
        group, out = (row >= offsets).sum(1, keepdim=True), x.new_zeros(x.shape[0], w.shape[1])
        for e, weight in enumerate(w.unbind()):
            out = F.linear(x.where(group == e, 0), weight).where(group == e, out)
        return out
    ends = offsets.tolist()
    if not torch.compiler.is_compiling() and ends != sorted(ends):
        raise ValueError("offsets decrease: give each expert's end row, the sizes' cumulative sum")
    *groups, rest = x.tensor_split(ends)
    products = [F.linear(rows, weight) for rows, weight in zip(groups, w, strict=True)]
    return torch.cat([*products, x.new_zeros(rest.shape[0], w.shape[1])])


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
    """y[t] = Σ_k weights[t, k] · down[e] (silu(gate[e] x[t]) * up[e] x[t]), with e = ids[t, k]."""
    check_experts(x, weights, ids, gate, up, down)
    sinks = (None, None, None) if recording() else sinks
    gate, up, down = (
        w if sink is None else _Divert.apply(w.detach() if x.requires_grad else w, x, sink)
        for w, sink in zip((gate, up, down), sinks, strict=True)
    )
    order = sort(ids, gate.shape[0])
    rows = gather(x, order, size)
    hidden = swiglu(grouped_mm(rows, gate, order.offsets), grouped_mm(rows, up, order.offsets))
    return combine(grouped_mm(hidden, down, order.offsets), order, weights)


class _Divert(torch.autograd.Function):
    """Hands a weight's gradient to a sink. It takes x so as to run whenever x's gradient does."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor, sink: Sink) -> Tensor:
        ctx.sink = sink
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ctx.sink(lambda buffer: buffer.add_(grad))
        return None, None, None
