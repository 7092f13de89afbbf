"""The order in which torch's schedules have a pipeline rank work, and how long it waits."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from dsv3.parallel.layout import Layout
from dsv3.parallel.pipeline.schedules import SCHEDULES, SPLIT_BACKWARD
from dsv3.torch_private import schedule_actions

Action = tuple[str, int]  # A part of the work, and the stage. Micro-batches come in their order.
PARTS = {
    "FORWARD": ["forward"],
    "BACKWARD_INPUT": ["backward"],
    "BACKWARD_WEIGHT": ["weights"],
    "FULL_BACKWARD": ["backward", "weights"],
}


class Slot(NamedTuple):
    rank: int
    part: str
    stage: int
    micro_batch: int
    start: float
    end: float


def actions(layout: Layout, micro_batches: int, rank: int) -> list[Action]:
    if layout.stages == 1:
        return [("forward", 0), ("backward", 0), ("weights", 0)] * micro_batches
    return _actions(layout.schedule, layout.pp, layout.stages, micro_batches, rank)


@lru_cache(maxsize=256)
def _actions(schedule: str, ranks: int, stages: int, count: int, rank: int) -> list[Action]:
    return [
        (part, action.stage_index)
        for action in schedule_actions(SCHEDULES[schedule], ranks, stages, count, rank)
        for part in PARTS.get(action.computation_type.name, [])
    ]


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
