"""The default optimizer: AdamW as in DeepSeek-V3's recipe."""

from typing import Any

from torch import nn
from torch.optim import AdamW

from dsv3.model.roles import roles_of
from dsv3.optim.master import Master

BETAS = (0.9, 0.95)
MOMENTS = ("exp_avg", "exp_avg_sq")


def default_adamw(model: nn.Module, masters: list[Master], lr: float, weight_decay: float) -> AdamW:
    groups = decay_groups(model, masters)
    return AdamW(groups, lr, betas=BETAS, weight_decay=weight_decay, fused=can_fuse(model))


def decay_groups(model: nn.Module, masters: list[Master]) -> list[dict[str, Any]]:
    """The parameters keep the masters' order, on which users' saved `state_dict`s rely."""
    groups: list[dict[str, Any]] = [{"params": []}, {"params": [], "weight_decay": 0.0}]
    roles = roles_of(model)
    for master in masters:
        groups[0 if roles[master.name].decayed else 1]["params"].append(master.parameter)
    return groups


def can_fuse(model: nn.Module) -> bool:
    return next(model.parameters()).device.type in ("cpu", "cuda")
