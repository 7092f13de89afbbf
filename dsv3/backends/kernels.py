"""The `triton` backend. Dense matmuls and attention stay with torch's own kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dsv3.backends.fast import TorchBackend, autocasting
from dsv3.backends.gradients import float_linear, linear_grads
from dsv3.backends.sinks import sink_of
from dsv3_kernels import ops
from dsv3_kernels.contracts import Sink
from dsv3_kernels.fp8 import ops as fp8_ops
from dsv3_kernels.routing import route_grad_op


class TritonBackend(TorchBackend):
    name = "triton"
    route = staticmethod(ops.route)
    sort = staticmethod(ops.sort)
    gather = staticmethod(ops.gather)
    combine = staticmethod(ops.combine)
    rms_norm = staticmethod(ops.rms_norm)
    swiglu = staticmethod(ops.swiglu)
    rotate = staticmethod(ops.rotate)
    attend_latent = staticmethod(ops.attend_latent)
    fp8 = fp8_ops

    def supports(self, device: torch.device) -> bool:
        return ops.supports(device)

    def gate(self, x: Tensor, weight: Tensor, bias: Tensor | None, **rule: Any) -> tuple:
        learning = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if learning and x.dtype == weight.dtype and not autocasting(x):
            return _Gate.apply(x, weight, bias, rule, sink_of(weight))
        return super().gate(x, weight, bias, **rule)

    def _experts(
        self,
        x: Tensor,
        weights: Tensor,
        experts: Tensor,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        pairs: int | None,
    ) -> Tensor:
        sinks = sink_of(gate), sink_of(up), sink_of(down)
        return ops.experts(x, weights, experts, gate, up, down, size=pairs, sinks=sinks)


class _Gate(torch.autograd.Function):
    """One kernel takes the routing's gradient, adds the balance loss's, and rounds the sum."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, rule: dict, sink: Sink | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        logits = float_linear(x, weight)
        weights, experts = ops.route(logits, bias, **rule)
        ctx.save_for_backward(x, weight, logits, experts)
        ctx.rule, ctx.sink = (rule["scoring"] == "softmax", rule["normalize"], rule["scale"]), sink
        ctx.set_materialize_grads(False)
        return logits, weights, experts

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, direct: Tensor | None, routed: Tensor | None, _: None) -> tuple:
        x, weight, logits, experts = ctx.saved_tensors
        direct = None if direct is None else direct.contiguous()
        routed = logits.new_zeros(experts.shape) if routed is None else routed
        grad = route_grad_op(routed, logits, experts, *ctx.rule, direct, x.dtype)
        return *linear_grads(ctx, grad, x, weight), None, None, None
