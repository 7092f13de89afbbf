"""The public function, and its backward."""

from typing import Any

import torch
from torch import Tensor

from dsv3_kernels.contracts import check_attention
from dsv3_kernels.flash.backward import key_grad_op, query_grad_op
from dsv3_kernels.flash.forward import attention_op
from dsv3_kernels.flash.visibility import viewers_op
from dsv3_kernels.grouped import refuse_second_order
from dsv3_kernels.target import check_floats


def attention(
    q: Tensor,
    k: Tensor,
    k_rope: Tensor,
    v: Tensor,
    scale: float | None = None,
    first_keys: Tensor | None = None,
) -> Tensor:
    """Causal attention in which each head's key is its own `k`, then the shared `k_rope`.

    q [B, S, H, N+R], k [B, T, H, N], k_rope [B, T, R], v [B, T, H, V] -> [B, S, H, V]. The queries
    are the last S of the T positions. `first_keys`, int32 [B, S], is the first key that each query
    sees; one that sees no key gives zeros. `scale` is 1/√(N+R) by default. Differentiable, once,
    in all four tensors.
    """
    check_attention(q, k, k_rope, v, scale, first_keys)
    check_floats(q, k, k_rope, v)
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    if scale <= 0:  # The kernels scale after they mask and take the maximum.
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    first_keys = None if first_keys is None else first_keys.contiguous()
    return attention_op(q, k, k_rope, v, first_keys, scale)[0]


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple:
    refuse_second_order()
    *tensors, first_keys, out, log_sums = ctx.saved_tensors
    if grad is None or not out.numel():
        return *map(torch.zeros_like, tensors), None, None
    # sum() sends zero strides, which only the slow tile takes.
    shared = *tensors, first_keys, ctx.scale, log_sums, grad.contiguous()
    d_q, deltas = query_grad_op(*shared, out)
    if not any(ctx.needs_input_grad[1:4]):
        return d_q, None, None, None, None, None
    viewers = None if first_keys is None else viewers_op(first_keys, tensors[1].shape[1])
    d_k, d_rope, d_v = key_grad_op(*shared, deltas, viewers)
    return d_q, d_k, d_rope.sum(2).to(d_k.dtype), d_v, None, None


attention_op.register_autograd(_backward, setup_context=_save)
