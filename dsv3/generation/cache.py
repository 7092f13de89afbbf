"""The cache of latents and rotary keys, and the two attention cores that use it.

A token leaves C+R values in each layer, 576 in V3, where its keys and values would be 40,960.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.fp8.weights import HeldLinear
from dsv3.inputs.selection import by_head
from dsv3.lora.modules import LoraLinear
from dsv3.model.attention import Attention
from dsv3.model.layers import Linear
from dsv3.parallel.forward import is_customised
from dsv3.torch_private import local
from dsv3_kernels.twins.decode import without_cudnn


def cache_shape(
    config: Config, sequences: int, tokens: int, speculate: bool = False
) -> tuple[int, int, int, int]:
    """[layers, B, L, C+R]. Drafting adds a layer, and a place for the draft."""
    width = config.kv_lora_rank + config.qk_rope_head_dim
    return config.num_hidden_layers + speculate, sequences, tokens + speculate, width


def indexer_layers(config: Config, speculate: bool = False) -> list[int]:
    """The layers that also keep an indexer's key for each token."""
    return [
        layer for layer in range(config.num_hidden_layers + speculate) if config.has_indexer(layer)
    ]


def cache_elements(config: Config, sequences: int, tokens: int, speculate: bool = False) -> int:
    layers, rows, places, width = cache_shape(config, sequences, tokens, speculate)
    keys = len(indexer_layers(config, speculate)) * config.index_head_dim
    return rows * places * (layers * width + keys)


def require_cached_attention(layers: nn.ModuleDict) -> None:
    """Decoding replaces the core of our attention, so it can't serve a user's own."""
    for index, layer in layers.items():
        kinds = [type(module) for module in layer.modules() if isinstance(module, Attention)]
        cores = [(kind.attend, kind.keys_values) for kind in kinds]
        if cores != [(Attention.attend, Attention.keys_values)]:
            raise UsageError(
                f"Layer {index} has an attention of your own, which the KV cache can't serve. "
                "To generate, call the model on the whole sequence for each new token."
            )


def prefill_core(
    cache: Tensor, start: int, attention: Attention, q: Tensor, latent: Tensor, k_rope: Tensor
) -> Tensor:
    """Many queries, from position `start` on: worth making each head's keys and values again."""
    stop = start + q.shape[1]
    cache[:, start:stop] = torch.cat([latent, k_rope], -1)
    if start:
        latent, k_rope = cache[:, :stop].type_as(q).split([latent.shape[-1], k_rope.shape[-1]], -1)
    with without_cudnn(q):  # Each prompt has a new length.
        return attention.attend(q, *attention.keys_values(q, latent, k_rope))


def absorbed_core(
    cache: Tensor,  # [B, L, C+R]
    positions: Tensor,  # [B, S]
    reach: int | None,  # No query that matters is at this position or past it.
    attention: Attention,
    q: Tensor,
    latent: Tensor,
    k_rope: Tensor,
) -> Tensor:
    """A few queries, which attend to the latents c themselves, since

    q · (W^UK c) = (W^UKᵀ q) · c    and    Σ p (W^UV c) = W^UV (Σ p c).
    """
    entries = torch.cat([latent, k_rope], -1).type_as(cache)
    cache.scatter_(1, positions[..., None].expand_as(entries), entries)
    if attention.backend.overrides("attention", "linear"):
        return _through_the_backend(cache[:, :reach], positions, attention, q)
    own_keys = type(attention).up_project is not Attention.up_project
    if own_keys or is_customised(attention.kv_b_proj, Linear, HeldLinear, LoraLinear):
        return _through_the_module(cache[:, :reach], positions, attention, q)
    to_keys, to_values = up_projections(attention)
    q_plain, q_rope = q.split([to_keys.shape[1], k_rope.shape[-1]], -1)
    absorbed, linear = by_head(q_plain, to_keys), attention.kv_b_proj
    if isinstance(linear, LoraLinear):  # Its factors are absorbed one after the other.
        a = local(linear.lora_A).type_as(q) * linear.lora_scales["lora_A"]
        b_keys, b_values = _heads(local(linear.lora_B).type_as(q), attention)
        absorbed = absorbed + by_head(q_plain, b_keys) @ a
    q = torch.cat([absorbed, q_rope], -1).type_as(cache)
    mixed = attention.backend.attend_latent(
        q, cache[:, :reach], positions, latent.shape[-1], attention.scale
    )
    heads = by_head(mixed, to_values.mT)
    return heads + by_head(mixed @ a.T, b_values.mT) if isinstance(linear, LoraLinear) else heads


def _through_the_backend(
    cache: Tensor, positions: Tensor, attention: Attention, q: Tensor
) -> Tensor:
    """For a user's kernels, each step makes the keys again.

    `attention` takes its queries to be the last positions, so shorter rows are moved to the right.
    """
    config, length = attention.config, cache.shape[1]
    spare = (length - 1 - positions[:, -1:]).clamp(min=0)  # [B, 1]
    first_keys = spare.expand_as(positions).int().contiguous() if spare.any() else None
    places = (torch.arange(length, device=q.device) - spare).clamp(min=0)
    cache = cache.take_along_dim(places[..., None], 1).type_as(q)
    latent, k_rope = cache.split([config.kv_lora_rank, config.qk_rope_head_dim], -1)
    k, v = attention.up_project(latent, None)
    with without_cudnn(q):
        return attention.backend.attention(q, k, k_rope, v, attention.scale, first_keys)


def _through_the_module(
    cache: Tensor, positions: Tensor, attention: Attention, q: Tensor
) -> Tensor:
    """A user's `kv_b_proj` has no one matrix to absorb, so each step makes the keys again."""
    config = attention.config
    k, v = attention.up_project(
        *cache.type_as(q).split([config.kv_lora_rank, config.qk_rope_head_dim], -1)
    )
    seen = torch.arange(cache.shape[1], device=q.device) <= positions[:, None, :, None]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with without_cudnn(q):
        return F.scaled_dot_product_attention(q, k, v, seen, scale=attention.scale).transpose(1, 2)


def up_projections(attention: Attention) -> tuple[Tensor, Tensor]:
    """W^UK [H, N, C] and W^UV [H, value, C] of this rank's heads: views of `kv_b_proj`."""
    weight = local(attention.kv_b_proj.weight)
    if isinstance(attention.kv_b_proj, HeldLinear):  # For this step only, as DeepSeek's code does.
        weight = attention.kv_b_proj.widened(attention.kv_a_layernorm.weight.dtype)
    return _heads(weight, attention)


def _heads(rows: Tensor, attention: Attention) -> tuple[Tensor, Tensor]:
    """Each head's rows for its keys, and those for its values."""
    heads = rows.view(-1, attention.kv_width, rows.shape[-1])
    plain = attention.config.qk_nope_head_dim
    return heads[:, :plain], heads[:, plain:]
