"""Which call of which module an operation belongs to, in forward and in backward."""

import inspect
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from dsv3.model.transformer import Decoder
from dsv3.parallel.overlap import Overlap
from dsv3.parallel.state import parallel_of
from dsv3.torch_private import next_node_number, running_node_number


@dataclass(eq=False)
class Call:
    name: str
    phase: str = "forward"  # "recompute" where backward made the call.
    node: int | None = None  # The autograd node that was running then.
    micro_batch: int | None = None
    notes: dict[str, Any] = field(default_factory=dict)  # For whoever watches.


class Site(NamedTuple):
    call: Call
    phase: str  # forward, recompute or backward; outside the model, whatever `Sites.outside` is.


class Calls:
    """One thread's calls in progress, and which call made the nodes from each of `starts` on."""

    def __init__(self) -> None:
        self.stack = [Call("")]
        self.starts, self.makers = [0], self.stack[:]


class Sites:
    """Autograd numbers its nodes in order, so a node's number tells which call made it."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.outside = model, "forward"
        self.threads = [Calls(), Calls()]  # Under `overlap`, each micro-batch has its own.
        self.overlap = parallel_of(model).mesh.overlap if hasattr(model, "parallel") else Overlap()
        self.deferred: Site | None = None

    @property
    def stack(self) -> list[Call]:
        return self.threads[self.overlap.thread].stack

    def current(self) -> Site:
        call, node = self.stack[-1], running_node_number()
        if self.deferred:
            return self.deferred
        if node == call.node:
            return Site(call, call.phase if len(self.stack) > 1 else self.outside)
        own = self.threads[self.overlap.thread]
        made = own if own.starts[1:] else self.threads[0]  # DualPipeV's forward passes are there.
        return Site(made.makers[bisect_right(made.starts, node or 0) - 1], "backward")

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if isinstance(module, Decoder):  # What it does itself counts as the whole model's.
                    continue
                # Around the other hooks, which are where the collectives are.
                enter, first = partial(self._enter, name), {"prepend": True, "with_kwargs": True}
                hooks.enter_context(module.register_forward_pre_hook(enter, **first))
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
            if hasattr(self.model, "parallel"):
                hooks.enter_context(
                    parallel_of(self.model).mesh.weight_grads.wrapping(self._put_off)
                )
            yield

    def _enter(self, name: str, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        node = running_node_number()
        number = getattr(kwargs.get("context"), "number", self.current().call.micro_batch)
        self.stack.append(Call(name, "forward" if node is None else "recompute", node, number))
        self._mark()

    def _leave(self, *_: Any) -> None:
        self.stack.pop()
        self._mark()

    def _mark(self) -> None:
        if running_node_number() is None:
            own = self.threads[self.overlap.thread]
            own.starts.append(next_node_number())
            own.makers.append(self.stack[-1])

    def _put_off(self, job: Callable[[], object]) -> Callable[[], object]:
        """A weight gradient that is put off still belongs to the call that put it off."""
        return partial(self._run_as, self.current(), job)

    def _run_as(self, site: Site, job: Callable[[], object]) -> None:
        before, self.deferred = self.deferred, site
        try:
            job()
        finally:
            self.deferred = before


def called_by_fsdp() -> bool:
    """Whether the innermost caller that is neither a watcher nor torch's plumbing is FSDP."""
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch.distributed.fsdp"):
            return True
        if module.startswith(("dsv3", "torch.autograd")) and ".planning" not in module:
            break
    return False
