"""SwiGLU in one pass each way, keeping only its inputs. The expert GEMMs share its equations."""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.indexing import read, rectangle
from dsv3_kernels.target import Target, cdiv, check_floats, custom_op, strided, target_of


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up, rounded once."""
    check_floats(gate, up)
    if gate.shape != up.shape:
        raise ValueError(f"gate is {list(gate.shape)} and up is {list(up.shape)}; they must match")
    width = gate.shape[-1]
    return swiglu_op(gate.reshape(-1, width), up.reshape(-1, width)).view(gate.shape)


@triton.jit
def _sigmoid(x):
    """Good to about 1e-6, in half of tl.sigmoid's instructions; tensor cores wait for these."""
    root = tl.rsqrt(1 + tl.exp2(x * -1.4426950408889634))
    return root * root


@triton.jit
def activate(gate, up):
    return gate * _sigmoid(gate) * up


@triton.jit
def activate_grad(grad, gate, up):
    """The gradients of gate and up. silu'(g) = σ(g) + silu(g) (1 - σ(g))."""
    sigmoid = _sigmoid(gate)
    silu = gate * sigmoid
    return grad * up * (sigmoid + silu * (1 - sigmoid)), grad * silu


@triton.jit(do_not_specialize=["T"])
def swiglu_kernel(gate, up, out, T, D, BT: tl.constexpr, BD: tl.constexpr):
    rows, columns = rectangle(D, BT, BD)
    mask = (rows < T) & (columns < D)
    hidden = activate(read(gate, rows, columns, mask), read(up, rows, columns, mask))
    tl.store(out + rows * D + columns, hidden, mask)


@triton.jit(do_not_specialize=["T"])
def swiglu_grad_kernel(grad, gate, up, d_gate, d_up, T, D, BT: tl.constexpr, BD: tl.constexpr):
    rows, columns = rectangle(D, BT, BD)
    mask = (rows < T) & (columns < D)
    g, u = read(gate, rows, columns, mask), read(up, rows, columns, mask)
    dg, du = activate_grad(read(grad, rows, columns, mask), g, u)
    tl.store(d_gate + rows * D + columns, dg, mask)
    tl.store(d_up + rows * D + columns, du, mask)


def _launch(target: Target, kernel: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    rows, width = outputs[0].shape
    down, across = target.rectangle(width)
    programs = cdiv(rows, down) * cdiv(width, across)
    arguments = *map(strided, inputs), *outputs, rows, width, down, across
    target.launch(kernel, programs, *arguments, num_warps=8)


@custom_op("swiglu")
def swiglu_op(gate: Tensor, up: Tensor) -> Tensor:
    out = gate.new_empty(gate.shape)
    if target := target_of(gate):
        _launch(target, swiglu_kernel, [gate, up], [out])
    return out


@custom_op("swiglu_grad")
def swiglu_grad_op(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    d_gate, d_up = gate.new_empty(gate.shape), up.new_empty(up.shape)
    if target := target_of(gate):
        _launch(target, swiglu_grad_kernel, [grad, gate, up], [d_gate, d_up])
    return d_gate, d_up


swiglu_op.register_autograd(
    lambda ctx, grad: swiglu_grad_op(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
