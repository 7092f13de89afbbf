"""The quantisers. Each makes one pass over memory, and finds the scales as it goes."""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.fp8 import formats
from dsv3_kernels.fp8.formats import Pair, TwoPairs, tiles
from dsv3_kernels.fp8.tiling import (
    TILE,
    fp8_target,
    magnitude,
    read_scaled,
    rounded,
    rows_of_tile,
    scale_for,
    write_columns,
    write_rows,
)
from dsv3_kernels.gemm.schedule import table_slots
from dsv3_kernels.indexing import read, rectangle, span
from dsv3_kernels.target import Target, cdiv, custom_op, strided


def row_blocks(target: Target, rows: int, width: int) -> tuple[int, int]:
    """For a kernel that takes one tile of several rows: its programs, and the rows of each."""
    down = target.block // formats.TILE
    return cdiv(rows, down) * tiles(width), down


@triton.jit(do_not_specialize=["M"])
def fp8_rows_kernel(x, values, scales, M, K, POWER_OF_TWO: tl.constexpr, BT: tl.constexpr):
    rows, columns = rectangle(K, BT, TILE)
    tile = read(x, rows, columns, (rows < M) & (columns < K))
    block = tl.program_id(0) % tl.cdiv(K, TILE)
    write_rows(tile, values, scales, rows, block, rows < M, K, POWER_OF_TWO)


@triton.jit(do_not_specialize=["M"])
def fp8_dequantize_kernel(values, scales, out, M, K, BT: tl.constexpr):
    rows, columns = rectangle(K, BT, TILE)
    tile = read_scaled(values, scales, rows, tl.program_id(0) % tl.cdiv(K, TILE), rows < M, K)
    tl.store(out + rows * K + columns, tile, (rows < M) & (columns < K))


@triton.jit
def fp8_blocks_kernel(w, values, scales, N, K, POWER_OF_TWO: tl.constexpr, BT: tl.constexpr):
    # In strips, since a whole block of an odd width spills. The second pass reads from the cache.
    down, across, program = tl.cdiv(N, TILE), tl.cdiv(K, TILE), tl.program_id(0)
    expert, top = (program // (down * across)).to(tl.int64), program // across % down * (TILE // BT)
    matrix, columns = (w[0] + expert * w[1], w[2], w[3]), span(program % across, TILE)[None, :]
    largest = tl.zeros((BT, TILE), tl.int32)
    for strip in range(TILE // BT):
        rows = span(top + strip, BT)[:, None]
        block = read(matrix, rows, columns, (rows < N) & (columns < K))
        largest = tl.maximum(largest, magnitude(block))
    scale = scale_for(tl.max(tl.max(largest, 1), 0), POWER_OF_TWO)
    tl.store(scales + program, scale)
    for strip in range(TILE // BT):
        rows = span(top + strip, BT)[:, None]
        mask = (rows < N) & (columns < K)
        block = rounded(read(matrix, rows, columns, mask), scale, POWER_OF_TWO)
        tl.store(values + (expert * N + rows) * K + columns, block, mask)


@triton.jit(do_not_specialize=["E", "M"])
def fp8_columns_kernel(
    x, x_scales, offsets, index, values, scales, row_values, row_scales, E, M, K,
    POWER_OF_TWO: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(K, TILE)
    place, block = tl.program_id(0) // across, tl.program_id(0) % across
    first, count = rows_of_tile(place, offsets, E, M, SLOTS)
    live = tl.arange(0, TILE)[:, None] < count
    rows = (first + tl.arange(0, TILE))[:, None].to(tl.int64)
    if index is not None:
        rows = tl.load(index + rows, live, 0).to(tl.int64)
    if x_scales is None:
        columns = span(block, TILE)[None, :]
        tile = read(x, rows, columns, live & (columns < K))
    else:
        tile = read_scaled(x[0], x_scales, rows, block, live, K)
    if row_values is not None:
        write_rows(tile, row_values, row_scales, rows, block, live, K, POWER_OF_TWO)
    places = tl.num_programs(0) // across
    write_columns(tile, values, scales, place, places, block * TILE, K, POWER_OF_TWO)


@custom_op("fp8_rows")
def rows(x: Tensor, power_of_two: bool) -> Pair:
    out = formats.empty_rows(x, *x.shape)
    if target := fp8_target(x):
        programs, down = row_blocks(target, *x.shape)
        target.launch(fp8_rows_kernel, programs, strided(x), *out, *x.shape, power_of_two, down)
    return out


@custom_op("fp8_dequantize")
def dequantize(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    out = values.new_empty(values.shape, dtype=dtype)
    if target := fp8_target(values):
        programs, down = row_blocks(target, *out.shape)
        source = values.contiguous(), scales.contiguous()
        target.launch(fp8_dequantize_kernel, programs, *source, out, *out.shape, down)
    return out


@custom_op("fp8_blocks")
def blocks(w: Tensor, power_of_two: bool) -> Pair:
    out = formats.empty_blocks(w)
    if target := fp8_target(w):
        arguments = strided(w[None] if w.ndim == 2 else w), *out, *w.shape[-2:], power_of_two
        strip = min(target.block // formats.TILE, formats.TILE)
        target.launch(fp8_blocks_kernel, out[1].numel(), *arguments, strip, num_warps=8)
    return out


@custom_op("fp8_columns")
def columns(
    x: Tensor,
    scales: Tensor | None,
    offsets: Tensor | None,
    index: Tensor | None,
    power_of_two: bool,
) -> Pair:
    """Of x or of x[index]. With `scales`, x is in FP8 rows."""
    if scales is not None:
        x, scales = x.contiguous(), scales.contiguous()
    return _columns(x, scales, offsets, index, (None, None), power_of_two)


@custom_op("fp8_rows_and_columns")
def rows_and_columns(x: Tensor) -> TwoPairs:
    """A linear's upstream gradient feeds two GEMMs, which sum over its two dimensions."""
    by_rows = formats.empty_rows(x, *x.shape)
    return *by_rows, *_columns(x, None, None, None, by_rows, True)


def _columns(
    x: Tensor,
    scales: Tensor | None,
    offsets: Tensor | None,
    index: Tensor | None,
    by_rows: Pair | tuple[None, None],
    power_of_two: bool,
) -> Pair:
    count, width = formats.row_count(x, index), x.shape[1]
    out = formats.empty_columns(x, count, offsets, width)
    if target := fp8_target(x):
        groups = 1 if offsets is None else len(offsets)
        target.launch(
            fp8_columns_kernel, out[1].shape[1] * tiles(width),
            strided(x), scales, offsets, index, *out, *by_rows, groups, count, width,
            power_of_two, table_slots(groups), num_warps=8,
        )  # fmt: skip
    return out
