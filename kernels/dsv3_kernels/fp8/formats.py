"""What the FP8 kernels and their twins share: the layout of each result.

A number is its e4m3 value times the float32 scale of its tile. There are three tilings:

    rows     1×128     x [M, K]       -> values [M, K],     scales [M, K/128]
    blocks   128×128   w [..., N, K]  -> values [..., N, K], scales [..., N/128, K/128]
    columns  128×1     x [M, K]       -> values [K, P],     scales [K, P/128]

Columns come out transposed, since FP8 tensor cores want the summed dimension contiguous. So that
no tile straddles two groups, the group e that starts at row r starts at tile r // 128 + e, and
the gaps hold zeros.
"""

from typing import NamedTuple

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
TILE = 128
LARGEST = 448.0
LEAST_SCALE = 2.0**-126  # Of an all-zero tile. The least normal float32, so its inverse is finite.
ROWS, COLUMNS, BLOCKS = (1, TILE), (TILE, 1), (TILE, TILE)

Pair = tuple[Tensor, Tensor]
TwoPairs = tuple[Tensor, Tensor, Tensor, Tensor]
GatedGrads = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


class Scaled(NamedTuple):
    values: Tensor
    scales: Tensor


def tiles(size: int) -> int:
    return (size + TILE - 1) // TILE


def empty_rows(like: Tensor, *shape: int) -> Pair:
    scales = like.new_empty(*shape[:-1], tiles(shape[-1]), dtype=torch.float32)
    return like.new_empty(shape, dtype=E4M3), scales


def empty_blocks(w: Tensor) -> Pair:
    scales = w.new_empty(*w.shape[:-2], *map(tiles, w.shape[-2:]), dtype=torch.float32)
    return w.new_empty(w.shape, dtype=E4M3), scales


def empty_columns(like: Tensor, rows: int, offsets: Tensor | None, *shape: int) -> Pair:
    """`shape` ends with K. A GEMM's step reads one tile's scales of many columns: they adjoin."""
    count = tiles(rows) if offsets is None else rows // TILE + offsets.shape[0]
    scales = like.new_empty(*shape[:-1], count, shape[-1], dtype=torch.float32).mT
    return like.new_empty(*shape, count * TILE, dtype=E4M3), scales


def empty_gated(g: Tensor, keep: bool) -> TwoPairs:
    return *empty_rows(g, *g.shape), *empty_rows(g, 2 if keep else 0, *g.shape)


def empty_gated_grads(grad: Tensor, offsets: Tensor) -> GatedGrads:
    rows, width = grad.shape
    dots = grad.new_empty(rows, tiles(width), dtype=torch.float32)
    return *empty_rows(grad, 2, rows, width), *empty_columns(grad, rows, offsets, 3, width), dots


def empty_weight_grad(
    grad: Tensor, x: Tensor, offsets: Tensor | None, dtype: torch.dtype
) -> Tensor:
    groups = () if offsets is None else offsets.shape
    return x.new_empty(*groups, grad.shape[0], x.shape[0], dtype=dtype)


def row_count(x: Tensor, index: Tensor | None) -> int:
    return (x if index is None else index).shape[0]
