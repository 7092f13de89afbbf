"""The `triton` backend. Dense matmuls stay with torch's own kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dsv3.backends.eager import SHORT
from dsv3.backends.fast import TorchBackend, autocasting
from dsv3.backends.gradients import float_linear, linear_grads
from dsv3.backends.main_grad import sink_of
from dsv3.torch_private import sdpa_picks_cudnn
from dsv3_kernels import ops
from dsv3_kernels.contracts import Sink
from dsv3_kernels.fp8 import ops as fp8_ops
from dsv3_kernels.registration import recording
from dsv3_kernels.routing import route_grad_op


class TritonBackend(TorchBackend):
    """The `triton` backend. See `Backend` for how to override an operation."""

    name = "triton"
    grouped_mm = staticmethod(ops.grouped_mm)
    route = staticmethod(ops.route)
    sort = staticmethod(ops.sort)
    gather = staticmethod(ops.gather)
    combine = staticmethod(ops.combine)
    rms_norm = staticmethod(ops.rms_norm)
    swiglu = staticmethod(ops.swiglu)
    rotate = staticmethod(ops.rotate)
    attend_latent = staticmethod(ops.attend_latent)
    index_topk = staticmethod(ops.index_topk)
    index_scores = staticmethod(ops.index_scores)
    sparse_attention = staticmethod(ops.sparse_attention)
    attention_mass = staticmethod(ops.attention_mass)
    fp8 = fp8_ops

    def supports(self, device: torch.device) -> bool:
        return ops.supports(device)

    def joins_keys(self, q: Tensor, keys: int, value_width: int) -> bool:
        return False

    def masks_documents(self, q: Tensor) -> bool:
        return True

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        k_rope: Tensor,
        v: Tensor,
        scale: float | None = None,
        first_keys: Tensor | None = None,
    ) -> Tensor:
        return ops.attention(q, k, k_rope, v, scale, first_keys)

    def max_logits(
        self, q: Tensor, k: Tensor, k_rope: Tensor, scale: float, first_keys: Tensor | None
    ) -> Tensor:
        return ops.max_logits(q, k, k_rope, scale, first_keys)

    def gate(self, x: Tensor, weight: Tensor, bias: Tensor | None, **rule: Any) -> tuple:
        learning = torch.is_grad_enabled() and not (torch.compiler.is_compiling() or recording())
        if learning and x.dtype == weight.dtype and not (autocasting(x) or self.overrides("route")):
            return _Gate.apply(x, weight, bias, rule, sink_of(weight))
        return super().gate(x, weight, bias, **rule)

    def _grouped(self, x: Tensor, stack: Tensor, offsets: Tensor) -> Tensor:
        return ops.grouped_mm(x, stack, offsets)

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


class TritonWithCudnn(TritonBackend):
    """What `auto` runs on a GPU. Long, plain causal rows stay with cuDNN, where torch offers it,
    since no measurement shows our kernel ahead there. Generation's prefill turns that offer off.
    Float32 stays with SDPA, since our tile for it uses no tensor cores."""

    def joins_keys(self, q: Tensor, keys: int, value_width: int) -> bool:
        if q.dtype == torch.float32:
            return True
        if q.shape[1] != keys or keys <= SHORT:
            return False
        return sdpa_picks_cudnn(q.device, q.dtype, q.shape[-1], value_width)

    def masks_documents(self, q: Tensor) -> bool:
        return q.dtype != torch.float32

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        k_rope: Tensor,
        v: Tensor,
        scale: float | None = None,
        first_keys: Tensor | None = None,
    ) -> Tensor:
        joined = not k_rope.shape[-1] and self.joins_keys(q, k.shape[1], v.shape[-1])
        if joined or q.dtype == torch.float32:
            return TorchBackend.attention(self, q, k, k_rope, v, scale, first_keys)
        return super().attention(q, k, k_rope, v, scale, first_keys)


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
