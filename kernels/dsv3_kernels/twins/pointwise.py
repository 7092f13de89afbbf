"""The operations that memory bounds: RMSNorm, SwiGLU and the rotary embedding."""

import torch
import torch.nn.functional as F
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """x in float32 at least. Float64 stays as it is, to serve as an oracle."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """weight * x / rms(x) over the last dimension, rounded where transformers rounds."""
    wide = widen(x)
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, rounded once."""
    return (F.silu(widen(gate)) * up).to(gate.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate the last R values of each head of x [B, S, H, W]; cos and sin are [B or 1, S, R/2]."""
    half = cos.shape[-1]
    plain, rotary = x.split([x.shape[-1] - 2 * half, 2 * half], -1)
    axis = -1 if interleaved else -2
    a, b = widen(rotary).unflatten(-1, (half, 2) if interleaved else (2, half)).unbind(axis)
    cos, sin = cos[:, :, None], sin[:, :, None]
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    return torch.cat([plain, turned.to(x.dtype)], -1)
