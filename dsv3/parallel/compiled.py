"""`torch.compile` for the blocks. Every graph is whole: a break is an error.

A block is one graph unless something in it has to run in Python: the wait for the sizes of an
all-to-all, or a hook that was added later, as ZeRO-3's and `verify`'s are. Then its parts are
the graphs, and only the glue between them is interpreted.
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dsv3.backends import own
from dsv3.backends.fast import attend_after_prefix
from dsv3.errors import UsageError
from dsv3.fp8.backend import Fp8Backend
from dsv3.model.moe import Experts, MoE
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.layout import tokens_travel
from dsv3.parallel.local_weights import on_local_weights, shadowing, unwrap_in_calls, with_lists
from dsv3.parallel.state import Parallel
from dsv3.torch_private import count_hooks, many_graphs


def compile_blocks(model: DeepseekV3, parallel: Parallel, device: torch.device) -> None:
    backend = model.backend.on(device)
    _refuse_what_cannot_compile(backend.built_in.name, device)
    travel = tokens_travel(parallel.layout)
    torch.compiler.allow_in_graph(attend_after_prefix)
    # The weights are arguments, so blocks of one kind share a graph.
    fixed = own.compiled(_call, backend, fullgraph=True, dynamic=False)
    growing = own.compiled(_call_with_any_rows, backend, fullgraph=True, dynamic=True)
    for block in model.model.layers.values():
        for module in block.modules():
            if hasattr(module, "backend"):
                # `auto` would ask the GPU from inside a graph.
                fp8 = isinstance(module.backend, Fp8Backend)
                vars(module)["backend"] = Fp8Backend(backend) if fp8 else backend
            inner = list(module.modules())
            if travel and any(isinstance(part, MoE) for part in inner):
                unwrap_in_calls(module)
            elif list(module.parameters()) and not isinstance(module, nn.ModuleDict):
                graph = growing if travel and isinstance(module, Experts) else fixed
                module.forward = _compiled(module.forward, graph, inner)


def _compiled(
    forward: Callable[..., Any], graph: Callable[..., Any], modules: list[nn.Module]
) -> Callable[..., Any]:
    """A closure, since torch tells those apart by their code, but a `partial` by its identity."""
    hooks = count_hooks(modules[1:])

    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # The weights were unwrapped before the graph began.
            return forward(*args, **kwargs)
        if count_hooks(modules[1:]) != hooks:
            with on_local_weights(with_lists(modules[0])):
                return forward(*args, **kwargs)
        with on_local_weights(modules), shadowing(_without_gradients(modules)), many_graphs():
            return graph(forward, *args, **kwargs)

    return run


def _without_gradients(modules: list[nn.Module]) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """The compiler refuses a 16-bit weight whose `grad` is float32, so it gets an alias."""
    for module in modules:
        for name, _ in module.named_parameters(recurse=False):
            if (weight := getattr(module, name)).itemsize == 2:
                yield module, name, _Alias.apply(weight)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _call(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _call_with_any_rows(forward: Callable[..., Any], *args: Any) -> Any:
    """Not `_call`, because torch keeps the graphs with a function's code."""
    return forward(*args)


def _refuse_what_cannot_compile(backend: str, device: torch.device) -> None:
    if backend == "eager":
        raise UsageError(
            "compile can't trace the eager backend, whose loop over experts depends on the data; "
            "use the torch or the triton backend."
        )
    compiler = os.getenv("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
    if device.type == "cpu" and not shutil.which(compiler):
        raise UsageError(
            f"compile needs a C++ compiler on a CPU, and {compiler} was not found; install it, "
            "name another in CXX, or go without compile."
        )
