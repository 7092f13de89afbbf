"""Activation checkpointing: redoing a whole layer in backward, or only its cheap steps."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from threading import get_ident
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from dsv3.backends.cheap import noting
from dsv3.fp8.backend import noted_rows
from dsv3.model.attention import Attention
from dsv3.model.layers import MLP, RMSNorm
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.forward import is_ours
from dsv3.torch_private import forward_hooks, writes_to

# None of these communicates, so `selective` never repeats a collective.
CHEAP_STEPS = {RMSNorm: ["normalize"], Attention: ["queries", "up_project"], MLP: ["activation"]}


def recompute_blocks(model: DeepseekV3) -> None:
    model.call_layer = _redone


def recompute_steps(model: DeepseekV3, compiled: bool) -> None:
    """A compiler needs no recipes: it redoes what is checkpointed, the step's result included."""
    recipes = _Recipes()
    for module in model.model.layers.modules():
        for name in CHEAP_STEPS.get(type(module), []):
            if not compiled:
                setattr(module, name, partial(recipes.record, module, getattr(module, name)))
            elif not may_be_random(module):
                setattr(module, name, partial(_redone, getattr(module, name)))
    if not compiled:
        model.call_layer = recipes.run


def _redone(step: Callable[..., Any], *args: Any) -> Any:
    random = isinstance(step, nn.Module) and may_be_random(step)
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": random}
    if isinstance(step, nn.Module) and not args[0].requires_grad:
        # Its last saved tensor may come between a collective's start and its wait.
        options["early_stop"] = False
    return checkpoint(step, *args, **options)


def may_be_random(module: nn.Module) -> bool:
    """Our own modules and hooks draw no random numbers. A user's may, as dropout does."""
    plain = nn.Identity | nn.ModuleDict | FSDPModule
    return not all(
        (isinstance(m, plain) or is_ours(type(m))) and all(map(is_ours, forward_hooks(m)))
        for m in module.modules()
    )


class _Recipes:
    """Where autograd would keep the result of a cheap step, it keeps the way to make it again."""

    def __init__(self) -> None:
        self.by_thread: dict[int, WeakKeyDictionary[Any, tuple[_Recipe, int, int]]] = {}

    @property
    def by_storage(self) -> WeakKeyDictionary[Any, tuple["_Recipe", int, int]]:
        """Under `overlap`, two layers are running."""
        return self.by_thread.setdefault(get_ident(), WeakKeyDictionary())

    def run(self, block: nn.Module, *args: Any) -> Any:
        before = noting.set(partial(self.record, None))
        try:
            with saved_tensors_hooks(self.pack, lambda make: make()):
                return block(*args)
        finally:
            noting.reset(before)
            self.by_thread.pop(get_ident(), None)

    def record(self, module: nn.Module | None, step: Callable[..., Any], *args: Any) -> Any:
        results = step(*args)
        if torch.is_grad_enabled() and not (module and may_be_random(module)):
            recipe = _Recipe(step, [self.pack(arg) for arg in args], args[0].is_cpu)
            for position, result in enumerate(_as_tuple(results)):
                self.by_storage[result.untyped_storage()] = recipe, position, writes_to(result)
        return results

    def pack(self, value: Any) -> Callable[[], Any]:
        if not isinstance(value, Tensor):
            return lambda: value
        recipe, position, writes = self.by_storage.get(value.untyped_storage(), (None, 0, 0))
        if recipe is None or writes_to(value) > writes:  # It has been changed in place since.
            kept = value.detach()
            return lambda: kept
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
