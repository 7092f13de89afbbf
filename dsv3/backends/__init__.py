"""The same few operations, three ways. `eager.py` defines them."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, cast

import torch
from torch import Tensor

from dsv3.backends.eager import Backend
from dsv3.backends.fast import TorchBackend
from dsv3.errors import UsageError

NAMES = ("auto", "eager", "torch", "triton")


def get_backend(name: str) -> Backend:
    if name not in NAMES:
        raise UsageError(f"There is no backend {name!r}; use one of {', '.join(NAMES)}.")
    if name == "eager":
        return Backend()
    if name == "auto":
        return cast(Backend, Auto())
    if name == "torch":
        return TorchBackend()
    if not find_spec("triton"):
        raise UsageError("The triton backend needs triton: `pip install triton` (Linux only).")
    from dsv3.backends.kernels import TritonBackend

    return TritonBackend()


class Auto:
    """Sends each operation to the backend that suits the device of its first tensor."""

    name = "auto"

    def __init__(self) -> None:
        self.plain = TorchBackend()
        usable = torch.backends.cuda.is_built() and find_spec("triton")
        self.kernels = get_backend("triton") if usable else self.plain

    def on(self, device: torch.device) -> Backend:
        return self.kernels if self.kernels.supports(device) else self.plain

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        if operation.startswith("_") or not hasattr(Backend, operation):
            raise AttributeError(operation)

        def call(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            return getattr(self.on(x.device), operation)(x, *args, **kwargs)

        return call
