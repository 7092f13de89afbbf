"""A linear and an expert layer whose three products are all FP8, over the kernels or their twins.

Backward keeps only FP8: a linear's input, and an expert layer's input and up-projections. Rounding
passes gradients straight through. `ops` is `dsv3_kernels.fp8.ops` or `dsv3_kernels.twins.fp8`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dsv3_kernels.contracts import Order, Sink
from dsv3_kernels.fp8.formats import Pair
from dsv3_kernels.registration import has_tangent, recording


class Weight(NamedTuple):
    """A weight in FP8 blocks. The input gradient takes those of its transpose, the turned ones."""

    values: Tensor
    scales: Tensor
    turned_values: Tensor | None = None
    turned_scales: Tensor | None = None
    source: Tensor | None = None  # Has the gradient. Backward turns it, if there is no turned copy.
    sink: Sink | None = None

    def kept(self) -> tuple[Tensor | None, ...]:
        source = self.source if self.turned_values is None else None
        return self.turned_values, self.turned_scales, source


class Mover(NamedTuple):
    """What an expert layer needs beside FP8."""

    combine: Callable[[Tensor, Order], Tensor]
    rows_of: Callable[[Tensor], Pair]  # A gradient that travelled in FP8 has its rows already.


def linear(ops: Any, x: Tensor, rows: Pair, w: Weight, offsets: Tensor | None = None) -> Tensor:
    """x [T, K], whose FP8 `rows` are given, times w.T. With `offsets`, w is a frozen stack."""
    if _skips_autograd():
        return _linear(ops, x, rows, w, offsets)
    return _Linear.apply(x, w.source, ops, rows, w, offsets)


def experts(
    ops: Any,
    mover: Mover,
    x: Tensor,
    weights: Tensor,
    order: Order,
    size: int | None,
    stacks: tuple[Weight, Weight, Weight],
) -> Tensor:
    """As `dsv3_kernels.ops.experts`, for pairs that have been sorted."""
    arguments = ops, mover, mover.rows_of(x), order, size, stacks
    if _skips_autograd():
        return _experts(x, weights, *arguments, keep=False)[0]
    return _Experts.apply(x, weights, *(w.source for w in stacks), *arguments)


def _skips_autograd() -> bool:
    """Strict export would put a function's forward under `no_grad`, and so hide `_recorded`."""
    return not torch.is_grad_enabled() or (torch.compiler.is_compiling() and recording())


def _turned(ops: Any, values: Tensor | None, scales: Tensor | None, source: Any) -> Pair:
    return ops.blocks(source.mT, True) if values is None or scales is None else (values, scales)


def _weight_grad(
    ops: Any, sink: Sink | None, operands: Callable[[], tuple], dtype: torch.dtype
) -> Tensor | None:
    """A sink may put the work off, so the operands are made only when it is done."""
    if sink is None:
        return ops.weight_grad(*operands(), dtype)
    sink(lambda buffer: ops.weight_grad_add(*operands(), buffer))
    return None


@torch.library.custom_op("dsv3::fp8_result", mutates_args=())
def _recorded(y: Tensor, inputs: list[Tensor]) -> Tensor:
    """y, tied to the inputs that were rounded for it, so that backward can't pass them over."""
    return y.clone()


def _refuse(ctx: Any, grad: Tensor) -> NoReturn:
    raise RuntimeError(
        "A graph from torch.export, make_fx or jit.trace has no gradient through FP8 layers. "
        "Train the model itself, with or without torch.compile, or trace it without FP8."
    )


_recorded.register_fake(lambda y, _: torch.empty_like(y))
_recorded.register_autograd(_refuse)


def _result(y: Tensor, *inputs: Tensor | None) -> Tensor:
    if has_tangent(*inputs):
        raise ValueError("FP8 layers have no forward-mode derivative; use backward()")
    return _recorded(y, [t for t in inputs if t is not None]) if recording() else y


def _linear(ops: Any, x: Tensor, rows: Pair, w: Weight, offsets: Tensor | None) -> Tensor:
    return _result(ops.mm(*rows, w.values, w.scales, offsets, None, x.dtype), x, w.source)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, source: Any, ops: Any, rows: Pair, w: Weight, offsets: Tensor | None
    ) -> Tensor:
        learns = source is not None and source.requires_grad
        ctx.save_for_backward(*(rows if learns else (None, None)), offsets, *w.kept())
        ctx.ops, ctx.sink = ops, w.sink
        return _linear(ops, x, rows, w, offsets)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple:
        ops, count, dx, dw = ctx.ops, grad.shape[0], None, None
        x, x_scales, offsets, *w = ctx.saved_tensors
        dy = ops.rows(grad, True) if x is None else ops.rows_and_columns(grad)
        if ctx.needs_input_grad[0]:
            dx = ops.mm(*dy[:2], *_turned(ops, *w), offsets, None, grad.dtype)
        if x is not None:
            dy_columns = dy[2:]

            def operands() -> tuple:
                return *dy_columns, *ops.columns(x, x_scales, None, None, True), None, count

            dw = _weight_grad(ops, ctx.sink, operands, grad.dtype)
        return dx, dw, None, None, None, None


def _experts(
    x: Tensor,
    weights: Tensor,
    ops: Any,
    mover: Mover,
    rows: Pair,
    order: Order,
    size: int | None,
    stacks: tuple[Weight, ...],
    keep: bool,
) -> tuple[Tensor, ...]:
    (gate, up, down), pairs = stacks, order.pairs[:size]
    tokens = pairs // weights.shape[1]
    factors = weights.flatten().index_select(0, pairs)
    g, u = (ops.mm(*rows, *w[:2], order.offsets, tokens, x.dtype) for w in (gate, up))
    # The routing weight goes into the hidden row, so that backward needs no expert's output.
    hidden, scales, kept, kept_scales = ops.gated(g, u, factors, keep)
    del g, u
    y = ops.mm(hidden, scales, down.values, down.scales, order.offsets, None, x.dtype)
    y = _result(mover.combine(y, order), x, weights, gate.source, up.source, down.source)
    return y, tokens, factors, kept, kept_scales


class _Experts(torch.autograd.Function):
    """Takes x, the routing weights and the three sources, and then the rest of `_experts`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, *arguments: Any) -> Tensor:
        ctx.ops, ctx.mover, rows, order, size, stacks = arguments[3:]
        y, *kept = _experts(x, weights, ctx.ops, ctx.mover, rows, order, size, stacks, True)
        ctx.save_for_backward(*rows, *kept, *order, *(t for w in stacks for t in w.kept()))
        ctx.sinks = [w.sink for w in stacks]
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple:
        saved, ops, dtype = ctx.saved_tensors, ctx.ops, grad.dtype
        x, (tokens, factors, *kept), order = saved[:2], saved[2:6], Order(*saved[6:9])
        gate, up, down = saved[9:12], saved[12:15], saved[15:]
        offsets, count, dy = order.offsets, tokens.shape[0], ctx.mover.rows_of(grad)
        d_hidden = ops.mm(*dy, *_turned(ops, *down), offsets, tokens, dtype)
        *d_rows, values, scales, dots = ops.gated_grad(d_hidden, *kept, factors, offsets)
        del d_hidden
        spread = ops.mm_pair(*d_rows, *_turned(ops, *gate), *_turned(ops, *up), offsets, dtype)
        dx = ctx.mover.combine(spread, order)
        del d_rows, spread
        # Row -1, of the skipped pairs, reads the zero at the end.
        d_weights = torch.cat([dots.sum(1), dots.new_zeros(1)])[order.rows].to(factors.dtype)

        x_columns: list[Tensor] = []

        def of_input(which: int) -> tuple:
            if not x_columns:
                x_columns.extend(ops.columns(*x, offsets, tokens, True))
            return values[which], scales[which], *x_columns, offsets, count

        def of_down() -> tuple:
            return *ops.columns(*dy, offsets, tokens, True), values[2], scales[2], offsets, count

        grads: list[Tensor | None] = [None] * 3
        for which, operands in (2, of_down), (1, lambda: of_input(1)), (0, lambda: of_input(0)):
            if ctx.needs_input_grad[2 + which]:
                grads[which] = _weight_grad(ops, ctx.sinks[which], operands, dtype)
        return dx, d_weights, *grads, *[None] * 6
