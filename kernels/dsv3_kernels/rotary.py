"""The rotary embedding in one pass, with no split or concatenation. Backward turns it back."""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.indexing import span
from dsv3_kernels.target import cdiv, check_floats, custom_op, power_of_two, strided, target_of


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate the last R values of each head of x [B, S, H, W]; cos and sin are [B or 1, S, R/2]."""
    check_floats(x, cos, sin)
    fits = x.ndim == 4 and cos.ndim == 3 and cos.shape == sin.shape and cos.shape[1] == x.shape[1]
    if not (fits and cos.shape[0] in (1, x.shape[0]) and 2 * cos.shape[2] <= x.shape[3]):
        got = f"{list(x.shape)}, {list(cos.shape)} and {list(sin.shape)}"
        raise ValueError(f"need x [B, S, H, W] and cos and sin [B or 1, S, R/2], R ≤ W, not {got}")
    if cos.requires_grad or sin.requires_grad:
        raise ValueError("rotate gives cos and sin no gradient; detach them")
    return rotate_op(x, cos.contiguous(), sin.contiguous(), interleaved, False)


@triton.jit(do_not_specialize=["N", "S", "H", "positions"])
def rotate_kernel(
    x, cos, sin, out, N, S, H, positions,
    PLAIN: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr, BACK: tl.constexpr,
    BT: tl.constexpr, BP: tl.constexpr, BH: tl.constexpr,
):  # fmt: skip
    pointer, batch_stride, token_stride, head_stride, stride = x
    heads = span(tl.program_id(0), BT)[:, None]
    live = heads < N
    # Divide in 32 bits, which is several times faster; multiply in 64.
    token = heads.to(tl.int32) // H
    source = pointer + (token // S).to(tl.int64) * batch_stride
    source += (token % S).to(tl.int64) * token_stride + (heads - token * H) * head_stride
    result = out + heads * (PLAIN + 2 * HALF)
    if PLAIN > 0:
        at = span(0, BP)[None, :]
        tl.store(
            result + at, tl.load(source + at * stride, live & (at < PLAIN)), live & (at < PLAIN)
        )

    pair = span(0, BH)[None, :]
    mask = live & (pair < HALF)
    angle = (token % positions).to(tl.int64) * HALF + pair
    c, s = tl.load(cos + angle, mask).to(tl.float32), tl.load(sin + angle, mask).to(tl.float32)
    if BACK:
        s = -s
    if INTERLEAVED:
        at = PLAIN + span(0, 2 * BH)[None, :]
        mask = live & (at < PLAIN + 2 * HALF)
        both = tl.load(source + at * stride, mask).to(tl.float32)
        a, b = tl.split(tl.reshape(both, (BT, BH, 2)))
        tl.store(result + at, tl.interleave(a * c - b * s, b * c + a * s), mask)
    else:
        at = PLAIN + pair
        a = tl.load(source + at * stride, mask).to(tl.float32)
        b = tl.load(source + (at + HALF) * stride, mask).to(tl.float32)
        tl.store(result + at, a * c - b * s, mask)
        tl.store(result + at + HALF, b * c + a * s, mask)


@custom_op("rotate")
def rotate_op(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, back: bool) -> Tensor:
    out = x.new_empty(x.shape)
    if target := target_of(x):
        batch, length, heads, width = x.shape
        half, count = cos.shape[2], batch * length * heads
        block = max(target.block // power_of_two(width), 1)
        target.launch(
            rotate_kernel, cdiv(count, block), strided(x), cos, sin, out,
            count, length, heads, cos.shape[0] * length, width - 2 * half, half, interleaved, back,
            block, power_of_two(width - 2 * half), power_of_two(half),
        )  # fmt: skip
    return out


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _, cos, sin, ctx.interleaved, ctx.back = inputs
    ctx.save_for_backward(cos, sin)


def _backward(ctx: Any, grad: Tensor) -> tuple:
    d_x = rotate_op(grad, *ctx.saved_tensors, ctx.interleaved, not ctx.back)
    return d_x, None, None, None, None


rotate_op.register_autograd(_backward, setup_context=_save)
