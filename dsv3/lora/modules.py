"""Linears, routers and routed experts whose frozen weight W computes as W + scale · B · A.

The factors A and B are parameters beside W. They start in float32 whatever type W has, so that a
`Trainer` takes exact masters from them, and they never compute in FP8.
"""

from typing import Any

from torch import Tensor

from dsv3.backends.cheap import cheap
from dsv3.backends.own import refuse
from dsv3.fp8.weights import HeldExperts, HeldLinear
from dsv3.model.layers import Linear
from dsv3.model.moe import Experts
from dsv3.model.roles import Role
from dsv3.model.router import Router

# The factors of each kind of matrix: A, and then the B of each part of its rows. As in PEFT, an
# expert's gate and up projections are one matrix, and so share their A.
PLAIN = "lora_A", "lora_B"
STACKED = {
    "gate_up_proj": ("lora_A_gate_up", "lora_B_gate", "lora_B_up"),
    "down_proj": ("lora_A_down", "lora_B_down"),
}
FACTORS = frozenset(PLAIN).union(*STACKED.values())


def _roles(*kinds: tuple[str, ...], expert: bool = False) -> dict[str, Role]:
    """B starts at zero, so that a fresh adapter changes nothing."""
    return {
        name: Role(expert, init="zeros" if position else "normal")
        for factors in kinds
        for position, name in enumerate(factors)
    }


class Adapted:
    """A module that has an adapter."""

    lora_scales: dict[str, float]  # By the name of A.


class LoraLinear(Adapted, Linear):
    roles = Linear.roles | _roles(PLAIN)
    lora_A: Tensor  # [rank, in]
    lora_B: Tensor  # [out, rank]

    def forward(self, x: Tensor) -> Tensor:
        out, linear = super().forward(x), self.backend.on(x.device).linear
        low = linear(x, _like(self.lora_A, x)) * self.lora_scales["lora_A"]
        return out + linear(low, _like(self.lora_B, low))


class LoraRouter(Adapted, Router):
    """Its matrix is small, and the logits need float32, so the update is added to the matrix."""

    roles = Router.roles | _roles(PLAIN)
    lora_A: Tensor
    lora_B: Tensor

    def matrix(self) -> Tensor:
        update = self.lora_B.float() @ self.lora_A.float()
        return self.weight + update * self.lora_scales["lora_A"]


class LoraExperts(Adapted, Experts):
    """The expert layer as separate grouped products, with a thin pair beside each."""

    roles = Experts.roles | _roles(*STACKED.values(), expert=True)

    def forward(self, x: Tensor, weights: Tensor, experts: Tensor, pairs: int | None) -> Tensor:
        fix = "Override grouped_mm instead, or leave experts out of LoRA's targets."
        refuse(self.backend, ("experts",), "An adapter on the routed experts", fix)
        plain = self.backend.on(x.device)
        order = plain.sort(experts, self.down_proj.shape[0])
        rows, ends = cheap(plain.gather, x, order, pairs), order.offsets
        gate, up = (self.project(name, rows, ends) for name in ("gate_proj", "up_proj"))
        gate, up = self._updated("gate_up_proj", rows, ends, gate, up)
        # The rows of skipped pairs may hold garbage, which `where` keeps out of the gradient.
        scale = weights.where(experts >= 0, 0).flatten().index_select(0, order.pairs[:pairs])
        hidden = cheap(Tensor.mul, cheap(plain.swiglu, gate, up), scale[:, None].type_as(gate))
        (out,) = self._updated("down_proj", hidden, ends, self.project("down_proj", hidden, ends))
        return plain.combine(out, order).type_as(x)

    def project(self, name: str, rows: Tensor, offsets: Tensor) -> Tensor:
        return self.backend.grouped(rows, getattr(self, name), offsets)

    def _updated(self, matrix: str, rows: Tensor, offsets: Tensor, *outs: Tensor) -> list[Tensor]:
        a, *bs = STACKED[matrix]
        if a not in self.lora_scales:
            return list(outs)
        grouped = self.backend.on(rows.device).grouped
        low = grouped(rows, _like(getattr(self, a), rows), offsets) * self.lora_scales[a]
        return [
            out + grouped(low, _like(getattr(self, b), low), offsets)
            for out, b in zip(outs, bs, strict=True)
        ]


class LoraHeldLinear(LoraLinear, HeldLinear):
    pass


class LoraHeldExperts(LoraExperts, HeldExperts):
    roles = LoraExperts.roles | HeldExperts.roles

    def project(self, name: str, rows: Tensor, offsets: Tensor) -> Tensor:
        return self.product(name, rows, offsets)


ADAPTED: dict[type, Any] = {
    Linear: LoraLinear,
    HeldLinear: LoraHeldLinear,
    Router: LoraRouter,
    Experts: LoraExperts,
    HeldExperts: LoraHeldExperts,
}


def is_factor(name: str) -> bool:
    """Whether the parameter of this name is an adapter's."""
    return name.rpartition(".")[2] in FACTORS


def _like(factor: Tensor, x: Tensor) -> Tensor:
    """A `Trainer` has cast it already, and it then keeps the sink for its gradient."""
    return factor if factor.dtype == x.dtype else factor.to(x.dtype)
