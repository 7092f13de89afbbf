"""The angles of the rotary embedding, and YaRN's stretching of them (arXiv:2309.00071)."""

import math
from collections import namedtuple
from typing import NamedTuple, cast

import torch
from torch import Tensor

from dsv3.config import Config, Yarn


class Rotary(NamedTuple):
    cos: Tensor  # float32 [B or 1, S, R/2]
    sin: Tensor


ScaledRotary = namedtuple("ScaledRotary", "cos sin scale")  # And the queries' factor [B or 1, S].


def rotary_at(positions: Tensor, config: Config) -> Rotary:  # [B or 1, S]
    """Computed on each call rather than stored, so that `model.to(bfloat16)` can't round it."""
    width, yarn = config.qk_rope_head_dim, config.rope_scaling
    pairs = torch.arange(width // 2, dtype=torch.float32, device=positions.device)
    frequency = 1 / config.rope_theta ** (2 * pairs / width)
    length = 1.0
    if yarn:  # At any sequence length: the weights were trained with it.
        fast, slow = _ramp(yarn, width, config.rope_theta)
        stretched = ((pairs - fast) / (slow - fast or 1e-3)).clamp(0, 1)
        frequency = frequency.lerp(frequency / yarn.factor, stretched)
        length = _rotary_length(yarn)
    angle = positions[..., None].float() * frequency
    rotary = Rotary(length * angle.cos(), length * angle.sin())
    if not (yarn and (beta := config.llama_4_scaling_beta)):
        return rotary
    steps = positions.clamp(min=0) // yarn.original_max_position_embeddings  # Padding may be at -1.
    return cast(Rotary, ScaledRotary(*rotary, 1 + beta * steps.float().log1p()))


def softmax_scale(config: Config) -> float:
    """1/√(N+R) as in (10), times the square of YaRN's correction."""
    scale, yarn = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5, config.rope_scaling
    return scale * _correction(yarn, yarn.mscale_all_dim or 0) ** 2 if yarn else scale


def _ramp(yarn: Yarn, width: int, theta: float) -> tuple[float, float]:
    """The pairs that turn `beta_fast` and `beta_slow` times within the original context.

    Faster pairs keep their frequency, slower ones are stretched, and those between are blended.
    """
    turns = yarn.original_max_position_embeddings / (2 * math.pi)
    fast, slow = (width / 2 * math.log(turns / n, theta) for n in (yarn.beta_fast, yarn.beta_slow))
    if yarn.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    return max(fast, 0), min(slow, width - 1)


def _rotary_length(yarn: Yarn) -> float:
    if yarn.attention_factor is not None:
        return yarn.attention_factor
    if yarn.mscale and yarn.mscale_all_dim:
        return _correction(yarn, yarn.mscale) / _correction(yarn, yarn.mscale_all_dim)
    return _correction(yarn, 1)


def _correction(yarn: Yarn, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(yarn.factor, 1))
