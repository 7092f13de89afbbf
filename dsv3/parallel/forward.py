"""Calling the model under any layout: this rank's sequences in, their whole logits out."""

import inspect
from functools import partial
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from dsv3.errors import UsageError
from dsv3.inputs.given import Given
from dsv3.inputs.selection import Selection
from dsv3.model.attention import Core
from dsv3.model.context import Context
from dsv3.model.rope import Rotary, rotary_at
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.collectives import Split
from dsv3.parallel.context import all_positions, own_positions
from dsv3.parallel.pipeline.schedules import relay
from dsv3.parallel.selection import ShardedSelection
from dsv3.parallel.state import Parallel, compute_dtype
from dsv3.parallel.tensor.vocabulary import whole_vocabulary
from dsv3.stages import RunStage
from dsv3.torch_private import call_eagerly, forward_hooks, tree_leaves


class ShardedContext(Context):
    """A plain `model(tokens)` on a sharded model."""

    def __init__(self, model: DeepseekV3, parallel: Parallel, rotary: Rotary | None = None) -> None:
        super().__init__(model, rotary)
        self.parallel = parallel

    def inputs(self, tokens: Tensor) -> Tensor:
        self.shape, self.rotary = tokens.shape, own_rotary(tokens, self.model, self.parallel)
        return self.keep_own(own_part(tokens, self.parallel))

    def keep_own(self, tokens: Tensor) -> Tensor:
        """Attention sees this `cp` rank's `tokens`, and the router this `sp` rank's of those."""
        self.own, self.length = tokens, self.shape[1]
        *of_attention, experts = self.given
        if experts is not None:
            experts = Split(self.parallel.sequence_axis)(own_part(experts, self.parallel, -1))
        own = Given(*of_attention).map(partial(own_part, parallel=self.parallel))
        self.given = own._replace(experts=experts)
        return super().inputs(tokens)

    def core(self, index: int) -> Core | None:
        if not isinstance(core := super().core(index), Selection):
            return core
        return ShardedSelection(
            core, self.own, self.parallel.mesh["cp"], self.parallel.sequence_axis
        )

    def stages(self, run: RunStage) -> Tensor:
        hidden = empty_hidden(self.own, self.model, self.parallel)
        with self._gradients():
            h = relay(self.parallel, run, hidden)
        return hidden if h is None else h

    def output(self, h: Tensor) -> Tensor:
        pp, last = self.parallel.mesh["pp"], self.parallel.stages[-1].rank
        if pp.index == last:
            with self._gradients():
                logits = self.whole_logits(h)
        else:
            logits = h.new_empty(*self.shape, self.model.config.vocab_size)
        if pp.size > 1:
            dist.broadcast(logits, pp.ranks[last], pp.group)
        # Weight gradients are summed, and dividing makes that DDP's average. Where a user's code
        # goes on from these logits, `_average` divides after it.
        custom = is_customised(self.model, DeepseekV3)
        factor = logit_copies(self.parallel) if custom else 1 / self.parallel.mesh["dp"].size
        return scale_gradient(logits, factor)

    def whole_logits(self, h: Tensor) -> Tensor:
        mesh = self.parallel.mesh
        logits = whole_vocabulary(self.head(h), self.model.config.vocab_size, mesh["tp"])
        return all_positions(logits, Split(mesh["cp"]))[:, : self.shape[1]].contiguous()

    def _gradients(self) -> Any:
        """Outside a schedule, no gradient crosses a pipeline."""
        return torch.set_grad_enabled(torch.is_grad_enabled() and self.parallel.layout.pp == 1)


def use_sharded_context(model: DeepseekV3, parallel: Parallel) -> None:
    model.new_context = partial(ShardedContext, parallel=parallel)
    model.register_forward_hook(partial(_average, parallel, model.new_context))


def _average(parallel: Parallel, plain: object, model: DeepseekV3, _: Any, result: Any) -> None:
    if model.new_context is plain and is_customised(model, DeepseekV3):
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                scale_gradient(leaf, 1 / logit_copies(parallel) / parallel.mesh["dp"].size)


def logit_copies(parallel: Parallel) -> int:
    """How many ranks hold the same whole logits, and yet sum their weights' gradients.

    A user's weight that acts on the logits must get only that share of its gradient from each.
    """
    return parallel.layout.cp * parallel.sequence_axis.size


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    if x.requires_grad and factor != 1:
        x.register_hook(lambda grad: grad * factor)
    return x


def is_customised(module: nn.Module, *plain: type[nn.Module]) -> bool:
    """Whether a user's subclass, wrapper or hook may make it compute other than the plain kinds."""
    if not any(type(module).forward is kind.forward for kind in plain):
        return True
    return not all(map(is_ours, (module.forward, *forward_hooks(module))))


def is_ours(code: Any) -> bool:
    """Whether this class or function is one of ours, or of torch's for sharding."""
    home = getattr(getattr(code, "func", code), "__module__", None) or ""
    return home.startswith(("dsv3.", "torch.distributed."))


def call_model(model: DeepseekV3, tokens: Tensor, context: Context) -> Any:
    """`model(tokens, context=context)`, also where a subclass doesn't take it or pass it on."""
    if not is_customised(model, DeepseekV3):
        return call_eagerly(model, tokens, context=context)
    taken = inspect.signature(model.forward).parameters
    takes = "context" in taken or any(p.kind is p.VAR_KEYWORD for p in taken.values())
    given = model.new_context if isinstance(model.new_context, _Given) else _Given(model)
    model.new_context, given.contexts[get_ident()] = given, context
    try:
        logits = call_eagerly(model, tokens, **({"context": context} if takes else {}))
    finally:
        del given.contexts[get_ident()]
        model.new_context = given if given.contexts else given.usual
    wanted = [*tokens.shape, model.config.vocab_size]
    if context.hidden is None or not isinstance(logits, Tensor) or list(logits.shape) != wanted:
        raise UsageError(
            f"To train or generate, {type(model).__name__}.forward and its hooks must call "
            f"DeepseekV3.forward, and return a tensor of logits, here {wanted}."
        )
    return logits


class _Given:
    """Stands for `new_context` during the calls of one thread or, under `overlap`, of two."""

    def __init__(self, model: DeepseekV3) -> None:
        self.usual, self.contexts = model.new_context, dict[int, Context]()

    def __call__(self, model: DeepseekV3) -> Context:
        return self.contexts[get_ident()]


def own_part(x: Tensor, parallel: Parallel, filler: int = 0) -> Tensor:
    """This `cp` rank's positions of x [B, S, ...], after `filler` at the end makes S divide."""
    spare = -x.shape[1] % parallel.layout.sequence_multiple
    padded = F.pad(x, (0, 0) * (x.ndim - 2) + (0, spare), value=filler)
    return own_positions(padded, parallel.mesh["cp"])


def own_rotary(tokens: Tensor, model: DeepseekV3, parallel: Parallel) -> Rotary:
    positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
    return rotary_at(own_part(positions, parallel), model.config)


def empty_hidden(own: Tensor, model: DeepseekV3, parallel: Parallel) -> Tensor:
    """Room for the state that passes between layers, for this rank's tokens `own`."""
    shape = len(own), own.shape[1] // parallel.sequence_axis.size, model.config.hidden_size
    return own.new_empty(shape, dtype=compute_dtype(model))
