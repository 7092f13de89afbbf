"""Picking a token from logits.

The largest of logits / T + Gumbel noise is a draw from softmax(logits / T). Here the noise is a
hash of the sequence's key, the position and the word. So there is no generator whose state could
differ between batches, ranks or replays of a CUDA graph; and a draft, picked under the noise that
will judge it, is either the very token that the model picks or is dropped.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import torch
from torch import Tensor

from dsv3.errors import UsageError
from dsv3.files import brief


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps all.
    top_p: float = 1.0

    def __post_init__(self) -> None:
        heat, k, p = self.temperature, self.top_k, self.top_p
        if not (isinstance(heat, Real) and 0 <= float(heat) < math.inf):
            raise UsageError(f"temperature must be a number from 0 (greedy) up, not {brief(heat)}.")
        if not (isinstance(k, Integral) and int(k) >= 0):
            raise UsageError(f"top_k must be a whole number, or 0 for all, not {brief(k)}.")
        if not (isinstance(p, Real) and 0 < float(p) <= 1):
            raise UsageError(f"top_p must be above 0 and at most 1, not {brief(p)}.")

    def pick(self, logits: Tensor, keys: Tensor, positions: Tensor) -> Tensor:
        """The token after each of `positions` [B, S], from logits [B, S, V]; -1 if they are NaN."""
        if self.temperature:
            logits = self.shape(logits) + gumbel(keys, positions, logits.shape[-1])
        best, tokens = logits.max(-1)
        return tokens.masked_fill_(best.isnan(), -1)

    def shape(self, logits: Tensor) -> Tensor:
        """Temperature, then top-k, then top-p, in the order that transformers applies them."""
        logits = (logits.double() - logits.amax(-1, keepdim=True)) / self.temperature
        if not self.top_k and self.top_p == 1:
            return logits
        best, words = logits.sort(dim=-1, descending=True, stable=True)
        best, words = best[..., : self.top_k or None], words[..., : self.top_k or None]
        if self.top_p < 1:
            shares = best.softmax(-1)
            best = best.masked_fill(shares.cumsum(-1) - shares >= self.top_p, -math.inf)
        return torch.full_like(logits, -math.inf).scatter_(-1, words, best)


def keys_for(prompts: Sequence[Sequence[int]], seed: int) -> list[int]:
    """A key for each prompt, which other prompts don't affect. Its copies get different ones."""
    keys, copies = [], Counter[tuple[int, ...]]()
    for prompt in map(tuple, prompts):
        digest = hashlib.sha256(repr((seed, copies[prompt], prompt)).encode()).digest()
        keys.append(int.from_bytes(digest[:8], signed=True))
        copies[prompt] += 1
    return keys


def gumbel(keys: Tensor, positions: Tensor, words: int) -> Tensor:
    """float64 [B, S, V], from the numbers of the SplitMix64 stream that starts at each key."""
    count = positions[..., None] * words + torch.arange(words, device=keys.device)
    z = keys[:, None, None] + count * (0x9E3779B97F4A7C15 - 2**64)
    z = (z ^ _top(z, 34)) * (0xBF58476D1CE4E5B9 - 2**64)
    z = (z ^ _top(z, 37)) * (0x94D049BB133111EB - 2**64)
    uniform = (_top(z ^ _top(z, 33), 52).double() + 0.5) / 2**52
    return -(-uniform.log()).log()


def _top(z: Tensor, bits: int) -> Tensor:
    return (z >> (64 - bits)) & (2**bits - 1)  # torch's shift copies the sign.
