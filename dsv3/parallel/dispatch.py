"""Tokens travel to the ranks that have their experts, and one sum for each comes back.

Where those ranks are on several nodes, a token takes two hops. It crosses once to each node, to the
rank that stands where its own does, and fans out from there. Its results are summed at that rank
before they return. In FP8, tokens travel as bytes, and so do the gradients of the sums.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv3.backends import Backend
from dsv3.fp8.dispatch import from_bytes, to_bytes
from dsv3.model.moe import Dispatcher, Tokens
from dsv3.parallel.collectives import AllToAll
from dsv3.parallel.mesh import Axis, Mesh
from dsv3.parallel.transfers import Steps, Trip, Wait
from dsv3_kernels.contracts import Order


def ranks_of(experts: Tensor, held: int, etp: int) -> Tensor:
    """[T, K] -> the ranks that have a part of each, [T, K·etp]. Each `ep` rank has `held`."""
    return ((experts // held)[..., None] * etp + torch.arange(etp, device=experts.device)).flatten(
        1
    )


def counts_of(ranks: Tensor, nodes: int, size: int) -> Tensor:
    """For each of `size` ranks, its tokens and its pairs: [size, 2].

    With several nodes, a row is a node's: its ranks' counts, and last the tokens that cross to it.
    """

    def count(places: Tensor, votes: Tensor, total: int) -> Tensor:
        return places.new_zeros(total).scatter_add_(0, places.flatten(), votes.flatten().long())

    own = [count(ranks, votes, size) for votes in (_is_first(ranks), torch.ones_like(ranks))]
    if nodes == 1:
        return torch.stack(own, 1)
    node = ranks // (size // nodes)
    crossing = count(node, _is_first(node), nodes)
    return torch.cat([torch.stack(own, 1).view(nodes, -1), crossing[:, None]], 1)


def _is_first(places: Tensor) -> Tensor:
    """Whether no earlier column of the row holds the same."""
    return ~(places[:, :, None] == places[:, None, :]).tril(-1).any(-1)


class Hop(NamedTuple):
    out: AllToAll
    order: Order  # Of the rows that leave.

    def spread(self, messages: list[Tensor], wait: Wait) -> Steps:
        tokens = self.order.pairs[: sum(self.out.send)] // self.order.rows.shape[1]
        messages[:] = [x.index_select(0, tokens) for x in messages]
        return _exchange(self.out, messages, wait)

    def collect(self, messages: list[Tensor], wait: Wait, backend: Backend) -> Steps:
        back = AllToAll(self.out.axis, self.out.receive, self.out.send)
        arrived = yield from _exchange(back, messages, wait)
        return [backend.combine(x, self.order) for x in arrived]


def _exchange(step: AllToAll, messages: list[Tensor], wait: Wait) -> Steps:
    travelling = [step.launch(x) for x in messages]
    yield wait
    messages.clear()  # Only now has the network done with them.
    return [step.settle(x) for x in travelling]


@dataclass
class Route:
    """The way of one layer's tokens. `spread` and `collect` are each other's backward."""

    mesh: Mesh
    held: int
    backend: Backend
    fp8: bool

    def __post_init__(self) -> None:
        self.between, self.inside = self.mesh.expert_hops()
        self.hops: list[Hop] = []
        self.pairs = 0  # Of tokens and this rank's experts.

    def find(self, experts: Tensor, x: Tensor, choices: Tensor) -> Steps:
        """The first `spread`, which learns the way. `choices` ends with the experts, as floats."""
        ranks, near = ranks_of(experts, self.held, self.mesh["etp"].size), self.inside.size
        steps = yield from self._sizes(ranks)
        messages, dtype = [*self._packed(x), choices], x.dtype
        del x
        if self.between.size > 1:
            messages = yield from self._hop(steps[0], ranks // near).spread(messages, Wait.LONG)
            experts = messages[-1].chunk(2, 1)[1].long()
            ranks = ranks_of(experts, self.held, self.mesh["etp"].size) - self.between.index * near
            ranks = ranks.where((ranks >= 0) & (ranks < near), -1)
        *rows, choices = yield from self._hop(steps[-1], ranks).spread(messages, Wait.LAST)
        return [self._unpacked(rows, dtype), choices]

    def spread(self, x: Tensor) -> Steps:
        messages, dtype = self._packed(x), x.dtype
        del x
        for hop in self.hops:
            wait = Wait.LAST if hop is self.hops[-1] else Wait.LONG
            messages = yield from hop.spread(messages, wait)
        return [self._unpacked(messages, dtype)]

    def collect(self, *tensors: Tensor) -> Steps:
        messages = list(tensors)
        del tensors
        for hop in reversed(self.hops):
            wait = Wait.LAST if hop is self.hops[0] else Wait.SHORT
            messages = yield from hop.collect(messages, wait, self.backend)
        return messages

    def _sizes(self, ranks: Tensor) -> Generator[Wait, None, list[AllToAll]]:
        """The layer's one wait on the host: an all-to-all needs its sizes there."""
        nodes, near = self.between.size, self.inside.size
        ours = counts_of(ranks, nodes, nodes * near)
        first = _one_row_each(self.between if nodes > 1 else self.inside)
        travelling = first.launch(ours)
        yield Wait.SHORT
        with _aside(ours.device):
            theirs, table = first.settle(travelling), []
            if nodes > 1:
                table = [ours[:, -1], theirs[:, -1]]
                ours = theirs[:, :-1].sum(0).view(near, 2)
                theirs = _one_row_each(self.inside)(ours)
            table += [ours[:, 0], *theirs.unbind(1)]
            numbers = iter(torch.cat(table).tolist())
        *crossing, send, receive, pairs = ([next(numbers) for _ in range(len(x))] for x in table)
        self.pairs, last = sum(pairs), AllToAll(self.inside, send, receive)
        return [AllToAll(self.between, *crossing), last] if crossing else [last]

    def _hop(self, out: AllToAll, places: Tensor) -> Hop:
        order = self.backend.sort(places.where(_is_first(places), -1), out.axis.size)
        self.hops.append(Hop(out, order))
        return self.hops[-1]

    def _packed(self, x: Tensor) -> list[Tensor]:
        return to_bytes(self.backend, x) if self.fp8 else [x]

    def _unpacked(self, rows: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return from_bytes(self.backend, rows[0], rows[1], dtype) if self.fp8 else rows[0]


def _one_row_each(axis: Axis) -> AllToAll:
    return AllToAll(axis, [1] * axis.size, [1] * axis.size)


def _aside(device: torch.device) -> AbstractContextManager:
    """A stream on which the host can wait for counts, and not for the compute queued since."""
    return torch.cuda.stream(_side_stream(device)) if device.type == "cuda" else nullcontext()


_side_stream = cache(torch.cuda.Stream)


class AllToAllDispatcher(Dispatcher):
    """Under `overlap`, it hands the turn to the other micro-batch whenever tokens have left."""

    def __init__(self, tokens: Tokens, route: Route) -> None:
        self.route, mesh = route, route.mesh
        self.transfers, self.switch = mesh.transfers, mesh.overlap.switch
        choices = torch.cat([tokens.weights, tokens.experts.float()], 1)
        ways = partial(route.find, tokens.experts), route.collect, self.switch
        self.sent = Trip(self.transfers, *ways, tokens.x, choices)
        if not mesh.overlap.running:  # The tokens leave at once, and the shared experts hide them.
            self.transfers.advance(Wait.SHORT)
        self.switch()

    def receive(self) -> Tokens:
        self.transfers.advance(Wait.SHORT)
        (x, choices), held = self.sent.wait(), self.route.held
        weights, experts = choices.chunk(2, 1)
        experts = experts.detach().long() - self.route.mesh["ep"].index * held
        here = (experts >= 0) & (experts < held)
        return Tokens(x, weights, experts.where(here, -1), self.route.pairs)

    def combine(self, results: Tensor) -> Tensor:
        self.transfers.advance(Wait.LONG)
        ways = self.route.collect, self.route.spread, self.switch
        returning = Trip(self.transfers, *ways, results)
        self.switch()
        return returning.wait()[0]


class SplitDispatcher(Dispatcher):
    """The `tp` ranks hold the same tokens: each sends a share, and gives zeros for the others."""

    def __init__(
        self, tokens: Tokens, axis: Axis, dispatch: Callable[[Tokens], Dispatcher]
    ) -> None:
        total = len(tokens.x)
        start, stop = (total * n // axis.size for n in (axis.index, axis.index + 1))
        self.padding = (0, 0, start, total - stop)
        x, weights, experts = (t[start:stop] for t in tokens[:3])
        self.inner = dispatch(Tokens(x, weights, experts))

    def receive(self) -> Tokens:
        return self.inner.receive()

    def combine(self, results: Tensor) -> Tensor:
        return F.pad(self.inner.combine(results), self.padding)
