"""Routing replay: a layer's tokens go to the experts that they went to in an earlier call."""

from functools import partial
from threading import get_ident
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from dsv3.errors import UsageError

if TYPE_CHECKING:
    from dsv3.model.router import Router, Routing


class Replaying(nn.Module):
    """Stands for `layer` in one call, and in that call's recomputation during backward."""

    def __init__(self, layer: nn.Module, kind: type["Router"], experts: Tensor) -> None:
        super().__init__()
        self.layer, self.experts = layer, experts  # [B, S, K]
        self.routers = [module for module in layer.modules() if isinstance(module, kind)]
        if len(self.routers) != 1:
            raise UsageError("routed_experts needs one of our routers in each layer with experts.")

    def forward(self, *inputs: Any) -> Any:
        replace = partial(self._replace, get_ident())
        with self.routers[0].register_forward_hook(replace, prepend=True):
            return self.layer(*inputs)

    def _replace(self, thread: int, router: "Router", _: Any, own: "Routing") -> "Routing":
        """A micro-batch that overlaps with this one has another thread, and its own experts."""
        return router.replay(own, self.experts) if thread == get_ident() else own
