"""The time that a GPU spends on a call, apart from the host's time to launch it.

The call is queued behind other work, between two events. If the host has queued all of it before
the GPU reaches the first event, the GPU never waits between the two. The profiler would tell the
same, but leaves its hooks in the driver, which would slow the launches that are timed afterwards.
"""

import math
import statistics
from collections.abc import Callable

import torch

FILL_BYTES = 2**30
FILL_SECONDS = 125e-6  # The least that a fill takes, at 8 TB/s.
MOST_FILLS = 512  # CUDA's queue holds about 1,024 launches, and then makes the host wait.


def device_seconds(run: Callable[[], object], wall_seconds: float) -> float | None:
    """None where the host can't get ahead, as when `run` waits for a result of the GPU."""
    filler = torch.empty(FILL_BYTES // 4, dtype=torch.int32, device="cuda")
    fills = min(math.ceil(3 * wall_seconds / FILL_SECONDS) + 4, MOST_FILLS)
    samples, quick = [], wall_seconds < 0.05
    for _ in range(3 if quick else 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(fills):
            filler.zero_()
        if quick:  # L2 then holds what it does between calls that are made back to back.
            run()
        start.record()
        run()
        end.record()
        ahead = not start.query()
        end.synchronize()
        if ahead:
            samples.append(start.elapsed_time(end) / 1e3)
    return statistics.median(samples) if samples else None
