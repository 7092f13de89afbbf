"""The mixture of experts: equation (12)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dsv3.backends import Backend
from dsv3.config import Config
from dsv3.model.layers import MLP
from dsv3.model.roles import EXPERT_STACK
from dsv3.model.router import Router, Routing


class Tokens(NamedTuple):
    x: Tensor  # [T, D]
    weights: Tensor  # [T, K]
    experts: Tensor  # [T, K]; -1 stands for an expert that lives elsewhere
    pairs: int | None = None  # how many of `experts` are not -1, where any is


class Dispatcher:
    """Brings tokens to their experts and the results back. On one device, nothing has to move."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens

    def receive(self) -> Tokens:
        return self.tokens

    def combine(self, results: Tensor) -> Tensor:
        return results


class Experts(nn.Module):
    """E SwiGLU MLPs, stacked. A token's result is the weighted sum over its chosen ones."""

    roles = dict.fromkeys(["gate_proj", "up_proj", "down_proj"], EXPERT_STACK)

    def __init__(self, config: Config, backend: Backend) -> None:
        super().__init__()
        e, d, i = config.n_routed_experts, config.hidden_size, config.moe_intermediate_size
        self.gate_proj = nn.Parameter(torch.empty(e, i, d))
        self.up_proj = nn.Parameter(torch.empty(e, i, d))
        self.down_proj = nn.Parameter(torch.empty(e, d, i))
        self.backend = backend

    def forward(self, x: Tensor, weights: Tensor, experts: Tensor, pairs: int | None) -> Tensor:
        stacks = self.gate_proj, self.up_proj, self.down_proj
        return self.backend.experts(x, weights, experts, *stacks, pairs)


class MoE(nn.Module):
    def __init__(self, config: Config, backend: Backend) -> None:
        super().__init__()
        self.gate = Router(config, backend)
        self.experts = Experts(config, backend)
        shared = config.n_shared_experts * config.moe_intermediate_size
        self.shared_experts = MLP(config.hidden_size, shared, backend) if shared else None
        self.fan_out, self.fan_in = nn.Identity(), nn.Identity()
        self.dispatch: Callable[[Tokens], Dispatcher] = Dispatcher

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:  # [B, S, D]
        routing = self.gate(x)
        x, weights, experts = (self.fan_out(t) for t in (x, routing.weights, routing.experts))
        sent = self.dispatch(Tokens(x.flatten(0, 1), weights.flatten(0, 1), experts.flatten(0, 1)))
        # The shared experts run while the tokens travel.
        shared = None if self.shared_experts is None else self.shared_experts(x)
        routed = sent.combine(self.experts(*sent.receive())).view_as(x)
        return self.fan_in(routed if shared is None else shared + routed), routing
