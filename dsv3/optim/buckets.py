"""The gradients of ZeRO 0 and 1: flat float32 buffers, each reduced once a step."""

from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dsv3.optim.master import Master
from dsv3.parallel.state import Parallel
from dsv3.torch_private import all_gather, foreach_copy, local, reduce_scatter, writes_to

ALIGNMENT = 64  # Elements. Kernels want each weight and gradient to start on a whole cache line.


class Bucket:
    """Parameters whose gradients are ready together, and are summed over the same ranks.

    Under ZeRO-1 each of those ranks keeps the masters of an equal span of the buffer.
    """

    def __init__(
        self,
        named: dict[str, nn.Parameter],
        parallel: Parallel,
        dtype: torch.dtype,
        zero1: bool = True,
    ):
        name, first = next(iter(named.items()))
        self.axis, self.copies = parallel.gradient_axis(name, first), parallel.copy_axis(name)
        self.sliced = zero1 and parallel.layout.zero == 1 and self.axis.size > 1
        sizes = [local(p).numel() for p in named.values()]
        *self.starts, end = accumulate((n + -n % ALIGNMENT for n in sizes), initial=0)
        share = -(-end // self.axis.size) if self.sliced else end
        share += -share % ALIGNMENT
        self.size = share * self.axis.size if self.sliced else share
        own = share * self.axis.index if self.sliced else 0
        self.span = slice(own, own + share)
        self.work: dist.Work | None = None
        self.started = False

        self.masters = []
        for (name, p), at, size in zip(named.items(), self.starts, sizes, strict=True):
            start, stop = (min(max(edge - at, 0), size) for edge in (own, own + share))
            values = local(p).detach()
            if self.sliced:
                values = values.flatten()[start:stop].to(torch.float32, copy=True)
            elif dtype == torch.float32 and not isinstance(p, DTensor):
                values = p
            else:
                values = values.float()
            owner = parallel.owns(name, p, self.sliced)
            bounds = range(self.axis.size + 1) if self.sliced else ()
            edges = tuple(min(max(share * i - at, 0), size) for i in bounds)
            self.masters.append(Master(name, p, values, values, owner, self.sliced, start, edges))

    def allocate(self) -> None:
        """Call once the parameters have the dtype that they compute in."""
        shards = [local(master.parameter) for master in self.masters]
        self.gradient = shards[0].new_zeros(self.size, dtype=torch.float32)
        self.gradients = self._views(self.gradient)
        if self.sliced:
            self.weight = shards[0].new_zeros(self.size)
            for shard, view in zip(shards, self._views(self.weight), strict=True):
                shard.data = view.copy_(shard.detach())
        self.published = [m.own(local(m.parameter).detach()) for m in self.masters]
        for master, weights in zip(self.masters, self.published, strict=True):
            if weights.dtype != torch.float32:
                master.tensor = master.wrap(master.values)
            elif self.sliced:
                master.tensor = master.values = weights
            else:
                master.tensor = master.parameter
        self.writes = self._writes()

    def _views(self, flat: Tensor) -> list[Tensor]:
        shapes = [local(master.parameter).shape for master in self.masters]
        pairs = zip(self.starts, shapes, strict=True)
        return [flat[at : at + shape.numel()].view(shape) for at, shape in pairs]

    def _writes(self) -> list[int]:
        return [writes_to(master.parameter) for master in self.masters]

    @torch.no_grad()
    def adopt_changes(self) -> None:
        """Weights that the user has loaded or set since the last step replace their masters."""
        changes = zip(self.masters, self.published, self.writes, self._writes(), strict=True)
        for master, weights, before, now in changes:
            if now != before and weights.dtype != torch.float32:
                master.values.copy_(weights)
        self.writes = self._writes()

    def reset(self, accumulate: bool) -> None:
        """To add to reduced gradients, leave each value on one rank: it will be summed again."""
        self.started = False
        if not accumulate or self.copies.index or (self.axis.index and not self.sliced):
            self.gradient.zero_()
        else:
            self.gradient[: self.span.start] = self.gradient[self.span.stop :] = 0

    def start_reduction(self) -> None:
        if self.started or self.axis.size == 1:
            return
        self.wait()  # For the weights of a layer that never ran.
        self.started, flat, group = True, self.gradient, self.axis.group
        if self.sliced:
            self.work = reduce_scatter(flat[self.span], flat, group=group, async_op=True)
        else:
            self.work = dist.all_reduce(flat, group=group, async_op=True)

    def finish_reduction(self) -> None:
        self.wait()
        if self.copies.size > 1:
            dist.all_reduce(self.gradient[self.span], group=self.copies.group)

    @torch.no_grad()
    def start_publishing(self) -> None:
        """Bring the updated masters to the weights that the model computes with."""
        if self.published[0].dtype != torch.float32:
            foreach_copy(self.published, [master.values for master in self.masters])
        self.writes = self._writes()
        if self.sliced:
            flat, group = self.weight, self.axis.group
            self.work = all_gather(flat, flat[self.span], group, async_op=True)

    def wait(self) -> None:
        if self.work:
            self.work.wait()
        self.work = None
