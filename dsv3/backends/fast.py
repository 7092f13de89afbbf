"""The `torch` backend: the fastest plain PyTorch, on any device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv3.backends.eager import Backend
from dsv3.backends.sinks import Sink, sink_of
from dsv3_kernels import twins


class TorchBackend(Backend):
    name = "torch"
    route = staticmethod(twins.route)

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        sink = sink_of(weight)
        return _Linear.apply(x, weight, sink) if sink else F.linear(x, weight)

    def float_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        with torch.autocast(x.device.type if x.is_cuda else "cpu", enabled=False):
            return _FloatLinear.apply(x, weight)

    def experts(
        self,
        x: Tensor,
        weights: Tensor,
        experts: Tensor,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        pairs: int | None = None,
    ) -> Tensor:
        order = self.sort(experts, len(gate))
        rows = self.gather(x, order, pairs)

        def project(rows: Tensor, stack: Tensor) -> Tensor:
            return _Grouped.apply(rows, stack, order.offsets, sink_of(stack))

        # Weighting before the down-projection touches I values a pair, not D, and saves none.
        scale = weights.flatten()[order.pairs[: len(rows)]].unsqueeze(1)
        hidden = self.swiglu(project(rows, gate), project(rows, up)) * scale.type_as(x)
        return self.combine(project(hidden, down), order)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, sink: Sink) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.sink = sink
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        x, weight = ctx.saved_tensors
        grad_x = grad @ weight if ctx.needs_input_grad[0] else None
        ctx.sink(lambda buffer: _add_product(buffer, grad.flatten(0, -2).T, x.flatten(0, -2)))
        return grad_x, None, None


def _add_product(buffer: Tensor, a: Tensor, b: Tensor) -> None:
    if a.is_cpu or a.dtype == buffer.dtype:
        buffer.addmm_(a.float(), b.float())
    else:
        torch.addmm(buffer, a, b, out_dtype=buffer.dtype, out=buffer)


class _FloatLinear(torch.autograd.Function):
    """Keeps its operands as they are for backward, not their float32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        if x.is_cpu or x.dtype == torch.float32:
            return F.linear(x.float(), weight.float())
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        grad = grad.type_as(x)
        return grad @ weight, grad.T @ x


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, stack: Tensor, offsets: Tensor, sink: Sink | None) -> Tensor:
        ctx.save_for_backward(x, stack, offsets)
        ctx.sink = sink
        return _grouped_mm(x, stack.mT, offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, stack, offsets = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x = _grouped_mm(grad, stack, offsets)
        if not ctx.sink:
            return grad_x, _grouped_mm(grad.T, x, offsets), None, None
        ctx.sink(lambda buffer: buffer.add_(_grouped_mm(grad.T, x, offsets)))
        return grad_x, None, None, None


def _grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    if not a.numel():
        groups = (len(offsets),) if b.ndim == 2 else ()
        return a.new_zeros(*groups, len(a), b.shape[-1])
    return F.grouped_mm(_aligned(a), _aligned(b), offs=offsets)


def _aligned(x: Tensor) -> Tensor:
    """The same values, with the strides of 16 bytes that `F.grouped_mm` asks for."""
    if x.stride(-1) != 1:
        return _aligned(x.mT).mT
    spare = -x.shape[-1] % (16 // x.itemsize)
    return F.pad(x, (0, spare))[..., : x.shape[-1]] if spare else x
