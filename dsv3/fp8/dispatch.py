"""Tokens in FP8, as messages. Each is quantised once, and then copied as bytes."""

import torch
from torch import Tensor

from dsv3.backends import Backend
from dsv3.fp8.backend import note_rows, rows_of
from dsv3_kernels.fp8.formats import E4M3


def to_bytes(backend: Backend, x: Tensor) -> list[Tensor]:
    values, scales = rows_of(backend.on(x.device).fp8, x)
    return [values.view(torch.uint8), scales]


def from_bytes(backend: Backend, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The experts read the FP8 rows. This wide form is exact, for autograd, hooks and graphs."""
    wide = backend.on(codes.device).fp8.dequantize(codes.view(E4M3), scales, dtype)
    note_rows(wide, (codes.view(E4M3), scales))
    return wide
