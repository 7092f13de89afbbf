"""The two public functions, over the kernels or over their twins, and their checks."""

from typing import Any

import torch
from torch import Tensor

from dsv3_kernels.contracts import FLOATS, check_flag, check_offsets, check_tensors, describe
from dsv3_kernels.fp8.formats import BLOCKS, COLUMNS, E4M3, ROWS, Pair, Scaled, tiles


def quantize(
    ops: Any, x: Tensor, tile: tuple[int, int], power_of_two: bool, offsets: Tensor | None
) -> Scaled:
    _check_quantize(x, tile, offsets)
    check_flag("power_of_two", power_of_two)
    x = x.detach()
    if tile == COLUMNS:
        offsets = None if offsets is None else offsets.contiguous()
        return Scaled(*(t.T for t in ops.columns(x, None, offsets, None, power_of_two)))
    inner = 1 if tile == ROWS else 2
    outer = x.shape[:-inner]
    stacked = x.reshape(outer.numel(), *x.shape[-inner:])
    pair = (ops.rows if tile == ROWS else ops.blocks)(stacked, power_of_two)
    return Scaled(*(t.view(*outer, *t.shape[1:]) for t in pair))


def grouped_mm(ops: Any, x: Pair, w: Pair, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
    _check_grouped_mm(x, w, offsets, dtype)
    offsets = None if offsets is None else offsets.contiguous()
    return ops.mm(*(t.detach() for t in (*x, *w)), offsets, None, dtype)


def _check_quantize(x: Tensor, tile: tuple[int, int], offsets: Tensor | None) -> None:
    check_tensors(x=x)
    if tile not in (ROWS, COLUMNS, BLOCKS):
        raise ValueError(f"tile must be {ROWS}, {COLUMNS} or {BLOCKS}, not {tile!r}")
    if x.dtype not in FLOATS:
        raise ValueError(f"x must be float32, float16 or bfloat16, not {describe(x)}")
    if x.ndim < (1 if tile == ROWS else 2) or (tile == COLUMNS and x.ndim > 2):
        raise ValueError(f"Tiles of {tile} need a matrix, not {describe(x)}")
    if offsets is not None:
        if tile != COLUMNS:
            raise ValueError(f"Only tiles of {COLUMNS} could straddle groups; leave out offsets")
        check_tensors(x=x, offsets=offsets)
        check_offsets(offsets, offsets.numel())


def _check_grouped_mm(x: Pair, w: Pair, offsets: Tensor | None, dtype: torch.dtype) -> None:
    for name, pair in ("x", x), ("w", w):
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise ValueError(f"{name} must be (values, scales), as quantize_fp8 gives them")
    (a, a_scales), (b, b_scales) = x, w
    check_tensors(x_values=a, x_scales=a_scales, w_values=b, w_scales=b_scales)
    fits = a.ndim == 2 and b.ndim == (2 if offsets is None else 3) and a.shape[1] == b.shape[-1]
    if not (fits and a.dtype == b.dtype == E4M3):
        raise ValueError(
            "need float8_e4m3fn x [M, K], and w [E, N, K] with offsets or [N, K] without, "
            f"not {describe(a)} and {describe(b)}"
        )
    for name, scales, shape in (
        ("x", a_scales, [a.shape[0], tiles(a.shape[1])]),
        ("w", b_scales, [*b.shape[:-2], *map(tiles, b.shape[-2:])]),
    ):
        if scales.dtype != torch.float32 or list(scales.shape) != shape:
            raise ValueError(f"{name}'s scales must be float32 {shape}, not {describe(scales)}")
    if offsets is not None:
        check_tensors(x=a, offsets=offsets)
        check_offsets(offsets, b.shape[0])
    if dtype not in FLOATS:
        raise ValueError(f"out_dtype must be torch.float32, float16 or bfloat16, not {dtype!r}")
