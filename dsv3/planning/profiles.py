"""Short dry runs that stand for a whole job: one layer of each kind, on as few ranks as can be."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.layout import Layout
from dsv3.planning.dry_run import DryRun, Job, fake_rank, steered
from dsv3.planning.gpus import Gpu
from dsv3.planning.memory import kind_of, like_layers, observe, replay
from dsv3.planning.memory_tracker import Span, in_turn
from dsv3.planning.meter import Meter, Trace
from dsv3.planning.schedules import defers_weights
from dsv3.stages import Stage
from dsv3.training.objective import Objective

OVERLAPPED_LAYERS = 3  # In a trace of two micro-batches. The middle one stands for any more.
ROUGHLY = 0.97  # A profile's layers can add up to a little more than the real ones hold.


class Shard(NamedTuple):
    """A rank's dense weights, or its experts'."""

    trained: int  # Elements.
    frozen: int  # Bytes.
    copies: range  # The ranks that have the same.


def narrowed(job: Job) -> Job:
    """What a profile depends on: not pp, dp, the batch, the schedule, ZeRO or the overlap."""
    x = job.layout
    layout = Layout(tp=x.tp, sp=x.sp, cp=x.cp, ep=x.ep, etp=x.etp, recompute=x.recompute)
    ranks = near = layout.least_world_size
    if x.gpus_per_node and job.world_size > x.gpus_per_node:
        near = math.gcd(ranks, x.gpus_per_node)
    layout = replace(layout, dp=ranks // (x.cp * x.tp), gpus_per_node=near)
    return replace(job, layout=layout, batch_size=(layout.dp or 1) * job.micro_batch_size)


class Profile:
    """It serves every job that is the same once `narrowed`, and traces only what is asked for.

    Its layers are numbered -1 for the embedding, then one for each kind, and last all the rest.
    """

    def __init__(self, job: Job, gpu: Gpu) -> None:
        self.job, self.gpu, config = narrowed(job), gpu, job.config
        kinds = [kind_of(config, i) for i in range(config.num_hidden_layers)]
        self.kinds = list(dict.fromkeys(kinds))
        self.numbers, self.tail = [self.kinds.index(kind) for kind in kinds], len(self.kinds)
        self.together, meters = cache(self._together), []

        def meter(model: DeepseekV3) -> Meter:
            meters.append(Meter(gpu, model))
            return meters[0]

        short = replace(self.job, config=like_layers(config, self.kinds))
        observed = observe(short, 0, meter, rounds=[True])
        self.alone = meters.pop().trace
        self.spans: dict[tuple[str, int], Span] = defaultdict(Span)
        for name, _, segments in observed.parts:
            for segment in segments:
                key = name, segment.layer
                self.spans[key] = in_turn([self.spans[key], segment.span()])
        self.hidden, self.muon_flops = observed.hidden, observed.muon_flops
        self.trained, self.frozen = Counter[tuple[int, str]](), Counter[tuple[int, str]]()
        for (layer, what, kind), size in observed.static.items():
            self.trained[layer, kind] += size // 4 * (what == "gradients")
            if (job.lora or job.indexer_warmup) and what == "parameters":
                trained = observed.static[layer, "gradients", kind] // 4
                self.frozen[layer, kind] = size - trained * job.dtype.itemsize

    def _together(self, paired: bool) -> Trace:
        """Two like passes, or DualPipeV's pair, in a middle stage of expert layers."""
        indexed = any(indexer for _, indexer in self.kinds)  # A stage can't start without one.
        config = like_layers(self.job.config, [(True, indexed)] * OVERLAPPED_LAYERS)
        job = replace(self.job, config=replace(config, num_nextn_predict_layers=0))
        job = job.under(pp=3, split=(0, OVERLAPPED_LAYERS, 0), overlap=True)
        job, rank = replace(job, batch_size=6 * job.batch_size), self.job.world_size
        with fake_rank(job, rank) as (model, world):
            trainer = (_Paired if paired else DryRun)(model, job)
            meter = Meter(self.gpu, model, memory=False)
            with steered(model, job.routes(rank), world), meter.keeping():
                trainer.run_step(job, meter.announce, [True], orthogonalize=False)
        return meter.trace

    def layers(self, stage: Stage) -> list[int]:
        """Which of the profile's layers stands for each of the stage's."""
        return (
            [-1] * stage.first + [self.numbers[i] for i in stage.layers] + [self.tail] * stage.last
        )

    def shards(self, job: Job, own: list[Stage]) -> list[Shard]:
        layout, layers = job.layout, [i for stage in own for i in self.layers(stage)]
        steps = {"dense": layout.tp, "expert": layout.ep * layout.expert_tp}
        return [
            Shard(
                sum(self.trained[i, kind] for i in layers),
                sum(self.frozen[i, kind] for i in layers),
                range(0, job.world_size // layout.pp, step),
            )
            for kind, step in steps.items()
        ]

    def rough_static(self, job: Job, own: list[Stage]) -> float:
        shards = self.shards(job, own)
        total = sum(static_bytes(job, n, frozen, len(ranks)) for n, frozen, ranks in shards)
        if job.fp8 and not job.lora and job.layout.zero != 3:  # The two ends have no FP8 copies.
            ends = (i for stage in own for i in self.layers(stage) if i in (-1, self.tail))
            total -= 2 * sum(self.trained[i, "dense"] for i in ends)
        return total

    def rough_peak(self, job: Job, own: list[Stage]) -> float:
        """A little below `memory.estimate`, to say what is not worth asking it about."""
        if job.together == 1:  # DualPipeV's pairs would be lined up too coarsely here.
            job = job.under(overlap=False)
        each, halves = self.spans, ("inputs", "weights")
        split = {half: (half,) for half in halves}
        kinds = {"backward": halves} | (split if defers_weights(job.layout) else {"inputs": halves})
        spans: dict[Any, list[Span]] = defaultdict(list)
        for stage in own:
            layers = self.layers(stage) * job.together
            spans["forward", stage.number] = [each["forward", i] for i in layers]
            # A layer frees some of what its neighbour made, but a micro-batch leaves nothing.
            left = Span(-sum(each[part, i].net for i in layers for part in ("forward", *halves)))
            for kind, parts in kinds.items():
                back = [in_turn(each[part, i] for part in parts) for i in layers[::-1]]
                spans[kind, stage.number] = back + [left] * (kind != "weights")
        # Once the pipeline is full, more micro-batches hold no more.
        most = 2 * job.layout.stages * job.together * job.micro_batch_size * (job.layout.dp or 1)
        short = job if job.layout.schedule == "gpipe" else replace(job, batch_size=most)
        short = job if job.batch_size < most else short
        held = replay(short, own, lambda part, s, _: spans[part, s], self.hidden * job.together)
        return self.rough_static(job, own) + ROUGHLY * held.peak


class _Paired(DryRun):
    """DualPipeV's pair in a rank's only stage, which is half as much to trace as in its two."""

    def _run_micro_batches(self, run: Objective) -> None:
        self._forward_beside_backward(run)
        self.announce("finish", None)


def static_bytes(job: Job, trained: float, frozen: float, copies: int) -> float:
    """At least, for `trained` elements and `frozen` bytes that `copies` ranks share or repeat."""
    weight, state = job.dtype.itemsize, 4 if job.optimizer == "muon" else 8
    if job.layout.zero == 3:
        return (frozen + trained * (8 + state)) / copies
    sliced = (state + 4 * (weight < 4)) / (copies if job.layout.zero else 1)
    return frozen + trained * (weight + 2 * (job.fp8 and not job.lora) + 4 + sliced)
