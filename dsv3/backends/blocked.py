"""Causal attention for CPUs, a block of queries at a time.

torch's fused CPU kernel wants values as wide as the keys, and skips masked scores only in long
sequences. This multiplies each block by just the keys that it may see, and keeps no scores.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dsv3.backends.products import WIDENED
from dsv3.torch_private import softmax_backward


class BlockedAttention(torch.autograd.Function):
    """On [B, S, H, width]. Where queries are fewer than keys, they are the last ones."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.scale = scale
        out = v.new_empty(*q.shape[:3], v.shape[3])
        q, k, v = map(_by_head, (q, k, v))
        for rows, seen, p in _probabilities(q, k, scale):
            _put(out[:, rows], p @ v[:, :seen])
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        saved = ctx.saved_tensors  # Under recomputation it can be read only once.
        grad_q, grad_k, grad_v = (t.new_empty(t.shape) for t in saved)
        q, k, v, grad = map(_by_head, (*saved, grad))
        wide = torch.promote_types(q.dtype, torch.float32)
        sum_k, sum_v = (torch.zeros_like(t, dtype=wide) for t in (k, v))
        for rows, seen, p in _probabilities(q, k, ctx.scale):
            grad_scores = softmax_backward(grad[:, rows] @ v[:, :seen].mT, p)
            _put(grad_q[:, rows], (grad_scores @ k[:, :seen]).mul_(ctx.scale))
            sum_k[:, :seen].add_(grad_scores.mT @ q[:, rows], alpha=ctx.scale)
            sum_v[:, :seen].add_(p.mT @ grad[:, rows])
        return grad_q, _put(grad_k, sum_k), _put(grad_v, sum_v), None


def _probabilities(q: Tensor, k: Tensor, scale: float) -> Iterator[tuple[slice, int, Tensor]]:
    """For each block: its queries, the number of keys that they see, and their softmax."""
    queries, keys = q.shape[1], k.shape[1]
    block = 64 if keys <= 512 else 128
    future = q.new_full((block, block), -torch.inf).triu_(1)
    for start in range(0, queries, block):
        size = min(block, queries - start)
        rows, seen = slice(start, start + size), keys - queries + start + size
        scores = (q[:, rows] @ k[:, :seen].mT).mul_(scale)
        scores[..., -size:].add_(future[:size, :size])
        yield rows, seen, scores.softmax(-1)


def _by_head(x: Tensor) -> Tensor:
    """[B, S, H, width] -> [B·H, S, width], in a type that the CPU can multiply."""
    x = x.transpose(1, 2).contiguous().flatten(0, 1)
    return x.float() if x.dtype in WIDENED else x


def _put(target: Tensor, by_head: Tensor) -> Tensor:
    """The inverse of `_by_head`, into `target`."""
    return target.copy_(by_head.unflatten(0, (len(target), target.shape[2])).transpose(1, 2))
