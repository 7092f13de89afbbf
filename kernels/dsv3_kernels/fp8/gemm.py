"""The block-scaled GEMMs, grouped or dense.

Tensor cores sum FP8 products with about 14 bits. So each 128 of K start from zero, and are then
scaled and added to a float32 total. Both operands have K contiguous: the input gradient takes a
transposed copy of the weight, and the weight gradient takes columns.

Triton loads ahead only what a product reads, unless a loop names its stages. These loops do, so
that the scales arrive with the values and no step waits for memory.
"""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from dsv3_kernels.fp8 import formats
from dsv3_kernels.fp8.formats import Pair
from dsv3_kernels.fp8.tiling import TILE, fp8_target
from dsv3_kernels.gemm.operands import (
    load,
    load_weight,
    rows_operand,
    select,
    slices,
    store,
    weight_operand,
)
from dsv3_kernels.gemm.schedule import (
    banded,
    find_tile,
    group_rows,
    row_programs,
    table_slots,
    tile_table,
)
from dsv3_kernels.gemm.tiles import FEW_ROWS, SOME_ROWS, Tile, family_of, is_aligned
from dsv3_kernels.gemm.weight_grad import TRIAL_EXPERTS, write_block
from dsv3_kernels.target import Target, cdiv, custom_op, strided

# A tile's total and its 128-step both live in registers, so tiles are half as large as in 16 bits.
# While one resident scales its step, the other has the tensor cores.
MANY = {
    89: [Tile(64, 128, 128, 8, 3)],
    90: [Tile(128, 128, 128, 8, 4), Tile(64, 128, 128, 4, 4, residents=2)],
    100: [Tile(128, 128, 128, 8, 4)],
}
SOME = [Tile(64, 64, 128, 4, 3, residents=2)]
FEW = [Tile(16, 64, 128, 4, 4, residents=2)]
GENERAL = [Tile(64, 32, 128, 8, 2, slice=32)]  # For odd sizes and strides.
INTERPRETED = [Tile(256, 128, 128, 4, 1)]


def candidates(target: Target, operands: list[Tensor], rows_each: float) -> list[Tile]:
    if not target.arch:
        return INTERPRETED
    if not all(x.stride(-1) == 1 and is_aligned(x) for x in operands):
        return GENERAL
    family = family_of(target, MANY)
    tiles = MANY[family] if rows_each > SOME_ROWS else SOME if rows_each > FEW_ROWS else FEW
    return [tile._replace(tma=family >= 90) for tile in tiles]


@triton.jit
def _add_product(
    total, x, x_scales, w, w_scales, expert, first, count, n, N, K,
    BM: tl.constexpr, BN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    rows, live = first + tl.arange(0, BM), tl.arange(0, BM) < count
    if len(x_scales) == 4:
        rows = tl.load(x_scales[3] + rows, live, 0)
    of_rows = x_scales[0] + rows.to(tl.int64) * x_scales[1]
    # One scale, but for each row: a scalar can't be copied asynchronously.
    of_block = w_scales[0] + expert * w_scales[1] + n // TILE * w_scales[2] + tl.zeros_like(rows)
    selected = select(x, first, count, BM)
    for step in tl.range(tl.cdiv(K, TILE), num_stages=STAGES):
        k = step * TILE
        weight = load_weight(w, expert, n, k, N, K, BN, TILE, False)
        scale = tl.load(of_rows + step * x_scales[2], live, 0.0)
        scale *= tl.load(of_block + step * w_scales[3])
        total += tl.dot(load(selected, k, K, TILE), weight) * scale[:, None]
    return total


@triton.jit(do_not_specialize=["E", "M"])
def fp8_mm_kernel(
    x, x_scales, w, w_scales, x2, x2_scales, w2, w2_scales, out, offsets, E, M, N, K,
    SLOTS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    if offsets is None:
        tiles = tl.cdiv(M, BM) * tl.cdiv(N, BN)
    else:
        table, tiles = tile_table(offsets, E, M, N, BM, BN, SLOTS)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        if offsets is None:
            row, column = banded(tl.cast(index, tl.int32), tl.cdiv(M, BM), tl.cdiv(N, BN))
            e, first, count, n = E - 1, row * BM, M - row * BM, column * BN
        else:
            e, first, count, n = find_tile(index, table, offsets, E, M, N, BM, BN)
        total = tl.zeros((BM, BN), tl.float32)
        total = _add_product(
            total, x, x_scales, w, w_scales, e, first, count, n, N, K, BM, BN, STAGES
        )
        if x2 is not None:
            total = _add_product(
                total, x2, x2_scales, w2, w2_scales, e, first, count, n, N, K, BM, BN, STAGES
            )
        result, parts = select(out, first, count, BM), slices(total, BS)
        for i in tl.static_range(BN // BS):
            store(result, n + i * BS, N, parts[i])

    if offsets is not None:
        last, size = group_rows(offsets, E - 1, E, M)
        for top in range(last + size + tl.program_id(0) * BM, M, tl.num_programs(0) * BM):
            for left in range(0, N, BS):
                store(select(out, top, M - top, BM), left, N, tl.zeros((BM, BS), tl.float32))


@triton.jit(do_not_specialize=["E", "M"])
def fp8_weight_grad_kernel(
    grad, grad_scales, x, x_scales, out, offsets, E, M, N, K, P, ADD: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    down, across = tl.cdiv(N, BM), tl.cdiv(K, BN)
    for index in tl.range(
        tl.program_id(0), E * down * across, tl.num_programs(0), disable_licm=True
    ):
        expert = index // (down * across)
        row, column = banded(index % (down * across), down, across)
        if offsets is None:
            start, count = 0, M
        else:
            first, count = group_rows(offsets, expert, E, M)
            start = first // TILE + expert
        ns, ks = row * BM + tl.arange(0, BM), column * BN + tl.arange(0, BN)
        selected = select(grad, row * BM, N - row * BM, BM)
        total = tl.zeros((BM, BN), tl.float32)
        for step in tl.range(start, start + tl.cdiv(count, TILE), num_stages=STAGES):
            p = step * TILE
            right = load_weight(x, expert * 0, column * BN, p, K, P, BN, TILE, False)
            of_rows = tl.load(grad_scales + step * N + ns, ns < N, 0.0)
            of_columns = tl.load(x_scales + step * K + ks, ks < K, 0.0)
            product = tl.dot(load(selected, p, P, TILE), right)
            total += product * of_rows[:, None] * of_columns[None, :]
        parts = slices(total, BS)
        for i in tl.static_range(BN // BS):
            write_block(out, expert, row * BM, column * BN + i * BS, N, K, parts[i], ADD)


@custom_op("fp8_mm")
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
    out = x.new_empty(formats.row_count(x, index), w.shape[-2], dtype=dtype)
    if target := fp8_target(x):
        stack = (w[None], w_scales[None]) if offsets is None else (w, w_scales)
        _multiply(target, out, offsets, index, [((x, x_scales), stack)])
    return out


@custom_op("fp8_mm_pair")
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
    """x[0] by w plus x[1] by w2, in one accumulator."""
    out = x.new_empty(x.shape[1], w.shape[1], dtype=dtype)
    if target := fp8_target(x):
        terms = [((x[0], x_scales[0]), (w, w_scales)), ((x[1], x_scales[1]), (w2, w2_scales))]
        _multiply(target, out, offsets, None, terms)
    return out


def _multiply(
    target: Target,
    out: Tensor,
    offsets: Tensor | None,
    index: Tensor | None,
    terms: list[tuple[Pair, Pair]],
) -> None:
    values = [operand for (x, _), (w, _) in terms for operand in (x, w)]
    rows, (experts, n, k) = out.shape[0], values[1].shape
    gathered = () if index is None else (index,)

    def run(tile: Tile) -> None:
        operands: list[object] = []
        for (x, x_scales), (w, w_scales) in terms:
            operands.append(rows_operand(x, tile, [tile.m, tile.k], index))
            operands.append((*strided(x_scales), *gathered))
            operands += weight_operand(w, tile), strided(w_scales)
        if len(terms) == 1:
            operands += [None] * 4
        target.launch(
            fp8_mm_kernel, row_programs(target, tile, rows, experts, n),
            *operands, rows_operand(out, tile, [tile.m, tile.slice]),
            offsets, experts, rows, n, k, table_slots(experts), **_options(tile),
        )  # fmt: skip

    tiles = candidates(target, [out, *values], rows / experts)
    key = "fp8_mm", out.dtype, (experts, n, k), len(terms), len(gathered)
    run(target.choose(key, [_for_output(tile, out) for tile in tiles], run))


@custom_op("fp8_weight_grad")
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
    out = formats.empty_weight_grad(grad, x, offsets, dtype)
    if target := fp8_target(x):
        _sum_rows(target, (grad, grad_scales), (x, x_scales), offsets, count, out, add=False)
    return out


@custom_op("fp8_weight_grad_add", mutates=("buffer",))
def weight_grad_add(
    grad: Tensor,
    grad_scales: Tensor,
    x: Tensor,
    x_scales: Tensor,
    offsets: Tensor | None,
    count: int,
    buffer: Tensor,
) -> None:
    if target := fp8_target(x):
        _sum_rows(target, (grad, grad_scales), (x, x_scales), offsets, count, buffer, add=True)


def _sum_rows(
    target: Target, grad: Pair, x: Pair, offsets: Tensor | None, count: int, out: Tensor, add: bool
) -> None:
    out = out[None] if offsets is None else out
    n, k = out.shape[1:]
    grad_scales, x_scales = (scales.T.contiguous() for _, scales in (grad, x))

    def run(tile: Tile, out: Tensor) -> None:
        programs = tile.programs(target, len(out) * cdiv(n, tile.m) * cdiv(k, tile.n))
        block = [1, tile.m, tile.slice]
        target.launch(
            fp8_weight_grad_kernel, programs,
            rows_operand(grad[0], tile, [tile.m, tile.k]), grad_scales,
            weight_operand(x[0][None], tile), x_scales,
            TensorDescriptor.from_tensor(out, block) if tile.tma else strided(out),
            offsets, len(out), count, n, k, x[0].shape[1], add, **_options(tile),
        )  # fmt: skip

    def trial(tile: Tile) -> None:
        run(tile, torch.empty_like(out[:TRIAL_EXPERTS]) if add else out)

    tiles = [_for_output(tile, out) for tile in candidates(target, [grad[0], x[0], out], n)]
    run(target.choose(("fp8_weight_grad", out.dtype, out.shape, add), tiles, trial), out)


def _for_output(tile: Tile, out: Tensor) -> Tile:
    """Float32 takes twice the room on its way out."""
    return tile._replace(slice=min(tile.slice, 128 // out.itemsize))


def _options(tile: Tile) -> dict[str, object]:
    options = {name: value for name, value in tile.options().items() if name != "PRECISION"}
    return options | {"STAGES": tile.stages}
