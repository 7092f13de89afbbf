"""Estimating a step's time, from the operations that one layer of each kind runs."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.state import compute_dtype
from dsv3.planning.collectives import collective_of
from dsv3.planning.dry_run import Job
from dsv3.planning.gpus import Gpu
from dsv3.planning.memory import kind_of, like_layers, observe, replay
from dsv3.planning.memory_tracker import MemoryTracker, Span, in_turn
from dsv3.planning.products import Product, attention_flops, products_of
from dsv3.planning.schedules import defers_weights, idle_seconds
from dsv3.planning.values import tensors_in
from dsv3.stages import Stage
from dsv3.torch_private import op_name
from dsv3_kernels.chunks import pair_bytes
from dsv3_kernels.twins.alike import repeats

PARTS = "forward", "backward", "weights"
FLOAT32_SLOWDOWN = 16  # Without tensor cores.
FP8_SPEEDUP = 1.5  # On an H100, block-scaled GEMMs are published at 1,200 TFLOP/s and up.
FREE = re.compile("empty|wait_tensor|_unsafe_view")  # Operations that touch no memory.
LOOKUPS = ("aten::embedding", "aten::index", "aten::index_select", "aten::gather")


def traffic(op: str, size: float, ranks: Sequence[int], gpu: Gpu) -> Any:
    """The seconds that a collective takes inside and between nodes, one after the other."""
    near = sum(rank // gpu.per_node == ranks[0] // gpu.per_node for rank in ranks)
    if op == "all_to_all":
        inside, between = (near - 1) / len(ranks), 1 - near / len(ranks)
    else:  # Within each node first, so that each of its ranks sends a part to the other nodes.
        rounds = 2 if op == "all_reduce" else 1
        inside, between = rounds * (1 - 1 / near), rounds * (1 / near - 1 / len(ranks))
    return {
        "traffic_in_node": size * inside / gpu.link / 1e9,
        "traffic_between_nodes": size * between / gpu.network / 1e9,
    }


class Meter(MemoryTracker):
    """Each operation takes as long as its FLOPs or its bytes need, whichever is longer."""

    def __init__(self, gpu: Gpu, seconds: dict[tuple[str, int], Any], model: DeepseekV3) -> None:
        super().__init__(model)
        self.gpu, self.seconds, self.dtype = gpu, seconds, compute_dtype(model)

    def saw(self, op: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        super().saw(op, args, kwargs, result)
        if op.is_view or FREE.search(op_name(op)):
            return
        seconds = self.seconds[
            self.parts[-1].name.replace("inputs", "backward"), self.segment.layer
        ]
        if collective := collective_of(op, args, kwargs, result):
            if op.namespace != "c10d":  # The others are the buckets', which depend on `dp`.
                ranks = dist.get_process_group_ranks(collective.group)
                seconds.update(traffic(collective.op, collective.bytes, ranks, self.gpu))
            return
        tensors = tensors_in((result, result) if op_name(op) in LOOKUPS else (args, result))
        moved = sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)
        moved += pair_bytes(op_name(op), args)
        products = products_of(op, args, result)
        flops: float = sum(p.flops for p in products)
        flops += attention_flops(op, args, kwargs)
        if products and products[0].a_scales is not None:
            flops /= FP8_SPEEDUP
        elif self.dtype == torch.float32 or any(_by_twin(p) for p in products):
            flops *= FLOAT32_SLOWDOWN
        least = max(flops / self.gpu.tflops / 1e12, moved / self.gpu.bandwidth / 1e9)
        seconds["compute"] += least * repeats()


def _by_twin(product: Product) -> bool:
    """Sparse attention's twins multiply batches in float32, whatever the model's type."""
    return product.a.ndim == 3 and product.a.dtype == torch.float32


class Profile:
    """One layer of each kind and the model's two ends, on as few ranks as can be.

    It serves every job that differs from this one only in pp, dp, the schedule and ZeRO.
    """

    def __init__(self, job: Job, gpu: Gpu) -> None:
        config, self.gpu = job.config, gpu
        kinds = (kind_of(config, i) for i in range(config.num_hidden_layers))
        self.kinds = list(dict.fromkeys(kinds))
        self.tail, config = len(self.kinds), like_layers(config, self.kinds)
        layout = replace(job.layout, pp=1, dp=None, zero=0, split=None)
        layout = layout.resolve(layout.least_world_size, config)
        short = replace(job, config=config, layout=layout)
        short = replace(short, batch_size=(layout.dp or 1) * job.micro_batch_size)
        self.seconds: dict[tuple[str, int], Any] = defaultdict(Counter)
        meter = partial(Meter, gpu, self.seconds)
        static, parts, self.hidden, self.muon_flops = observe(short, 0, meter, rounds=[True])
        self.elements = Counter[tuple[int, str]]()  # Of the weights that train.
        self.frozen = Counter[tuple[int, str]]()  # Bytes.
        for (layer, what, kind), size in static.items():
            self.elements[layer, kind] += size // 4 * (what == "gradients")
            if job.lora and what == "parameters":
                trained = static[layer, "gradients", kind] // 4
                self.frozen[layer, kind] = size - trained * job.dtype.itemsize
        self.spans: dict[tuple[str, int], Span] = defaultdict(Span)
        for name, _, segments in parts:
            for segment in segments:
                key = name.replace("inputs", "backward"), segment.layer
                self.spans[key] = in_turn([self.spans[key], segment.span()])

    def _layers(self, job: Job, stage: Stage) -> list[int]:
        """Which of the profile's layers stands for each of the stage's."""
        kinds = [self.kinds.index(kind_of(job.config, i)) for i in stage.layers]
        return [-1] * stage.first + kinds + [self.tail] * stage.last

    def _shards(self, job: Job, own: list[Stage]) -> list[tuple[int, int, range]]:
        """Dense and expert: a rank's trained elements and frozen bytes, and who holds the same."""
        layout, layers = job.layout, [i for stage in own for i in self._layers(job, stage)]
        steps = {"dense": layout.tp, "expert": layout.ep * layout.expert_tp}
        return [
            (
                sum(self.elements[i, kind] for i in layers),
                sum(self.frozen[i, kind] for i in layers),
                range(0, job.world_size // layout.pp, step),
            )
            for kind, step in steps.items()
        ]

    def _send(self, job: Job, source: Stage, target: Stage) -> dict[str, float]:
        """The seconds to hand a micro-batch on, over the slowest link that joins the stages."""
        gpu, width = self.gpu, job.world_size // job.layout.pp
        size = self.hidden / 1e9 * (source.rank != target.rank)
        low, high = sorted((source.rank, target.rank))
        if low * width // gpu.per_node == ((high + 1) * width - 1) // gpu.per_node:
            return {"traffic_in_node": size / gpu.link}
        return {"traffic_between_nodes": size / gpu.network}

    def rough_peak(self, job: Job, own: list[Stage]) -> float:
        """Near enough to `memory.estimate` to say what is not worth asking it about."""
        split = defers_weights(job.layout)
        spans: dict[tuple[str, int | None], list[Span]] = defaultdict(list)
        for stage in own:
            layers, whole = self._layers(job, stage), ("backward", "weights")
            spans["forward", stage.number] = [self.spans["forward", i] for i in layers]
            # A layer frees some of what its neighbour made, but a micro-batch leaves nothing.
            left = Span(-sum(self.spans[part, i].net for i in layers for part in PARTS))
            halves = {"inputs": whole[:1], "weights": whole[1:]} if split else {"inputs": whole}
            for kind, parts in (halves | {"backward": whole}).items():
                back = [in_turn(self.spans[part, i] for part in parts) for i in layers[::-1]]
                spans[kind, stage.number] = back + [left] * (kind != "weights")
        shards = self._shards(job, own)
        static = sum(static_bytes(job, n, frozen, len(ranks)) for n, frozen, ranks in shards)
        return static + replay(job, own, lambda part, s, _: spans[part, s], self.hidden).peak

    def stage_seconds(self, job: Job, stages: list[Stage], stage: Stage) -> dict[str, Any]:
        """For each of the PARTS of one micro-batch, by what the time goes to."""
        parts: dict[str, Any] = {part: Counter() for part in PARTS}
        for layer, count in Counter(self._layers(job, stage)).items():
            for part, seconds in parts.items():
                seconds.update(_times(count, self.seconds[part, layer]))
        for part, target in ("forward", stage.number + 1), ("backward", stage.number - 1):
            if 0 <= target < len(stages):
                parts[part].update(self._send(job, stage, stages[target]))
        if job.layout.zero == 3:  # Gathered twice, and reduced in float32, for each micro-batch.
            size = job.dtype.itemsize
            for n, frozen, ranks in self._shards(job, [stage]):
                for part, each in ("forward", size), ("backward", size + 4):
                    parts[part].update(traffic("all_gather", n * each + frozen, ranks, self.gpu))
        if not defers_weights(job.layout):
            parts["backward"].update(parts["weights"])
            parts["weights"] = Counter()
        return parts

    def step_seconds(self, job: Job, stages: list[Stage], bubble: bool = True) -> Any:
        """Of the slowest pipeline rank. No traffic is taken to hide behind compute."""
        layout, size = job.layout, job.dtype.itemsize
        by_stage = [self.stage_seconds(job, stages, stage) for stage in stages]
        by_rank = []
        for rank in range(layout.pp):
            own = [stage for stage in stages if stage.rank == rank]
            total: Any = Counter()
            for stage in own:
                for seconds in by_stage[stage.number].values():
                    total.update(_times(job.micro_batches, seconds))
            for n, _, ranks in self._shards(job, own):
                each = {0: 8, 1: 4 + size, 3: 0}[layout.zero]
                total.update(traffic("all_gather", n * each, ranks, self.gpu))
                # AdamW reads four float32 values for each master, and writes three.
                masters = n / (len(ranks) if layout.zero else 1)
                total.update({"compute": 28 * masters / self.gpu.bandwidth / 1e9})
            if job.optimizer == "muon":
                total.update(self._muon_seconds(job, own))
            by_rank.append(total)
        slowest = max(by_rank, key=Counter.total)
        sums = [{part: seconds.total() for part, seconds in parts.items()} for parts in by_stage]
        slowest["bubble"] = idle_seconds(layout, job.micro_batches, sums) if bubble else 0.0
        return slowest

    def _muon_seconds(self, job: Job, own: list[Stage]) -> Any:
        """Its work, spread evenly over a stage's ranks, and each shard's way there and back."""
        ranks, narrow = range(job.world_size // job.layout.pp), job.dtype != torch.float32
        flops = sum(self.muon_flops[i] for stage in own for i in self._layers(job, stage))
        flops *= 1 if narrow else FLOAT32_SLOWDOWN
        seconds: Any = Counter()
        seconds["compute"] = flops / len(ranks) / self.gpu.tflops / 1e12
        for n, _, copies in self._shards(job, own):
            size = n * job.dtype.itemsize
            seconds.update(traffic("all_to_all", 2 * size / len(copies), ranks, self.gpu))
            seconds.update(traffic("all_gather", size * (not job.layout.zero), copies, self.gpu))
        return seconds


def static_bytes(job: Job, trained: float, frozen: float, copies: int) -> float:
    """At least, for `trained` elements and `frozen` bytes that `copies` ranks share or repeat."""
    weight, state = job.dtype.itemsize, 4 if job.optimizer == "muon" else 8
    if job.layout.zero == 3:
        return (frozen + trained * (8 + state)) / copies
    sliced = (state + 4 * (weight < 4)) / (copies if job.layout.zero else 1)
    return frozen + trained * (weight + 2 * (job.fp8 and not job.lora) + 4 + sliced)


def _times(count: int, seconds: Any) -> dict[str, float]:
    return {kind: count * value for kind, value in seconds.items()}
