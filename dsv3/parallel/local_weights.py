"""Letting modules written for one device compute with their local shards.

An entry in a module's `__dict__` hides the parameter of the same name from `self.weight`, while
`parameters()` and `state_dict()` still give the DTensor.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dsv3.parallel.collectives import AllReduce, Identity, exchange
from dsv3.parallel.shards import distribute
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
            vars(module)["gradient_axes"] = dict.fromkeys(names, axis)
            module.forward = partial(_on_shards, module, module.forward)


@contextmanager
def shadowing(stand_ins: Iterable[tuple[nn.Module, str, Tensor]]) -> Iterator[None]:
    stand_ins = list(stand_ins)
    hidden = [(m, name, vars(m)[name]) for m, name, _ in stand_ins if name in vars(m)]
    try:
        for module, name, tensor in stand_ins:
            vars(module)[name] = tensor
        yield
    finally:
        for module, name, _ in stand_ins:
            vars(module).pop(name, None)
        for module, name, tensor in hidden:
            vars(module)[name] = tensor


def on_local_weights(modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
    # A `Trainer` has put its own stand-ins there, and reduces their gradients in buckets.
    return shadowing(
        (module, name, exchange(weight.to_local(), Identity(axis), AllReduce(axis)))
        for module in modules
        for name, axis in vars(module).get("gradient_axes", {}).items()
        if isinstance(weight := getattr(module, name), DTensor)
    )


def _on_shards(module: nn.Module, forward: Callable[..., Any], *args: Any) -> Any:
    if torch.compiler.is_compiling():  # The weights were unwrapped before the graph began.
        return forward(*args)
    with on_local_weights([module]):
        return forward(*args)
