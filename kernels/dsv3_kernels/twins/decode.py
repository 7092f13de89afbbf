"""Attention of a few new tokens over the latent cache."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from dsv3_kernels.contracts import check_attend_latent


def attend_latent(q: Tensor, cache: Tensor, positions: Tensor, latent: int, scale: float) -> Tensor:
    """softmax(scale · q cacheᵀ) cache[..., :latent], up to each query's position: [B, S, H, C].

    q is [B, S, H, C+R], cache [B, L, C+R] and positions [B, S]. All heads read the same keys, so
    they are the rows of one product. What lies past a position must be finite.
    """
    check_attend_latent(q, cache, positions, latent)
    seen = torch.arange(cache.shape[1], device=q.device) <= positions[..., None]  # [B, S, L]
    keys = cache[:, None].expand(-1, q.shape[1], -1, -1)
    # Whole rows serve as the values: with unequal widths there is no fused kernel on a CPU.
    with without_cudnn(q):
        out = F.scaled_dot_product_attention(q, keys, keys, seen[:, :, None], scale=scale)
    return out[..., :latent]


def without_cudnn(x: Tensor) -> AbstractContextManager:
    """Keep SDPA from cuDNN, which builds a plan for each new length: in decoding, on every step.

    Back ends that the caller has turned off stay off. If that is all the others, cuDNN stays on.
    """
    if not (x.is_cuda or x.is_meta):
        return nullcontext()
    flash, efficient, math = _others_enabled()
    others = [SDPBackend.FLASH_ATTENTION] if flash else []
    others += [SDPBackend.EFFICIENT_ATTENTION] if efficient else []
    others += [SDPBackend.MATH] if math else []
    return sdpa_kernel(others) if others else nullcontext()


@torch.compiler.assume_constant_result
def _others_enabled() -> tuple[bool, bool, bool]:
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()
