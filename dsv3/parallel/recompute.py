"""Activation checkpointing: redoing a whole layer in backward, or only its cheap steps."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from dsv3.fp8.backend import noted_rows
from dsv3.model.attention import Attention
from dsv3.model.layers import MLP, RMSNorm
from dsv3.model.transformer import DeepseekV3

# None of these communicates, so `selective` never repeats a collective.
CHEAP_STEPS = {RMSNorm: ["normalize"], Attention: ["queries", "up_project"], MLP: ["activation"]}


def recompute_blocks(model: DeepseekV3) -> None:
    model.call_layer = _redone


def recompute_steps(model: DeepseekV3, compiled: bool) -> None:
    """A compiler needs no recipes: it redoes what is checkpointed, the step's result included."""
    recipes = _Recipes()
    wrapper = _redone if compiled else recipes.record
    for module in model.model.layers.modules():
        for name in CHEAP_STEPS.get(type(module), []):
            if not _may_be_random(module):
                setattr(module, name, partial(wrapper, getattr(module, name)))
    if not compiled:
        model.call_layer = recipes.run


def _redone(step: Callable[..., Any], *args: Any) -> Any:
    random = isinstance(step, nn.Module) and _may_be_random(step)
    return checkpoint(step, *args, use_reentrant=False, preserve_rng_state=random)


def _may_be_random(module: nn.Module) -> bool:
    """Our own modules draw no random numbers. A user's may, as dropout does."""
    ours = nn.Identity | nn.ModuleDict | FSDPModule
    return not all(
        isinstance(m, ours) or type(m).__module__.startswith("dsv3.") for m in module.modules()
    )


class _Recipes:
    """Where autograd would keep the result of a cheap step, it keeps the way to make it again."""

    def __init__(self) -> None:
        self.by_storage: WeakKeyDictionary[Any, tuple[_Recipe, int]] = WeakKeyDictionary()

    def run(self, block: nn.Module, *args: Any) -> Any:
        try:
            with saved_tensors_hooks(self.pack, lambda make: make()):
                return block(*args)
        finally:
            self.by_storage.clear()

    def record(self, step: Callable[..., Any], *args: Any) -> Any:
        results = step(*args)
        if torch.is_grad_enabled():
            recipe = _Recipe(step, [self.pack(arg) for arg in args], args[0].is_cpu)
            for position, result in enumerate(_as_tuple(results)):
                self.by_storage[result.untyped_storage()] = recipe, position
        return results

    def pack(self, value: Any) -> Callable[[], Any]:
        if not isinstance(value, Tensor):
            return lambda: value
        if value.untyped_storage() not in self.by_storage:
            kept = value.detach()
            return lambda: kept
        recipe, position = self.by_storage[value.untyped_storage()]
        view = value.size(), value.stride(), value.storage_offset()
        return lambda: recipe.results[position].as_strided(*view)


class _Recipe:
    """Runs once however many nodes need it, and is freed with the last of them."""

    def __init__(self, step: Callable[..., Any], inputs: list[Callable[[], Any]], cpu: bool):
        self.step, self.inputs, kind = step, inputs, "cpu" if cpu else "cuda"
        self.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    @cached_property
    def results(self) -> tuple[Tensor, ...]:
        with torch.no_grad(), torch.autocast(*self.autocast) if self.autocast[2] else nullcontext():
            return _as_tuple(self.step(*(make() for make in self.inputs)))


def _as_tuple(results: Any) -> tuple[Tensor, ...]:
    """In FP8, what a linear keeps is the quantised form of a step's result."""
    return results if isinstance(results, tuple) else (results, *noted_rows(results))
