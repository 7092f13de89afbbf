"""Gradient clipping by one norm over the dense, expert and pipeline meshes."""

import torch
from torch import Tensor

from dsv3.optim.masters import Masters
from dsv3.parallel.collectives import AllReduce
from dsv3.torch_private import foreach_mul, foreach_norm


def gradient_norm(masters: Masters, device: torch.device) -> Tensor:
    """The norm of all gradients, in which each element counts once. It is the same on all ranks."""
    owned = [m.gradient for m in masters.learning if m.owner]
    norms = foreach_norm([torch.zeros(1, device=device), *owned])
    return AllReduce(masters.parallel.mesh["world"])(torch.stack(norms).square().sum()).sqrt()


def clip_gradients(masters: Masters, norm: float, limit: float | None) -> None:
    if limit and norm > limit and masters.learning:  # A stage may have nothing that trains.
        foreach_mul([m.gradient for m in masters.learning], limit / (norm + 1e-6))
