"""out[e] = grad[rows of e].T @ x[rows of e], stored, or added to a float32 buffer.

One program sums all the rows of a tile, so the result has the same bits on every run.
"""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.gemm.operands import (
    is_transposed,
    load,
    load_transposed,
    rows_operand,
    select,
    slices,
    stack_descriptor,
)
from dsv3_kernels.gemm.schedule import banded, group_rows
from dsv3_kernels.gemm.tiles import Tile, candidates
from dsv3_kernels.target import Target, cdiv, custom_op, power_of_two, strided, target_of

TRIAL_EXPERTS = 4  # Trials add to a scratch buffer of this many experts, never to the real one.


@triton.jit
def write_block(out, expert, n, k, N, K, values, ADD: tl.constexpr):
    if isinstance(out, tl.tensor_descriptor):
        block = tl.reshape(values.to(out.dtype), (1, values.shape[0], values.shape[1]))
        if ADD:  # The copy engine adds in L2, while the program goes on. There is no other writer.
            out.atomic_add([expert, n, k], block)
        else:
            out.store([expert, n, k], block)
    else:
        ns = (n + tl.arange(0, values.shape[0]))[:, None]
        ks = (k + tl.arange(0, values.shape[1]))[None, :]
        at = out[0] + expert.to(tl.int64) * out[1] + ns.to(tl.int64) * out[2]
        at += ks.to(tl.int64) * out[3]
        if ADD:
            values += tl.load(at, (ns < N) & (ks < K), 0.0)
        tl.store(at, values, (ns < N) & (ks < K))


@triton.jit(do_not_specialize=["E", "M"])
def weight_grad_kernel(
    grad, x, out, offsets, E, M, N, K, ADD: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, BS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    down, across = tl.cdiv(N, BM), tl.cdiv(K, BN)
    for index in range(tl.program_id(0), E * down * across, tl.num_programs(0)):
        expert = index // (down * across)
        row, column = banded(index % (down * across), down, across)
        first, count = group_rows(offsets, expert, E, M)
        total = tl.zeros((BM, BN), tl.float32)
        for done in range(0, count, BK):
            # Both sides are zero past the group's end, as 0 × NaN is NaN.
            left = load_transposed(select(grad, first + done, count - done, BK), row * BM, N, BM)
            right = load(select(x, first + done, count - done, BK), column * BN, K, BN)
            total = tl.dot(left, right, total, PRECISION)
        parts = slices(total, BS)
        for i in tl.static_range(BN // BS):
            write_block(out, expert, row * BM, column * BN + i * BS, N, K, parts[i], ADD)


@custom_op("weight_grad")
def weight_grad_op(
    grad: Tensor, x: Tensor, offsets: Tensor, grad_index: Tensor | None, x_index: Tensor | None
) -> Tensor:
    """grad [M, N], x [M, K] -> [E, N, K]. With an index [M], an operand stands for its gather."""
    out = x.new_empty(offsets.shape[0], grad.shape[1], x.shape[1])
    if target := target_of(x):
        _launch(target, grad, x, offsets, grad_index, x_index, out, add=False)
    return out


@custom_op("weight_grad_add", mutates=("buffer",))
def weight_grad_add_op(
    grad: Tensor,
    x: Tensor,
    offsets: Tensor,
    grad_index: Tensor | None,
    x_index: Tensor | None,
    buffer: Tensor,
) -> None:
    shape = [offsets.shape[0], grad.shape[1], x.shape[1]]
    if buffer.dtype != torch.float32 or list(buffer.shape) != shape:
        got = f"{buffer.dtype} {list(buffer.shape)}"
        raise ValueError(f"The gradient buffer must be torch.float32 {shape}, not {got}")
    if target := target_of(x):
        _launch(target, grad, x, offsets, grad_index, x_index, buffer, add=True)


def _launch(
    target: Target,
    grad: Tensor,
    x: Tensor,
    offsets: Tensor,
    grad_index: Tensor | None,
    x_index: Tensor | None,
    out: Tensor,
    add: bool,
) -> None:
    rows, (experts, n, k) = (grad if grad_index is None else grad_index).shape[0], out.shape
    gathered = grad_index is not None, x_index is not None

    def run(tile: Tile, out: Tensor) -> None:
        by_tma, count = tile.tma and not is_transposed(out), out.shape[0]
        target.launch(
            weight_grad_kernel, tile.programs(target, count * cdiv(n, tile.m) * cdiv(k, tile.n)),
            rows_operand(grad, tile, [tile.k, tile.m], grad_index),
            rows_operand(x, tile, [tile.k, tile.n], x_index),
            stack_descriptor(out, tile.m, tile.slice) if by_tma else strided(out),
            offsets, count, rows, n, k, add, **tile.options(),
        )  # fmt: skip

    def trial(tile: Tile) -> None:
        run(tile, torch.empty_like(out[:TRIAL_EXPERTS]) if add else out)

    tiles = candidates(target, [grad, x, out], rows / experts, sums_rows=True)
    key = "weight_grad", x.dtype, out.shape, gathered, add
    run(target.choose(key, _adapted(tiles, n, k, any(gathered), add), trial), out)


@lru_cache(256)
def _adapted(tiles: tuple[Tile, ...], n: int, k: int, gathers: bool, add: bool) -> tuple[Tile, ...]:
    def adapted(tile: Tile) -> Tile:
        return tile._replace(
            m=min(tile.m, max(power_of_two(n), 16)),
            # A row's index must arrive before the row, and Triton splits the stages between them.
            stages=2 * tile.stages - 1 if gathers else tile.stages,
            slice=tile.slice // 2 if add else tile.slice,  # Float32 takes twice the room.
        ).fitted(k, tile.k)

    return tuple(map(adapted, tiles))
