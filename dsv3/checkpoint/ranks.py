"""Taking a step of saving or resuming on all ranks, so that none waits for one that has failed."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import nn

from dsv3.errors import UsageError
from dsv3.parallel.state import parallel_of

T = TypeVar("T")


class Ranks:
    """The ranks that hold a model. A plain model is alone, even under torchrun."""

    def __init__(self, model: nn.Module, purpose: str = "host") -> None:
        self.mesh = mesh = parallel_of(model).mesh
        self.group = mesh.host_group(purpose) if mesh.distributed else None
        self.rank, self.size = mesh.rank, mesh["world"].size

    def gather(self, value: T) -> list[T]:
        return self.mesh.from_all(value, self.group)

    def to_first(self, value: T) -> list[T]:
        """Every rank's `value` on rank 0, and nothing on the others."""
        found = [value] * self.size * (self.rank == 0)
        if self.group:
            dist.gather_object(value, found or None, 0, self.group)
        return found

    def together(self, step: Callable[[], Any], first_only: bool = False) -> Any:
        """Runs `step` and waits for all. If it fails on any rank, all raise the first's error."""
        result = failure = None
        try:
            if self.rank == 0 or not first_only:
                result = step()
        except UsageError as error:
            failure = error
        if failures := [error for error in self.gather(failure) if error]:
            raise failures[0]
        return result
