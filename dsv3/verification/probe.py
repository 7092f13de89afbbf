"""Following a sharded model through a step of the reference: its outputs, and its routing."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dsv3.model.indexer import Index
from dsv3.model.router import Router, Routing
from dsv3.parallel.collectives import Split
from dsv3.parallel.context import own_positions
from dsv3.parallel.state import parallel_of
from dsv3.training.trainer import Trainer
from dsv3.verification.reference import Step, first_of, indexers, watched


class Probe:
    """Where a token chooses other experts than in the reference, it is given the reference's.

    Rounding alone can flip a near tie, and one flip would hide every other difference. The flips
    are counted instead, and so are those of an indexer's keys.
    FP8 flips single values in the same way, and the flips multiply from layer
    to layer, so there each output is replaced by the reference's once it has been compared.
    """

    def __init__(self, trainer: Trainer, step: Step) -> None:
        self.model, self.step, self.parallel = trainer.model, step, parallel_of(trainer.model)
        self.fp8 = trainer.fp8
        self.output_errors: dict[str, float] = {}
        self.flips: dict[tuple[int, int], tuple[int, int]] = {}  # Flipped tokens, and all tokens.
        self.key_flips: dict[tuple[str, int], tuple[int, int]] = {}  # Other keys, and all keys.
        self.number = 0  # The micro-batch that the latest indexer ran on.

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in watched(self.model).items():
                hooks.enter_context(module.register_forward_hook(partial(self._compare, name)))
            for layer, router in self.model.routers().items():
                hooks.enter_context(router.register_forward_hook(partial(self._replay, layer)))
            for name, indexer in indexers(self.model).items():
                hooks.enter_context(indexer.register_forward_hook(partial(self._indexed, name)))
                hooks.enter_context(indexer.chosen.register_forward_hook(partial(self._keys, name)))
            yield

    def _micro_batches(self, whole: Tensor, size: int) -> tuple[Tensor, ...]:
        mesh = self.parallel.mesh
        own = own_positions(whole.chunk(mesh["dp"].size)[mesh["dp"].index], mesh["cp"])
        return Split(self.parallel.sequence_axis)(own).split(size)

    @torch.no_grad()
    def _nearest(self, x: Tensor, whole: Tensor) -> tuple[int, float]:
        """Which micro-batch `x` is, and its error. Schedules and recomputation vary the order."""
        errors = [(x - part).abs().max().item() for part in self._micro_batches(whole, len(x))]
        error = min(errors)
        return errors.index(error), error / max(whole.abs().max().item(), 1e-30)

    def _compare(self, name: str, _: nn.Module, args: Any, out: Any) -> Any:
        own, whole = first_of(out), self.step.outputs[name]
        number, error = self._nearest(own.detach(), whole)
        self.output_errors[name] = worst([error, self.output_errors.get(name, 0)])
        if not self.fp8:
            return None
        theirs = self._micro_batches(whole, len(own))[number].type_as(own) + (own - own.detach())
        return (theirs, *out[1:]) if isinstance(out, tuple) else theirs

    def _replay(self, layer: int, router: Router, args: Any, own: Routing) -> Routing:
        recorded = self.step.routing[layer]
        number, _ = self._nearest(own.logits.detach(), recorded.logits)
        experts = self._micro_batches(recorded.experts, len(own.experts))[number]
        flipped = (own.experts.sort().values != experts.sort().values).any(-1, keepdim=True)
        self.flips[layer, number] = int(flipped.sum()), flipped.numel()
        weights = router.replay(own, experts).weights.where(flipped, own.weights)
        return Routing(own.logits, weights, experts.where(flipped, own.experts))

    def _indexed(self, name: str, _: nn.Module, args: Any, out: Index) -> None:
        self.number, _error = self._nearest(out.weights.detach(), self.step.index_weights[name])

    def _keys(self, name: str, _: nn.Module, args: Any, own: Tensor) -> Tensor:
        theirs = self._micro_batches(self.step.chosen[name], len(own))[self.number].contiguous()
        both = torch.cat([own, theirs], -1).sort().values
        same = int(((both.diff() == 0) & (both[..., 1:] >= 0)).sum())
        total = max(int((own >= 0).sum()), int((theirs >= 0).sum()))
        self.key_flips[name, self.number] = total - same, total
        return theirs


def worst(errors: list[float]) -> float:
    """The largest, where NaN is larger than any number."""
    return max(errors, key=lambda error: (math.isnan(error), error), default=0.0)
