"""Letting modules written for one device compute with their local shards.

An entry in a module's `__dict__` hides the parameter of the same name from `self.weight`, while
`parameters()` and `state_dict()` still give the DTensor.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dsv3.parallel.collectives import Keep, Sum, exchange
from dsv3.parallel.pieces import distribute
from dsv3.parallel.state import Parallel


def compute_on_shards(model: nn.Module, parallel: Parallel) -> None:
    """Make DTensors of the weights that no plan has split, and unwrap all of them in forward."""
    for prefix, module in model.named_modules():
        names = [name for name, _ in module.named_parameters(recurse=False)]
        for name in names:
            if not isinstance(weight := getattr(module, name), DTensor):
                setattr(module, name, distribute(weight, parallel.mesh.dense["tp"]))
        if names:
            axis = parallel.gradient_axis(f"{prefix}.{names[0]}", getattr(module, names[0]))
            module.forward = partial(_on_shards, module, names, Sum(axis), module.forward)


@contextmanager
def shadowing(stand_ins: Iterable[tuple[nn.Module, str, Tensor]]) -> Iterator[None]:
    stand_ins = list(stand_ins)
    try:
        for module, name, tensor in stand_ins:
            vars(module)[name] = tensor
        yield
    finally:
        for module, name, _ in stand_ins:
            vars(module).pop(name, None)


def _on_shards(
    module: nn.Module, names: list[str], total: Sum, forward: Callable[..., Any], *args: Any
) -> Any:
    # A `Trainer` has put its own stand-ins there, and reduces their gradients in buckets.
    weights = {name: w for name in names if isinstance(w := getattr(module, name), DTensor)}
    if not weights:
        return forward(*args)
    keep = Keep(total.axis)
    with shadowing((module, n, exchange(w.to_local(), keep, total)) for n, w in weights.items()):
        return forward(*args)
