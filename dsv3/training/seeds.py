"""Starting backward from further tensors, on its way through one."""

from typing import Any

import torch
from torch import Tensor


class AlsoFrom(torch.autograd.Function):
    """Gives `out` back. When backward passes through it, `other` receives `gradient`."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, other: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.saved_tensors[0], None
