"""The order in which torch's schedules have a pipeline rank work, and how long it waits."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from dsv3.parallel.layout import Layout, overlaps, runs_pairs
from dsv3.parallel.pipeline.schedules import SCHEDULES, SPLIT_BACKWARD, postpones_briefly
from dsv3.torch_private import schedule_actions

Action = tuple[str, int]  # A part of the work, and the stage. Micro-batches come in their order.
KINDS = {
    "FORWARD": "forward",
    "BACKWARD_INPUT": "inputs",
    "BACKWARD_WEIGHT": "weights",
    "FULL_BACKWARD": "backward",
}
PARTS = {"inputs": ["backward"], "backward": ["backward", "weights"]}


class Slot(NamedTuple):
    rank: int
    part: str
    stage: int
    micro_batch: int
    start: float
    end: float


def turns(layout: Layout, count: int, rank: int) -> list[tuple[Action, ...]]:
    """In order, each action alone or, where DualPipeV overlaps them, a forward with a backward.

    A "backward" is whole, and "inputs" is one that leaves its "weights" for later. `count` is of
    the micro-batches, or of their pairs where two like passes run together.
    """
    if layout.stages == 1:
        return [(("forward", 0),), (("backward", 0),)] * count
    paired, brief = overlaps(layout) and not runs_pairs(layout), postpones_briefly(layout)
    return _turns(layout.schedule, layout.pp, layout.stages, count, rank, paired, brief)


@lru_cache(maxsize=256)
def _turns(
    schedule: str, ranks: int, stages: int, count: int, rank: int, paired: bool, brief: bool
) -> list[tuple[Action, ...]]:
    found, waiting = list[tuple[Action, ...]](), list[Action]()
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
    return found


def actions(layout: Layout, count: int, rank: int) -> list[Action]:
    """The same as "forward", "backward" and "weights", one after the other."""
    steps = (action for turn in turns(layout, count, rank) for action in turn)
    return [(part, stage) for kind, stage in steps for part in PARTS.get(kind, [kind])]


def timeline(layout: Layout, count: int, seconds: Sequence[dict[str, float]]) -> Iterator[Slot]:
    """Plays `count` micro-batches, given each stage's `seconds` for each part of the work."""
    queues = [actions(layout, count, rank)[::-1] for rank in range(layout.pp)]
    clocks, done = [0.0] * layout.pp, Counter[Action]()
    ends: dict[tuple[str, int, int], float] = {}
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue:
                part, stage = action = queue[-1]
                source = stage + {"forward": -1, "backward": 1}.get(part, len(seconds))
                ready = ends.get((part, source, done[action])) if 0 <= source < len(seconds) else 0
                if ready is None:
                    break
                start = max(clocks[rank], ready)
                clocks[rank] = ends[part, stage, done[action]] = start + seconds[stage][part]
                yield Slot(rank, part, stage, done[action], start, clocks[rank])
                done[queue.pop()] += 1


def idle_seconds(layout: Layout, micro_batches: int, seconds: Sequence[dict[str, float]]) -> float:
    """The bubble: how long the busiest rank waits."""
    if layout.pp == 1:
        return 0.0
    busy, end = [0.0] * layout.pp, 0.0
    # Once the pipeline is full, more micro-batches add work but no waiting.
    for slot in timeline(layout, min(micro_batches, 2 * layout.stages), seconds):
        busy[slot.rank] += seconds[slot.stage][slot.part]
        end = max(end, slot.end)
    return end - max(busy)


def defers_weights(layout: Layout) -> bool:
    """Whether weight gradients are work of their own, rather than a part of backward."""
    return layout.pp > 1 and layout.schedule in SPLIT_BACKWARD and layout.zero != 3
