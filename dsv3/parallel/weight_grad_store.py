"""Work that backward can put off: weight gradients, and the reductions that follow them."""

from collections import deque
from collections.abc import Callable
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

    def add(self, job: Job) -> None:
        self.jobs.append(job)

    def run(self) -> None:
        if not self.held:
            self.take()()

    def take(self) -> Callable[[], None]:
        """Empty the backlog into one job."""
        jobs, self.jobs = self.jobs, deque()
        return partial(_drain, jobs)


@torch.no_grad()
def _drain(jobs: deque[Job]) -> None:
    while jobs:
        jobs.popleft()()  # Dropping each job at once frees the activations that it holds.
