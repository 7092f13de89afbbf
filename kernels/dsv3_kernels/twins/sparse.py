"""DeepSeek's sparse attention, a block of queries at a time, in float32 at least.

Backward makes each block again, so nothing of size S × T exists at once. `indices` [B, S, K] are
each query's keys, all different, with -1 for a slot that is unused.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dsv3_kernels.contracts import check_index_scores, check_index_topk, check_sparse_attention
from dsv3_kernels.registration import recording
from dsv3_kernels.twins.alike import Alike
from dsv3_kernels.twins.pointwise import widen

LEAST, MOST = 2**17, 2**26  # Elements in a block's largest tensor: for one row, and for all rows.


@torch.no_grad()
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
    (rows, queries, heads, _), length = q.shape, k.shape[1]
    places = torch.arange(length, dtype=torch.int32, device=q.device)
    last = places[length - queries :].expand(rows, -1) if last_keys is None else last_keys
    first = torch.zeros_like(last) if first_keys is None else first_keys

    def block(q: Tensor, weights: Tensor, first: Tensor, last: Tensor, k: Tensor) -> Tensor:
        products = torch.einsum("bshd,btd->bsht", widen(q), k).relu_()
        scores = torch.einsum("bsh,bsht->bst", weights.type_as(k), products)
        seen = (places >= first[..., None]) & (places <= last[..., None])
        scores = scores.clamp(min=torch.finfo(scores.dtype).min).where(seen, -torch.inf)
        best = scores.argsort(dim=-1, descending=True, stable=True)
        best = best.index_select(-1, torch.arange(min(top_k, length), device=q.device))
        best = best.where(seen.gather(-1, best), length).sort().values
        return best.where(best < length, -1).int()

    return _by_blocks(block, heads * length, (q, weights, first, last), widen(k))


def index_scores(q: Tensor, k: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
    """The scores of `index_topk` for the keys at `indices`: float32 [B, S, K], and 0 if unused."""
    check_index_scores(q, k, weights, indices)

    def block(q: Tensor, weights: Tensor, indices: Tensor, k: Tensor) -> Tensor:
        products = (widen(q) @ _rows_at(k, indices).mT).relu()
        return (weights.type_as(k)[:, :, None] @ products).squeeze(2)

    return _by_blocks(block, indices.shape[2] * max(q.shape[2:]), (q, weights, indices), widen(k))


def sparse_attention(
    q: Tensor, latents: Tensor, indices: Tensor, value_width: int, scale: float | None = None
) -> Tensor:
    """Attention of all heads over the same chosen latents, whose first columns are the values.

    q [B, S, H, C+R], latents [B, T, C+R], indices int32 [B, S, K] -> [B, S, H, C], where C is
    `value_width`. A query with no key gives zeros. `scale` is 1/√(C+R) by default.
    """
    check_sparse_attention(q, latents, indices, value_width, scale)

    def block(q: Tensor, indices: Tensor, latents: Tensor) -> Tensor:
        chosen = _rows_at(latents, indices)
        return (_shares(q, chosen, indices, scale) @ chosen[..., :value_width]).to(q.dtype)

    return _by_blocks(block, indices.shape[2] * max(q.shape[2:]), (q, indices), widen(latents))


@torch.no_grad()
def attention_mass(
    q: Tensor, latents: Tensor, indices: Tensor, scale: float | None = None
) -> Tensor:
    """The probabilities of `sparse_attention`, summed over the heads: float32 [B, S, K]."""
    check_sparse_attention(q, latents, indices, 1, scale)

    def block(q: Tensor, indices: Tensor, latents: Tensor) -> Tensor:
        return _shares(q, _rows_at(latents, indices), indices, scale).sum(2)

    return _by_blocks(block, indices.shape[2] * max(q.shape[2:]), (q, indices), widen(latents))


def _rows_at(table: Tensor, indices: Tensor) -> Tensor:
    """[B, T, width] -> [B, S, K, width], with zeros for unused slots."""
    rows = torch.arange(table.shape[0], device=table.device)[:, None, None]
    # Unlike indexing, this adds its gradient in a fixed order on any number of threads.
    found = F.embedding(rows * table.shape[1] + indices.clamp(min=0), table.flatten(0, 1))
    return found.where(indices[..., None] >= 0, 0)


def _shares(q: Tensor, chosen: Tensor, indices: Tensor, scale: float | None) -> Tensor:
    """[B, S, H, K]."""
    logits = (q.shape[3] ** -0.5 if scale is None else scale) * (widen(q) @ chosen.mT)
    used = (indices >= 0)[:, :, None]
    return logits.masked_fill(~used & used.any(-1, keepdim=True), -torch.inf).softmax(-1) * used


def _by_blocks(
    block: Callable[..., Tensor], each: int, of_queries: tuple[Tensor, ...], keys: Tensor
) -> Tensor:
    """Joins `block(*parts, keys)` over blocks of queries, each of which takes `each` elements."""
    rows, queries = of_queries[0].shape[:2]
    if not isinstance(rows * queries, int):  # Exported for any size, it can't count its blocks.
        return block(*of_queries, keys)
    room = min(max(LEAST, queries * keys.shape[1] // 8), MOST // max(rows, 1))
    size = max(room // max(each, 1), 1)
    if keys.is_meta and queries > size and not (torch.compiler.is_compiling() or recording()):
        return Alike.apply(block, size, keys, *of_queries)
    parts = zip(*(x.split(size, 1) for x in of_queries), strict=True)
    if torch.is_grad_enabled() and not recording():
        block = partial(checkpoint, block, use_reentrant=False, preserve_rng_state=False)
    with nullcontext() if keys.is_meta else torch.autocast(keys.device.type, enabled=False):
        return torch.cat([block(*part, keys) for part in parts], 1)
