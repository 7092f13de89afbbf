"""FP8 in plain PyTorch, on any device: rounded by torch's own cast, multiplied in float32.

Each function is one op to a compiler or a tracer, so that neither needs the offsets' values.
`dsv3_kernels.fp8.formats` describes the results.
"""

import sys
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv3_kernels.fp8 import formats, public
from dsv3_kernels.fp8.formats import E4M3, TILE, GatedGrads, Pair, Scaled, TwoPairs, tiles


def quantize_fp8(
    x: Tensor,
    tile: tuple[int, int] = (1, 128),
    *,
    power_of_two: bool = False,
    offsets: Tensor | None = None,
) -> Scaled:
    """e4m3 values, and a float32 scale for each tile: its largest magnitude over 448."""
    return public.quantize(sys.modules[__name__], x, tile, power_of_two, offsets)


def grouped_mm_fp8(
    x: Pair, w: Pair, offsets: Tensor | None = None, *, out_dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """Each expert's rows of x times its w[e].T; zero past offsets[-1]."""
    return public.grouped_mm(sys.modules[__name__], x, w, offsets, out_dtype)


def _op(fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[[Callable], Any]:
    def register(function: Callable) -> Any:
        name = f"dsv3::torch_fp8_{function.__name__}"
        op = torch.library.custom_op(name, function, mutates_args=mutates)
        op.register_fake(fake)
        return op

    return register


def _round(x: Tensor, over: tuple[int, ...], power_of_two: bool) -> Pair:
    """The whole recipe. A NaN or an infinity reaches its tile's scale."""
    x = x.float()
    largest = x.abs().amax(over, keepdim=True)
    # A GPU would divide by a plain number through its reciprocal, which rounds twice.
    scales = (largest / largest.new_full((), formats.LARGEST)).clamp(min=formats.LEAST_SCALE)
    if power_of_two:
        rounded_up = (scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000
        scales = rounded_up.view(torch.float32).where(scales.isfinite(), scales)
    return (x / scales).to(E4M3), scales.squeeze(over)


def _tiled(x: Tensor) -> Tensor:
    """[..., K] -> [..., K/128, 128]."""
    spare = -x.shape[-1] % TILE
    return (F.pad(x, (0, spare)) if spare else x).unflatten(-1, (tiles(x.shape[-1]), TILE))


def _rows(x: Tensor, power_of_two: bool) -> Pair:
    values, scales = _round(_tiled(x), (-1,), power_of_two)
    return values.flatten(-2)[..., : x.shape[-1]].contiguous(), scales.contiguous()


def widen(values: Tensor) -> Tensor:
    """`values.float()`, which a CPU does one value at a time. e4m3 is float16 × 2⁸, cut short."""
    if not values.is_cpu:
        return values.float()
    bits = values.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
    bits |= (bits + 0x80).bitwise_and_(0x4000)  # All ones, which is NaN, carries.
    return bits.view(torch.float16).mul_(2**8).float()


def _numbers(values: Tensor, scales: Tensor) -> Tensor:
    """Of 1×128 tiles, in float32."""
    return _tiled(widen(values)).mul_(scales[..., None]).flatten(-2)[..., : values.shape[-1]]


def _weights(values: Tensor, scales: Tensor) -> Tensor:
    return _numbers(values, scales.repeat_interleave(TILE, 0)[: values.shape[0]])


def _groups(offsets: Tensor | None, rows: int) -> Iterator[tuple[int, slice, slice]]:
    """Each group that has rows: its number, its rows, and its tiles of columns."""
    ends = [rows] if offsets is None else offsets.clamp(0, rows).tolist()
    for group, (first, end) in enumerate(pairwise([0, *ends])):
        if end > first:
            tile = first // TILE + group
            yield group, slice(first, end), slice(tile, tile + tiles(end - first))


def _columns(x: Tensor, offsets: Tensor | None, power_of_two: bool, out: Pair) -> Pair:
    spaced = x.new_zeros(out[1].shape[1], TILE, x.shape[1])
    for _, own, place in _groups(offsets, x.shape[0]):
        spaced[place].flatten(0, 1)[: own.stop - own.start] = x[own]
    values, scales = _round(spaced, (1,), power_of_two)
    out[0].view(torch.uint8).copy_(values.view(torch.uint8).flatten(0, 1).T)
    out[1].copy_(scales.T)
    return out


def _empty_columns(
    x: Tensor, _: Any, offsets: Tensor | None, index: Tensor | None, *__: Any
) -> Pair:
    return formats.empty_columns(x, formats.row_count(x, index), offsets, x.shape[1])


@_op(lambda x, _: formats.empty_rows(x, *x.shape))
def rows(x: Tensor, power_of_two: bool) -> Pair:
    return _rows(x, power_of_two)


@_op(lambda w, _: formats.empty_blocks(w))
def blocks(w: Tensor, power_of_two: bool) -> Pair:
    values, scales = formats.empty_blocks(w)
    n, k = w.shape[-2:]
    matrices = [(w, values, scales)] if w.ndim == 2 else zip(w, values, scales, strict=True)
    for each, out, out_scales in matrices:
        padded = F.pad(each, (0, -k % TILE, 0, -n % TILE)).contiguous()
        rounded, found = _round(padded.view(tiles(n), TILE, tiles(k), TILE), (1, 3), power_of_two)
        out.copy_(rounded.view(padded.shape)[:n, :k])
        out_scales.copy_(found)
    return values, scales


@_op(_empty_columns)
def columns(
    x: Tensor,
    scales: Tensor | None,
    offsets: Tensor | None,
    index: Tensor | None,
    power_of_two: bool,
) -> Pair:
    """Of x or of x[index]. With `scales`, x is in FP8 rows."""
    out = _empty_columns(x, scales, offsets, index)
    x = x if scales is None else _numbers(x, scales)
    return _columns(x if index is None else x.index_select(0, index), offsets, power_of_two, out)


@_op(lambda x: (*formats.empty_rows(x, *x.shape), *_empty_columns(x, None, None, None)))
def rows_and_columns(x: Tensor) -> TwoPairs:
    return *_rows(x, True), *_columns(x, None, True, _empty_columns(x, None, None, None))


@_op(lambda values, _, dtype: values.new_empty(values.shape, dtype=dtype))
def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return _numbers(values, scales).to(dtype).contiguous()


@_op(lambda g, _, __, keep: formats.empty_gated(g, keep))
def gated(g: Tensor, u: Tensor, factors: Tensor, keep: bool) -> TwoPairs:
    """The rows of factors · silu(g) · u; then, to keep, those of g and u, stacked."""
    hidden = F.silu(g.float()) * u * factors[:, None]
    kept = _rows(torch.stack([g, u]), True) if keep else formats.empty_rows(g, 0, *g.shape)
    return *_rows(hidden, True), *kept


@_op(lambda grad, *rest: formats.empty_gated_grads(grad, rest[-1]))
def gated_grad(
    grad: Tensor, kept: Tensor, kept_scales: Tensor, factors: Tensor, offsets: Tensor
) -> GatedGrads:
    """Rows of dg and du; columns of dg, du and hidden; the factors' gradient in parts."""
    *_, values, scales, _ = formats.empty_gated_grads(grad, offsets)
    (g, u), grad, factors = _numbers(kept, kept_scales), grad.float(), factors.float()[:, None]
    silu, weighted = F.silu(g), grad * factors
    results = torch.ops.aten.silu_backward(weighted * u, g), weighted * silu, silu * u * factors
    for i, result in enumerate(results):
        _columns(result, offsets, True, (values[i], scales[i]))
    return *_rows(torch.stack(results[:2]), True), values, scales, _tiled(grad * silu * u).sum(-1)


def _empty_product(x: Tensor, _: Any, w: Tensor, *rest: Any) -> Tensor:
    index, dtype = rest[2:4]
    return x.new_empty(formats.row_count(x, index), w.shape[-2], dtype=dtype)


@_op(_empty_product)
def mm(
    x: Tensor,
    x_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    offsets: Tensor | None,
    index: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Rows x [M, K], or x[index], by blocks w [E, N, K] or [N, K] -> [M, N]."""
    return _product(x, x_scales, w, w_scales, offsets, index).to(dtype)


@_op(lambda x, _, w, *rest: x.new_empty(x.shape[1], w.shape[-2], dtype=rest[-1]))
def mm_pair(
    x: Tensor,
    x_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    w2: Tensor,
    w2_scales: Tensor,
    offsets: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """x[0] by w plus x[1] by w2, rounded once."""
    first = _product(x[0], x_scales[0], w, w_scales, offsets, None)
    return first.add_(_product(x[1], x_scales[1], w2, w2_scales, offsets, None)).to(dtype)


def _product(
    x: Tensor,
    x_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    offsets: Tensor | None,
    index: Tensor | None,
) -> Tensor:
    x = _numbers(x, x_scales)
    x = x if index is None else x.index_select(0, index)
    if offsets is None:
        w, w_scales = w[None], w_scales[None]
    out = x.new_zeros(x.shape[0], w.shape[1])
    for e, own, _ in _groups(offsets, x.shape[0]):
        torch.mm(x[own], _weights(w[e], w_scales[e]).T, out=out[own])
    return out


@_op(lambda grad, _, x, *rest: formats.empty_weight_grad(grad, x, rest[1], rest[-1]))
def weight_grad(
    grad: Tensor,
    grad_scales: Tensor,
    x: Tensor,
    x_scales: Tensor,
    offsets: Tensor | None,
    count: int,
    dtype: torch.dtype,
) -> Tensor:
    """Columns grad [N, P] and x [K, P], made of `count` rows -> [E, N, K] or [N, K]."""
    out = formats.empty_weight_grad(grad, x, offsets, torch.float32).zero_()
    weight_grad_add(grad, grad_scales, x, x_scales, offsets, count, out)
    return out.to(dtype)


@_op(lambda *_: None, mutates=("buffer",))
def weight_grad_add(
    grad: Tensor,
    grad_scales: Tensor,
    x: Tensor,
    x_scales: Tensor,
    offsets: Tensor | None,
    count: int,
    buffer: Tensor,
) -> None:
    left, right = _numbers(grad, grad_scales), _numbers(x, x_scales)
    for e, own, place in _groups(offsets, count):
        span = slice(place.start * TILE, place.start * TILE + own.stop - own.start)
        (buffer if offsets is None else buffer[e]).addmm_(left[:, span], right[:, span].T)
