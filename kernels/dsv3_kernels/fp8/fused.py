"""RMSNorm and SwiGLU that quantise their results while those are still in registers.

Scales here are powers of two, so that quantising a result again, by columns, loses nothing more.
"""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels import norm
from dsv3_kernels.activation import activate, activate_grad, swiglu_grad_op
from dsv3_kernels.fp8 import formats
from dsv3_kernels.fp8.formats import GatedGrads, TwoPairs, tiles
from dsv3_kernels.fp8.quantize import row_blocks
from dsv3_kernels.fp8.tiling import (
    TILE,
    fp8_target,
    read_scaled,
    rows_of_tile,
    write_columns,
    write_rows,
)
from dsv3_kernels.gemm.schedule import table_slots
from dsv3_kernels.indexing import read, rectangle, span
from dsv3_kernels.target import cdiv, custom_op, strided


@triton.jit(do_not_specialize=["T"])
def fp8_rms_norm_kernel(
    x, weight, out, rstd, values, scales, T, D, eps, BT: tl.constexpr, BD: tl.constexpr
):
    y = norm.normalize(x, weight, out, rstd, T, D, eps, BT, BD)
    y = y.to(out.dtype.element_ty).to(tl.float32)
    place = tl.arange(0, BT * BD // TILE)[:, None]
    rows, block = tl.program_id(0).to(tl.int64) * BT + place // (BD // TILE), place % (BD // TILE)
    live = (rows < T) & (block * TILE < D)
    write_rows(tl.reshape(y, (BT * BD // TILE, TILE)), values, scales, rows, block, live, D, True)


@triton.jit(do_not_specialize=["M"])
def fp8_swiglu_kernel(
    gate, up, factors, out, values, scales, kept, kept_scales, M, K, BT: tl.constexpr
):
    rows, columns = rectangle(K, BT, TILE)
    block, mask = tl.program_id(0) % tl.cdiv(K, TILE), (rows < M) & (columns < K)
    g, u = read(gate, rows, columns, mask), read(up, rows, columns, mask)
    hidden = activate(g, u)
    if factors is not None:
        hidden *= tl.load(factors + rows, rows < M, 0.0).to(tl.float32)
    if out is not None:
        tl.store(out + rows * K + columns, hidden, mask)
        hidden = hidden.to(out.dtype.element_ty).to(tl.float32)
    write_rows(hidden, values, scales, rows, block, rows < M, K, True)
    if kept is not None:
        write_rows(g, kept, kept_scales, rows, block, rows < M, K, True)
        write_rows(u, kept, kept_scales, rows + M, block, rows < M, K, True)


@triton.jit(do_not_specialize=["E", "M"])
def fp8_swiglu_grad_kernel(
    grad, kept, kept_scales, factors, offsets, row_values, row_scales, values, scales, dots,
    E, M, K, SLOTS: tl.constexpr,
):  # fmt: skip
    # A tile's three results don't fit one program's registers. Its programs meet in L2.
    which, tile, across = tl.program_id(0) % 3, tl.program_id(0) // 3, tl.cdiv(K, TILE)
    place, block, places = tile // across, tile % across, tl.num_programs(0) // 3 // across
    first, count = rows_of_tile(place, offsets, E, M, SLOTS)
    live = tl.arange(0, TILE)[:, None] < count
    rows, columns = (first + tl.arange(0, TILE))[:, None].to(tl.int64), span(block, TILE)[None, :]
    g = read_scaled(kept, kept_scales, rows, block, live, K)
    u = read_scaled(kept, kept_scales, rows + M, block, live, K)
    d = read(grad, rows, columns, live & (columns < K))
    factor = tl.load(factors + rows, live, 0.0).to(tl.float32)
    if which == 2:
        result = activate(g, u)
        tl.store(dots + rows * across + block, tl.sum(d * result, 1, keep_dims=True), live)
        result *= factor
    else:
        dg, du = activate_grad(d * factor, g, u)
        result = tl.where(which == 0, dg, du)
        write_rows(result, row_values, row_scales, rows + which * M, block, live, K, True)
    before = which.to(tl.int64) * places * K
    write_columns(
        result, values + before * TILE, scales + before, place, places, block * TILE, K, True
    )


@custom_op("fp8_rms_norm")
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> TwoPairs:
    """As `norm.rms_norm_op`, and then the result's rows."""
    out = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, weight.dtype))
    results = out, x.new_empty(x.shape[0], dtype=torch.float32), *formats.empty_rows(x, *x.shape)
    if target := fp8_target(x):
        blocks = norm.blocks_for(target, max(x.shape[1], formats.TILE))
        arguments = strided(x), weight, *results, *x.shape, eps
        target.launch(fp8_rms_norm_kernel, cdiv(x.shape[0], blocks["BT"]), *arguments, **blocks)
    return results


@custom_op("fp8_swiglu")
def swiglu(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As `activation.swiglu_op`, and then the result's rows."""
    results = gate.new_empty(gate.shape), *formats.empty_rows(gate, *gate.shape)
    _activate(gate, up, None, *results, None, None)
    return results


@custom_op("fp8_gated")
def gated(g: Tensor, u: Tensor, factors: Tensor, keep: bool) -> TwoPairs:
    """The rows of factors · silu(g) · u; then, to keep, those of g and u, stacked."""
    results = formats.empty_gated(g, keep)
    kept = results[2:] if keep else (None, None)
    _activate(g, u, factors.contiguous(), None, *results[:2], *kept)
    return results


def _activate(gate: Tensor, up: Tensor, *tensors: Tensor | None) -> None:
    """`tensors` are the kernel's, from `factors` to `kept_scales`."""
    if target := fp8_target(gate):
        programs, down = row_blocks(target, *gate.shape)
        arguments = strided(gate), strided(up), *tensors, *gate.shape, down
        target.launch(fp8_swiglu_kernel, programs, *arguments, num_warps=8)


@custom_op("fp8_gated_grad")
def gated_grad(
    grad: Tensor, kept: Tensor, kept_scales: Tensor, factors: Tensor, offsets: Tensor
) -> GatedGrads:
    """The rows of dg and du; the columns of dg, du and the hidden; the factors' gradient in parts.

    Rows past the last offset are left unwritten.
    """
    results = formats.empty_gated_grads(grad, offsets)
    if target := fp8_target(grad):
        target.launch(
            fp8_swiglu_grad_kernel, 3 * results[3].shape[2] * tiles(grad.shape[1]),
            strided(grad), kept.contiguous(), kept_scales.contiguous(), factors.contiguous(),
            offsets, *results, len(offsets), *grad.shape, table_slots(len(offsets)), num_warps=16,
        )  # fmt: skip
    return results


def _save_swiglu(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _swiglu_backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple:
    return (None, None) if grad is None else swiglu_grad_op(grad, *ctx.saved_tensors)


swiglu.register_autograd(_swiglu_backward, setup_context=_save_swiglu)
rms_norm.register_autograd(norm.backward, setup_context=norm.save)
