"""Latent attention through SDPA's back ends and FlexAttention, with the copies that they need.

Their masks are made beforehand, since a model would make them once for all its layers.
"""

import re
import warnings
from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from dsv3.torch_private import lower_right_mask
from dsv3_tools.benchmarks.cases import Declined

_NO_KERNEL = re.compile("No available kernel|No viable backend")
_ABOUT_OTHERS = re.compile("not used because|runtime disabled")


def peers(
    q: Tensor, keys: int, scale: float, first_keys: Tensor | None
) -> dict[str, Callable[..., Tensor]]:
    """Functions of q, k, k_rope and v, for queries like `q` that are the last of `keys` tokens."""
    batch, queries = q.shape[:2]
    documents = first_keys is not None
    firsts = q.new_zeros(batch, queries, dtype=torch.int32) if first_keys is None else first_keys
    dense = _additive_mask(firsts, keys, q.dtype) if documents or queries < keys else None
    # cuDNN's causal mask starts at the first key; the other two can end theirs at the last.
    mask = lower_right_mask(queries, keys) if queries < keys and not documents else dense
    blocks = cache(partial(block_mask, firsts, keys))
    return {
        "SDPA cuDNN": partial(_sdpa, SDPBackend.CUDNN_ATTENTION, dense, scale),
        "SDPA flash": partial(_sdpa, SDPBackend.FLASH_ATTENTION, mask, scale),
        "SDPA memory-efficient": partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION, mask, scale),
        "FlexAttention": partial(_flex, blocks, scale),
    }


def _additive_mask(first_keys: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """[B, 1, S, T]. SDPA would convert a boolean mask to this on every call."""
    places = torch.arange(keys, device=first_keys.device)
    hidden = (places < first_keys[..., None]) | (places > places[-first_keys.shape[1] :, None])
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)[:, None]


def block_mask(first_keys: Tensor, keys: int) -> BlockMask:
    """One rule for all the cases, so that those of one shape share a compiled kernel."""
    batch, queries = first_keys.shape
    prefix = keys - queries

    def seen(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query + prefix) & (key >= first_keys[row, query])

    return create_block_mask(seen, batch, None, queries, keys, first_keys.device)


def by_head(q: Tensor, k: Tensor, k_rope: Tensor, v: Tensor) -> list[Tensor]:
    """Queries, keys and values as [B, H, tokens, width], with the rotary key in every head."""
    whole = torch.cat([k, k_rope[:, :, None].expand(-1, -1, k.shape[2], -1)], -1)
    return [t.transpose(1, 2) for t in (q, whole, v)]


def _sdpa(backend: SDPBackend, mask: Tensor | None, scale: float, *inputs: Tensor) -> Tensor:
    q, k, v = by_head(*inputs)
    value, widest = v.shape[-1], max(q.shape[-1], v.shape[-1])
    if backend == SDPBackend.FLASH_ATTENTION:  # It takes only equal widths.
        q, k, v = (
            F.pad(t, (0, widest - t.shape[-1])) if t.shape[-1] < widest else t for t in (q, k, v)
        )
    with sdpa_kernel(backend), warnings.catch_warnings(record=True) as caught:
        try:
            out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
        except RuntimeError as error:
            if not _NO_KERNEL.search(str(error)):
                raise
            out = None
    if out is None:  # torch gives its reasons as warnings.
        said = (str(warning.message).partition(" (Triggered")[0] for warning in caught)
        reasons = " ".join(dict.fromkeys(s for s in said if not _ABOUT_OTHERS.search(s)))
        raise Declined(reasons or "torch has no such kernel on this device.")
    return (out[..., :value] if out.shape[-1] > value else out).transpose(1, 2)


def _flex(blocks: Callable[[], BlockMask], scale: float, *inputs: Tensor) -> Tensor:
    if inputs[0].is_cpu:
        raise Declined("it has no backward on a CPU.")
    return _compiled_flex()(*by_head(*inputs), block_mask=blocks(), scale=scale).transpose(1, 2)


@cache
def _compiled_flex() -> Callable[..., Tensor]:
    """Uncompiled, it would store every score."""
    return torch.compile(flex_attention, fullgraph=True, dynamic=False)
