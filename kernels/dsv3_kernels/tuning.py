"""Time a few choices once, and keep the winner in Triton's cache folder.

Triton's autotuner doesn't serve: it would clone a whole gradient buffer for each trial of an
accumulating kernel, and descriptors must be built anew for each tile.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from math import inf
from pathlib import Path
from typing import TypeVar

import torch
import triton
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources

Choice = TypeVar("Choice")
FILE = "dsv3-choice.txt"


@dataclass
class Record:
    """What is known of one problem."""

    digest: str
    winner: int | None


@lru_cache(4096)
def record_of(key: tuple, choices: tuple) -> Record:
    digest = hashlib.sha256(repr((triton.__version__, key, choices)).encode()).hexdigest()
    path = get_cache_manager(digest).get_file(FILE)
    saved = Path(path).read_text(errors="replace") if path else None
    return Record(digest, next((i for i, c in enumerate(choices) if repr(c) == saved), None))


def settled(key: tuple, choices: Sequence[Choice]) -> int | None:
    """The index of the choice to use, or None if the choices have yet to be timed."""
    if len(choices) == 1 or torch.are_deterministic_algorithms_enabled():
        return 0
    return record_of(key, tuple(choices)).winner


def fastest(
    key: tuple, choices: Sequence[Choice], trial: Callable[[Choice], None], may_time: bool = True
) -> Choice:
    """The recorded winner, timed now if need be. The first choice stands in where none may be."""
    winner = settled(key, choices)
    if winner is None and may_time:
        times = [milliseconds(partial(trial, choice)) for choice in choices]
        record = record_of(key, tuple(choices))
        winner = record.winner = times.index(min(times))
        get_cache_manager(record.digest).put(repr(choices[winner]), FILE, binary=False)
    return choices[winner or 0]


def milliseconds(run: Callable[[], None]) -> float:
    try:
        return triton.testing.do_bench(run, warmup=10, rep=40, return_mode="median")
    except OutOfResources:
        return inf
