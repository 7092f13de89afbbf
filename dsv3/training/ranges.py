"""Ranges named for passes and modules, for torch's profiler and, on CUDA, for NVTX.

They are attached from outside, and add nothing to the autograd graph: a step runs as it would
without them. In backward, each node opens the ranges of the modules whose forward made it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.cuda import nvtx

from dsv3.model.block import Block
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.overlap import Overlap
from dsv3.parallel.state import parallel_of
from dsv3.torch_private import after_backward, next_node_number, node_number, tree_leaves
from dsv3.training.trainer import Trainer


class Call(NamedTuple):
    name: str
    first_node: int  # Autograd numbers its nodes in the order that they are made.


class Thread:
    """Under `overlap`, each micro-batch has ranges of its own."""

    def __init__(self) -> None:
        self.open: list[tuple[str, ExitStack]] = []  # Outermost first.
        self.calls: list[Call] = []  # The forward calls in progress.
        self.before_backward: int | None = None  # How many ranges were open when it began.


class Ranges:
    def __init__(self, with_nvtx: bool) -> None:
        self.with_nvtx = with_nvtx
        self.names: set[str] = set()
        self.threads, self.overlap = [Thread(), Thread()], Overlap()

    @property
    def own(self) -> Thread:
        return self.threads[self.overlap.thread]

    @contextmanager
    def named(self, name: str) -> Iterator[None]:
        depth = len(self.own.open)
        self._push(name)
        try:
            yield
        finally:
            self._pop_to(depth)

    @contextmanager
    def following(self, trainer: Trainer) -> Iterator[None]:
        def micro_batch(model: DeepseekV3, _: Any, kwargs: dict[str, Any]) -> None:
            call: Any = kwargs.get("context") or model.new_context(model)
            self._enter(f"stage {call.stage.number}, micro-batch {call.number}")

        self.overlap = trainer._parallel.mesh.overlap
        with ExitStack() as hooks:
            keep, model = hooks.enter_context, trainer.model
            # Around the other hooks, which are where the collectives are.
            keep(model.register_forward_pre_hook(micro_batch, prepend=True, with_kwargs=True))
            keep(model.register_forward_hook(self._leave, always_call=True))
            for name, module in _visible_modules(model):
                keep(module.register_forward_pre_hook(partial(self._enter, name), prepend=True))
                keep(module.register_forward_hook(self._leave, always_call=True))
            keep(trainer._parallel.mesh.weight_grads.wrapping(self._put_off))
            trainer._range = self.named
            hooks.callback(setattr, trainer, "_range", nullcontext)
            yield

    def _enter(self, name: str, *_: Any) -> None:
        self.own.calls.append(Call(name, next_node_number()))
        self._push(f"{name} {'forward' if self.own.before_backward is None else 'recompute'}")

    def _leave(self, *ending_in_result: Any) -> None:
        if self.own.before_backward is None:  # A recomputed graph is never run.
            names = [f"{call.name} backward" for call in self.own.calls]
            for node in _nodes_behind(ending_in_result[-1], self.own.calls[-1].first_node):
                if node.metadata.setdefault("ranges", names) is names:  # Inner modules came first.
                    node.register_prehook(partial(self._reach, names))
        self.own.calls.pop()
        self._pop_to(len(self.own.open) - 1)

    def _reach(self, names: list[str], _: Any) -> None:
        """Backward has come to a node that belongs in the ranges `names`."""
        if self.own.before_backward is None:
            self.own.before_backward = len(self.own.open)
            after_backward(self._end_backward)
        for depth, name in enumerate(names, self.own.before_backward):
            if depth == len(self.own.open) or self.own.open[depth][0] != name:
                self._pop_to(depth)
                self._push(name)
        self._pop_to(self.own.before_backward + len(names))

    def _end_backward(self) -> None:
        self._pop_to(self.own.before_backward or 0)
        self.own.before_backward = None

    def _put_off(self, job: Callable[[], object]) -> Callable[[], object]:
        """A weight gradient, or a layer's reduction, runs later under its own name."""
        return self.named(f"{self.own.open[-1][0].removesuffix(' backward')} deferred")(job)

    def _push(self, name: str) -> None:
        self.names.add(name)
        self.own.open.append((name, closing := ExitStack()))
        closing.enter_context(torch.profiler.record_function(name))
        if self.with_nvtx:  # Not push and pop: on CUDA, backward has a thread of its own.
            closing.callback(nvtx.range_end, nvtx.range_start(name))

    def _pop_to(self, depth: int) -> None:
        while len(self.own.open) > depth:
            self.own.open.pop()[1].close()


def _visible_modules(model: DeepseekV3) -> Iterator[tuple[str, nn.Module]]:
    layout = parallel_of(model).layout
    for name, module in model.named_modules():
        idle = isinstance(module, nn.Identity) and layout.tp == 1
        # A hook inside a compiled block would cut its graph.
        compiled = layout.compile and ".layers." in name and not isinstance(module, Block)
        if name not in ("", "model") and not idle and not compiled:
            yield name, module


def _nodes_behind(result: Any, first: int) -> Iterator[Any]:
    """The autograd nodes that lead to `result`, and were made since node number `first`."""
    numbers, seen = range(first, next_node_number()), set()
    waiting = [value.grad_fn for value in tree_leaves(result) if isinstance(value, Tensor)]
    while waiting:
        if (node := waiting.pop()) and node not in seen and node_number(node) in numbers:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield node
