"""Any optimizer, pointed at the master weights and stepped so that it gives one rank's update.

It holds DTensors, and so does its state; only ZeRO-1's flat slices are plain tensors. An
elementwise optimizer steps on the local shards, which is faster. Any other steps on the DTensors.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Adagrad, Optimizer

from dsv3.errors import UsageError
from dsv3.optim.gathering import GatherOperands
from dsv3.optim.master import Master, per_element, tags_of
from dsv3.optim.masters import Masters
from dsv3.optim.probing import wrapped
from dsv3.torch_private import local


class MasterOptimizer:
    """An optimizer that was built on the model's parameters, and now holds their masters."""

    def __init__(self, optimizer: Optimizer, masters: Masters, elementwise: bool) -> None:
        if not elementwise and any(m.sliced for m in masters.all):
            raise UsageError(
                f"{type(optimizer).__name__} needs whole tensors, and zero=1 has sliced these. "
                "Give it to a new Trainer."
            )
        layout = masters.parallel.layout
        if not elementwise and layout.zero == 1 and masters.parallel.mesh["dp_cp"].size > 1:
            warnings.warn(
                f"{type(optimizer).__name__} needs whole tensors, so zero=1 can't slice the master "
                "weights and optimizer state, and they take as much memory as under zero=0. "
                "Use zero=3 to shard them.",
                stacklevel=3,
            )
        if not hasattr(optimizer, "state"):  # One that only wraps others may have none.
            optimizer.state = defaultdict(dict)
        lists = {id(group["params"]) for group in optimizer.param_groups}
        hidden = any(
            id(g["params"]) not in lists for o in wrapped(optimizer) for g in o.param_groups
        )
        if hidden and any(m.values is not m.parameter for m in masters.all):
            raise UsageError(
                f"{type(optimizer).__name__} wraps optimizers that can't be pointed at the master "
                "weights. Make its param_groups a list of their own groups."
            )
        self.optimizer, self.masters, self.elementwise = optimizer, masters, elementwise
        self.steps = 0
        self._groups: list[list[Master]] = []
        self._adopt_new_groups()

    def held(self) -> Iterator[tuple[Master, dict[str, Any]]]:
        """Each master that the optimizer updates, with its parameter group."""
        self._adopt_new_groups()
        for masters, group in zip(self._groups, self.optimizer.param_groups, strict=True):
            yield from ((master, group) for master in masters)

    def step(self, then: Callable[[], None] | None = None, wait: bool = True) -> None:
        """`then` may change the updated masters, before the model gets them."""
        self.step_on(self.optimizer, [master for master, _ in self.held()])
        if then:
            then()
        self.masters.publish(wait)
        self.steps += 1

    def step_on(self, optimizer: Optimizer, masters: list[Master]) -> None:
        if not self.masters.parallel.distributed:
            optimizer.step()
        elif self.elementwise:
            with _on_local_shards(optimizer, masters):
                optimizer.step()
        else:
            with implicit_replication(), GatherOperands():
                optimizer.step()

    def _adopt_new_groups(self) -> None:
        groups, state = self.optimizer.param_groups[len(self._groups) :], self.optimizer.state
        masters = {id(t): m for m in self.masters.all if groups for t in (m.parameter, m.tensor)}
        if any(p.requires_grad and id(p) not in masters for g in groups for p in g["params"]):
            raise UsageError(
                "The optimizer holds a parameter that the model doesn't. Build it on "
                "model.parameters(), after parallelize."
            )
        for group in groups:
            self._groups.append([masters[id(p)] for p in group["params"] if id(p) in masters])
            for m in self._groups[-1]:
                for tensor in m.tensor, m.values:
                    vars(tensor).update(tags_of(m.parameter))
                old = {} if m.tensor is m.parameter else state.pop(m.parameter, {})
                if old and m.tensor.numel():
                    state[m.tensor] = {k: m.adopted(k, v, torch.float32) for k, v in old.items()}
                    if isinstance(self.optimizer, Adagrad) and not old["step"]:
                        # It made this in its constructor, rounded to the parameter's type.
                        state[m.tensor]["sum"].fill_(group["initial_accumulator_value"])
            tensors = [masters[id(p)].tensor if id(p) in masters else p for p in group["params"]]
            group["params"][:] = [tensor for tensor in tensors if tensor.numel()]


@contextmanager
def _on_local_shards(optimizer: Optimizer, masters: list[Master]) -> Iterator[None]:
    state, shards = optimizer.state, {id(m.tensor): m.values for m in masters}
    held = [list(group["params"]) for group in optimizer.param_groups]
    masters = [m for m in masters if m.values.numel()]
    before = [(m, m.values.data, state.pop(m.tensor, {})) for m in masters]
    for group in optimizer.param_groups:
        group["params"][:] = [s for p in group["params"] if (s := shards.get(id(p), p)).numel()]
    for m, _, old in before:
        state[m.values] = {key: local(value) for key, value in old.items()}
    try:
        yield
    finally:
        for group, params in zip(optimizer.param_groups, held, strict=True):
            group["params"][:] = params
        for m, memory, old in before:
            if m.values.data_ptr() != memory.data_ptr():  # The optimizer assigned to `p.data`.
                m.values.data = memory.copy_(m.values.detach())
            for key, value in state.pop(m.values).items():
                if key not in old or local(old[key]) is not value:
                    old[key] = m.wrap(value) if per_element(key, value, m.values) else value
            if old:
                state[m.tensor] = old
