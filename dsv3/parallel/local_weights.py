"""Letting modules written for one device compute with their local shards.

An entry in a module's `__dict__` hides the parameter of the same name from `self.weight`, while
`parameters()` and `state_dict()` still give the DTensor.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dsv3.parallel.collectives import AllReduce, Identity, exchange
from dsv3.parallel.shards import distribute
from dsv3.parallel.state import Parallel

StandIn = tuple[nn.Module, str, Tensor]


def compute_on_shards(model: nn.Module, parallel: Parallel) -> None:
    """Replicate the weights that no plan has split, and unwrap every weight during its call."""
    replicas: dict[Tensor, nn.Parameter] = {}  # So that tied weights stay tied.
    for prefix, module in model.named_modules():
        axes = {}
        for name, weight in list(module.named_parameters(recurse=False)):
            path = f"{prefix}.{name}".lstrip(".")
            if module in parallel.in_wrappers or (module, name) in parallel.beside_shards:
                parallel.summed_over_tp.add(path)
            if not isinstance(weight, DTensor):
                if weight not in replicas:
                    replicas[weight] = distribute(weight, parallel.mesh.dense["tp"])
                setattr(module, name, replicas[weight])
                parallel.on_dtensors.discard(module)
                if parallel.layout.sp:
                    parallel.summed_over_tp.add(path)
            axes[name] = parallel.gradient_axis(path, getattr(module, name))
        vars(module)["gradient_axes"] = axes
    for prefix, module in model.named_modules():
        # Compiled layers unwrap their own: with these hooks, no two would share a graph.
        if not (parallel.layout.compile and prefix.startswith("model.layers.")):
            unwrap_in_calls(module, module in parallel.on_dtensors)


@contextmanager
def shadowing(stand_ins: Iterable[StandIn]) -> Iterator[None]:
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


def with_lists(module: nn.Module) -> list[nn.Module]:
    """The module, and its lists of parameters, which are never called themselves."""
    lists = nn.ParameterList | nn.ParameterDict
    return [module, *(child for child in module.children() if isinstance(child, lists))]


def unwrap_in_calls(module: nn.Module, on_dtensors: bool = False) -> None:
    calls: list[ExitStack] = []

    def enter(called: nn.Module, _: Any) -> None:
        calls.append(call := ExitStack())
        call.enter_context(on_local_weights(with_lists(called)))
        if on_dtensors:
            call.enter_context(shadowing(_as_dtensors(called)))

    def leave(*_: Any) -> None:
        if calls:  # Or an earlier hook has raised.
            calls.pop().close()

    if any(vars(owner).get("gradient_axes") for owner in with_lists(module)):
        module.register_forward_pre_hook(enter, prepend=True)
        module.register_forward_hook(leave, always_call=True)


def _as_dtensors(module: nn.Module) -> Iterator[StandIn]:
    """torch's own styles compute with DTensors, which leave each rank a whole `tp` gradient."""
    for name, p in module.named_parameters(recurse=False):
        assert isinstance(p, DTensor)
        place = p.device_mesh, p.placements
        yield (
            module,
            name,
            DTensor.from_local(getattr(module, name), *place, shape=p.shape, stride=p.stride()),
        )
