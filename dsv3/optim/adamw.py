"""The default optimizer: AdamW as in DeepSeek-V3's recipe."""

from typing import Any

from torch import nn
from torch.optim import AdamW

from dsv3.model.roles import roles_of


def default_adamw(model: nn.Module, lr: float, weight_decay: float) -> AdamW:
    """It is built on the model's parameters, as a user's optimizer is."""
    groups: list[dict[str, Any]] = [{"params": []}, {"params": [], "weight_decay": 0.0}]
    roles = roles_of(model)
    for name, p in model.named_parameters():
        if p.requires_grad:
            groups[0 if roles[name].decayed else 1]["params"].append(p)
    fused = next(model.parameters()).device.type in ("cpu", "cuda")
    return AdamW(groups, lr, betas=(0.9, 0.95), weight_decay=weight_decay, fused=fused)
