"""The real inputs, outputs and gradients of each call of one operation or module."""

import inspect
import json
from collections.abc import Callable
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dsv3.backends import Backend
from dsv3.comparison.saved import write
from dsv3.config import Config
from dsv3.errors import UsageError, suggestion
from dsv3.files import brief
from dsv3.fp8.backend import FUSED
from dsv3.model.attention import Attention
from dsv3.model.layers import MLP, Linear, RMSNorm
from dsv3.model.moe import Experts
from dsv3.model.router import Router
from dsv3.model.transformer import DeepseekV3
from dsv3.torch_private import running_node_number

# The modules that call each operation.
CALLERS: dict[str, Any] = {
    **dict.fromkeys(["grouped_mm", "experts"], Experts),
    **dict.fromkeys(["attention", "index_topk", "sparse_attention"], Attention),
    **{"route": Router, "linear": Linear, "rms_norm": RMSNorm, "swiglu": MLP | Experts},
}
Note = Callable[[str, Tensor], None]


def locate(config: Config, target: str, layer: int | None, fp8: bool) -> tuple[str | None, str]:
    """The operation, if `target` is one, and the full name of its layer or of the module."""
    with torch.device("meta"):
        model = DeepseekV3(config, "eager", seed=0)
    modules = {n: m for n, m in model.named_modules() if n and not isinstance(m, nn.ModuleDict)}
    if layer is not None and layer not in model.model.layers:
        last = len(model.model.layers) - 1
        raise UsageError(f"There is no layer {layer}: --layer takes 0 to {last}.")
    if fp8 and target in FUSED:
        raise UsageError(f"FP8 has kernels of its own in place of {target}. Dump a module instead.")
    if target in modules and (layer is None or f"{target}.".startswith(f"model.layers.{layer}.")):
        return None, target
    for index in model.model.layers if layer is None else [layer]:
        place = f"model.layers.{index}"
        inner = modules[place].named_modules(prefix=place)
        for name, module in inner:
            if target in CALLERS and isinstance(module, CALLERS[target]):
                return target, place
            if target not in CALLERS and name in modules and name.endswith(f".{target}"):
                return None, name
    known = {*CALLERS, *modules, *(name.rpartition(".")[2] for name in modules)}
    hint = " Choose another --layer." if target in known else suggestion(target, sorted(known))
    raise UsageError(
        f"{'The model' if layer is None else f'Layer {layer}'} has no {brief(target)}.{hint} The "
        f"operations are {', '.join(CALLERS)}, and modules are named as in the checkpoint."
    )


class Dump:
    """Watches `model` from now on. All ranks do, to run alike, and one `keeps` what it sees."""

    def __init__(self, model: DeepseekV3, operation: str | None, place: str, keeps: bool) -> None:
        self.calls: list[dict[str, Any]] = []
        self.tensors: dict[str, Tensor] = {}
        self.operation, self.keeps = operation, keeps
        self.note: Note = _ignore  # Of the module's latest call.
        device = next(model.parameters()).device
        for name, module in model.named_modules():
            if not f"{name}.".startswith(f"{place}."):
                continue
            if operation is None:
                if name == place:
                    self._watch_module(name, module)
                self._watch_weights(f"{name}.".removeprefix(f"{place}."), module)
            elif isinstance(module, CALLERS[operation]):
                # As an override, it gets what a user's would, and the fused kernels step aside.
                watched = copy(plain := module.backend.on(device))
                call = partial(self._operate, name, getattr(plain, operation))
                setattr(watched, operation, call)
                module.backend = module.backend.replaced_by(watched)

    def save(self, path: Path) -> None:
        write(path, self.tensors, {"calls": json.dumps(self.calls)})

    def _operate(self, module: str, function: Callable, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(getattr(Backend(), str(self.operation))).bind(*args, **kwargs)
        note = self._begin(module, given)
        out = function(*given.args, **given.kwargs)
        fields = ("weights", "experts") if self.operation == "route" else None
        _each(partial(_output, note), "output", out, fields)
        return out

    def _watch_module(self, name: str, module: nn.Module) -> None:
        def enter(_: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
            given = inspect.signature(module.forward).bind(*args, **kwargs)
            self.note = self._begin(name, given)
            return given.args, given.kwargs

        def leave(_: nn.Module, args: tuple, out: Any) -> None:
            _each(partial(_output, self.note), "output", out)

        # Inside the hooks of a layout, so that the tensors are those that this rank computes with.
        module.register_forward_pre_hook(enter, with_kwargs=True)
        module.register_forward_hook(leave, prepend=True)

    def _watch_weights(self, prefix: str, module: nn.Module) -> None:
        names, before = [name for name, _ in module.named_parameters(recurse=False)], {}

        def enter(*_: Any) -> None:
            for name in names:  # An entry in `vars` hides the parameter of its name.
                before[name] = vars(module).get(name)
                vars(module)[name] = _input(self.note, prefix + name, getattr(module, name))
            for name, buffer in module.named_buffers(recurse=False):
                self.note(prefix + name, buffer)

        def leave(*_: Any) -> None:
            while before:
                name, hidden = before.popitem()
                del vars(module)[name]
                vars(module).update({} if hidden is None else {name: hidden})

        module.register_forward_pre_hook(enter)
        module.register_forward_hook(leave, prepend=True, always_call=True)

    def _begin(self, module: str, given: inspect.BoundArguments) -> Note:
        """Starts a call, unless backward is only redoing one. It changes the arguments in place."""
        note: Note = _ignore
        if self.keeps and running_node_number() is None:
            plain = {k: v for k, v in given.arguments.items() if isinstance(v, int | float | str)}
            note = partial(self._keep, len(self.calls))
            self.calls.append(
                {"module": module, "operation": self.operation, "arguments": plain, "tensors": {}}
            )
        for name, value in given.arguments.items():
            given.arguments[name] = _each(partial(_input, note), name, value)
        return note

    def _keep(self, call: int, name: str, x: Tensor) -> None:
        self.tensors[f"{call}.{name}"] = x.detach().to("cpu", copy=True).contiguous()
        view: dict[str, Any] = {"dtype": str(x.dtype).removeprefix("torch."), "size": list(x.shape)}
        view |= {"stride": list(x.stride()), "storage_offset": x.storage_offset()}
        self.calls[call]["tensors"][name] = view


def _ignore(name: str, x: Tensor) -> None:
    pass


def _each(
    change: Callable[[str, Tensor], Tensor], name: str, value: Any, fields: Any = None
) -> Any:
    """`value` with each of its tensors changed. A tuple's are named by field or position."""
    if isinstance(value, Tensor):
        return change(name, value)
    if not isinstance(value, tuple):
        return value
    fields = fields or getattr(value, "_fields", range(len(value)))
    items = [_each(change, f"{name}.{f}", item) for f, item in zip(fields, value, strict=True)]
    return getattr(value, "_make", tuple)(items)


def _input(note: Note, name: str, x: Tensor) -> Tensor:
    note(name, x)
    return _Alias.apply(x, partial(note, f"grad_{name}")) if x.requires_grad else x


def _output(note: Note, name: str, x: Tensor) -> Tensor:
    note(name, x)
    if x.requires_grad:
        x.register_hook(lambda grad: None if grad is None else note(f"grad_{name}", grad))
    return x


class _Alias(torch.autograd.Function):
    """The same memory. Its gradient is this call's alone, whoever else reads the tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, note: Callable[[Tensor], None]) -> Tensor:
        ctx.note = note
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.note(grad)
        return grad, None
