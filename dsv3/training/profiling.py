"""Tracing a few steps of a run, into a file for each rank that Perfetto opens."""

import json
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from dsv3.parallel.layout import overlaps
from dsv3.parallel.state import parallel_of
from dsv3.torch_private import on_all_threads
from dsv3.training.ranges import Ranges
from dsv3.training.trainer import Trainer

SKIPPED, TRACED = 2, 2  # The first steps compile, tune and allocate.
TRACK = 2**22 + 1  # Stands for a thread's id, and is above any real one.


def traced_steps(first: int, last: int) -> range:
    """Of a run from step `first` to `last`. A short one is traced at its end."""
    stop = min(first + SKIPPED + TRACED, last + 1)
    return range(max(first, stop - TRACED), stop)


def profiled(
    steps: Iterator[dict[str, Any]], trainer: Trainer, folder: Path, first: int, last: int
) -> Iterator[dict[str, Any]]:
    """Passes on `steps`, each of which runs as it is asked for."""
    numbers = traced_steps(first, last)
    yield from islice(steps, numbers.start - first)
    cuda = next(trainer.model.parameters()).is_cuda
    if not cuda:  # There Kineto only says when it starts and stops. On CUDA its warnings matter.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * cuda]
    ranges, metrics = Ranges(with_nvtx=cuda), list[dict[str, Any]]()
    threads = on_all_threads() if overlaps(parallel_of(trainer.model).layout) else {}
    with torch.profiler.profile(activities=activities, record_shapes=True, **threads) as profile:  # noqa: SIM117
        with ranges.following(trainer):
            for number in numbers:
                with ranges.named(f"step {number}"):
                    metrics += islice(steps, 1)
    if metrics:
        folder.mkdir(exist_ok=True)
        path = folder / f"step-{numbers.start}-rank-{parallel_of(trainer.model).mesh.rank}.json"
        with TemporaryDirectory() as scratch:  # Kineto mangles a path with quotes or backslashes.
            profile.export_chrome_trace(str(draft := Path(scratch, "trace.json")))
            trace = json.loads(draft.read_bytes())
        _move_to_own_track(trace["traceEvents"], ranges.names, two=bool(threads))
        path.write_text(json.dumps(trace))
    yield from metrics
    yield from steps


def _move_to_own_track(events: list[dict[str, Any]], names: set[str], two: bool) -> None:
    """A backward range begins inside one node and ends inside another. On the thread's own track
    it would overlap theirs without nesting, which the format doesn't allow.
    """
    tracks: dict[object, int] = {}
    for event in events:
        if event.get("cat") == "user_annotation" and event["name"] in names:
            # Under `overlap`, the second micro-batch's ranges overlap the first's.
            event["tid"] = tracks.setdefault(event["tid"] if two else None, TRACK + len(tracks))
    title = {"name": "thread_name", "ph": "M", "args": {"name": "passes and modules"}}
    events += (title | {"pid": os.getpid(), "tid": track} for track in tracks.values())
