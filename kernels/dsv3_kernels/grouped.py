"""The differentiable grouped GEMM, with its two gradients in separate autograd nodes.

A Python node is told to compute all of its gradients each time it runs, and zero-bubble pipeline
schedules run backward twice: for the inputs, then for the weights. So each gradient gets a node
of its own, whose output is a *slot*: a tensor without data, through which the node receives what
it needs in backward. The node that computes forward only fills the slots.

    x ── InputGrad ──── slot ─┐
                              Product ── y
    w ── WeightGrad ─── slot ─┘

A recorded graph would lose these nodes, so it gets the bare op, whose rule gives both gradients.
"""

from typing import Any

import torch
from torch import Tensor

from dsv3_kernels.contracts import check_grouped_mm
from dsv3_kernels.gemm.product import grouped_mm_op
from dsv3_kernels.gemm.weight_grad import weight_grad_op
from dsv3_kernels.registration import recording
from dsv3_kernels.target import check_floats


def grouped_mm(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    """Multiply each expert's rows by its own weight: x [M, K], w [E, N, K] -> [M, N].

    The rows are sorted by expert, and offsets, int32 [E], holds each expert's end row, so it must
    not decrease. Rows past offsets[-1] give zeros. Differentiable, once, in x and w.
    """
    check_grouped_mm(x, w, offsets)
    check_floats(x, w)
    offsets = offsets.contiguous()
    if not (torch.is_grad_enabled() and (x.requires_grad or w.requires_grad)) or recording():
        return grouped_mm_op(x, w, offsets)
    to_x = _InputGrad.apply(x, w.detach(), offsets)
    to_w = WeightGrad.apply(w, x.detach(), offsets, None)
    return _Product.apply(to_x, to_w, x.detach(), w.detach(), offsets)


def slot(like: Tensor, rows: int, columns: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty_strided((rows, columns), (0, 0), dtype=dtype)


def refuse_second_order() -> None:
    """The nodes hold their operands detached, so a second derivative would lack terms."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "The Triton GEMMs can be differentiated once only. For create_graph=True, use their "
            "PyTorch twins or the eager backend."
        )


class _InputGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
        ctx.save_for_backward(w, offsets)
        return slot(x, x.shape[0], w.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        w, offsets = ctx.saved_tensors
        return grouped_mm_op(grad, w.mT, offsets), None, None


class WeightGrad(torch.autograd.Function):
    """The gradient of w in x @ w.T, or in x[index] @ w.T."""

    @staticmethod
    def forward(ctx: Any, w: Tensor, x: Tensor, offsets: Tensor, index: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, offsets, index)
        return slot(x, (x if index is None else index).shape[0], w.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        x, offsets, index = ctx.saved_tensors
        return weight_grad_op(grad, x, offsets, None, index), None, None, None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, to_x: Tensor, to_w: Tensor, *operands: Tensor) -> Tensor:
        return grouped_mm_op(*operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        refuse_second_order()
        grad = grad.contiguous()  # sum() sends zero strides, which only the slow tile takes.
        return grad, grad, None, None, None


def _backward(ctx: Any, grad: Tensor) -> tuple:
    refuse_second_order()
    (x, w, offsets), grad = ctx.saved_tensors, grad.contiguous()
    d_x = grouped_mm_op(grad, w.mT, offsets) if ctx.needs_input_grad[0] else None
    d_w = weight_grad_op(grad, x, offsets, None, None) if ctx.needs_input_grad[1] else None
    return d_x, d_w, None


grouped_mm_op.register_autograd(
    _backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
