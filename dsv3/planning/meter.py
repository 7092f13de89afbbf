"""Noting the kernels, collectives and waits of a dry run, with what each asks of a GPU."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist

from dsv3.model.transformer import DeepseekV3
from dsv3.parallel import dispatch
from dsv3.parallel.state import compute_dtype
from dsv3.planning import streams
from dsv3.planning.collectives import collective_of
from dsv3.planning.gpus import Gpu
from dsv3.planning.memory_tracker import MemoryTracker
from dsv3.planning.products import Product, attention_flops, products_of
from dsv3.planning.streams import Event, Kernel, Start, Wait
from dsv3.planning.values import tensors_in
from dsv3.stages import Stage
from dsv3.torch_private import op_name
from dsv3_kernels.chunks import pair_bytes
from dsv3_kernels.twins.alike import repeats

FLOAT32_SLOWDOWN = 16  # Without tensor cores.
FP8_SPEEDUP = 1.5  # On an H100, block-scaled GEMMs are published at 1,200 TFLOP/s and up.
ATTENTION_SHARE = 0.8  # Of a matmul's FLOP/s: FlashMLA's 640 TFLOP/s, of an H800's 800.
TILE = 128  # Rows and columns of the result that an SM works on at once.
FREE = re.compile("empty|wait_tensor|_unsafe_view")  # Operations that launch nothing.
LOOKUPS = ("aten::embedding", "aten::index", "aten::index_select", "aten::gather")
READS = ("aten::_local_scalar_dense", "aten::nonzero")

Trace = dict[tuple[str, int], list[Event]]  # By the part of the step and the layer, in their order.


def traffic(op: str, size: float, ranks: Sequence[int], per_node: int) -> np.ndarray:
    """The bytes that each rank of a collective sends in its node, and to other nodes."""
    near = bisect_left(ranks, (ranks[0] // per_node + 1) * per_node)
    if op == "all_to_all":
        return size * np.array([(near - 1) / len(ranks), 1 - near / len(ranks)])
    # Within each node first, so that each of its ranks sends a part to the other nodes.
    return size * (1 + (op == "all_reduce")) * np.array([1 - 1 / near, 1 / near - 1 / len(ranks)])


def padded_flops(product: Product, sms: int) -> float:
    """What a matmul costs in whole tiles and whole waves of them: far more, if it is small."""
    (m, n, k), batch = product.mnk, product.batch
    rows: float = -(-m // TILE)
    if product.offsets is not None and product.b.ndim == 2:  # Each group has a result of its own.
        batch = len(product.offsets)
        k = -(-k // batch)
    elif product.offsets is not None:  # On average, a group's last tile is half empty.
        rows = max(rows, min(m, len(product.offsets)), m / TILE + min(m, len(product.offsets)) / 2)
    waves = -(-batch * rows * -(-n // TILE) // sms)
    return waves * sms * 2 * TILE * TILE * (k + TILE)  # Filling and storing a tile costs a step.


class Meter(MemoryTracker):
    """Watches a backward pass in its two halves, "inputs" and "weights".

    Its trace has a whole "backward" too, with each weight gradient where that would have run it.
    """

    def __init__(self, gpu: Gpu, model: DeepseekV3, memory: bool = True) -> None:
        super().__init__(model)
        self.memory = memory  # Whether to note the allocations too.
        self.gpu, self.dtype, self.aside = gpu, compute_dtype(model), False
        self.runs: dict[tuple[str, int], list[list[Event]]] = defaultdict(list)
        self.postponed: list[list[Event]] = []  # Empty until each of these jobs has run.
        self.job: list[Event] = []
        self.numbers = count()
        self.in_flight: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # By output storage.

    @contextmanager
    def keeping(self) -> Iterator[None]:
        store = self.parallel.mesh.weight_grads
        with (
            patch.object(dispatch, "_aside", self._side_stream),
            patch.object(store, "add", partial(self._postpone, store.add)),
            patch.object(store, "run", partial(self._due, store.run)),
            super().keeping(),
        ):
            yield

    @property
    def trace(self) -> Trace:
        return {key: [event for run in runs for event in run] for key, runs in self.runs.items()}

    def announce(self, name: str, stage: Stage | None) -> None:
        self._due(lambda: None)
        super().announce(name, stage)

    def _postpone(self, add: Callable[..., None], job: Callable[[], object]) -> None:
        def noted() -> None:
            self.job = events
            job()
            self.job = []

        if self.parts[-1].name == "inputs":
            self.postponed.append(events := list[Event]())
        add(noted if self.parts[-1].name == "inputs" else job)

    def _due(self, run: Callable[[], None]) -> None:
        if self.postponed:
            self.runs["backward", self.segment.layer] += self.postponed
            self.postponed = []
        run()

    @contextmanager
    def _side_stream(self, _: torch.device) -> Iterator[None]:
        self.aside = True
        yield
        self.aside = False

    def _backward_through(self, layer: int) -> None:
        if self.parts[-1].name != "pair":  # Its layers are those of its forward pass.
            super()._backward_through(layer)

    def saw(self, op: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        if self.memory:
            super().saw(op, args, kwargs, result)
        if op.is_view or op.namespace == "c10d":  # Buckets and stages are not traced at full size.
            return
        part, events = self.parts[-1].name, list(self._events(op, args, kwargs, result))
        for name in (part, "backward") if part == "inputs" else (part,):
            self.runs[name, self.segment.layer].append(events)
        if part == "weights":
            self.job += events

    def _events(self, op: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> Iterator[Event]:
        name, given, made = op_name(op), tensors_in(args), tensors_in(result)
        for tensor in given if self.in_flight else ():
            if (number := self.in_flight.pop(tensor.untyped_storage(), None)) is not None:
                yield Wait(number, self.aside)
        if collective := collective_of(op, args, kwargs, result):
            number = self.in_flight[collective.output.untyped_storage()] = next(self.numbers)
            size = max(collective.bytes, collective.details.get("received_bytes", 0))
            ranks = dist.get_process_group_ranks(collective.group)
            sizes = traffic(collective.op, size, ranks, self.parallel.layout.gpus_per_node or 1)
            yield Start(number, sizes, collective.op == "all_to_all", self.aside)
        elif FREE.search(name) or not any(t.is_meta for t in given + made):
            return
        elif name in READS or (made and not any(t.is_meta for t in made)):
            yield from [] if self.aside else [Wait(None, True)]
        else:
            yield self._kernel(op, args, kwargs, result)

    def _kernel(self, op: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> Kernel:
        name, products = op_name(op), products_of(op, args, result)
        tensors = tensors_in((result, result) if name in LOOKUPS else (args, result))
        moved = sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)
        moved += pair_bytes(name, args)
        flops = attention_flops(op, args, kwargs) / ATTENTION_SHARE
        kind = streams.ATTENTION if flops else streams.OTHER_KERNELS
        if products:
            kind, flops = streams.MATMULS, sum(padded_flops(p, self.gpu.sms) for p in products)
        if products and products[0].a_scales is not None:
            flops /= FP8_SPEEDUP
        elif self.dtype == torch.float32 or any(_by_twin(p) for p in products):
            flops *= FLOAT32_SLOWDOWN
        math, memory = flops / self.gpu.tflops / 1e12, moved / self.gpu.bandwidth / 1e9
        triton = name.startswith("dsv3::") and not name.startswith("dsv3::torch_")
        return Kernel(kind, math * repeats(), memory * repeats(), triton)


def _by_twin(product: Product) -> bool:
    """Sparse attention's twins multiply batches in float32, whatever the model's type."""
    return product.a.ndim == 3 and product.a.dtype == torch.float32
