"""Tokens go to their experts in FP8, and sums come back in the model's type.

Each of the two steps is the other's backward, so the gradient of the sums also travels in FP8.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from dsv3.backends import Backend
from dsv3.fp8.backend import note_rows, rows_of
from dsv3.parallel.collectives import AllToAll
from dsv3_kernels.contracts import Order
from dsv3_kernels.fp8.formats import E4M3


@dataclass(frozen=True)
class _Step(AllToAll):
    """What travels has another shape than the result, so `launch` gives a stand-in for that."""

    order: Order
    backend: Backend
    flying: list[Tensor] = field(default_factory=list)

    def start(self, *messages: Tensor) -> None:
        self.flying.extend(AllToAll.launch(self, message) for message in messages)

    def land(self) -> list[Tensor]:
        arrived = [AllToAll.settle(self, message) for message in self.flying]
        self.flying.clear()
        return arrived


class Spread(_Step):
    """[T, D] -> the tokens that come to this rank. Each is quantised once, and copied as bytes."""

    def launch(self, x: Tensor) -> Tensor:
        values, scales = rows_of(self.backend.on(x.device).fp8, x)
        tokens = self.order.pairs[: sum(self.send)] // self.order.rows.shape[1]
        self.start(*(t.index_select(0, tokens) for t in (values.view(torch.uint8), scales)))
        return x.new_empty(()).expand(sum(self.receive), x.shape[1])

    def settle(self, x: Tensor) -> Tensor:
        codes, scales = self.land()
        # The experts read the rows. The wide form is exact, and is for autograd, hooks and graphs.
        wide = self.backend.on(x.device).fp8.dequantize(codes.view(E4M3), scales, x.dtype)
        note_rows(wide, (codes.view(E4M3), scales))
        return wide


class Collect(_Step):
    """A row for each token that came here -> the sum for each of this rank's own, [T, D]."""

    def launch(self, x: Tensor) -> Tensor:
        self.start(x)
        return x.new_empty(()).expand(len(self.order.rows), x.shape[1])

    def settle(self, x: Tensor) -> Tensor:
        return self.backend.combine(self.land()[0], self.order)
