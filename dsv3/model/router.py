"""Choosing experts, and keeping them evenly loaded: equations (13) to (20)."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from dsv3.backends import Backend
from dsv3.config import Config
from dsv3.model.roles import BIAS, MATRIX


class Routing(NamedTuple):
    logits: Tensor  # float32 [B, S, E]
    weights: Tensor  # float32 [B, S, K]
    experts: Tensor  # int64 [B, S, K]


class Router(nn.Module):
    roles = {"weight": MATRIX, "e_score_correction_bias": BIAS}
    e_score_correction_bias: Tensor | None  # b in (16)

    def __init__(self, config: Config, backend: Backend) -> None:
        super().__init__()
        self.config, self.backend = config, backend
        self.weight = nn.Parameter(torch.empty(config.n_routed_experts, config.hidden_size))
        bias = torch.empty(config.n_routed_experts, dtype=torch.float32)
        biased = config.topk_method == "noaux_tc" and config.router_bias
        self.register_buffer("e_score_correction_bias", bias if biased else None)

    def forward(self, x: Tensor) -> Routing:  # [B, S, D]
        c = self.config
        grouped = c.topk_method != "greedy"
        logits, weights, experts = self.backend.gate(
            x.flatten(0, 1),
            self.matrix(),
            self.e_score_correction_bias,
            top_k=c.num_experts_per_tok,
            n_group=c.n_group if grouped else 1,
            topk_group=c.topk_group if grouped else 1,
            group_score="top2" if c.topk_method == "noaux_tc" else "max",
            scoring=c.scoring_func,
            normalize=c.norm_topk_prob,
            scale=c.routed_scaling_factor,
        )
        return Routing(*(t.unflatten(0, x.shape[:2]) for t in (logits, weights, experts)))

    def matrix(self) -> Tensor:
        """The experts' centroids e in (15). An adapter adds its update to them."""
        return self.weight

    def replay(self, own: Routing, experts: Tensor) -> Routing:
        """Other experts, except where they are -1. Their weights are still (13) and (14)."""
        c, experts = self.config, experts.where(experts >= 0, own.experts)
        weights = _scores(own.logits, c).gather(-1, experts)
        if c.norm_topk_prob:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return Routing(own.logits, c.routed_scaling_factor * weights, experts)

    def update_bias(self, load: Tensor, rate: float) -> None:
        """Raise the bias of experts below the mean `load` (int64 [E]); lower it for those above."""
        if self.e_score_correction_bias is not None:
            self.e_score_correction_bias += rate * (load.sum() - len(load) * load).sign()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """The bias follows `.to()` between devices but stays float32: its steps are tiny."""
        bias = self.e_score_correction_bias
        super()._apply(fn, recurse)
        moved = self.e_score_correction_bias
        if bias is not None and moved is not None and moved.dtype != torch.float32:
            self.e_score_correction_bias = bias.to(moved.device)
        return self


def _scores(logits: Tensor, config: Config) -> Tensor:
    return logits.sigmoid() if config.scoring_func == "sigmoid" else logits.softmax(-1)  # (15)


def count_choices(experts: Tensor, live: Tensor, total: int) -> Tensor:
    """How often the `live` tokens [B, S] of each sequence chose each expert: int64 [B, E]."""
    votes = live[..., None].expand_as(experts).flatten(1).long()
    return votes.new_zeros(len(votes), total).scatter_add_(1, experts.flatten(1), votes)


def balance_loss(
    logits: Tensor,
    live: Tensor,
    config: Config,
    whole: Callable[[Tensor], Tensor] = lambda n: n,
    documents: tuple[Tensor, int] | None = None,  # Each token's [B, S], and the most in a row.
) -> Tensor:
    """(17) without α, summed over each row's documents: [B]. Even use of the experts gives 1 each.

    Given a part of each sequence, and a `whole` that sums over the parts, it is that part's share.
    """
    total, chosen = config.n_routed_experts, config.num_experts_per_tok
    scores, (number, most) = _scores(logits, config), documents or (None, 1)
    best = scores.topk(chosen).indices  # No bias, no groups.
    best = best if number is None else best + total * number[..., None]
    counts = whole(count_choices(best, live, most * total)).view(-1, most, total)
    tokens = (counts.sum(-1, keepdim=True) // chosen).clamp(min=1)
    f = total / chosen * counts / tokens  # (18)
    shares = scores / (scores.sum(-1, keepdim=True) + 1e-20)  # (19)
    shares = shares * live[..., None]
    if number is None:
        return (f * (shares.sum(1, keepdim=True) / tokens)).sum((1, 2))  # (20)
    return ((f / tokens).take_along_dim(number[..., None], 1) * shares).sum((1, 2))
