"""The same few operations, three ways. `eager.py` defines them."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, cast

import torch
from torch import Tensor

from dsv3.backends.eager import Backend
from dsv3.backends.fast import TorchBackend
from dsv3.config import Config
from dsv3.errors import UsageError

NAMES = ("auto", "eager", "torch", "triton")
AUTO_ON_GPU = "triton with cuDNN"  # What `auto` picks there. The planner asks for it without a GPU.


def get_backend(name: str) -> Backend:
    if name not in (*NAMES, AUTO_ON_GPU):
        raise UsageError(f"There is no backend {name!r}; use one of {', '.join(NAMES)}.")
    if name == "eager":
        return Backend()
    if name == "auto":
        return cast(Backend, Auto())
    if name == "torch":
        return TorchBackend()
    if not find_spec("triton"):
        raise UsageError("The triton backend needs triton: `pip install triton` (Linux only).")
    from dsv3.backends.kernels import TritonBackend, TritonWithCudnn

    return TritonWithCudnn() if name == AUTO_ON_GPU else TritonBackend()


def attention_kernel(
    backend: Backend,
    config: Config,
    seq_len: int,
    cp: int,
    dtype: torch.dtype,
    device: torch.device,
) -> str:
    """Whose attention a `triton` backend runs on such rows, for commands to print."""
    width = config.qk_nope_head_dim + config.qk_rope_head_dim
    q = torch.empty(0, seq_len // cp, 1, width, dtype=dtype, device=device)
    if not backend.joins_keys(q, seq_len, config.v_head_dim):
        return "our kernel"
    return "SDPA" if dtype == torch.float32 else "cuDNN"


def require_device(name: str, device: torch.device) -> None:
    """Refuse the triton backend on a GPU where its kernels don't run."""
    if name == "triton" and device.type == "cuda" and not get_backend(name).supports(device):
        from dsv3_kernels.target import INTERPRETED, refusal

        if not INTERPRETED:
            raise UsageError(refusal(device))


class Auto:
    """Sends each operation to the backend that suits the device of its first tensor."""

    name = "auto"

    def __init__(self) -> None:
        self.plain = TorchBackend()
        usable = torch.backends.cuda.is_built() and find_spec("triton")
        self.kernels = get_backend(AUTO_ON_GPU) if usable else self.plain

    def on(self, device: torch.device) -> Backend:
        return self.kernels if self.kernels.supports(device) else self.plain

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        if operation.startswith("_") or not hasattr(Backend, operation):
            raise AttributeError(operation)

        def call(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            return getattr(self.on(x.device), operation)(x, *args, **kwargs)

        return call
