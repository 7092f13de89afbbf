"""Whether rounding explains another choice of experts, or of keys."""

import torch
from torch import Tensor

from dsv3.config import Config


def merit_bounds(
    logits: Tensor, bias: Tensor | None, config: Config, noise: float, bias_error: Tensor | float
) -> tuple[Tensor, Tensor]:
    """The least and the most that each biased score [T, E] may be.

    That is for a relative error of `noise` in the logits, and a quarter of that in the scores.
    """
    logits = logits.double()
    slack = noise * logits.square().mean(-1, keepdim=True).sqrt()
    if config.scoring_func == "sigmoid":
        low, high = (logits - slack).sigmoid(), (logits + slack).sigmoid()
    else:
        low, high = (logits.softmax(-1) * (sign * slack).exp() for sign in (-1, 1))
    offset = logits.new_zeros(()) if bias is None else bias.cpu().double()
    error = bias_error + offset.abs() * torch.finfo(torch.float32).eps
    return low * (1 - noise / 4) + offset - error, high * (1 + noise / 4) + offset + error


def explains(low: Tensor, high: Tensor, experts: Tensor, config: Config) -> Tensor:
    """For each token, whether some scores within these bounds would choose its `experts` [T, K]."""
    valid = experts.clamp(0, low.shape[1] - 1)
    chosen = torch.zeros_like(low, dtype=torch.bool).scatter(1, valid, True)
    whole = (valid == experts).all(1) & (chosen.sum(1) == experts.shape[1])
    groups, kept = _groups(config)
    worst = high.where(chosen, torch.inf).amin(1, keepdim=True)
    # A group can have been kept only if none of its other experts had to beat a chosen one.
    possible = low.where(~chosen, -torch.inf).unflatten(1, (groups, -1)).amax(2) <= worst
    used = chosen.unflatten(1, (groups, -1)).any(2)
    least, most = _group_scores(low, config), _group_scores(high, config)
    best = most.where(possible, -torch.inf).where(~used, torch.inf).topk(kept).indices
    within = torch.zeros_like(used).scatter(1, best, True)
    wins = most.where(within, torch.inf).amin(1) >= least.where(~within, -torch.inf).amax(1)
    return whole & wins & (possible | ~within).all(1) & (within | ~used).all(1)


def near_tie(low: Tensor, high: Tensor, experts: Tensor, config: Config) -> Tensor:
    """For each token, whether scores within these bounds might choose other than its `experts`."""
    groups, kept = _groups(config)
    least, most = _group_scores(low, config), _group_scores(high, config)
    best = (least + most).topk(kept).indices
    within = torch.zeros_like(least, dtype=torch.bool).scatter(1, best, True)
    chosen = torch.zeros_like(low, dtype=torch.bool).scatter(1, experts, True)
    rivals = within.repeat_interleave(low.shape[1] // groups, 1) & ~chosen
    return _overlap(least, most, within, ~within) | _overlap(low, high, chosen, rivals)


def explains_keys(q: Tensor, k: Tensor, weights: Tensor, keys: Tensor, noise: float) -> Tensor:
    """For each query, whether `keys` [B·S, K] are its best, up to `noise` in their scores."""
    q, k, weights, length = q.float(), k.float(), weights.float(), k.shape[1]
    heads = range(q.shape[2])
    scores = sum(weights[..., h, None] * (q[:, :, h] @ k.mT).relu() for h in heads)
    size = (weights * q.norm(dim=-1)).norm(dim=-1, keepdim=True) * k.norm(dim=-1)[:, None]
    slack = noise * size / q.shape[-1] ** 0.5
    low, high = ((scores + sign * slack).flatten(0, 1) for sign in (-1, 1))
    visible = torch.ones(length, length, dtype=torch.bool).tril().repeat(len(q), 1)
    chosen = torch.zeros(len(keys), length + 1, dtype=torch.bool).scatter(1, keys + 1, True)[:, 1:]
    enough = chosen.sum(1) == visible.sum(1).clamp(max=keys.shape[1])
    rivals = low.where(visible & ~chosen, -torch.inf).amax(1)
    return enough & (high.where(chosen, torch.inf).amin(1) >= rivals)


def _overlap(low: Tensor, high: Tensor, winners: Tensor, losers: Tensor) -> Tensor:
    return low.where(winners, torch.inf).amin(1) <= high.where(losers, -torch.inf).amax(1)


def _groups(config: Config) -> tuple[int, int]:
    return (1, 1) if config.topk_method == "greedy" else (config.n_group, config.topk_group)


def _group_scores(merit: Tensor, config: Config) -> Tensor:
    ranked = merit.unflatten(1, (_groups(config)[0], -1)).sort(descending=True).values
    return ranked[..., : 2 if config.topk_method == "noaux_tc" else 1].sum(-1)
