"""Causal attention for CPUs, in two ways that keep no scores.

torch's fused CPU kernel wants values as wide as the keys, and skips masked scores only in long
sequences. `BlockedAttention` multiplies each block of queries by just the keys that it may see,
but passes over the scores more often. It is the faster one where the products are most of the cost.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dsv3.backends.products import WIDENED, by_onednn, has_values
from dsv3.torch_private import fused_attention_cpu, fused_attention_cpu_grad, softmax_backward
from dsv3_kernels.twins.pointwise import widen

NARROW = 64  # Up to this width of a head, the fused kernel is the faster one.


def cpu_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, first_keys: Tensor | None = None
) -> Tensor:
    """The fused kernel takes narrow heads of whole rows, where torch's own BLAS is the best."""
    fits = len(q) > 0 and q.shape[1] == k.shape[1] > 1 and v.shape[3] <= q.shape[3] <= NARROW
    if fits and first_keys is None and not by_onednn(q.dtype):
        return FusedAttention.apply(q, k, v, scale)
    return BlockedAttention.apply(q, k, v, scale, first_keys)


class FusedAttention(torch.autograd.Function):
    """torch's kernel, on [B, S, H, width]. Its own rule would keep the padded values and result."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        out, log_sums = fused_attention_cpu(*_padded(q, k, v), is_causal=True, scale=scale)
        out = v.new_empty(v.shape).copy_(out.transpose(1, 2)[..., : v.shape[3]])
        ctx.save_for_backward(q, k, v, out, log_sums)
        ctx.scale = scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, out, log_sums = ctx.saved_tensors
        operands = _padded(grad, q, k, v, out)
        grads = fused_attention_cpu_grad(*operands, log_sums, 0.0, True, scale=ctx.scale)
        grad_q, grad_k, grad_v = (t.transpose(1, 2) for t in grads)
        return grad_q.type_as(q), grad_k.type_as(k), grad_v[..., : v.shape[3]].type_as(v), None


def _padded(*tensors: Tensor) -> Iterator[Tensor]:
    """As the kernel reads them: [B, H, S, the greatest width], contiguous, in float32 at least."""
    width = max(t.shape[3] for t in tensors)
    for t in map(widen, tensors):
        padded = F.pad(t, (0, width - t.shape[3])) if t.shape[3] < width else t
        yield padded.contiguous().transpose(1, 2)


class BlockedAttention(torch.autograd.Function):
    """On [B, S, H, width]. Where queries are fewer than keys, they are the last ones."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, first_keys: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, first_keys)
        ctx.scale = scale
        out = v.new_empty(*q.shape[:3], v.shape[3])
        q, k, v = map(_by_head, (q, k, v))
        for rows, seen, p in _probabilities(q, k, scale, first_keys):
            _put(out[:, rows], p @ v[:, seen])
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        *saved, first_keys = ctx.saved_tensors  # Under recomputation it can be read only once.
        grad_q, grad_k, grad_v = (t.new_empty(t.shape) for t in saved)
        q, k, v, grad = map(_by_head, (*saved, grad))
        wide = torch.promote_types(q.dtype, torch.float32)
        sum_k, sum_v = (torch.zeros_like(t, dtype=wide) for t in (k, v))
        for rows, seen, p in _probabilities(q, k, ctx.scale, first_keys):
            grad_scores = softmax_backward(grad[:, rows] @ v[:, seen].mT, p)
            _put(grad_q[:, rows], (grad_scores @ k[:, seen]).mul_(ctx.scale))
            sum_k[:, seen].add_(grad_scores.mT @ q[:, rows], alpha=ctx.scale)
            sum_v[:, seen].add_(p.mT @ grad[:, rows])
        return grad_q, _put(grad_k, sum_k), _put(grad_v, sum_v), None, None


def _probabilities(
    q: Tensor, k: Tensor, scale: float, first_keys: Tensor | None
) -> Iterator[tuple[slice, slice, Tensor]]:
    """For each block: its queries, the keys that any of them sees, and their softmax."""
    queries, keys = q.shape[1], k.shape[1]
    block = 64 if keys <= 512 else 128
    future = q.new_full((block, block), -torch.inf).triu_(1)
    for start in range(0, queries, block):
        size = min(block, queries - start)
        rows, stop = slice(start, start + size), keys - queries + start + size
        first = None if first_keys is None or not len(q) else first_keys[:, None, rows, None]
        seen = slice(int(first.min()) if first is not None and has_values(q) else 0, stop)
        scores = (q[:, rows] @ k[:, seen].mT).mul_(scale)
        scores[..., -size:].add_(future[:size, :size])
        if first is not None:
            earlier = torch.arange(seen.start, stop, device=q.device) < first
            scores.unflatten(0, (len(first), -1)).masked_fill_(earlier, -torch.inf)
        yield rows, seen, scores.softmax(-1)


def _by_head(x: Tensor) -> Tensor:
    """[B, S, H, width] -> [B·H, S, width], in a type that the CPU can multiply."""
    x = x.transpose(1, 2).contiguous().flatten(0, 1)
    return x.float() if x.dtype in WIDENED else x


def _put(target: Tensor, by_head: Tensor) -> Tensor:
    """The inverse of `_by_head`, into `target`."""
    return target.copy_(by_head.unflatten(0, (len(target), target.shape[2])).transpose(1, 2))
