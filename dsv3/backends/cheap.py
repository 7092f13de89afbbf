"""Steps inside a module whose results selective recomputation makes again, and does not keep."""

from collections.abc import Callable
from contextvars import ContextVar

import torch
from torch import Tensor

# Set for the length of a layer. It calls the step, and notes how to do so again.
noting: ContextVar[Callable[..., Tensor] | None] = ContextVar("noting", default=None)


def cheap(step: Callable[..., Tensor], *args: object) -> Tensor:
    """`step(*args)`. Its first argument is a tensor, and its result is a new one."""
    note = None if torch.compiler.is_compiling() else noting.get()
    return note(step, *args) if note else step(*args)
