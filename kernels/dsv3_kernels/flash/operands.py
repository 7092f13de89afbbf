"""Blocks of one head of a tensor [B, S, H, W], through TMA or through pointers.

An operand reaches a kernel as a descriptor or as (pointer, strides...). Device functions take
tuples of operands, with one entry for each piece, and pass over the pieces of no width.
"""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs, disable-error-code="assignment"

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from dsv3_kernels.flash.tiles import Tile, Widths
from dsv3_kernels.gemm.operands import descriptor_of, outline


def query_pieces(q: Tensor, widths: Widths) -> list[Tensor]:
    return list(q.split_with_sizes(widths[:3], -1))


def key_pieces(k: Tensor, k_rope: Tensor, widths: Widths) -> list[Tensor]:
    """The rotary key gets a dimension of heads, if it has none."""
    rotary = k_rope if k_rope.ndim == 4 else k_rope.unsqueeze(2)
    return [*k.split_with_sizes(widths[:2], -1), rotary]


def pointers(*pieces: Tensor) -> tuple:
    """A dimension of size 1 has a stride of 0, so that one rotary key serves every head."""
    return tuple([(x, *_steps(x.shape, x.stride())) for x in pieces])


@lru_cache(1024)
def _steps(shape: tuple, strides: tuple) -> tuple[int, ...]:
    return tuple(step * (n > 1) for n, step in zip(shape, strides, strict=True))


def streams(tile: Tile, widths: Widths, *pieces: Tensor) -> list[Any]:
    """One argument for each of the four pieces, since Triton 3.6 takes no descriptor in a tuple."""
    return [
        _descriptor(x, tile.n, columns) if tile.tma and columns else pointers(x)[0]
        for x, columns in zip(pieces, tile.blocks(widths), strict=True)
    ]


def _descriptor(x: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return descriptor_of(x, _fields(x.dtype, x.shape, x.stride(), rows, columns))


@lru_cache(1024)
def _fields(
    dtype: torch.dtype, shape: tuple, strides: tuple, rows: int, columns: int
) -> dict[str, Any]:
    """As [B, H, S, W]: Triton drops only a block's leading dimensions without a copy."""
    sizes = [shape[i] for i in (0, 2, 1, 3)]
    steps = [*(strides[i] if shape[i] > 1 else 16 for i in (0, 2, 1)), 1]
    return vars(TensorDescriptor(outline(dtype, sizes, steps), sizes, steps, [1, 1, rows, columns]))


@triton.jit
def place(heads, blocks, band, PARTS: tl.constexpr):
    """This program's index among all sequences' heads, its block of rows, and its part.

    Heads go in bands whose operands stay in L2. In a band, every head's block 0 comes first, and so
    on: with block 0 as the longest, the GPU ends on short programs.
    """
    program = tl.program_id(0) // PARTS
    top = program // blocks // band * band
    size, within = tl.minimum(heads - top, band), program - top * blocks
    return top + within % size, within // size, tl.program_id(0) % PARTS


@triton.jit
def _addresses(x, at, column, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    batch, head, first, length = at
    corner = x[0] + tl.cast(batch, tl.int64) * x[1] + tl.cast(head, tl.int64) * x[3]
    corner += tl.cast(first, tl.int64) * x[2] + tl.cast(column, tl.int64) * x[4]
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    mask = (rows < length - first) & (columns < WIDTH - column)
    return corner + (rows.to(tl.int64) * x[2] + columns.to(tl.int64) * x[4]), mask


@triton.jit
def load(x, at, column, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """A block, zero past the tensor's edges. `at` is (sequence, head, first row, all rows)."""
    if isinstance(x, tl.tensor_descriptor):
        head = tl.minimum(at[1], x.shape[1] - 1)
        values = tl.reshape(x.load([at[0], head, at[2], column]), (ROWS, COLUMNS))
    else:
        addresses, mask = _addresses(x, at, column, WIDTH, ROWS, COLUMNS)
        values = tl.load(addresses, mask, 0.0)
    return values


@triton.jit
def load_all(pieces, at, part, WIDTHS: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr):
    """The given part of each piece."""
    blocks = ()
    for i in tl.static_range(len(pieces)):
        if WIDTHS[i] > 0:
            blocks += (load(pieces[i], at, part * BLOCKS[i], WIDTHS[i], ROWS, BLOCKS[i]),)
        else:
            blocks += (0,)
    return blocks


@triton.jit
def zeros(ROWS: tl.constexpr, BLOCKS: tl.constexpr):
    """An accumulator for each piece."""
    sums = ()
    for i in tl.static_range(len(BLOCKS)):
        if BLOCKS[i] > 0:
            sums += (tl.zeros((ROWS, tl.constexpr(BLOCKS[i])), tl.float32),)
        else:
            sums += (0,)
    return sums


@triton.jit
def accumulate(sums, left, rights, BLOCKS: tl.constexpr, PRECISION: tl.constexpr):
    """sums + left @ right, for each piece."""
    updated = ()
    for i in tl.static_range(len(sums)):
        if BLOCKS[i] > 0:
            updated += (tl.dot(left.to(rights[i].dtype), rights[i], sums[i], PRECISION),)
        else:
            updated += (sums[i],)
    return updated


@triton.jit
def store_all(
    pieces, at, part, sums, factor, WIDTHS: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr
):
    for i in tl.static_range(len(pieces)):
        if WIDTHS[i] > 0:
            addresses, mask = _addresses(
                pieces[i], at, part * BLOCKS[i], WIDTHS[i], ROWS, BLOCKS[i]
            )
            tl.store(addresses, sums[i] * factor, mask)


@triton.jit
def product(
    lefts, rights, WIDTHS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Σ left @ right.T over the pieces: [BM, BN]. Each side is (pieces, at, their blocks).

    With a STEP the blocks hold only a part of each piece, so it reads the pieces themselves.
    """
    total = tl.zeros((BM, BN), tl.float32)
    for i in tl.static_range(len(WIDTHS)):
        if STEP > 0 and WIDTHS[i] > 0:
            for column in range(0, WIDTHS[i], STEP):
                left = load(lefts[0][i], lefts[1], column, WIDTHS[i], BM, STEP)
                right = load(rights[0][i], rights[1], column, WIDTHS[i], BN, STEP)
                total = tl.dot(left, right.T, total, PRECISION)
        elif WIDTHS[i] > 0:
            total = tl.dot(lefts[2][i], rights[2][i].T, total, PRECISION)
    return total
