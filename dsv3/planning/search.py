"""Finding the fastest layouts that fit, and what to change in one that doesn't."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.model.roles import roles_of
from dsv3.parallel.layout import RECOMPUTE, SCHEDULES, Layout, overlaps, tokens_travel
from dsv3.parallel.pipeline.stages import plan_stages
from dsv3.planning.cost import Cost, Step
from dsv3.planning.dry_run import Job
from dsv3.planning.gpus import Gpu
from dsv3.planning.memory import estimate, meta_model
from dsv3.planning.meter import traffic
from dsv3.planning.profiles import Profile, narrowed, static_bytes
from dsv3.planning.streams import FITTED
from dsv3.stages import Stage

TOKENS = 4096  # In a rank's micro-batch, these keep a GPU busy: more only cost memory.


class Found(NamedTuple):
    job: Job
    step: Step
    peak_bytes: int
    fullest: int  # The pipeline rank that has that peak.


def layouts(
    config: Config, world_size: int, seq_len: int, gpu: Gpu, fixed: dict[str, Any]
) -> Iterator[Layout]:
    """All that can run and make sense, with the fields in `fixed` as they are there."""
    divisors = [n for n in range(1, min(world_size, 4096) + 1) if world_size % n == 0]
    options: dict[str, Iterable[Any]] = {
        "pp": [n for n in divisors if n <= config.num_hidden_layers],
        "tp": [n for n in divisors if n <= (gpu.per_host or gpu.per_node)],
        "cp": [n for n in divisors if n == 1 or seq_len // n >= TOKENS],
        "ep": [n for n in divisors if config.n_routed_experts % n == 0],
        "zero": (1, 3),  # ZeRO-0 sends more than ZeRO-1, and holds more.
        "schedule": [name for name in SCHEDULES if name != "gpipe"],  # It is 1F1B, holding more.
        "recompute": RECOMPUTE,
        "overlap": (False, True),
    } | {name: [value] for name, value in (fixed | {"gpus_per_node": gpu.per_node}).items()}
    seen, refusal = set(), None
    for values in product(*options.values()):
        fields = dict(zip(options, values, strict=True))
        fields.setdefault(
            "sp", fields["tp"] > 1 and seq_len % (2 * fields["cp"] * fields["tp"]) == 0
        )
        try:
            layout = Layout(**fields).resolve(world_size, config)
        except UsageError as error:
            refusal = refusal or error
            continue
        if layout.pp == 1:
            layout = replace(layout, schedule="1f1b")
        if not tokens_travel(layout) and "overlap" not in fixed:
            layout = replace(layout, overlap=False)
        if world_size == layout.pp and "zero" not in fixed:
            layout = replace(layout, zero=0)
        if layout not in seen and seq_len % layout.sequence_multiple == 0:
            seen.add(layout)
            yield layout
    if not seen:
        raise refusal or UsageError(f"No such layout can split a sequence of {seq_len} tokens.")


def jobs(like: Job, layout: Layout, micro_batch_size: int | None) -> list[Job]:
    """With micro-batches of one sequence, and of as many as are of use."""
    share, spare = divmod(like.batch_size, layout.dp or 1)
    most = max(1, TOKENS * layout.cp // like.seq_len)
    sizes = [micro_batch_size] if micro_batch_size else range(1, most + 1)
    sizes = [n for n in sizes if not spare and share % n == 0 and layout.accepts(share // n)]
    return [replace(like, layout=layout, micro_batch_size=n) for n in {*sizes[:1], *sizes[-1:]}]


def skewed(job: Job, skew: float) -> Job:
    """With that skew, or with the most that its `ep` allows: none, if that is 1."""
    config, ep = job.config, job.layout.ep
    chosen = config.num_experts_per_tok
    return job.skewed(min(skew, min(config.n_routed_experts // ep, chosen) * ep / chosen))


class Search:
    """Best first. A candidate's time is bounded from below, and only looked into when it leads."""

    def __init__(self, config: Config, gpu: Gpu, skew: float = 1) -> None:
        self.gpu, self.skew, self.model = gpu, skew, meta_model(config)
        self.costs: dict[Any, Cost] = {}
        self.too_large: dict[tuple[Layout, int], float] = {}  # With micro-batch sizes: the bytes.
        self._stages = cache(lambda layout: plan_stages(self.model, layout))
        roles = roles_of(self.model)
        named = [(roles[name].expert, p.numel()) for name, p in self.model.named_parameters()]
        self.dense, self.routed = (sum(n for e, n in named if e == kind) for kind in (False, True))

    def fastest(
        self, candidates: Iterable[Job], show: Callable[[Job], None] = lambda _: None
    ) -> Iterator[Found]:
        """`show` is told of each candidate that is about to be looked into."""
        heap = [(0.0, n, job, self._refine(job)) for n, job in enumerate(candidates)]
        while heap:
            _, n, job, refining = heapq.heappop(heap)
            show(job)
            step = next(refining, None)
            if isinstance(step, Found):
                yield step
            elif step is not None:
                heapq.heappush(heap, (step, n, job, refining))

    def stages(self, job: Job) -> list[Stage]:
        x = job.layout
        return self._stages(Layout(pp=x.pp, schedule=x.schedule, split=x.split))

    def cost(self, job: Job) -> Cost:
        if (key := (narrowed(job).layout, job.micro_batch_size)) not in self.costs:
            self.costs[key] = Cost(Profile(skewed(job, self.skew), self.gpu))
        return self.costs[key]

    def _refine(self, job: Job) -> Iterator[float | Found]:
        """Ever closer bounds on the job's time, then the answer; nothing once it is too large."""
        if not self._fits(job, self.mean_static(job)):
            return
        yield self._zero3_seconds(job)
        # Recomputing only adds time, so the same job without it gives a bound.
        for variant in dict.fromkeys([job.under(recompute="none"), job]):
            yield self.cost(variant).least_seconds(job, self.stages(job))
        if not self.roughly_fits(job):
            return
        if overlaps(job.layout):
            yield self.cost(job).step(job, self.stages(job), ideal=True).seconds
        step = self.cost(job).step(job, self.stages(job))
        yield step.seconds
        if peak := self.peak(job):
            yield Found(job, step, *peak)

    def roughly_fits(self, job: Job) -> bool:
        peaks = (self.cost(job).profile.rough_peak(job, own) for own in self._by_rank(job))
        return self._fits(job, self.most_static(job)) and all(self._fits(job, n) for n in peaks)

    def most_static(self, job: Job) -> float:
        return max(self.cost(job).profile.rough_static(job, own) for own in self._by_rank(job))

    def _by_rank(self, job: Job) -> list[list[Stage]]:
        return [[s for s in self.stages(job) if s.rank == rank] for rank in range(job.layout.pp)]

    def peak(self, job: Job) -> tuple[int, int] | None:
        """As `memory` gives it, and its pipeline rank, if it fits."""
        peaks = []
        for row in estimate(skewed(job, self.skew), self.stages(job), detail=False):
            if not self._fits(job, row["peak_bytes"]):
                return None
            peaks.append(row["peak_bytes"])
        return max(peaks), peaks.index(max(peaks))

    def _fits(self, job: Job, size: float) -> bool:
        if size > self.gpu.usable_bytes:
            self.too_large[job.layout, job.micro_batch_size] = size
        return size <= self.gpu.usable_bytes

    def _shares(self, job: Job) -> list[tuple[float, range]]:
        """Dense and expert: the mean rank's weights, and the ranks that have the same."""
        layout, stage = job.layout, job.world_size // job.layout.pp
        parts = (self.dense, layout.tp), (self.routed, layout.ep * layout.expert_tp)
        return [(n / ways / layout.pp, range(0, stage, ways)) for n, ways in parts]

    def mean_static(self, job: Job) -> float:
        # An adapter is too small to count here, and so is what an FP8 base keeps in a wider type.
        each = (0, 1 if job.fp8 else job.dtype.itemsize) if job.lora else (1, 0)
        each = (0, job.dtype.itemsize) if job.indexer_warmup else each
        return sum(n * static_bytes(job, *each, len(copies)) for n, copies in self._shares(job))

    def _zero3_seconds(self, job: Job) -> float:
        """A bound that needs no trace: how long ZeRO-3 keeps a link busy."""
        if job.layout.zero != 3:
            return 0.0
        each = 2 if job.lora or job.indexer_warmup else 2 * job.dtype.itemsize + 4
        near = job.layout.gpus_per_node or job.world_size
        sizes = (traffic("all_gather", n * each, ranks, near) for n, ranks in self._shares(job))
        seconds = float(FITTED.transfer(np.add(*sizes), self.gpu).max())
        return job.micro_batches / job.together * seconds


def remedies(
    job: Job, row: dict[str, Any], skew: float, etp: int | None
) -> Iterator[tuple[str, int]]:
    """Single changes that lower the peak of the stage in `row`, each with the new peak.

    `skew` and `etp` are as the user gave them, and hold after the change too.
    """
    layout = job.layout
    changes: list[dict[str, Any]] = [
        {"recompute": "full"},
        {"zero": 3 if layout.zero else 1},
        {"sp": True} if layout.tp > 1 else {"tp": 2, "sp": True},
        {"schedule": "1f1b"} if layout.pp > 1 else {},
        {"ep": 2 * layout.ep} if row["parameters"]["expert"] else {},
    ]
    # Counts suit one size of micro-batch only.
    tries = [] if job.counts else [("--micro-batch-size 1", replace(job, micro_batch_size=1))]
    for change in changes:
        words = (f"--{k} {v}".removesuffix(" True") for k, v in change.items())
        tries.append((" ".join(words), job.under(**change)))
    for flags, other in tries:
        if (other.layout, other.micro_batch_size) == (layout, job.micro_batch_size):
            continue
        try:
            open_ended = replace(other.layout, dp=None, etp=etp)
            other = replace(other, layout=open_ended.resolve(job.world_size, job.config))
            other.layout.micro_batch_size(
                other.batch_size // (other.layout.dp or 1), other.micro_batch_size
            )
        except UsageError:
            continue
        if job.seq_len % other.layout.sequence_multiple == 0:
            peak = next(estimate(other.skewed(skew), only=row["stage"]))["peak_bytes"]
            # The default would change with the rank's share, and with the schedule.
            if (other.layout.dp, other.layout.schedule) != (layout.dp, layout.schedule):
                flags += f" --micro-batch-size {other.micro_batch_size}"
            if peak < row["peak_bytes"]:
                yield flags, peak
