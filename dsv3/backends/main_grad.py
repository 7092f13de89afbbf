"""Weight gradients that are added straight into a float32 buffer, now or later.

A `Trainer` gives each weight a sink. Backward then returns no gradient for that weight: it hands
the sink a function that adds it to a buffer. The sink's owner picks the moment, which is how
weight gradients hide behind collectives and fill the bubbles of a pipeline.
"""

import torch
from torch import Tensor

from dsv3_kernels.contracts import Sink
from dsv3_kernels.registration import recording


def sink_of(weight: Tensor) -> Sink | None:
    """None where autograd should take the gradient as usual, as it must in any graph."""
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or recording():
        return None
    return getattr(weight, "grad_sink", None)


def attach_sink(weight: Tensor, sink: Sink) -> None:
    vars(weight)["grad_sink"] = sink
