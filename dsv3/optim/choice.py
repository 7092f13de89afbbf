"""An optimizer by name, or a user's own, with the master weights that it needs."""

import torch
from torch import nn
from torch.optim import Optimizer

from dsv3.errors import UsageError
from dsv3.optim.adamw import default_adamw
from dsv3.optim.masters import make_masters
from dsv3.optim.muon import Muon
from dsv3.optim.probing import is_elementwise
from dsv3.optim.stepping import MasterOptimizer
from dsv3.parallel.state import Parallel


def build_optimizer(
    model: nn.Module,
    parallel: Parallel,
    optimizer: Optimizer | str | None,
    dtype: torch.dtype,
    lr: float,
    weight_decay: float,
) -> MasterOptimizer:
    """Takes the masters from `model`, and casts it to `dtype`. Every rank must call this."""
    if optimizer and not isinstance(optimizer, str):
        elementwise = is_elementwise(optimizer, parallel)
        masters = make_masters(model, parallel, dtype, zero1=elementwise)
        return MasterOptimizer(optimizer, masters, elementwise)
    if optimizer not in (None, "adamw", "muon"):
        raise UsageError(
            f"There is no optimizer {optimizer!r}. Give 'adamw', 'muon', or an optimizer built on "
            "model.parameters()."
        )
    masters = make_masters(model, parallel, dtype, zero1=True)
    if optimizer == "muon":  # It steps on local shards too, and joins the matrices by itself.
        return MasterOptimizer(Muon(model, masters, dtype, lr, weight_decay), masters, True)
    return MasterOptimizer(default_adamw(model, masters.all, lr, weight_decay), masters, True)
