"""Masked attention in float64, with the error that a right kernel may make in each element.

Such a kernel sums in float32, and may round to the operands' type whatever it multiplies next: the
scaled queries, the scores, the probabilities P, the output, and the gradients of P and of the
scores. Those errors are taken as independent, so their variances add.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dsv3_kernels.conformance.tolerance import Expected, precision_of, rounded, underflow_of


class Estimate(NamedTuple):
    value: Tensor
    variance: Tensor

    def expected(self, dtype: torch.dtype, length: int) -> Expected:
        precision = precision_of(dtype, length)
        unit = (self.variance + (precision * self.value) ** 2).sqrt()
        return rounded(self.value, unit, dtype, precision)


def probabilities(scores: Tensor, seen: Tensor) -> Tensor:
    """Zeros for a query that sees no key."""
    return scores.where(seen, -1e300).softmax(-1) * seen


def without_rescaling(scores: Tensor, seen: Tensor) -> Iterator[Tensor]:
    """The probabilities of online softmaxes that forget to rescale their output, or both sums."""
    scores, keys = scores.where(seen, -1e300), scores.shape[-1]
    for block in (n for n in (16, 32, 64, 128, 256) if n < keys):
        ends = (torch.arange(keys, device=scores.device) // block * block + block).clamp(max=keys)
        tops = scores.cummax(-1).values[..., ends - 1]
        shares = (scores - tops).exp() * seen
        yield shares / (scores - tops[..., -1:]).exp().sum(-1, keepdim=True)
        yield shares / shares.sum(-1, keepdim=True)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Tensor,
    scale: float,
    upstream: Tensor | None,
    dtype: torch.dtype,
) -> list[Estimate]:
    """The output, then with `upstream` the gradients of q, k and v. All are [B, H, rows, width]."""
    scores, tiny = scale * q @ k.mT, underflow_of(dtype) ** 2 * seen
    p, u = probabilities(scores, seen), precision_of(dtype, max(*seen.shape[-2:], v.shape[-1]))
    shift = precision_of(dtype, q.shape[-1]) * (scores**2 + scale**2 * q**2 @ k.mT**2).sqrt()
    shift = ((2 * shift).clamp(max=20).expm1() / 2) ** 2  # A large one is not linear in P.
    common = (p**2 * shift).sum(-1, keepdim=True)  # Through the denominator.
    of_p = p**2 * (u**2 + shift + common) + tiny
    out = p @ v
    of_out = of_p @ v**2 + out**2 * (u**2 + common)
    if upstream is None:
        return [Estimate(out, of_out)]

    g = upstream
    d_p, delta = g @ v.mT, (g * out).sum(-1, keepdim=True)
    of_d_p = u**2 * (d_p**2 + g**2 @ v.mT**2)
    of_delta = (g**2 * of_out).sum(-1, keepdim=True) + (u * delta) ** 2
    of_delta = of_delta + (p**2 * of_d_p + of_p * d_p**2).sum(-1, keepdim=True)
    d_s = p * (d_p - delta)
    of_d_s = of_p * (d_p - delta) ** 2 + (u * d_s) ** 2 + p**2 * (of_d_p + of_delta)
    of_d_s = scale**2 * of_d_s + tiny
    return [
        Estimate(out, of_out),
        Estimate(scale * d_s @ k, of_d_s @ k**2 + of_delta * (scale * p @ k) ** 2),
        Estimate(scale * d_s.mT @ q, of_d_s.mT @ q**2),
        Estimate(p.mT @ g, of_p.mT @ g**2),
    ]
