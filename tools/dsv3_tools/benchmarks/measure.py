"""Checking a case's results, and then timing its contenders in turn."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsv3.backends.products import mm
from dsv3.torch_private import peak_cpu_bytes
from dsv3_tools.benchmarks.cases import CEILING, DENSE, OURS, REFERENCE, WITHOUT_FP8, Case, Declined
from dsv3_tools.benchmarks.device_time import device_seconds

Row = dict[str, Any]
LIMITS = {torch.float32: 1e-4, torch.bfloat16: 5e-2}  # Of the relative error.
# Seconds. Quicker work is repeated within a sample. A GPU idles until a sample's first launch.
SHORTEST_SAMPLE = {"cpu": 5e-3, "cuda": 25e-3}
FAR_BEHIND = 4  # A contender this many times slower than ours is timed three times only.


def measure(case: Case, device: torch.device, repeats: int) -> list[Row]:
    """A row for each contender. A wrong one isn't timed; with no `repeats`, none is."""
    rows = _checked(case)
    if not repeats:
        return list(rows.values())
    sound = {name: case.runs[name] for name, row in rows.items() if row["status"] == "ok"}
    if not case.timed_reference:
        del sound[REFERENCE]
    samples = _in_turn(sound, device, repeats)
    for name, seconds in samples.items():
        median = statistics.median(seconds)
        low, _, high = statistics.quantiles(seconds, method="inclusive") if seconds[1:] else [0] * 3
        busy = device_seconds(sound[name], median) if device.type == "cuda" else None
        rows[name] |= {
            "median_ms": 1e3 * median,
            "device_ms": busy and 1e3 * busy,
            "spread": (high - low) / median if seconds[1:] else None,
            "samples": len(seconds),
            "tflops": case.flops / median / 1e12 if case.flops else None,
            "gb_per_s": case.bytes / median / 1e9 if case.bytes else None,
            "peak_bytes": None if case.long else _peak_bytes(sound[name], device),
            "ratio": median / statistics.median(samples[OURS]) if OURS in samples else None,
        }
    return list(rows.values())


def measure_peak(device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """The best that this device does on a large dense matmul, and on a large copy."""
    side, size = (8192, 2**30) if device.type == "cuda" else (1024, 2**27)
    a = torch.randn(side, side, device=device, dtype=dtype)
    source, target = torch.ones(2, size, device=device, dtype=torch.uint8)
    runs = {"mm": partial(torch.no_grad()(mm), a, a.T), "copy": partial(target.copy_, source)}
    best = {name: min(seconds) for name, seconds in _in_turn(runs, device, 7).items()}
    return {"tflops": 2 * side**3 / best["mm"] / 1e12, "gb_per_s": 2 * size / best["copy"] / 1e9}


def _checked(case: Case) -> dict[str, Row]:
    wanted = case.runs[REFERENCE]()
    rows: dict[str, Row] = {}
    for name, run in case.runs.items():
        row = rows[name] = {"case": case.name, "contender": name, "status": "ok", "error": None}
        try:
            found = wanted if name == REFERENCE else run()
        except Declined as reason:
            row |= {"status": "declined", "message": str(reason)[:2000]}
            continue
        except Exception as error:  # A peer that can't run here must not hide the others.
            row |= {"status": "failed", "message": f"{type(error).__name__}: {error}"[:2000]}
            continue
        if name not in (REFERENCE, CEILING, WITHOUT_FP8, *DENSE):
            row["error"] = _error(found, wanted, case.routed)
            limit = LIMITS[case.dtype] if case.limit is None else case.limit
            row["status"] = "ok" if row["error"] <= limit else "wrong"
        del found
    return rows


def _error(found: Sequence[Tensor], wanted: Sequence[Tensor], routed: bool) -> float:
    """The worst tensor's relative error: as a whole or, if `routed`, that of its median row."""
    worst = 0.0
    for a, b in zip(found, wanted, strict=False):
        if a.shape != b.shape or not a.isfinite().all():
            return math.inf
        if not a.is_floating_point():
            worst = max(worst, (a != b).float().mean().item())
            continue
        off, size = (torch.atleast_1d(t).norm(dim=-1).float().flatten() for t in (a - b, b))
        if routed and size.any():
            worst = max(worst, (off / size)[size > 0].median().item())
        else:
            worst = max(worst, (off.norm() / size.norm().clamp(min=1e-30)).nan_to_num(1e9).item())
    return worst


def _in_turn(
    runs: Mapping[str, Callable[[], object]], device: torch.device, repeats: int
) -> dict[str, list[float]]:
    """Each round times every contender once, so that a change in the machine's load hits all.

    Compiling and tuning are over by now, since each has run for its check.
    """
    calls = dict.fromkeys(runs, 1)
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(repeats):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            if number < 3 or min(samples[name]) < FAR_BEHIND * min(samples.get(OURS, [math.inf])):
                seconds = _seconds(runs[name], device, calls[name])
                if not number and seconds < SHORTEST_SAMPLE[device.type]:
                    calls[name] = math.ceil(SHORTEST_SAMPLE[device.type] / seconds)
                    seconds = _seconds(runs[name], device, calls[name])
                samples[name].append(seconds)
    return samples


def _seconds(run: Callable[[], object], device: torch.device, calls: int) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize()
    return (time.perf_counter() - began) / calls


def _peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most that a run holds beyond its operands."""
    if device.type == "cpu":
        return peak_cpu_bytes(run)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before
