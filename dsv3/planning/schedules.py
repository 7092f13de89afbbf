"""The order in which torch's schedules have a pipeline rank work, and how long it waits."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from dsv3.parallel.layout import Layout, overlaps, runs_pairs
from dsv3.parallel.pipeline.schedules import SCHEDULES, SPLIT_BACKWARD, postpones_briefly
from dsv3.torch_private import schedule_actions

Action = tuple[str, int]  # A part of the work, and the stage. Micro-batches come in their order.
Turn = tuple[Action, ...]
KINDS = {
    "FORWARD": "forward",
    "BACKWARD_INPUT": "inputs",
    "BACKWARD_WEIGHT": "weights",
    "FULL_BACKWARD": "backward",
}
PARTS = {"inputs": ["backward"], "backward": ["backward", "weights"]}


class Slot(NamedTuple):
    rank: int
    turn: Turn
    micro_batches: tuple[int, ...]  # One for each of the turn's actions.
    start: float
    end: float


def turns(layout: Layout, count: int, rank: int) -> list[Turn]:
    """In order, each action alone or, where DualPipeV overlaps them, a forward with a backward.

    A "backward" is whole, and "inputs" is one that leaves its "weights" for later. `count` is of
    the micro-batches, or of their pairs where two like passes run together.
    """
    if layout.stages == 1:
        return [(("forward", 0),), (("backward", 0),)] * count
    paired, brief = overlaps(layout) and not runs_pairs(layout), postpones_briefly(layout)
    return _turns(layout.schedule, layout.pp, layout.stages, count, rank, paired, brief)


@lru_cache(maxsize=2048)
def _turns(
    schedule: str, ranks: int, stages: int, count: int, rank: int, paired: bool, brief: bool
) -> list[Turn]:
    found, waiting = list[Turn](), list[Action]()
    for group in schedule_actions(SCHEDULES[schedule], ranks, stages, count, rank):
        named = ((KINDS.get(x.computation_type.name), x.stage_index) for x in group)
        both = [(kind, stage) for kind, stage in named if kind]
        for turn in [tuple(both)] if paired and both else [(action,) for action in both]:
            kind, stage = turn[-1]
            if brief and kind != "forward":
                found += [(action,) for action in waiting]
                waiting = [("weights", stage)] * (kind == "inputs")
            if not (brief and kind == "weights"):
                found.append(turn)
    return found + [(action,) for action in waiting]


def actions(layout: Layout, count: int, rank: int) -> list[Action]:
    """The same as "forward", "backward" and "weights", one after the other."""
    steps = (action for turn in turns(layout, count, rank) for action in turn)
    return [(part, stage) for kind, stage in steps for part in PARTS.get(kind, [kind])]


def busy_turns(layout: Layout, count: int, rank: int) -> dict[Turn, float]:
    """How often `rank` takes each turn."""
    counted = [(weight, Counter(turns(layout, n, rank))) for n, weight in _samples(layout, count)]
    return {turn: sum(w * found[turn] for w, found in counted) for turn in counted[-1][1]}


def timeline(
    layout: Layout, count: int, seconds: Callable[[Turn], float], delays: Sequence[float] = ()
) -> Iterator[Slot]:
    """Plays `count` micro-batches. `delays` are how long each stage is from the next."""
    queues = [turns(layout, count, rank)[::-1] for rank in range(layout.pp)]
    clocks, last = [0.0] * layout.pp, layout.stages - 1
    delays = delays or [0.0] * last
    ends: dict[Action, list[float]] = defaultdict(list)  # Each micro-batch's, so far.

    @cache
    def needs(turn: Turn) -> list[tuple[list[float], list[float] | None, float]]:
        """For each action: its own ends, those of the action that it waits for, and the delay."""
        found = []
        for part, stage in turn:
            part = "backward" if part == "inputs" else part
            source = stage + {"forward": -1, "backward": 1}.get(part, layout.stages)
            linked = 0 <= source <= last
            delay = delays[min(stage, source)] if linked else 0.0
            found.append((ends[part, stage], ends[part, source] if linked else None, delay))
        return found

    while any(queues):
        for rank, queue in enumerate(queues):
            while queue:
                start, sources = clocks[rank], needs(queue[-1])
                if any(other is not None and len(other) <= len(own) for own, other, _ in sources):
                    break
                for own, other, delay in sources:
                    start = max(start, other[len(own)] + delay) if other else start
                clocks[rank] = end = start + seconds(queue[-1])
                yield Slot(rank, queue.pop(), tuple(len(x[0]) for x in sources), start, end)
                for own, *_ in sources:
                    own.append(end)


def step_seconds(
    layout: Layout, count: int, seconds: Callable[[Turn], float], delays: Sequence[float] = ()
) -> float:
    """Until the last rank has finished."""
    plays = ((w, timeline(layout, n, seconds, delays)) for n, w in _samples(layout, count))
    return sum(weight * max(slot.end for slot in slots) for weight, slots in plays)


def _samples(layout: Layout, count: int) -> list[tuple[int, float]]:
    """Counts and their weights. Once the pipeline is full, each micro-batch adds the same."""
    full = 2 * layout.stages
    if count <= 2 * full:
        return [(count, 1.0)]
    more = (count - full) / layout.stages
    return [(full, 1 - more), (full + layout.stages, more)]


def defers_weights(layout: Layout) -> bool:
    """Whether weight gradients are work of their own, rather than a part of backward."""
    return layout.pp > 1 and layout.schedule in SPLIT_BACKWARD and layout.zero != 3
