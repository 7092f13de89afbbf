"""Finding the fastest layouts that fit, and what to change in one that doesn't."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.model.roles import roles_of
from dsv3.parallel.layout import RECOMPUTE, SCHEDULES, Layout
from dsv3.parallel.pipeline.stages import plan_stages
from dsv3.planning.cost import Profile, static_bytes
from dsv3.planning.dry_run import Job
from dsv3.planning.gpus import Gpu
from dsv3.planning.memory import estimate, meta_model
from dsv3.stages import Stage

TOKENS = 4096  # In a rank's micro-batch, these keep a GPU busy: more only cost memory.


class Found(NamedTuple):
    job: Job
    seconds: dict[str, float]
    peak_bytes: int


def layouts(
    config: Config, world_size: int, seq_len: int, gpu: Gpu, fixed: dict[str, Any]
) -> Iterator[Layout]:
    """All that can run and make sense, with the fields in `fixed` as they are there."""
    divisors = [n for n in range(1, min(world_size, 4096) + 1) if world_size % n == 0]
    options: dict[str, Iterable[Any]] = {
        "pp": [n for n in divisors if n <= config.num_hidden_layers],
        "tp": [n for n in divisors if n <= gpu.per_node],
        "cp": [n for n in divisors if n == 1 or seq_len // n >= TOKENS],
        "ep": [n for n in divisors if config.n_routed_experts % n == 0],
        "zero": (1, 3),  # ZeRO-0 sends more than ZeRO-1, and holds more.
        "schedule": [name for name in SCHEDULES if name != "gpipe"],  # It is 1F1B, holding more.
        "recompute": RECOMPUTE,
    } | {name: [value] for name, value in fixed.items()}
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


class Search:
    """Best first. A candidate's time is bounded from below, and only looked into when it leads."""

    def __init__(self, config: Config, gpu: Gpu) -> None:
        self.gpu, self.model = gpu, meta_model(config)
        self.profiles: dict[Any, Profile] = {}
        self.least_peak = float("inf")  # Of those that were too large, roughly.
        self.stages: Callable[[Layout], list[Stage]] = cache(lambda x: plan_stages(self.model, x))
        roles = roles_of(self.model)
        named = [(roles[name].expert, p.numel()) for name, p in self.model.named_parameters()]
        self.dense, self.routed = (sum(n for e, n in named if e == kind) for kind in (False, True))

    def fastest(self, candidates: Iterable[Job]) -> Iterator[Found]:
        heap = [(0.0, n, self._refine(job)) for n, job in enumerate(candidates)]
        while heap:
            _, n, refining = heapq.heappop(heap)
            step = next(refining, None)
            if isinstance(step, Found):
                yield step
            elif step is not None:
                heapq.heappush(heap, (step, n, refining))

    def _refine(self, job: Job) -> Iterator[float | Found]:
        """Ever closer bounds on the job's time, then the answer; nothing once it is too large."""
        layout = job.layout
        stages = self.stages(Layout(pp=layout.pp, schedule=layout.schedule, split=layout.split))
        owns = [[stage for stage in stages if stage.rank == rank] for rank in range(layout.pp)]
        if not self._fits(self._mean_static(job)):
            return
        # Recomputing only adds time, so the same job without it gives a bound.
        for variant in dict.fromkeys([job.under(recompute="none"), job]):
            profile = self._profile(variant)
            yield profile.step_seconds(variant, stages, bubble=False).total()
        if not all(self._fits(profile.rough_peak(job, own)) for own in owns):
            return
        seconds = profile.step_seconds(job, stages)
        yield seconds.total()
        peak = 0
        for row in estimate(job, stages):
            if not self._fits(peak := max(peak, row["peak_bytes"])):
                return
        yield Found(job, dict(seconds), peak)

    def _fits(self, size: float) -> bool:
        if size > self.gpu.usable_bytes:
            self.least_peak = min(self.least_peak, size)
        return size <= self.gpu.usable_bytes

    def _mean_static(self, job: Job) -> float:
        layout, stage = job.layout, job.world_size // job.layout.pp
        parts = (self.dense, layout.tp), (self.routed, layout.ep * layout.expert_tp)
        # An adapter is too small to count here, and so is what an FP8 base keeps in a wider type.
        each = (0, 1 if job.fp8 else job.dtype.itemsize) if job.lora else (1, 0)
        each = (0, job.dtype.itemsize) if job.indexer_warmup else each
        sizes = (n / ways * static_bytes(job, *each, stage // ways) for n, ways in parts)
        return sum(sizes) / layout.pp

    def _profile(self, job: Job) -> Profile:
        x = job.layout
        key = x.tp, x.sp, x.cp, x.ep, x.etp, x.recompute, job.micro_batch_size
        if key not in self.profiles:
            self.profiles[key] = Profile(job, self.gpu)
        return self.profiles[key]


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
