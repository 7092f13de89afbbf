"""Where no layout fits: why not, and how many GPUs would do."""

from collections.abc import Callable, Iterator
from itertools import count, islice

from dsv3.errors import UsageError
from dsv3.planning.dry_run import Job
from dsv3.planning.profiles import narrowed
from dsv3.planning.search import Search

MOST_GPUS = 2**14
SIZES = 4  # Of cluster, to try among those that can hold the weights and the optimizer's state.
TRIES = 3  # For each size, the layouts to trace.
KEPT = {"none": 30, "selective": 12, "full": 1}  # About so many hidden states in each layer.


def leanest(finder: Search, candidates: list[Job]) -> list[Job]:
    """Those that promise to hold least, of different profiles. None, if the state is too large."""

    def guess(job: Job) -> float:
        layout, config = job.layout, job.config
        tokens = job.together * job.micro_batch_size * job.seq_len / layout.cp
        hidden = tokens / (layout.tp if layout.sp else 1) * config.hidden_size * job.dtype.itemsize
        kept = config.num_hidden_layers * KEPT[layout.recompute] * layout.stages / layout.pp
        # ZeRO-3 holds a layer's experts whole: their weights twice, and their gradients.
        layer = finder.routed / config.num_hidden_layers / layout.ep / layout.expert_tp
        gathered = (3 * job.dtype.itemsize + 4) * layer * (layout.zero == 3)
        return finder.mean_static(job) + gathered + hidden * (kept + KEPT["none"])

    possible = (job for job in candidates if finder.mean_static(job) <= finder.gpu.usable_bytes)
    found: dict[object, Job] = {}
    for job in sorted(possible, key=guess):
        found.setdefault((narrowed(job).layout, job.micro_batch_size), job)
        if len(found) == TRIES:
            break
    return list(found.values())


def enough(finder: Search, world_size: int, candidates: Callable[[int], list[Job]]) -> Job | None:
    """A job that fits, on the fewest of the usual numbers of GPUs above `world_size`."""

    def possible() -> Iterator[list[Job]]:
        for size in _usual_sizes(world_size):
            try:
                if jobs := leanest(finder, candidates(size)):
                    yield jobs
            except UsageError:  # The flags that were given rule this size out.
                continue

    tries = (job for jobs in islice(possible(), SIZES) for job in jobs)
    return next((job for job in tries if finder.roughly_fits(job) and finder.peak(job)), None)


def _usual_sizes(above: int) -> Iterator[int]:
    """Powers of two, and from 24 on the numbers halfway between them, which fill whole nodes."""
    for power in (2**n for n in count(1)):
        if power > MOST_GPUS:
            return
        yield from (n for n in (power, power * 3 // 2 * (power >= 16)) if n > above)
