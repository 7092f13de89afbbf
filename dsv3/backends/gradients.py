"""Backward rules for the `torch` backend. Each keeps its inputs, and nothing that it made."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dsv3.backends.products import add_grouped_mm, add_mm, grouped_mm, mm
from dsv3_kernels.contracts import Sink
from dsv3_kernels.twins.pointwise import widen


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, sink: Sink | None) -> Tensor:  # [T, in]
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.sink = sink
        return mm(x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        return *linear_grads(ctx, grad, x, weight), None


def linear_grads(
    ctx: Any, grad: Tensor, x: Tensor, weight: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """For a function whose first inputs are x and weight. `ctx.sink` may take the weight's."""
    grad_x = mm(grad, weight) if ctx.needs_input_grad[0] else None
    if ctx.sink:
        ctx.sink(partial(add_mm, a=grad.T, b=x))
        return grad_x, None
    return grad_x, mm(grad.T, x) if ctx.needs_input_grad[1] else None


class FloatLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.dtype = x.dtype
        return float_linear(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad = grad.to(ctx.dtype)
        grad_x = mm(grad, weight.to(ctx.dtype)) if ctx.needs_input_grad[0] else None
        return grad_x, None if x is None else mm(grad.T, x).type_as(weight)


def float_linear(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cpu or x.itemsize > 2 or x.dtype != weight.dtype:
        return mm(widen(x), widen(weight).T)
    return torch.mm(x, weight.T, out_dtype=torch.float32)


class Grouped(torch.autograd.Function):
    """Each expert's rows of x [M, in] times its own of `stack` [E, out, in]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stack: Tensor, offsets: Tensor, sink: Sink | None) -> Tensor:
        ctx.save_for_backward(x if stack.requires_grad else None, stack, offsets)
        ctx.sink = sink
        return grouped_mm(x, stack.mT, offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        x, stack, offsets = ctx.saved_tensors
        grad, grad_stack = grad.contiguous(), None
        grad_x = grouped_mm(grad, stack, offsets) if ctx.needs_input_grad[0] else None
        if ctx.sink:
            ctx.sink(partial(add_grouped_mm, a=grad.T, b=x, offsets=offsets))
        elif ctx.needs_input_grad[1]:
            grad_stack = grouped_mm(grad.T, x, offsets)
        return grad_x, grad_stack, None, None


class AllGather(torch.autograd.Function):
    """x [T, D] -> each row's token [T·K, D]. Unlike the twin, it can't skip a pair.

    `tokens` [T·K] has each row's token, and `rows` [T, K] each token's rows.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, rows)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return Combine.apply(grad.contiguous(), *ctx.saved_tensors), None, None


class Combine(torch.autograd.Function):
    """The transpose of `Gather`: the sum of each token's rows."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, rows)
        return F.embedding_bag(rows, values.detach(), mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return AllGather.apply(grad, *ctx.saved_tensors), None, None


class RMSNorm(torch.autograd.Function):
    """With r = 1/rms(x), n = r·x and g = grad·weight, x's gradient is r·(g − n·mean(g·n)).

    LayerNorm's fused backward, told that the mean is 0, gives that less r·mean(g).
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return _result(rms_norm(x, weight, eps))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight), learns = ctx.saved_tensors, ctx.needs_input_grad[1]
        wide, grad, gain = widen(x), widen(grad), widen(weight)
        r = _inverse_rms(wide, ctx.eps)
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, wide, gain.shape, torch.zeros_like(r), r, gain, None, [True, learns, False]
        )
        grad_x += r * (grad @ gain)[..., None] / gain.shape[0]
        return grad_x.type_as(x), grad_weight.type_as(weight) if learns else None, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.itemsize > 2:
        return (x * _inverse_rms(x, eps)).mul_(weight)
    wide = x.float()
    return wide.mul_(_inverse_rms(wide, eps)).type_as(x) * weight


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / x.shape[-1]).rsqrt_()


class SwiGLU(torch.autograd.Function):
    """silu(gate) · up, and times `scale` [M, 1] if there is one."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, scale: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, scale)
        out = F.silu(gate).mul_(up)
        return _result(out if scale is None else out.mul_(scale.type_as(out)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up, scale = ctx.saved_tensors
        grad_up, grad_active, grad_scale = F.silu(gate).mul_(grad), grad * up, None
        if scale is not None:
            grad_scale = (grad_up * up).sum(-1, keepdim=True).type_as(scale)
            grad_up *= scale.type_as(up)
            grad_active *= scale.type_as(up)
        return torch.ops.aten.silu_backward(grad_active, gate), grad_up, grad_scale


def _result(out: Tensor) -> Tensor:
    """torch 2.11's compiler gives a gradient of zero to a result that was finished in place."""
    return out.clone() if torch.compiler.is_compiling() else out
