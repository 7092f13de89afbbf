"""A stable counting sort in two launches: each program counts its run of pairs, then places it."""

# Triton gives annotations a meaning of its own, so device code has only tl.constexpr.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv3_kernels.contracts import Order
from dsv3_kernels.target import Target, cdiv, custom_op, power_of_two, target_of

MAX_RUNS = 128  # Each program reads every run's counts.


def sort(ids: Tensor, groups: int) -> Order:
    """Sort the pairs of ids [T, K] stably by id. An id outside the groups, as -1, is skipped."""
    return sort_with_tokens(ids, groups)[0]


def sort_with_tokens(ids: Tensor, groups: int) -> tuple[Order, Tensor]:
    """Also each row's token, pairs // K, which spares the GEMMs' inner loops a division."""
    ids = ids.contiguous()
    offsets, pairs, rows, tokens = sort_place_op(ids, sort_count_op(ids, groups))
    return Order(offsets, pairs, rows), tokens


@triton.jit
def _run(N, BLOCK: tl.constexpr):
    length = tl.cdiv(tl.cdiv(N, tl.num_programs(0)), BLOCK) * BLOCK
    first = tl.program_id(0) * length
    return first, tl.minimum(first + length, N)


@triton.jit
def _one_hot(ids, pairs, end, G, BINS: tl.constexpr):
    """[pairs, BINS] with a 1 in each pair's bin; bin G takes the skipped ones."""
    group = tl.load(ids + pairs, pairs < end, 0).to(tl.int64)
    kept = (group >= 0) & (group < G)
    bins = tl.where(pairs < end, tl.where(kept, group, G), -1).to(tl.int32)
    return (bins[:, None] == tl.arange(0, BINS)[None, :]).to(tl.int32), kept


@triton.jit(do_not_specialize=["N"])
def sort_count_kernel(ids, counts, N, G, BLOCK: tl.constexpr, BINS: tl.constexpr):
    first, end = _run(N, BLOCK)
    seen = tl.zeros((BINS,), tl.int32)
    for start in range(first, end, BLOCK):
        seen += tl.sum(_one_hot(ids, start + tl.arange(0, BLOCK), end, G, BINS)[0], 0)
    bins = tl.arange(0, BINS)
    tl.store(counts + tl.program_id(0) * (G + 1) + bins, seen, bins <= G)


@triton.jit(do_not_specialize=["N", "K"])
def sort_place_kernel(
    ids, counts, offsets, sorted_pairs, rows, tokens, N, K, G,
    BLOCK: tl.constexpr, BINS: tl.constexpr,
):  # fmt: skip
    bins = tl.arange(0, BINS)
    total, earlier = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
    for start in range(0, tl.num_programs(0), BLOCK):
        runs = (start + tl.arange(0, BLOCK))[:, None]
        mask = (runs < tl.num_programs(0)) & (bins <= G)[None, :]
        table = tl.load(counts + runs * (G + 1) + bins[None, :], mask, 0)
        total += tl.sum(table, 0)
        earlier += tl.sum(tl.where(runs < tl.program_id(0), table, 0), 0)
    ends = tl.cumsum(total, 0)
    tl.store(offsets + bins, ends, (bins < G) & (tl.program_id(0) == 0))

    next_row = ends - total + earlier
    first, end = _run(N, BLOCK)
    for start in range(first, end, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        hot, kept = _one_hot(ids, pairs, end, G, BINS)
        row = tl.sum(hot * (next_row[None, :] + tl.cumsum(hot, 0) - 1), 1)
        next_row += tl.sum(hot, 0)
        tl.store(sorted_pairs + row, pairs, pairs < end)
        tl.store(tokens + row, pairs // K, pairs < end)
        tl.store(rows + pairs, tl.where(kept, row, -1), pairs < end)


def _blocks(target: Target, groups: int) -> tuple[int, int]:
    bins = power_of_two(groups + 1)
    return min(max(target.block // bins, 1), 512), bins


@custom_op("sort_count")
def sort_count_op(ids: Tensor, groups: int) -> Tensor:
    runs = torch.sym_min(cdiv(ids.numel() * groups, 2**13) + 1, MAX_RUNS)
    counts = ids.new_empty(runs, groups + 1, dtype=torch.int32)
    if target := target_of(ids):
        blocks = _blocks(target, groups)
        target.launch(sort_count_kernel, runs, ids, counts, ids.numel(), groups, *blocks)
    return counts


@custom_op("sort_place")
def sort_place_op(ids: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    runs, groups = counts.shape[0], counts.shape[1] - 1
    offsets, rows = counts.new_empty(groups), counts.new_empty(ids.shape)
    pairs, tokens = counts.new_empty(ids.numel()), counts.new_empty(ids.numel())
    if target := target_of(ids):
        target.launch(
            sort_place_kernel, runs, ids, counts, offsets, pairs, rows, tokens,
            ids.numel(), ids.shape[1], groups, *_blocks(target, groups),
        )  # fmt: skip
    return offsets, pairs, rows, tokens
