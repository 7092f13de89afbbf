"""Which modules compute in FP8, and the FP8 copies of their weights that last for a step."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dsv3.errors import UsageError
from dsv3.fp8.backend import Fp8Backend, require_fp8
from dsv3.lora.attach import lora_of
from dsv3.model.layers import MLP, Linear, RMSNorm
from dsv3.model.moe import Experts
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.state import parallel_of
from dsv3.torch_private import local, writes_to
from dsv3_kernels.fp8.formats import E4M3

# The norms stay as precise as they were. They only quantise their result for the linears after.
LATENT_NORMS = "q_a_layernorm", "kv_a_layernorm"
HIDDEN_NORMS = "input_layernorm", "post_attention_layernorm"


def projections(model: nn.Module) -> dict[str, Linear | Experts]:
    """Those of attention, the MLPs and the experts. Not the head, nor a prediction's `eh_proj`."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, Linear | Experts) and (".self_attn." in name or ".mlp." in name)
    }


def compute_in_fp8(model: DeepseekV3, on: bool = True) -> None:
    """Under `sp` a norm's result is gathered before it is read, so it quantises nothing."""
    norms = () if parallel_of(model).layout.sp else LATENT_NORMS + HIDDEN_NORMS
    modules: list[Any] = [*projections(model).values()]
    for name, module in model.named_modules():
        if isinstance(module, MLP) or (isinstance(module, RMSNorm) and name.endswith(norms)):
            modules.append(module)
    for module in modules:
        plain = getattr(module.backend, "plain", module.backend)
        module.backend = Fp8Backend(plain) if on else plain


def holds_fp8(model: nn.Module) -> bool:
    return any(weight.dtype == E4M3 for weight in model.parameters())


class Copies:
    """Each weight and its transpose in FP8: made once, and shared by a step's micro-batches.

    ZeRO-3 keeps no whole weight, so there each pass quantises what has just been gathered. So does
    a pass over an adapter's frozen base, which copies would double in size.
    """

    def __init__(self, model: DeepseekV3, on: bool) -> None:
        held, frozen = holds_fp8(model), lora_of(model) is not None
        if held and not frozen:
            raise UsageError(
                "A model loaded with fp8=True has no weights fine enough to update. Load it "
                "without that, and train it with Trainer(model, fp8=True), or give it an adapter."
            )
        if on:
            require_fp8(model.backend, next(model.parameters()).device)
        if not held:
            compute_in_fp8(model, on)
        lasting = on and not frozen and parallel_of(model).dtype is None
        self.modules: dict[str, Any] = projections(model) if lasting else {}
        self.by_layer: dict[int | None, list[str]] = {None: list(self.modules)}
        for name in self.modules:
            if name.startswith("model.layers."):
                self.by_layer.setdefault(int(name.split(".")[2]), []).append(name)
        self.made: dict[str, list[tuple[Tensor, ...]]] = {}
        self.writes: list[int] = []

    @torch.no_grad()
    def make(self, layer: int | None = None) -> None:
        """Hand a layer its copies, or all layers. Under ZeRO-1, later weights may still travel."""
        for name in self.by_layer.get(layer, ()):
            backend = self.modules[name].backend
            if not backend.copies:
                backend.sources = [local(w) for w in self.modules[name].parameters()]
                if name not in self.made:
                    self.made[name] = [backend.copy_of(w) for w in backend.sources]
                backend.copies = self.made[name]

    def _writes(self) -> list[int]:
        return [writes_to(w) for module in self.modules.values() for w in module.parameters()]

    def drop(self) -> None:
        self.made = {}

    @contextmanager
    def in_use(self, anew: bool) -> Iterator[None]:
        if not all(isinstance(module.backend, Fp8Backend) for module in self.modules.values()):
            raise UsageError("A later Trainer has turned this model's FP8 off; use that one.")
        if anew or self._writes() != self.writes:
            self.drop()
        self.writes = self._writes()
        try:
            yield
        finally:
            for module in self.modules.values():
                module.backend.copies = []
