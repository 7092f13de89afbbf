"""Read and write blocks through TMA or through pointers, so that each kernel is written once.

An operand reaches a kernel as a descriptor, as (pointer, strides...), or, if its rows are to be
gathered, as (pointer, strides..., index). Descriptors are made on the host: those made on the
device need an allocator, which Triton keeps in a context variable that autograd's thread lacks.
Rows get ragged descriptors, with which the hardware clips a block at its group's end.
"""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from dsv3_kernels.gemm.tiles import Tile
from dsv3_kernels.target import strided

MOST_RAGGED_ROWS = 2**30


def rows_operand(x: Tensor, tile: Tile, block: list[int], index: Tensor | None = None) -> Any:
    """For x [M, K], or x[index]."""
    if index is not None:
        return x, *x.stride(), index
    if not tile.tma:
        return strided(x)
    rows, width = x.shape
    if rows > MOST_RAGGED_ROWS:
        raise ValueError(f"The GEMMs take at most {MOST_RAGGED_ROWS} rows, not {rows}")
    return descriptor_of(x, _ragged_fields(x.dtype, width, x.stride(), *block))


def is_transposed(w: Tensor) -> bool:
    return w.stride(1) == 1


def weight_operand(w: Tensor, tile: Tile) -> Any:
    """For w [E, N, K], whichever of N and K is contiguous."""
    return stack_descriptor(w, tile.n, tile.k) if tile.tma else strided(w)


def stack_descriptor(w: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """For blocks of one matrix of w [E, N, K]. If N is the contiguous side, it describes w.mT."""
    return descriptor_of(w, _stack_fields(w.dtype, w.shape, w.stride(), rows, columns))


def descriptor_of(x: Tensor, fields: dict[str, Any]) -> TensorDescriptor:
    """Skips the constructor's checks: the fields have passed them, and the address is aligned."""
    descriptor = object.__new__(TensorDescriptor)
    descriptor.__dict__ = {**fields, "base": x}
    return descriptor


@lru_cache(1024)
def _ragged_fields(dtype: torch.dtype, width: int, strides: tuple, *block: int) -> dict[str, Any]:
    """They don't depend on the number of rows."""
    return vars(create_ragged_descriptor(outline(dtype, (1, width), strides), block))


@lru_cache(1024)
def _stack_fields(
    dtype: torch.dtype, shape: tuple, strides: tuple, rows: int, columns: int
) -> dict[str, Any]:
    order = (0, 2, 1) if strides[1] == 1 else (0, 1, 2)
    sizes, steps, block = ([v[i] for i in order] for v in (shape, strides, (1, rows, columns)))
    return vars(TensorDescriptor(outline(dtype, sizes, steps), sizes, steps, block))


def outline(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """What a descriptor reads of a tensor."""
    return SimpleNamespace(dtype=dtype, shape=shape, stride=strides.__getitem__, data_ptr=lambda: 0)


@triton.jit
def select(x, first, count, ROWS: tl.constexpr):
    """A block of rows from `first`, for `load` and `store`. Only `count` of them exist."""
    if isinstance(x, tl.tensor_descriptor):
        block = (x, to_ragged_indices(first, count, 0))
    else:
        live = tl.arange(0, ROWS) < count
        rows = first + tl.arange(0, ROWS)
        if len(x) == 4:
            rows = tl.load(x[3] + rows, live, 0)
        starts = x[0] + rows.to(tl.int64) * x[1]
        block = (starts, live, tl.cast(x[2], tl.int64))  # type: ignore[assignment]
    return block


@triton.jit
def load(block, column, width, COLUMNS: tl.constexpr):
    """Columns of the selected rows; zero past the last row and past `width`."""
    if isinstance(block[0], tl.tensor_descriptor):
        a, b, c = block[1]
        values = block[0].load([a, b, c, column])
        values = tl.reshape(values, (values.shape[2], COLUMNS))
    else:
        columns = (column + tl.arange(0, COLUMNS))[None, :]
        mask = block[1][:, None] & (columns < width)
        values = tl.load(block[0][:, None] + columns * block[2], mask, 0.0)
    return values


@triton.jit
def load_transposed(block, column, width, COLUMNS: tl.constexpr):
    if isinstance(block[0], tl.tensor_descriptor):
        values = tl.trans(load(block, column, width, COLUMNS))
    else:  # Before sm_90, a load that is transposed afterwards is not copied asynchronously.
        columns = (column + tl.arange(0, COLUMNS))[:, None]
        mask = block[1][None, :] & (columns < width)
        values = tl.load(block[0][None, :] + columns * block[2], mask, 0.0)
    return values


@triton.jit
def store(block, column, width, values):
    if isinstance(block[0], tl.tensor_descriptor):
        a, b, c = block[1]
        box = tl.reshape(values.to(block[0].dtype), (1, 1, values.shape[0], values.shape[1]))
        block[0].store([a, b, c, column], box)
    else:
        columns = (column + tl.arange(0, values.shape[1]))[None, :]
        mask = block[1][:, None] & (columns < width)
        tl.store(block[0][:, None] + columns * block[2], values, mask)


@triton.jit
def load_weight(
    w, expert, n, k, N, K, BN: tl.constexpr, BK: tl.constexpr, TRANSPOSED: tl.constexpr
):
    """w[expert, n : n + BN, k : k + BK].T"""
    if isinstance(w, tl.tensor_descriptor):
        if TRANSPOSED:
            values = tl.reshape(w.load([expert, k, n]), (BK, BN))
        else:
            values = tl.trans(tl.reshape(w.load([expert, n, k]), (BN, BK)))
    else:
        # One corner and fixed steps from it take fewer registers than a moving tile of pointers.
        corner = w[0] + expert.to(tl.int64) * w[1] + n.to(tl.int64) * w[2]
        corner += tl.cast(k, tl.int64) * w[3]
        ns, ks = tl.arange(0, BN)[None, :], tl.arange(0, BK)[:, None]
        steps = ns.to(tl.int64) * w[2] + ks.to(tl.int64) * w[3]
        values = tl.load(corner + steps, (ns < N - n) & (ks < K - k), 0.0)
    return values


@triton.jit
def slices(x, COLUMNS: tl.constexpr):
    """x as a tuple of blocks of COLUMNS, left to right. No value leaves its register."""
    if x.shape[1] == COLUMNS:
        parts = (x,)
    else:
        halves = tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1))
        left, right = tl.split(halves)
        parts = slices(left, COLUMNS) + slices(right, COLUMNS)
    return parts
