"""The functions that check their arguments, and their backward rules."""

from typing import Any

import torch
from torch import Tensor

from dsv3_kernels.contracts import check_index_scores, check_index_topk, check_sparse_attention
from dsv3_kernels.grouped import refuse_second_order
from dsv3_kernels.sparse.backward import index_scores_grad_op, sparse_attention_grad_op
from dsv3_kernels.sparse.forward import sparse_attention_op
from dsv3_kernels.sparse.scores import attention_mass_op, index_scores_op
from dsv3_kernels.sparse.topk import index_topk_op
from dsv3_kernels.target import check_floats


def index_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    top_k: int,
    first_keys: Tensor | None = None,
    last_keys: Tensor | None = None,
) -> Tensor:
    """Each query's `top_k` keys by the score Σ_h weights[h] · ReLU(q[h] · k), in rising order.

    q [B, S, H, D], k [B, T, D], weights [B, S, H] -> int32 [B, S, min(top_k, T)], ending in -1
    where a query sees fewer keys. It sees those from `first_keys` to `last_keys`, both int32 [B, S]
    and included: by default from 0, with the queries being the last S of the T positions. Ties go
    to the lower index.
    """
    check_index_topk(q, k, weights, top_k, first_keys, last_keys)
    (rows, queries), length = q.shape[:2], k.shape[1]
    if last_keys is None:
        last_keys = torch.arange(length - queries, length, dtype=torch.int32, device=q.device)
    last = last_keys.expand(rows, queries).contiguous()
    first = torch.zeros_like(last) if first_keys is None else first_keys.contiguous()
    operands = _index_operands(q.detach(), k.detach(), weights.detach())
    return index_topk_op(*operands, first, last, min(top_k, length))


def index_scores(q: Tensor, k: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
    """The scores of `index_topk` for the keys at `indices`: float32 [B, S, K], and 0 if unused."""
    check_index_scores(q, k, weights, indices)
    return index_scores_op(*_index_operands(q, k, weights), indices.contiguous())


def sparse_attention(
    q: Tensor, latents: Tensor, indices: Tensor, value_width: int, scale: float | None = None
) -> Tensor:
    """Attention of all heads over the same chosen latents, whose first columns are the values.

    q [B, S, H, C+R], latents [B, T, C+R], indices int32 [B, S, K] -> [B, S, H, C], where C is
    `value_width`. -1 marks an unused slot, and a query with no key gives zeros. `scale` is
    1/√(C+R) by default. Differentiable, once, in `q` and `latents`.
    """
    check_sparse_attention(q, latents, indices, value_width, scale)
    operands = *_operands(q, latents), indices.contiguous()
    return sparse_attention_op(*operands, value_width, _scale(q, scale))[0]


def attention_mass(
    q: Tensor, latents: Tensor, indices: Tensor, scale: float | None = None
) -> Tensor:
    """The probabilities of `sparse_attention`, summed over the heads: float32 [B, S, K]."""
    check_sparse_attention(q, latents, indices, 1, scale)
    operands = *_operands(q.detach(), latents.detach()), indices.contiguous()
    return attention_mass_op(*operands, _scale(q, scale))


def _scale(q: Tensor, scale: float | None) -> float:
    return q.shape[3] ** -0.5 if scale is None else float(scale)


def _operands(q: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """The keys may be a view of a long cache, so they are copied only if a row is scattered."""
    check_floats(q, keys)
    dtype = torch.promote_types(q.dtype, keys.dtype)
    return q.to(dtype).contiguous(), (keys if keys.stride(2) == 1 else keys.contiguous()).to(dtype)


def _index_operands(q: Tensor, k: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return *_operands(q, k), weights.float().contiguous()


def _save_attention(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    *tensors, _, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


def _attention_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple:
    refuse_second_order()
    grads = sparse_attention_grad_op(*ctx.saved_tensors, grad.contiguous(), ctx.scale)
    return *grads, None, None, None


def _scores_backward(ctx: Any, grad: Tensor) -> tuple:
    refuse_second_order()
    return *index_scores_grad_op(*ctx.saved_tensors, grad.contiguous()), None


sparse_attention_op.register_autograd(_attention_backward, setup_context=_save_attention)
index_scores_op.register_autograd(
    _scores_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)
