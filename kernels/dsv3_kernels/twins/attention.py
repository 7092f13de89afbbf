"""Causal latent attention, a block of queries at a time, in float32 at least."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from dsv3_kernels.contracts import check_attention
from dsv3_kernels.twins.pointwise import widen

MOST_SCORES = 2**26  # At one time, without gradients. Autograd keeps those of every block.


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
    sees; one that sees no key gives zeros. `scale` is 1/√(N+R) by default.
    """
    check_attention(q, k, k_rope, v, scale, first_keys)
    values, blocks = widen(v), []
    with _without_autocast(q):
        for scores, seen in _scores(q, k, k_rope, scale, first_keys):
            sees_any = seen.any(-1, keepdim=True)
            shares = scores.masked_fill(~seen & sees_any, -torch.inf).softmax(-1) * sees_any
            blocks.append(torch.einsum("bhst,bthv->bshv", shares, values[:, : scores.shape[3]]))
        return torch.cat(blocks, 1).to(q.dtype).contiguous()


def max_logits(
    q: Tensor,
    k: Tensor,
    k_rope: Tensor,
    scale: float | None = None,
    first_keys: Tensor | None = None,
) -> Tensor:
    """The largest scaled logit of each query and head in `attention`: float32 [B, S, H].

    It is -inf for a query that sees no key, and has no gradient.
    """
    check_attention(q, k, k_rope, k, scale, first_keys)
    if not k.shape[1]:
        return q.new_empty(q.shape[:3], dtype=torch.float32)
    with _without_autocast(q):
        blocks = _scores(q.detach(), k.detach(), k_rope.detach(), scale, first_keys)
        tops = [scores.masked_fill_(~seen, -torch.inf).amax(-1).mT for scores, seen in blocks]
        return torch.cat(tops, 1).float().contiguous()


def _without_autocast(q: Tensor) -> AbstractContextManager:
    return nullcontext() if q.is_meta else torch.autocast(q.device.type, enabled=False)


def _scores(
    q: Tensor, k: Tensor, k_rope: Tensor, scale: float | None, first_keys: Tensor | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each block of queries' scores [B, H, rows, keys up to its last], and which of them count."""
    (batch, queries, heads, width), length = q.shape, k.shape[1]
    scale = width**-0.5 if scale is None else scale
    keys = torch.cat([widen(k), widen(k_rope)[:, :, None].expand(-1, -1, heads, -1)], -1)
    positions = torch.arange(length, device=q.device)
    size = max(MOST_SCORES // max(batch * heads * length, 1), 1)
    for start in range(0, max(queries, 1), size):
        rows, stop = slice(start, start + size), min(length - queries + start + size, length)
        seen = positions[:stop] <= positions[length - queries :][rows, None]
        if first_keys is not None:
            seen = seen & (positions[:stop] >= first_keys[:, None, rows, None])
        yield scale * torch.einsum("bshw,bthw->bhst", widen(q[:, rows]), keys[:, :stop]), seen
