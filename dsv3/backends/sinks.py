"""Weight gradients that are added straight into a float32 buffer, now or later.

A `Trainer` gives each weight a sink. Backward then returns no gradient for that weight: it hands
the sink a function that adds it to a buffer. The sink's owner picks the moment, which is how
weight gradients hide behind collectives and fill the bubbles of a pipeline.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Sink = Callable[[Callable[[Tensor], None]], None]


def sink_of(weight: Tensor) -> Sink | None:
    """None where autograd should take the gradient as usual, as it must in compiled code."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return None
    return getattr(weight, "grad_sink", None)


def attach_sink(weight: Tensor, sink: Sink) -> None:
    vars(weight)["grad_sink"] = sink
