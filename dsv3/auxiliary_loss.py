"""A loss of a user's own, added from inside the model."""

from torch import Tensor, nn


class AuxiliaryLoss(nn.Module):
    """Adds a loss for each token, from anywhere in the model: call it with those losses [B, S].

    A `Trainer` adds `weight` times their mean over the scored tokens to its objective, and returns
    that mean under `name`. Modules with the same name add up. Elsewhere a call does nothing.
    """

    def __init__(self, name: str, weight: float = 1.0) -> None:
        super().__init__()
        self.name, self.weight = name, weight

    def forward(self, losses: Tensor) -> Tensor:
        return losses


def loss_names(model: nn.Module) -> list[str]:
    return list(dict.fromkeys(m.name for m in model.modules() if isinstance(m, AuxiliaryLoss)))
