"""Every allocation of a dry run, and the work done, by part of the step and by layer."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from dsv3.model.moe import Experts, MoE
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.state import parallel_of
from dsv3.planning.sites import Sites, called_by_fsdp
from dsv3.planning.values import tensors_in
from dsv3.planning.watcher import Watcher
from dsv3.stages import Stage
from dsv3.torch_private import op_name, running_node_number
from dsv3_kernels.chunks import scratch_bytes

ACTIVATIONS = "dense", "expert"
TEMPORARY = "gathered_weights", "dispatch", "logits", "other"


class Span(NamedTuple):
    """What a stretch of work does to the bytes in use: in the end, and at most."""

    net: int = 0
    peak: int = 0


def in_turn(spans: Iterable[tuple[int, int]]) -> Span:
    level = top = 0
    for net, peak in spans:
        top = max(top, level + peak)
        level += net
    return Span(level, top)


@dataclass(eq=False)
class Allocation:
    size: int
    kind: str  # One of TEMPORARY, until it outlives the part that made it.
    part: int


@dataclass
class Segment:
    """A layer's share of a part. The embedding is layer -1; all after the layers is one more."""

    layer: int
    changes: list[tuple[Allocation, int]] = field(default_factory=list)

    def span(self, kinds: tuple[str, ...] | None = None) -> Span:
        return in_turn((n, n) for made, n in self.changes if kinds is None or made.kind in kinds)


class Part(NamedTuple):
    name: str
    stage: int | None
    segments: list[Segment]


class MemoryTracker(Watcher):
    def __init__(self, model: DeepseekV3) -> None:
        super().__init__()
        self.model, self.sites, self.parallel = model, Sites(model), parallel_of(model)
        self.parts: list[Part] = []
        self.live: dict[int, tuple[Allocation, Any]] = {}  # By the id of the storage.
        self.routed = {name for name, m in model.named_modules() if isinstance(m, MoE | Experts)}
        self.tail = model.config.num_hidden_layers

    @property
    def segment(self) -> Segment:
        return self.parts[-1].segments[-1]

    @contextmanager
    def keeping(self) -> Iterator[None]:
        decoder, resize = self.model.model, torch.UntypedStorage.resize_
        layers = {int(i): block for i, block in decoder.layers.items() if int(i) < self.tail}
        layers |= {self.tail: decoder.norm} if hasattr(decoder, "norm") else {}

        def resized(storage: Any, size: int) -> None:  # How FSDP frees and gathers weights.
            self._free(id(storage))
            resize(storage, size)
            self._allocate(storage, "gathered_weights")

        with ExitStack() as stack:
            stack.enter_context(self.sites.following())
            stack.enter_context(patch.object(torch.UntypedStorage, "resize_", resized))
            for layer, module in layers.items():
                enter = partial(self._enter, layer)
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            stack.callback(self.live.clear)
            with self:
                yield

    def announce(self, name: str, stage: Stage | None) -> None:
        self.parts.append(Part(name, stage and stage.number, []))
        if stage is None or name in ("forward", "pair"):
            self._cut(stage.layers.start - 1 if stage else -1)
        else:
            cut = self._backward_through if name in ("backward", "inputs") else self._cut
            cut(self.tail if stage.last else stage.layers.stop - 1)

    def set_apart(self, tensors: Iterable[Any]) -> None:
        """Count these in the total only."""
        for tensor in tensors:
            if found := self.live.get(id(tensor.untyped_storage())):
                found[0].kind = "static"

    def _cut(self, layer: int) -> None:
        self.parts[-1].segments.append(Segment(layer))

    def _enter(self, layer: int, _: Any, args: tuple[Tensor, ...]) -> None:
        # Otherwise backward is redoing the layer, or a second micro-batch is following the first.
        if running_node_number() is None and not self.parallel.mesh.overlap.thread:
            self._cut(layer)
            if args[0].requires_grad:  # Backward stops at the first layer that trains.
                args[0].register_hook(lambda _: self._backward_through(layer - 1))

    def _backward_through(self, layer: int) -> None:
        self._cut(layer)
        if (weight_grads := self.parallel.mesh.weight_grads).held:
            weight_grads.add(partial(self._cut, layer))

    def saw(self, op: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        receiving = self.parts[-1].name.startswith("receive")  # Into the stage's own buffers.
        if op.is_view or receiving:
            return
        given = {id(t.untyped_storage()) for t in tensors_in(*args, kwargs)}
        for tensor in tensors_in(result):
            if id(storage := tensor.untyped_storage()) not in given:
                self._allocate(storage, self._kind())
        hidden = scratch_bytes(op_name(op), args)
        if "reduce_scatter" in op_name(op) and op.namespace == "c10d" and args[1].is_cpu:
            hidden = args[1].nbytes  # Gloo reduces a copy.
        if hidden:
            scratch = Allocation(hidden, self._kind(), len(self.parts))
            self.segment.changes += [(scratch, hidden), (scratch, -hidden)]

    def _kind(self) -> str:
        if self.parallel.layout.zero == 3 and called_by_fsdp():
            return "gathered_weights"
        name = self.sites.current().call.name
        if name in self.routed:
            return "dispatch"
        return "logits" if self.segment.layer == self.tail and "." not in name else "other"

    def _allocate(self, storage: Any, kind: str) -> None:
        made = Allocation(storage.nbytes(), kind, len(self.parts))
        self.live[id(storage)] = made, weakref.ref(storage, partial(self._free, id(storage)))
        self.segment.changes.append((made, made.size))

    def _free(self, key: int, _: Any = None) -> None:
        if key in self.live:
            made = self.live.pop(key)[0]
            self.segment.changes.append((made, -made.size))
            if made.part != len(self.parts) and made.kind not in ("gathered_weights", "static"):
                made.kind = "expert" if made.kind == "dispatch" else "dense"
