"""DeepSeek-V3 in PyTorch. The names below are the public interface; all else is private."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from dsv3 import export_hook

if TYPE_CHECKING:
    from dsv3.auxiliary_loss import AuxiliaryLoss as AuxiliaryLoss
    from dsv3.backends.eager import Backend as Backend
    from dsv3.backends.fast import TorchBackend as TorchBackend
    from dsv3.backends.kernels import TritonBackend as TritonBackend
    from dsv3.checkpoint.adapter.writing import save_adapter as save_adapter
    from dsv3.checkpoint.hf.pretrained import load_pretrained as load_pretrained
    from dsv3.checkpoint.hf.pretrained import load_weights as load_weights
    from dsv3.checkpoint.hf.pretrained import save_pretrained as save_pretrained
    from dsv3.comparison.api import compare as compare
    from dsv3.config import Config as Config
    from dsv3.config.lora import Lora as Lora
    from dsv3.generation.api import generate as generate
    from dsv3.lora.attach import add_lora as add_lora
    from dsv3.model.roles import Role as Role
    from dsv3.model.rope import rotary_at as rotary_at
    from dsv3.model.transformer import DeepseekV3 as DeepseekV3
    from dsv3.parallel.layout import Layout as Layout
    from dsv3.parallel.parallelize import parallelize as parallelize
    from dsv3.parallel.routing_record import record_routing as record_routing
    from dsv3.planning.recorder import record as record
    from dsv3.training.trainer import Trainer as Trainer

__version__ = "0.1.0"

# Imported on first use, so that `dsv3 --help` doesn't wait for torch.
_EXPORTS = {
    "AuxiliaryLoss": "dsv3.auxiliary_loss",
    "Backend": "dsv3.backends.eager",
    "Config": "dsv3.config",
    "DeepseekV3": "dsv3.model.transformer",
    "Layout": "dsv3.parallel.layout",
    "Lora": "dsv3.config.lora",
    "Role": "dsv3.model.roles",
    "TorchBackend": "dsv3.backends.fast",
    "Trainer": "dsv3.training.trainer",
    "TritonBackend": "dsv3.backends.kernels",
    "add_lora": "dsv3.lora.attach",
    "compare": "dsv3.comparison.api",
    "generate": "dsv3.generation.api",
    "load_pretrained": "dsv3.checkpoint.hf.pretrained",
    "load_weights": "dsv3.checkpoint.hf.pretrained",
    "parallelize": "dsv3.parallel.parallelize",
    "record": "dsv3.planning.recorder",
    "record_routing": "dsv3.parallel.routing_record",
    "rotary_at": "dsv3.model.rope",
    "save_adapter": "dsv3.checkpoint.adapter.writing",
    "save_pretrained": "dsv3.checkpoint.hf.pretrained",
}
# `from dsv3 import *` must work without Triton, which has wheels for Linux only.
__all__ = [name for name in _EXPORTS if name != "TritonBackend" or find_spec("triton")]


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'dsv3' has no attribute {name!r}")
    return getattr(import_module(_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


export_hook.install()
