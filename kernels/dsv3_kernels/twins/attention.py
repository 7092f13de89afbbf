"""Causal latent attention, a block of queries at a time, in float32 at least."""

from contextlib import nullcontext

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
    scale = q.shape[3] ** -0.5 if scale is None else scale
    with nullcontext() if q.is_meta else torch.autocast(q.device.type, enabled=False):
        return _by_blocks(q, k, k_rope, v, scale, first_keys)


def _by_blocks(
    q: Tensor, k: Tensor, k_rope: Tensor, v: Tensor, scale: float, first_keys: Tensor | None
) -> Tensor:
    (batch, queries, heads, _), length = q.shape, k.shape[1]
    keys = torch.cat([widen(k), widen(k_rope)[:, :, None].expand(-1, -1, heads, -1)], -1)
    values, positions = widen(v), torch.arange(length, device=q.device)
    size, blocks = max(MOST_SCORES // max(batch * heads * length, 1), 1), []
    for start in range(0, max(queries, 1), size):
        rows, stop = slice(start, start + size), min(length - queries + start + size, length)
        seen = positions[:stop] <= positions[length - queries :][rows, None]
        if first_keys is not None:
            seen = seen & (positions[:stop] >= first_keys[:, None, rows, None])
        scores = scale * torch.einsum("bshw,bthw->bhst", widen(q[:, rows]), keys[:, :stop])
        sees_any = seen.any(-1, keepdim=True)
        shares = scores.masked_fill(~seen & sees_any, -torch.inf).softmax(-1) * sees_any
        blocks.append(torch.einsum("bhst,bthv->bshv", shares, values[:, :stop]))
    return torch.cat(blocks, 1).to(q.dtype).contiguous()
