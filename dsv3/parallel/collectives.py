"""Differentiable collectives that start in one place and are waited for in another.

An exchange is a pair of steps: what forward does to the tensor, and what backward does to its
gradient. Both run asynchronously, so whatever lies between `start` and `wait` hides both.
"""

from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from dsv3.parallel.mesh import Axis
from dsv3.torch_private import functional_collectives as c10d


@dataclass(frozen=True, eq=False)  # torch 2.11's compiler would hash one before it has fields.
class Identity:
    """No communication. It is also the base of the other steps."""

    axis: Axis

    def launch(self, x: Tensor) -> Tensor:
        """A tensor of the result's shape, which must not be read before `settle`."""
        return x

    def settle(self, x: Tensor) -> Tensor:
        return x

    def __call__(self, x: Tensor) -> Tensor:
        return self.settle(self.launch(x)) if self.axis.size > 1 else x


class _Collective(Identity):
    @property
    def group(self) -> str:
        assert self.axis.group is not None
        return self.axis.group.group_name

    def settle(self, x: Tensor) -> Tensor:
        return c10d.wait_tensor(x)


class AllReduce(_Collective):
    def launch(self, x: Tensor) -> Tensor:
        return c10d.all_reduce(x.contiguous(), "sum", self.group)


class AllGather(_Collective):
    """[B, S, ...] from each of n ranks -> [B, n·S, ...]."""

    def launch(self, x: Tensor) -> Tensor:
        by_rank = c10d.all_gather_into_tensor(x.contiguous(), self.axis.size, self.group)
        return by_rank.view(len(x), self.axis.size * x.shape[1], *x.shape[2:])

    def settle(self, x: Tensor) -> Tensor:
        n = self.axis.size
        by_rank = super().settle(x).view(n, len(x), x.shape[1] // n, *x.shape[2:])
        return rearrange(by_rank, "n b s ... -> b (n s) ...")


class ReduceScatter(_Collective):
    """[B, n·S, ...] -> this rank's [B, S, ...] of the sum."""

    def launch(self, x: Tensor) -> Tensor:
        by_rank = rearrange(x, "b (n s) ... -> (n b) s ...", n=self.axis.size).contiguous()
        return c10d.reduce_scatter_tensor(by_rank, "sum", self.axis.size, self.group)


class Split(Identity):
    """[B, n·S, ...] -> this rank's [B, S, ...]."""

    def launch(self, x: Tensor) -> Tensor:
        return x.tensor_split(self.axis.size, 1)[self.axis.index]


@dataclass(frozen=True, eq=False)
class AllToAll(_Collective):
    """Sends `send[r]` rows to rank r, and takes `receive[r]` rows from it."""

    send: list[int]
    receive: list[int]

    def launch(self, x: Tensor) -> Tensor:
        return c10d.all_to_all_single(x.contiguous(), self.receive, self.send, self.group)


class Exchange:
    """Starts `forward` on `x`; `wait` gives the result. Its gradient goes through `backward`."""

    def __init__(self, x: Tensor, forward: Identity, backward: Identity) -> None:
        self.steps = forward, backward
        self.link, self.travelling = _Start.apply(x, *self.steps)

    def wait(self) -> Tensor:
        return _Wait.apply(self.link, self.travelling, *self.steps)


def exchange(x: Tensor, forward: Identity, backward: Identity) -> Tensor:
    if forward.axis.size == 1 or not (x.requires_grad and torch.is_grad_enabled()):
        return forward(x)
    if torch.compiler.is_compiling():  # The compiler places the waits itself.
        return _Both.apply(x, forward, backward)
    return Exchange(x, forward, backward).wait()


class _Both(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Identity, backward: Identity) -> Tensor:
        ctx.step = backward
        return forward(x).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.step(grad), None, None


class _Start(torch.autograd.Function):
    """Autograd runs through `link`, a stand-in with the shape of `x` and of its gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, forward: Identity, backward: Identity
    ) -> tuple[Tensor, Tensor]:
        ctx.step = backward
        ctx.set_materialize_grads(False)
        travelling = forward.launch(x).detach()
        ctx.mark_non_differentiable(travelling)
        return x.new_empty(()).expand_as(x), travelling

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor, None, None]:
        if isinstance(ctx.step, _Collective):
            ctx.step.axis.weight_grads.run()
        return ctx.step.settle(grad), None, None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, x: Tensor, forward: Identity, backward: Identity) -> Tensor:
        ctx.step = backward
        return forward.settle(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.step.launch(grad), None, None, None
