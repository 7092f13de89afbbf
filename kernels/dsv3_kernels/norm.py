"""RMSNorm in one pass each way, keeping only its input and 1 / rms."""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.indexing import read, span
from dsv3_kernels.target import (
    Target,
    cdiv,
    check_floats,
    custom_op,
    power_of_two,
    strided,
    target_of,
)

MAX_PARTS = 264  # Of the weight's gradient: two for each processor of an H100.


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """weight * x / rms(x) over the last dimension, rounded where transformers rounds."""
    check_floats(x, weight)
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"weight must be [{x.shape[-1]}] as x is, not {list(weight.shape)}")
    return rms_norm_op(x.reshape(-1, x.shape[-1]), weight.contiguous(), eps)[0].view(x.shape)


@triton.jit(do_not_specialize=["T"])
def rms_norm_kernel(x, weight, out, rstd, T, D, eps, BT: tl.constexpr, BD: tl.constexpr):
    normalize(x, weight, out, rstd, T, D, eps, BT, BD)


@triton.jit
def normalize(x, weight, out, rstd, T, D, eps, BT: tl.constexpr, BD: tl.constexpr):
    rows, columns = span(tl.program_id(0), BT)[:, None], span(0, BD)[None, :]
    mask = (rows < T) & (columns < D)
    values = read(x, rows, columns, mask)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / D + eps)
    normal = (values * scale).to(x[0].dtype.element_ty).to(tl.float32)
    gain = tl.load(weight + columns, columns < D, 0.0).to(tl.float32)
    tl.store(out + rows * D + columns, gain * normal, mask)
    tl.store(rstd + rows, scale, rows < T)
    return gain * normal


@triton.jit(do_not_specialize=["T"])
def rms_norm_grad_kernel(
    grad, x, weight, rstd, d_x, d_weight, T, D, BT: tl.constexpr, BD: tl.constexpr
):
    columns = span(0, BD)[None, :]
    gain = tl.load(weight + columns, columns < D, 0.0).to(tl.float32)
    d_gain = tl.zeros((BT, BD), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(T, BT), tl.num_programs(0)):
        rows = span(block, BT)[:, None]
        mask = (rows < T) & (columns < D)
        scale = tl.load(rstd + rows, rows < T, 0.0)
        normal, d = read(x, rows, columns, mask) * scale, read(grad, rows, columns, mask)
        d_gain += d * normal.to(x[0].dtype.element_ty).to(tl.float32)
        d *= gain
        d -= normal * (tl.sum(d * normal, 1, keep_dims=True) / D)
        tl.store(d_x + rows * D + columns, d * scale, mask)
    part = d_weight + tl.program_id(0) * D + columns
    tl.store(part, tl.sum(d_gain, 0, keep_dims=True), columns < D)


def blocks_for(target: Target, width: int) -> dict[str, int]:
    across = power_of_two(width)
    down = max(target.block // 4 // across, 1)
    return {"BT": down, "BD": across, "num_warps": min(max(across // 512, 4), 16)}


@custom_op("rms_norm")
def rms_norm_op(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, weight.dtype))
    rstd = x.new_empty(x.shape[0], dtype=torch.float32)
    if target := target_of(x):
        blocks = blocks_for(target, x.shape[1])
        arguments = strided(x), weight, out, rstd, *x.shape, eps
        target.launch(rms_norm_kernel, cdiv(x.shape[0], blocks["BT"]), *arguments, **blocks)
    return out, rstd


@custom_op("rms_norm_grad")
def rms_norm_grad_op(
    grad: Tensor, x: Tensor, weight: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient of x, and that of the weight in one part for each program."""
    parts = torch.sym_min(cdiv(x.numel(), 2**14), MAX_PARTS)
    d_x, d_weight = x.new_empty(x.shape), rstd.new_empty(parts, x.shape[1])
    if target := target_of(x):
        arguments = strided(grad), strided(x), weight, rstd, d_x, d_weight, *x.shape
        target.launch(rms_norm_grad_kernel, parts, *arguments, **blocks_for(target, x.shape[1]))
    return d_x, d_weight


def save(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple:
    if grad is None:
        return None, None, None
    x, weight, rstd = ctx.saved_tensors
    d_x, parts = rms_norm_grad_op(grad, x, weight, rstd)
    return d_x, parts.sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None, None


rms_norm_op.register_autograd(backward, setup_context=save)
