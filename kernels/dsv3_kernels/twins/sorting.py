"""Sort tokens into groups and back. Nothing here waits on the host or adds with atomics."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv3_kernels.contracts import Order
from dsv3_kernels.registration import recording
from dsv3_kernels.twins.pointwise import widen


def sort(ids: Tensor, groups: int) -> Order:
    """Sort the pairs of ids [T, K] stably by id. An id outside the groups, as -1, is skipped."""
    flat = ids.flatten().int()
    kept = (flat >= 0) & (flat < groups)
    keys, pairs = flat.where(kept, groups).sort(stable=True)
    every_group = torch.arange(groups, dtype=torch.int32, device=ids.device)
    offsets = torch.searchsorted(keys, every_group, right=True, out_int32=True)
    every_row = torch.arange(flat.shape[0], dtype=torch.int32, device=ids.device)
    rows = every_row.scatter(0, pairs, every_row).where(kept, -1)
    return Order(offsets, pairs.int(), rows.view(ids.shape))


def gather(x: Tensor, order: Order, size: int | None = None) -> Tensor:
    """x [T, D] -> each row's token [size or T * K, D]. The rows of skipped pairs are zero."""
    return (_spread if recording() else _Gather.apply)(x, order.pairs[:size], order.rows)


def combine(rows: Tensor, order: Order, weights: Tensor | None = None) -> Tensor:
    """Sum each token's rows, times its weights [T, K], in float32 -> [T, D]."""
    if recording():
        kept = (order.rows >= 0) & (order.rows < rows.shape[0])
        terms = widen(F.pad(rows, (0, 0, 0, 1))[order.rows.where(kept, -1)])
        terms = terms if weights is None else terms * weights.where(kept, 0)[..., None]
        return terms.sum(1).to(rows.dtype)
    return _Combine.apply(rows, weights, order.pairs[: rows.shape[0]], order.rows)


def _spread(x: Tensor, pairs: Tensor, rows: Tensor) -> Tensor:
    kept = rows.flatten().index_select(0, pairs) >= 0
    # One row of zeros after x is cheaper than a pass that masks the result.
    tokens = (pairs // rows.shape[1]).where(kept, x.shape[0])
    return F.pad(x, (0, 0, 0, 1)).index_select(0, tokens)


def _sum(values: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    size, kept = values.shape[0], (rows >= 0) & (rows < values.shape[0])
    if size == 0:
        return values.new_zeros(rows.shape[0], values.shape[1])
    # Each token is a bag of its kept pairs. What is left over fills one more bag, to be dropped.
    slots = (kept.flatten().cumsum(0) - 1).where(kept.flatten(), size)
    starts = F.pad(kept.sum(1).cumsum(0), (1, 0)).int()

    def packed(x: Tensor) -> Tensor:
        return x.new_zeros(size + 1).scatter(0, slots, x.flatten())[:size]

    table = values if weights is None else widen(values)
    factors = None if weights is None else packed(weights.to(table.dtype))
    bags = F.embedding_bag(packed(rows), table, starts, mode="sum", per_sample_weights=factors)
    return bags[:-1].to(values.dtype, copy=True)


class _Gather(torch.autograd.Function):
    """Autograd's own rule for index_select adds with atomics, in another order on each run."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, pairs: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(pairs, rows)
        return _spread(x, pairs, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        pairs, rows = ctx.saved_tensors
        return _Combine.apply(grad.contiguous(), None, pairs, rows), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weights: Tensor | None, pairs: Tensor, rows: Tensor
    ) -> Tensor:
        ctx.save_for_backward(None if weights is None else values, weights, pairs, rows)
        return _sum(values.detach(), rows, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        values, weights, pairs, rows = ctx.saved_tensors
        if weights is None:
            return _Gather.apply(grad, pairs, rows), None, None, None
        spread = _Gather.apply(widen(grad), pairs, rows)
        factors = weights.where(rows >= 0, 0).flatten().index_select(0, pairs)
        dots = F.pad((spread * values).sum(-1), (0, 1))  # Row -1 reads the zero at the end.
        return (spread * factors[:, None]).to(grad.dtype), dots[rows].to(weights.dtype), None, None
