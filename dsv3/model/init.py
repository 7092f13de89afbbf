"""Fresh weights as a function of the seed, the tensor's name and the element's index.

A generator has to be run from its start. A hash doesn't, so a rank can make just its own shard.
"""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor


@torch.no_grad()
def init_weights(
    name: str,
    part: Tensor,
    seed: int,
    std: float,
    shape: Sequence[int] | None = None,
    offset: Sequence[int] | None = None,
    init: str | None = "normal",
) -> None:
    """Fill `part`: the whole tensor, or the box at `offset` in a tensor of `shape`."""
    if part.is_meta or not part.numel() or not init:
        return
    if init != "normal":
        part.fill_({"zeros": 0, "ones": 1}[init])
        return
    index = torch.zeros((), dtype=torch.int64, device=part.device)
    shape, offset = shape or part.shape, offset or [0] * part.ndim
    for size, start, whole in zip(part.shape[:-1], offset, shape[1:], strict=False):
        index = (index[..., None] + torch.arange(start, start + size, device=part.device)) * whole
    columns = torch.arange(part.shape[-1], device=part.device) + offset[-1]
    key = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7])
    step = max(1, (2**24 if part.is_cuda else 2**16) // len(columns))  # Bounds the scratch memory.
    rows = part.view(-1, len(columns))
    for block, starts in zip(rows.split(step), index.view(-1, 1).split(step), strict=True):
        block.copy_(std * _normal(starts + columns + key))


def _normal(z: Tensor) -> Tensor:
    """SplitMix64 of each counter, then the inverse of the normal distribution function."""
    z *= 0x9E3779B97F4A7C15 - 2**64
    for shift, odd in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z ^= (z >> shift) & (2 ** (64 - shift) - 1)
        z *= odd - 2**64
    return (((z >> 41).float() + 0.5) / 2**22).erfinv() * math.sqrt(2)
