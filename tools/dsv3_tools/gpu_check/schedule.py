"""Which steps run when: tests side by side, as cores and memory allow, and benchmarks alone."""

import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from dsv3_tools.gpu_check import process
from dsv3_tools.gpu_check.plan import Step
from dsv3_tools.gpu_check.results import LATE, OK, UNFINISHED, Result


class Room(NamedTuple):
    cores: int
    gib: float  # Of GPU memory.
    cache: Path  # Triton's, for this check alone.


def remaining(steps: list[Step], results: dict[str, Result]) -> list[Step]:
    """The steps that have yet to pass. Those that failed or hung before go last."""
    status = {name: result.status for name, result in results.items()}
    new = [step for step in steps if status.get(step.name, UNFINISHED) == UNFINISHED]
    again = [step for step in steps if step not in new and status[step.name] != OK]
    together = list(takewhile(lambda step: step.gib, new))
    warm_ups = [step.warm_up for step in new if step.warm_up]
    return together + warm_ups + new[len(together) :] + again


def run(
    steps: list[Step], room: Room, deadline: float, longest: float
) -> Iterator[tuple[str, Result]]:
    """Each step's result as it ends. None takes over `longest` seconds, or passes the deadline."""
    waiting, crowded = list(steps), True
    running: dict[Future[Result], Step] = {}
    with ThreadPoolExecutor(room.cores) as pool:
        while True:
            left = deadline - time.monotonic()
            while left > 0 and (step := _next(waiting, list(running.values()), room)):
                if crowded and not step.gib:
                    _forget_tuning(room.cache)
                crowded = bool(step.gib)
                waiting.remove(step)
                running[pool.submit(_take, step, left, longest, room.cache)] = step
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                step, result = running.pop(future), future.result()
                short = "out of memory" in result.stdout + result.stderr and result.status != OK
                if short and step.gib and not any(step == other.warm_up for other in steps):
                    place = sum(1 for _ in takewhile(lambda other: other.gib, waiting))
                    waiting.insert(place, step._replace(gib=None))  # Others may have caused it.
                yield step.name, result


def _next(waiting: list[Step], running: list[Step], room: Room) -> Step | None:
    """The first step that may start now. None overtakes one that is to run alone."""
    if not running:
        return waiting[0] if waiting else None
    if len(running) >= room.cores or not all(step.gib for step in running):
        return None
    free = room.gib - sum(step.gib or 0 for step in running)
    together = takewhile(lambda step: step.gib, waiting)
    return next((step for step in together if (step.gib or 0) <= free), None)


def _take(step: Step, left: float, longest: float, cache: Path) -> Result:
    result = process.take(step, min(left, longest), cache)
    return (
        result._replace(status=UNFINISHED) if result.status == LATE and left < longest else result
    )


def _forget_tuning(cache: Path) -> None:
    """Tiles that were timed while other processes used the GPU won by chance."""
    from dsv3_kernels.tuning import FILE

    for record in cache.glob(f"*/{FILE}"):
        record.unlink()
