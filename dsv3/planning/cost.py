"""Estimating a step's time, from a profile's layers in the order of the pipeline's schedule."""

from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from dsv3.parallel.layout import overlaps
from dsv3.planning import streams
from dsv3.planning.dry_run import Job
from dsv3.planning.meter import FLOAT32_SLOWDOWN, traffic
from dsv3.planning.profiles import OVERLAPPED_LAYERS, Profile
from dsv3.planning.schedules import Turn, busy_turns, defers_weights, step_seconds
from dsv3.planning.streams import BUSY, EXPOSED, WAITS, Times, elapsed, least, no_time, play
from dsv3.stages import Stage

# For each master: its gradient's norm, AdamW's four reads and three writes, and the weight's copy.
UPDATE_BYTES = 4 + 28 + 6
REDONE = 0.7  # At least, of a layer's forward pass. Recomputation stops at the last tensor kept.


class Step(NamedTuple):
    times: Times  # Of the busiest pipeline rank.
    bubble: float

    @property
    def seconds(self) -> float:
        return elapsed(self.times) + self.bubble

    @property
    def parts(self) -> dict[str, float]:
        return dict(zip(streams.NAMES, self.times.tolist(), strict=False)) | {"bubble": self.bubble}

    @property
    def hidden_traffic(self) -> float:
        return float(np.maximum(self.times[BUSY] - self.times[EXPOSED], 0).sum())


class Cost:
    """The times of the jobs that one profile serves."""

    def __init__(self, profile: Profile, efficiency: streams.Efficiency = streams.FITTED) -> None:
        self.profile, self.gpu, self.efficiency = profile, profile.gpu, efficiency
        self.layer, self.ideal = cache(self._layer), cache(self._ideal)
        self.overlapped = cache(self._overlapped)

    def step(self, job: Job, stages: list[Stage], ideal: bool = False) -> Step:
        """With `ideal` it is a bound, which needs no trace of two micro-batches."""
        layout, count = job.layout, job.micro_batches / job.together
        turn, by_rank, once = self.turns(job, stages, ideal), [], []
        for rank in range(layout.pp):
            once.append(self._once_a_step(job, [s for s in stages if s.rank == rank], turn))
            found = busy_turns(layout, int(count) or 1, rank)
            odd = count / (int(count) or 1)  # Without a pipeline, the last may have no partner.
            by_rank.append(once[-1] + odd * sum(n * turn(x) for x, n in found.items()))
        busiest = max(by_rank, key=elapsed)
        if layout.pp == 1:
            return Step(busiest, 0.0)
        timed = partial(step_seconds, layout, int(count), cache(lambda x: elapsed(turn(x))))
        total = timed()
        bubble = max(total + max(map(elapsed, once)) - elapsed(busiest), 0.0)
        if (delays := self.delays(job, stages)).any():  # What they add is traffic, not bubble.
            added = timed(delays.sum(1).tolist()) - total
            busiest = busiest + _waited(added * delays.sum(0) / delays.sum())
        return Step(busiest, bubble)

    def least_seconds(self, job: Job, stages: list[Stage]) -> float:
        """A quick bound on the step, under as much recomputation as the profile's or more."""
        by_rank, ahead, fill = [no_time() for _ in range(job.layout.pp)], 0.0, []
        redone = job.layout.recompute == "full" and self.profile.job.layout.recompute == "none"
        layer = self.ideal if overlaps(job.layout) else self.layer
        for stage in stages:
            forward, backward = (self._sum(part, stage, layer) for part in ("forward", "backward"))
            by_rank[stage.rank] += forward + backward
            if redone:
                layers = stage._replace(first=False, last=False)
                by_rank[stage.rank] += REDONE * self._sum("forward", layers, layer)
            if job.layout.zero == 3:
                seconds = self._zero(job, stage, 2 * job.dtype.itemsize + 4, 2)
                by_rank[stage.rank][BUSY] += seconds / job.together
            fill.append(ahead)  # Before the rank's first micro-batch arrives.
            ahead += elapsed(forward) * job.together
        work = (max(least(times), elapsed(times)) for times in by_rank)
        return max(job.micro_batches * x + wait for x, wait in zip(work, fill, strict=False))

    def turns(self, job: Job, stages: list[Stage], ideal: bool = False) -> Callable[[Turn], Times]:
        """The times of each thing that the schedule has a rank do."""

        @cache
        def turn(actions: Turn) -> Times:
            passes = [(part, stages[number]) for part, number in actions]
            part = "pair" if len(passes) > 1 else passes[0][0]
            together = job.together * len(passes) > 1 and part != "weights"
            layer = self.ideal if together and ideal else self.layer
            times = job.together * sum((self._sum(*x, layer) for x in passes), no_time())
            layers = min(self._expert_layers(job, stage) for _, stage in passes)
            if together and layers and not ideal:
                times = self._hidden(times, part, layers)
            times[streams.HOST] += max(least(times) - elapsed(times), 0)
            for part, stage in passes:
                times = times + self._around(job, stages, part, stage, times)
            return times

        return turn

    def delays(self, job: Job, stages: list[Stage]) -> np.ndarray:
        """From each stage to the next, by link, under schedules that send while they go on."""
        looped = job.layout.stages > job.layout.pp
        return np.reshape([self._send(job, a, b) * looped for a, b in pairwise(stages)], (-1, 2))

    def _layer(self, part: str, layer: int) -> Times:
        """After one of its own kind, so that the host is as far ahead as it usually is."""
        events = self.profile.alone.get((part, layer), [])
        return play([events, events], self.gpu, self.efficiency)[1]

    def _ideal(self, part: str, layer: int) -> Times:
        """The same if all of the experts' traffic hides, and the host is always ahead."""
        events = self.profile.alone.get((part, layer), [])
        kept = [x for x in events if not (isinstance(x, streams.Start) and x.tokens)]
        times = play([kept], self.gpu, self.efficiency, launching=False)[0]
        whole = self.layer(part, layer)
        times[EXPOSED] += streams.CONTENTION * (whole - times)[BUSY].max() / 2
        times[BUSY.start :] = whole[BUSY.start :]
        return times

    def _sum(self, part: str, stage: Stage, layer: Callable[[str, int], Times]) -> Times:
        counts = Counter(self.profile.layers(stage)).items()
        return sum((n * layer(part, number) for number, n in counts), no_time())

    def _expert_layers(self, job: Job, stage: Stage) -> int:
        config = job.config
        more = range(stage.layers.stop, stage.layers.stop + config.num_nextn_predict_layers)
        return sum(map(config.has_experts, [*stage.layers, *(more if stage.last else ())]))

    def _overlapped(self, part: str) -> tuple[Times, Times]:
        """Two micro-batches' times in each layer, and what the two ends of their stage add."""
        trace = self.profile.together(part == "pair")
        own = {layer: events for (name, layer), events in trace.items() if name == part}
        times = dict(zip(own, play(own.values(), self.gpu, self.efficiency), strict=True))
        total = sum(times.values(), no_time())
        # A backward pass that redoes its layers takes twice as many turns as the forward pass.
        steady = 1 in times and not (part == "pair" and self.profile.job.layout.recompute == "full")
        each = times[1] if steady else total / OVERLAPPED_LAYERS
        return each, total - OVERLAPPED_LAYERS * each

    def _hidden(self, times: Times, part: str, layers: int) -> Times:
        """`times` of two micro-batches, with the waits of `layers` as they are under overlap."""
        kind, times = self.profile.kinds.index(max(self.profile.kinds)), times.copy()
        parts = ("forward", "backward") if part == "pair" else (part, part)
        each, ends = self.overlapped(part)
        change = layers * (each - sum(self.layer(x, kind) for x in parts)) + ends
        times[WAITS] = np.maximum(times + change, 0)[WAITS]
        return times

    def _around(self, job: Job, stages: list[Stage], part: str, stage: Stage, own: Times) -> Times:
        """What the profile lacks: ZeRO-3's traffic, and a send that the rank waits for."""
        layout, times, size = job.layout, no_time(), job.dtype.itemsize
        if (
            layout.zero == 3
        ):  # Gathered twice, and reduced in float32, for each micro-batch or pair.
            seconds = self._zero(job, stage, size + 4 * (part != "forward"), 1)
            times += self._behind(seconds, stage, own)
        target = stage.number + (1 if part == "forward" else -1)
        if layout.stages == layout.pp and 0 <= target < len(stages):
            times += _waited(self._send(job, stage, stages[target]))
        return times

    def _zero(self, job: Job, stage: Stage, each: float, frozen_times: int = 0) -> np.ndarray:
        """The links' seconds to gather or scatter `each` bytes for every weight that trains."""
        shards, near = self.profile.shards(job, [stage]), job.layout.gpus_per_node or job.world_size
        sizes = (
            traffic("all_gather", n * each + frozen * frozen_times, copies, near)
            for n, frozen, copies in shards
        )
        return self.efficiency.transfer(sum(sizes, np.zeros(2)), self.gpu)

    def _behind(self, seconds: np.ndarray, stage: Stage, work: Times) -> Times:
        """ZeRO's traffic goes layer by layer. All but one's can use the links' gaps in `work`."""
        share = 1 - 1 / max(len(stage.layers), 1)
        hidden = np.clip(elapsed(work) - work[BUSY], 0, seconds * share)
        times = _waited(seconds)
        times[EXPOSED] -= hidden * (1 - streams.CONTENTION)
        if (exposed := times[EXPOSED].copy()).all():  # The two links work at the same time.
            times[EXPOSED] = exposed * exposed.max() / exposed.sum()
        return times

    def _send(self, job: Job, source: Stage, target: Stage) -> np.ndarray:
        """The seconds to hand hidden states on, over the slowest link that joins the stages."""
        width, near = job.world_size // job.layout.pp, job.layout.gpus_per_node or job.world_size
        size = job.together * self.profile.hidden * (source.rank != target.rank)
        low, high = sorted((source.rank, target.rank))
        inside = low * width // near == ((high + 1) * width - 1) // near
        return self.efficiency.transfer(size * np.array([inside, not inside]), self.gpu)

    def _once_a_step(self, job: Job, own: list[Stage], turn: Callable[[Turn], Times]) -> Times:
        """The update, and the buckets, which hide behind the last backward and first forward."""
        layout, times = job.layout, no_time()
        sizes = {0: {"backward": 8}, 1: {"backward": 4, "forward": job.dtype.itemsize}, 3: {}}
        for stage in own:
            for part, each in sizes[layout.zero].items():
                kind = "weights" if part == "backward" and defers_weights(layout) else part
                work = turn(((kind, stage.number),))
                times += self._behind(self._zero(job, stage, each), stage, work)
        for n, _, copies in self.profile.shards(job, own):
            masters = n / (len(copies) if layout.zero else 1)
            whole = 0 if layout.zero == 3 else 4 + 4 * job.fp8  # Zeroed gradients; FP8 copies.
            moved = UPDATE_BYTES * masters + whole * n
            times[streams.OTHER_KERNELS] += moved / self.gpu.bandwidth / 1e9
        return times + self._muon(job, own) if job.optimizer == "muon" else times

    def _muon(self, job: Job, own: list[Stage]) -> Times:
        """Its work, spread evenly over a stage's ranks, and each shard's way there and back."""
        ranks, near = range(job.world_size // job.layout.pp), job.layout.gpus_per_node
        flops = sum(self.profile.muon_flops[i] for s in own for i in self.profile.layers(s))
        flops *= FLOAT32_SLOWDOWN if job.dtype == torch.float32 else 1
        sizes, near = np.zeros(2), near or job.world_size
        for n, _, copies in self.profile.shards(job, own):
            size = n * job.dtype.itemsize
            sizes += traffic("all_to_all", 2 * size / len(copies), ranks, near)
            sizes += traffic("all_gather", size * (not job.layout.zero), copies, near)
        times = _waited(self.efficiency.transfer(sizes, self.gpu))
        speed = 1e12 * self.gpu.tflops * self.efficiency.kernel
        times[streams.MATMULS] = flops / len(ranks) / speed
        return times


def _waited(seconds: np.ndarray) -> Times:
    times = no_time()
    times[EXPOSED] = times[BUSY] = seconds
    return times
