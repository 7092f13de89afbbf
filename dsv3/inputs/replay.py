"""Routing replay: a layer's tokens go to the experts that they went to in an earlier call."""

from typing import Any

from torch import Tensor, nn


class Replaying(nn.Module):
    """Stands for `layer` in one call, and in that call's recomputation during backward."""

    def __init__(self, layer: nn.Module, experts: Tensor) -> None:  # [B, S, K]
        super().__init__()
        self.layer, self.experts = layer, experts

    def forward(self, *inputs: Any) -> Any:
        routers = [vars(module) for module in self.layer.modules() if "replayed" in vars(module)]
        try:
            for router in routers:
                router["replayed"] = self.experts
            return self.layer(*inputs)
        finally:
            for router in routers:
                router["replayed"] = None
