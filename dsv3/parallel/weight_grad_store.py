"""Work that backward can put off: weight gradients, and the reductions that follow them."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

Job = Callable[[], object]


class WeightGradStore:
    """Jobs run in order, when backward would otherwise wait for a collective or leaves a layer.

    While `held`, they stay until a zero-bubble schedule takes them, to run them in a bubble.
    """

    def __init__(self) -> None:
        self.jobs: deque[Job] = deque()
        self.held = False
        self.taken: Callable[[], None] = partial(_drain, deque())  # The latest result of `take`.
        self.wrappers: list[Callable[[Job], Job]] = []

    def add(self, job: Job) -> None:
        self.jobs.append(self.wrapped(job))

    def wrapped(self, job: Job) -> Job:
        for wrap in self.wrappers:
            job = wrap(job)
        return job

    @contextmanager
    def wrapping(self, wrap: Callable[[Job], Job]) -> Iterator[None]:
        """Lets a tracer note where each job is added, and know that again when it runs."""
        self.wrappers.append(wrap)
        try:
            yield
        finally:
            self.wrappers.remove(wrap)

    def run(self) -> None:
        if not self.held:
            _drain(self.jobs)

    def clear(self) -> None:
        """Drop what an interrupted pass has left."""
        self.jobs.clear()
        self.take()

    def take(self) -> Callable[[], None]:
        """Empty the store into one job."""
        jobs, self.jobs = self.jobs, deque()
        self.taken = partial(_drain, jobs)
        return self.taken


@torch.no_grad()
def _drain(jobs: deque[Job]) -> None:
    while jobs:
        jobs.popleft()()  # Dropping each job at once frees the activations that it holds.
