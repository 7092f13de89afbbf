"""The same few operations, three ways. `eager.py` defines them."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, cast

import torch
from torch import Tensor, nn

from dsv3.backends.eager import Backend
from dsv3.backends.fast import TorchBackend
from dsv3.backends.own import checked
from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.files import brief
from dsv3.importing import imported

NAMES = ("auto", "eager", "torch", "triton")
AUTO_ON_GPU = "triton with cuDNN"  # What `auto` picks there. The planner asks for it without a GPU.
BackendChoice = str | Backend | type[Backend]  # A string is one of NAMES, or module:Class.


def get_backend(choice: BackendChoice) -> Backend:
    if isinstance(choice, str) and ":" not in choice:
        return _built_in(choice)
    found = imported(choice) if isinstance(choice, str) else choice
    if isinstance(found, type) and issubclass(found, Backend):
        try:
            found = found()
        except TypeError as error:
            raise UsageError(f"{brief(choice)} can't be made: {error}. Give an instance.") from None
    if not isinstance(found, Backend | Auto):
        raise UsageError(
            f"{brief(choice)} is not a backend. Subclass dsv3.Backend, dsv3.TorchBackend or "
            "dsv3.TritonBackend, and override an operation, as in "
            "grouped_mm = staticmethod(function)."
        )
    return checked(found) if isinstance(found, Backend) else cast(Backend, found)


def hand_out(model: nn.Module, choice: BackendChoice) -> Backend:
    """Give every module of the model this backend."""
    if hasattr(model, "parallel"):
        raise UsageError(
            "A parallelized model keeps its backend. Set it before parallelize, or give backend= "
            "to DeepseekV3 or load_pretrained."
        )
    backend, (_, *modules) = get_backend(choice), model.modules()
    held = {module: vars(module).get("backend") for module in modules}
    # All are made before any is set, since FP8 may refuse.
    new = {
        m: old.replaced_by(backend) for m, old in held.items() if isinstance(old, Backend | Auto)
    }
    for module, own in new.items():
        vars(module)["backend"] = own
    return backend


def _built_in(name: str) -> Backend:
    if name not in (*NAMES, AUTO_ON_GPU):
        raise UsageError(
            f"There is no backend {name!r}; use one of {', '.join(NAMES)}, or module:Class."
        )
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
    backend = get_backend(name)  # A user's is imported and checked, on any device.
    if name != "auto" and device.type == "cuda" and not backend.supports(device):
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

    def overrides(self, *operations: str) -> bool:
        return False

    def replaced_by(self, backend: Backend) -> Backend:
        return backend

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        if operation.startswith("_") or not hasattr(Backend, operation):
            raise AttributeError(operation)

        def call(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            return getattr(self.on(x.device), operation)(x, *args, **kwargs)

        return call
