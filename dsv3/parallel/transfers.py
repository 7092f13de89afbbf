"""Communication in several hops, which goes on by itself while other work runs.

A transfer is a generator: it starts a collective, yields, and waits for it when it is resumed.
"""

from collections.abc import Callable, Generator
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from dsv3.parallel.weight_grad_store import WeightGradStore


class Wait(IntEnum):
    """What a transfer is waiting for. Only its owner waits for its last hop."""

    SHORT = 0  # Counts, or a hop inside a node.
    LONG = 1  # A hop between nodes.
    LAST = 2


Steps = Generator[Wait, None, list[Tensor]]


class Transfer:
    def __init__(self, steps: Steps) -> None:
        self.steps, self.waiting = steps, Wait.SHORT
        self.result: list[Tensor] | None = None

    @torch.no_grad()
    def resume(self) -> None:
        try:
            self.waiting = next(self.steps)
        except StopIteration as end:
            self.result = end.value


class Transfers:
    """Those that this rank has in flight, oldest first."""

    def __init__(self, weight_grads: WeightGradStore) -> None:
        self.weight_grads = weight_grads
        self.moving: dict[Transfer, Callable[[], object]] = {}

    def start(self, steps: Steps) -> Transfer:
        transfer = Transfer(steps)
        transfer.resume()
        self.moving[transfer] = self.weight_grads.wrapped(transfer.resume)
        return transfer

    def advance(self, up_to: Wait, but: Transfer | None = None) -> None:
        """Start the next hop of each, after compute that was long enough to hide this one."""
        for transfer, resume in self.moving.items():
            if transfer.waiting <= up_to and transfer is not but:
                resume()

    def finish(self, transfer: Transfer) -> list[Tensor]:
        del self.moving[transfer]
        while transfer.result is None:
            transfer.resume()
        result, transfer.result = transfer.result, []
        return result


class Trip:
    """A differentiable transfer: the gradients of what arrives go back by `backward`.

    Backward starts that where forward waited, and before it waits in its turn, runs the weight
    gradients that are due and calls `meanwhile`.
    """

    def __init__(
        self,
        transfers: Transfers,
        forward: Callable[..., Steps],
        backward: Callable[..., Steps],
        meanwhile: Callable[[], None],
        *tensors: Tensor,
    ) -> None:
        self.transfers, self.backward, self.meanwhile = transfers, backward, meanwhile
        self.learns = [x.requires_grad for x in tensors]
        self.transfer = transfers.start(forward(*(x.detach() for x in tensors)))
        self.link = _Depart.apply(self, *tensors)

    def wait(self) -> tuple[Tensor, ...]:
        return _Arrive.apply(self, vars(self).pop("link"))


class _Depart(torch.autograd.Function):
    """Its result is empty, and only makes backward come here after `_Arrive`."""

    @staticmethod
    def forward(ctx: Any, trip: Trip, *tensors: Tensor) -> Tensor:
        ctx.trip = trip
        ctx.set_materialize_grads(False)
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        trip = ctx.trip
        trip.transfers.advance(Wait.SHORT)  # The shared experts' backward has hidden that hop.
        trip.transfers.weight_grads.run()
        trip.transfers.advance(Wait.LONG, but=trip.transfer)
        trip.meanwhile()
        gradients = iter(trip.transfers.finish(trip.transfer))
        return None, *(next(gradients) if learns else None for learns in trip.learns)


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: Trip, link: Tensor) -> tuple[Tensor, ...]:
        ctx.trip, arrived = trip, [x.detach() for x in trip.transfers.finish(trip.transfer)]
        pairs = zip(arrived, trip.learns, strict=True)
        ctx.mark_non_differentiable(*(x for x, learns in pairs if not learns))
        return tuple(arrived)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        trip = ctx.trip
        wanted = (x for x, learns in zip(gradients, trip.learns, strict=True) if learns)
        trip.transfers.advance(Wait.LONG)
        trip.transfer = trip.transfers.start(trip.backward(*wanted))
        return None, None
