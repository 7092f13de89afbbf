"""The two public functions, over the kernels or over their twins."""

from typing import Any

import torch
from torch import Tensor

from dsv3_kernels.fp8 import formats
from dsv3_kernels.fp8.formats import Pair, Scaled


def quantize(
    ops: Any, x: Tensor, tile: tuple[int, int], power_of_two: bool, offsets: Tensor | None
) -> Scaled:
    formats.check_quantize(x, tile, offsets)
    x = x.detach()
    if tile == formats.COLUMNS:
        offsets = None if offsets is None else offsets.contiguous()
        return Scaled(*(t.T for t in ops.columns(x, None, offsets, None, power_of_two)))
    inner = 1 if tile == formats.ROWS else 2
    outer = x.shape[:-inner]
    stacked = x.reshape(outer.numel(), *x.shape[-inner:])
    pair = (ops.rows if tile == formats.ROWS else ops.blocks)(stacked, power_of_two)
    return Scaled(*(t.view(*outer, *t.shape[1:]) for t in pair))


def grouped_mm(ops: Any, x: Pair, w: Pair, offsets: Tensor | None, dtype: torch.dtype) -> Tensor:
    formats.check_grouped_mm(x, w, offsets, dtype)
    offsets = None if offsets is None else offsets.contiguous()
    return ops.mm(*(t.detach() for t in (*x, *w)), offsets, None, dtype)
