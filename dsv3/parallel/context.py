"""Context parallelism, balanced for the causal mask.

A sequence is cut into 2·cp pieces, and rank r takes the r-th from each end, so that all ranks
attend to equally many keys. Only the latent and the rotary key travel.
"""

from functools import partial

import torch
from torch import Tensor

from dsv3.backends.cheap import cheap
from dsv3.inputs.mask import CAUSAL, Mask
from dsv3.model.attention import Attention
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.collectives import AllGather, Exchange, Identity, ReduceScatter, exchange
from dsv3.parallel.mesh import Axis


def shard_context(model: DeepseekV3, axis: Axis) -> None:
    for module in model.modules():
        if isinstance(module, Attention):
            module.core = partial(_attend, axis)
            vars(module)["send_keys"] = partial(_send_keys, axis)


def _send_keys(axis: Axis, latent: Tensor, k_rope: Tensor) -> None:
    if not torch.compiler.is_compiling():  # The compiler places the waits itself.
        own = torch.cat([latent, k_rope], -1)
        vars(latent)["gathering"] = Exchange(own, AllGather(axis), ReduceScatter(axis))


def all_latents(axis: Axis, latent: Tensor, k_rope: Tensor) -> Tensor:
    """The two side by side, for all positions."""
    if not torch.compiler.is_compiling() and (sent := vars(latent).pop("gathering", None)):
        return _in_order(sent.wait(), axis)
    return all_positions(torch.cat([latent, k_rope], -1), ReduceScatter(axis))


def own_positions(x: Tensor, axis: Axis) -> Tensor:
    """[B, S, ...] -> this rank's [B, S/cp, ...]."""
    if axis.size == 1:
        return x
    parts = x.tensor_split(2 * axis.size, 1)
    return torch.cat([parts[axis.index], parts[-1 - axis.index]], 1)


def all_positions(x: Tensor, backward: Identity) -> Tensor:
    """The inverse of `own_positions`, on every rank."""
    axis = backward.axis
    if axis.size == 1:
        return x
    return _in_order(exchange(x, AllGather(axis), backward), axis)


def _in_order(by_rank: Tensor, axis: Axis) -> Tensor:
    parts = by_rank.tensor_split(2 * axis.size, 1)
    return torch.cat([*parts[0::2], *parts[:0:-2]], 1)


def _attend(
    axis: Axis, attention: Attention, q: Tensor, latent: Tensor, k_rope: Tensor, mask: Mask = CAUSAL
) -> Tensor:
    piece = q.shape[1] // 2
    ends = (axis.index + 1) * piece, (2 * axis.size - axis.index) * piece
    compressed = all_latents(axis, latent, k_rope)[:, : ends[1]]
    latent, k_rope = compressed.split([latent.shape[-1], k_rope.shape[-1]], -1)
    k, k_rope, v = mask.keys_values(attention, q, latent, k_rope)
    heads = [
        mask.attend(attention, queries, (k[:, :end], k_rope[:, :end], v[:, :end]), start)
        for queries, start, end in zip(q.chunk(2, 1), (0, piece), ends, strict=True)
    ]
    return cheap(lambda *halves: torch.cat(halves, 1), *heads)
