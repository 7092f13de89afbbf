"""Weights, masters and optimizer state under their parameters' names, with no layout showing.

A master stands in for its weight, which is only its rounded copy. Every rank must make the same
calls.
"""

import copy
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim import AdamW

from dsv3.errors import UsageError
from dsv3.optim.adamw import MOMENTS
from dsv3.optim.master import Master, per_element
from dsv3.optim.muon import Muon
from dsv3.optim.probing import twin_of, wrapped
from dsv3.optim.stepping import MasterOptimizer
from dsv3.parallel.state import Parallel
from dsv3.torch_private import local, tree_map_only

NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable"}  # In a parameter group.


@torch.no_grad()
def state_dict(model: nn.Module, optim: MasterOptimizer) -> dict[str, Any]:
    if any(inner.state is not optim.optimizer.state for inner in wrapped(optim.optimizer)):
        raise UsageError(
            f"{type(optim.optimizer).__name__} wraps optimizers whose state would not be saved. "
            "In its constructor, set `inner.state = self.state` for each of them."
        )
    optim.masters.adopt_changes()
    parallel, held = optim.masters.parallel, list(optim.held())
    states = {m.name: dict(optim.optimizer.state.get(m.tensor, {})) for m, _ in held}
    unset = set()
    for m, _ in held:
        if not optim.steps or not states[m.name]:  # It has never been updated.
            first = _first_state(optim, m)
            unset |= {f"{m.name}.{key}" for key in first.keys() - states[m.name].keys()}
            states[m.name] = first | states[m.name]
    if optim.elementwise and parallel.distributed:
        _fill_empty_shards(states, [m for m, _ in held], parallel)
    for m, _ in held:
        for key, value in sorted(states[m.name].items()):
            if per_element(key, value, m.tensor):
                states[m.name][key] = _joined(value, m, parallel)
    # Tuples, which a checkpoint keeps as one entry: a scheduler adds keys to a group.
    settings = {m.name: tuple(i for i in g.items() if i[0] not in NOT_SETTINGS) for m, g in held}
    masters = {id(m.parameter): _joined(m.tensor, m, parallel) for m in optim.masters.all}
    weights = {name: masters.get(id(x), x) for name, x in model.state_dict(keep_vars=True).items()}
    return {
        "model": tree_map_only(Tensor, Tensor.detach, weights),
        "optimizer": {
            "state": {name: state for name, state in states.items() if state},
            "settings": settings,
            "placeholders": sorted(set().union(*parallel.mesh.from_all(unset))),
        },
        "step": optim.steps,
    }


@torch.no_grad()
def load_state_dict(model: nn.Module, optim: MasterOptimizer, state: dict[str, Any]) -> None:
    if missing := {"model", "optimizer", "step"} - state.keys():
        raise UsageError(f"The state has no {min(missing)!r}; it is not a Trainer's state_dict().")
    saved, held = state["optimizer"], list(optim.held())
    weights = model.state_dict(keep_vars=True)
    for given, own in (
        (state["model"], weights),
        (dict.fromkeys(saved["settings"]), dict.fromkeys(m.name for m, _ in held)),
    ):
        for name in sorted(given.keys() | own.keys()):
            if name not in given or name not in own or _kind(given[name]) != _kind(own[name]):
                raise UsageError(
                    f"The state and this Trainer differ in {name}. Give both the same model and "
                    "optimizer, and fill this Trainer's own state_dict() with "
                    "torch.distributed.checkpoint.load."
                )
    _require_same_optimizer(optim, saved["state"])
    trained = {id(m.parameter) for m in optim.masters.all}
    rest = {name: x for name, x in state["model"].items() if id(weights[name]) not in trained}
    model.load_state_dict(rest, strict=False)
    for m in optim.masters.all:
        m.values.copy_(m.own(_shard(state["model"][m.name], m)))
    optim.masters.publish()
    placeholders = set(saved["placeholders"])
    for m, group in held:
        group.update(copy.deepcopy(saved["settings"][m.name]))
        optim.optimizer.state.pop(m.tensor, None)
        for key, value in sorted(saved["state"].get(m.name, {}).items()):
            value = m.adopted(key, _shard(value, m))
            if f"{m.name}.{key}" not in placeholders and m.tensor.numel():
                optim.optimizer.state[m.tensor][key] = value
    optim.steps = state["step"]


def _require_same_optimizer(optim: MasterOptimizer, states: dict[str, dict]) -> None:
    """As far as the state's keys tell: those of a user's own optimizer are not known."""
    optimizer = optim.optimizer
    if isinstance(optimizer, Muon) or type(optimizer) is AdamW:
        for m, _ in optim.held():
            keys = optimizer.moments(m) if isinstance(optimizer, Muon) else MOMENTS
            if states.get(m.name) and not states[m.name].keys() >= set(keys):
                raise UsageError(
                    f"The state of {m.name} is that of another optimizer: it has no {keys[0]}. "
                    "Give both Trainers the same optimizer."
                )


def _first_state(optim: MasterOptimizer, master: Master) -> dict[str, Any]:
    """Optimizers make their state in their first step. A copy takes one, on a copy of a master."""
    if isinstance(optim.optimizer, Muon):  # Its step needs the other ranks.
        return optim.optimizer.blank_state(master) if master.values.numel() else {}
    values = master.values.detach().clone()
    stand_in = replace(master, values=values, tensor=master.wrap(values))
    values.grad = torch.zeros_like(values)
    stand_in.tensor.grad = master.wrap(values.grad)
    twin = twin_of(optim.optimizer, {master.tensor: stand_in.tensor})
    with torch.random.fork_rng([values.device] if values.is_cuda else []):
        optim.step_on(twin, [stand_in])
    return twin.state[stand_in.tensor]


def _fill_empty_shards(states: dict[str, dict], masters: list[Master], parallel: Parallel) -> None:
    """A rank has no state for a master of which it has no element. It takes the keys of others."""
    outlines = {
        m.name: {
            key: x.dtype if per_element(key, x, m.tensor) else tree_map_only(Tensor, Tensor.cpu, x)
            for key, x in states[m.name].items()
        }
        for m in masters
        if m.owner and m.values.numel()
    }
    known = {name: o for found in parallel.mesh.from_all(outlines) for name, o in found.items()}
    for m in masters:
        for key, x in () if m.values.numel() else known.get(m.name, {}).items():
            states[m.name][key] = m.wrap(m.values.to(x)) if isinstance(x, torch.dtype) else x


def _joined(tensor: Tensor, master: Master, parallel: Parallel) -> Tensor:
    """ZeRO-1's flat slices as a DTensor, which the data ranks split along an unsplit dimension."""
    if not master.sliced:
        return tensor
    p: Any = master.parameter
    shard = tensor.new_zeros(local(p).shape)
    master.own(shard).copy_(tensor)
    dist.all_reduce(shard, group=parallel.gradient_axis(master.name, p).group)
    grid: Any = parallel.mesh.dense if p.device_mesh.ndim == 1 else parallel.mesh.expert
    mesh, placements = grid[grid.mesh_dim_names[1:]], (Replicate(), *p.placements)
    whole = DTensor.from_local(shard, mesh, placements, shape=p.shape, stride=p.stride())
    free = [dim for dim in range(p.ndim) if Shard(dim) not in placements]
    return whole.redistribute(mesh, (Shard(free[0]), *p.placements)) if free else whole


def _shard(value: Any, master: Master) -> Any:
    """Undoes the split of `_joined`."""
    if master.sliced and isinstance(value, DTensor):
        shard = value.redistribute(placements=(Replicate(), *value.placements[1:]))
        # torch 2.11 may give a strided local tensor, which `contiguous` would not notice.
        return shard.clone(memory_format=torch.contiguous_format)
    return value


def _kind(value: Any) -> tuple:
    return getattr(value, "shape", None), isinstance(value, DTensor)
