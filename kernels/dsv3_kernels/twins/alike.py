"""On meta tensors, one block of a twin's loop stands for them all.

A row of 131,072 tokens has over ten thousand blocks, which would take a planner minutes to trace.
They hold no values and differ in nothing, so one is run, and its work counts `repeats()` times.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_repeats = ContextVar("repeats", default=1.0)


def repeats() -> float:
    """How many times a real run would do the operation that is running now."""
    return _repeats.get()


@contextmanager
def _standing_for(count: float) -> Iterator[None]:
    token = _repeats.set(count)
    try:
        yield
    finally:
        _repeats.reset(token)


class Alike(torch.autograd.Function):
    """`block(*parts, keys)` over blocks of `size` queries, each of which backward makes again."""

    @staticmethod
    def forward(
        ctx: Any, block: Callable[..., Tensor], size: int, keys: Tensor, *of_queries: Tensor
    ) -> Tensor:
        ctx.save_for_backward(keys, *of_queries)
        ctx.block, ctx.size, queries = block, size, of_queries[0].shape[1]
        with _standing_for(queries / size):
            part = block(*(x[:, :size] for x in of_queries), keys)
        return _joined(part, queries)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        (keys, *of_queries), queries = ctx.saved_tensors, grad.shape[1]
        given = keys, *(x[:, : ctx.size] for x in of_queries)
        needs = ctx.needs_input_grad[2:]
        leaves = [x.detach().requires_grad_(need) for x, need in zip(given, needs, strict=True)]
        with _standing_for(queries / ctx.size), torch.enable_grad():
            part = ctx.block(*leaves[1:], leaves[0])
            part.backward(grad[:, : ctx.size])
        d_keys, *parts = (x.grad for x in leaves)
        return None, None, d_keys, *(x if x is None else _joined(x, queries) for x in parts)


def _joined(part: Tensor, queries: int) -> Tensor:
    """As in the real loop, all the blocks exist while they are copied into one tensor."""
    return part.new_empty(part.shape[0], queries, *part.shape[2:]).clone()
