"""The default optimizer: AdamW as in DeepSeek-V3's recipe."""

from typing import Any

from torch import nn
from torch.optim import AdamW

from dsv3.model.roles import roles_of
from dsv3.optim.master import Master


def default_adamw(model: nn.Module, masters: list[Master], lr: float, weight_decay: float) -> AdamW:
    """The parameters keep the masters' order, on which users' saved `state_dict`s rely."""
    groups: list[dict[str, Any]] = [{"params": []}, {"params": [], "weight_decay": 0.0}]
    roles = roles_of(model)
    for master in masters:
        groups[0 if roles[master.name].decayed else 1]["params"].append(master.parameter)
    fused = next(model.parameters()).device.type in ("cpu", "cuda")
    return AdamW(groups, lr, betas=(0.9, 0.95), weight_decay=weight_decay, fused=fused)
