"""The operands that each attention module hands to its backend, and their gradients."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from dsv3.backends import Backend
from dsv3.model.attention import Attention
from dsv3.planning.report import Row, dtype_name

if TYPE_CHECKING:
    from dsv3.planning.recorder import Recorder

OPERATIONS = "attention", "attend_latent", "max_logits", "index_topk", "sparse_attention"
SIGNATURES = {name: inspect.signature(getattr(Backend(), name)) for name in OPERATIONS}


@contextmanager
def noting_attention(recorder: "Recorder") -> Iterator[None]:
    modules = {n: m for n, m in recorder.model.named_modules() if isinstance(m, Attention)}
    backends = {module: module.backend for module in modules.values()}
    try:
        for name, module in modules.items():
            vars(module)["backend"] = _Watched(module.backend, partial(_call, recorder, name))
        yield
    finally:
        for module, backend in backends.items():
            module.backend = backend


class _Watched:
    """Stands for a backend. Unlike an override, it changes no choice of a kernel."""

    def __init__(self, backend: Backend, call: Callable[..., Tensor]) -> None:
        self.backend, self.call = backend, call

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.backend, name)
        return partial(self.call, name, found) if name in OPERATIONS else found


def _call(recorder: "Recorder", module: str, op: str, function: Callable, *args: Any) -> Tensor:
    out, site = function(*args), recorder.sites.current()
    given = SIGNATURES[op].bind(*args).arguments
    inputs = {role: x for role, x in given.items() if isinstance(x, Tensor)}
    row: Row = {"name": module, "op": op, "pass": "forward"} | recorder.labels_at(site)
    again = {"recomputed": True} if site.phase == "recompute" else {}
    operands = {role: _operand(x) for role, x in (inputs | {"output": out}).items()}
    recorder.in_use.attention.append(row | {"operands": operands} | again)
    if out.requires_grad:
        grads: Row = {}
        back = row | {"pass": "backward", "operands": grads}
        out.register_hook(lambda _: recorder.in_use.attention.append(back))
        for role, x in ({"output": out} | inputs).items():
            if x.requires_grad:
                x.register_hook(partial(_note, grads, f"grad_{role}"))
    return out


def _note(operands: Row, role: str, grad: Tensor | None) -> None:
    if grad is not None:
        operands[role] = _operand(grad)


def _operand(x: Tensor) -> Row:
    return {"size": list(x.shape), "stride": list(x.stride()), "dtype": dtype_name(x)}
