"""Every FP8 kernel, under the name and signature of its twin in `dsv3_kernels.twins.fp8`."""

import sys

import torch
from torch import Tensor

from dsv3_kernels.fp8 import public
from dsv3_kernels.fp8.formats import Pair, Scaled
from dsv3_kernels.fp8.fused import gated, gated_grad, rms_norm, swiglu
from dsv3_kernels.fp8.gemm import mm, mm_pair, weight_grad, weight_grad_add
from dsv3_kernels.fp8.quantize import blocks, columns, dequantize, rows, rows_and_columns

__all__ = [
    "blocks",
    "columns",
    "dequantize",
    "gated",
    "gated_grad",
    "grouped_mm_fp8",
    "mm",
    "mm_pair",
    "quantize_fp8",
    "rms_norm",
    "rows",
    "rows_and_columns",
    "swiglu",
    "weight_grad",
    "weight_grad_add",
]


def quantize_fp8(
    x: Tensor,
    tile: tuple[int, int] = (1, 128),
    *,
    power_of_two: bool = False,
    offsets: Tensor | None = None,
) -> Scaled:
    """e4m3 values, and a float32 scale for each tile: its largest magnitude over 448.

    `tile` is (1, 128) for activations, (128, 128) for weights [..., N, K], or (128, 1) for the
    operands [M, K] of a weight gradient. Those come padded with rows of zeros: with `offsets`,
    the expert e whose rows start at r starts at tile r // 128 + e.
    """
    return public.quantize(sys.modules[__name__], x, tile, power_of_two, offsets)


def grouped_mm_fp8(
    x: Pair, w: Pair, offsets: Tensor | None = None, *, out_dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """As `grouped_mm`, for x in 1×128 tiles and w in 128×128 blocks, each (values, scales).

    Without offsets, w is one matrix [N, K]. Sums are carried to float32 every 128 of K.
    """
    return public.grouped_mm(sys.modules[__name__], x, w, offsets, out_dtype)
