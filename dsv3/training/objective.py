"""The training loss of one step, computed stage by stage and micro-batch by micro-batch.

    next-token loss  +  λ · mean over depths of the prediction loss (24, 25)
                     +  α · sum over layers of the balance loss (17)
                     +  each `AuxiliaryLoss` of a user's, times its weight

Each term is this rank's share of the mean over the global batch, so gradients just add up.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsv3.errors import UsageError
from dsv3.model.context import AuxiliaryLoss, RunStage, Stage, loss_names
from dsv3.model.router import Routing, balance_loss, count_choices
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.collectives import AllReduce, Split
from dsv3.parallel.forward import (
    ShardedContext,
    call_model,
    is_customised,
    logit_copies,
    own_part,
    own_rotary,
    scale_gradient,
)
from dsv3.parallel.state import Parallel
from dsv3.parallel.tensor.vocabulary import cross_entropy
from dsv3.torch_private import uncompiled

LOSSES = ("loss", "mtp_loss", "balance_loss")
LOGITS_AT_ONCE = 2**28  # 1 GiB in float32.


class Depth(NamedTuple):
    """What the main model (depth 0) or a prediction module sees: all [B, S/cp]."""

    inputs: Tensor
    targets: Tensor
    scored: Tensor
    live: Tensor  # False for padding, which comes after a sequence's last scored token.


class Objective:
    """Runs this rank's `tokens` [B, S+1], and tallies what the step needs beside the gradients."""

    def __init__(
        self,
        model: DeepseekV3,
        parallel: Parallel,
        tokens: Tensor,
        scored: Tensor,
        micro_batch_size: int,
        mtp_weight: float = 0,
        layer_finished: Callable[[int], None] = lambda layer: None,
        num_tokens: Tensor | None = None,
        num_sequences: Tensor | None = None,
    ) -> None:
        """The means are over `num_tokens` and `num_sequences`: by default, those scored here."""
        self.model, self.parallel, self.layer_finished = uncompiled(model), parallel, layer_finished
        config, mesh = model.config, parallel.mesh
        self.mtp_weight, self.size = mtp_weight, micro_batch_size
        self.count, self.training = len(tokens) // self.size, torch.is_grad_enabled()
        depths = 1 + config.num_nextn_predict_layers * bool(mtp_weight)
        self.depths = [_depth(tokens, scored, k, parallel) for k in range(depths)]
        self.rotary = own_rotary(tokens[:, 1:], model, parallel)
        in_rows = scored[:, 1:].sum(1)
        counts = AllReduce(mesh["dp"])(torch.stack([in_rows.sum(), (in_rows > 0).sum()]))
        self.targets = counts[0]
        self.num_tokens, self.num_sequences = (
            (own if given is None else given).clamp(min=1)
            for given, own in zip((num_tokens, num_sequences), counts, strict=True)
        )
        layers = config.num_hidden_layers + config.num_nextn_predict_layers
        self.tokens, self.scored = tokens, scored
        self.auxiliary = [m for m in model.modules() if isinstance(m, AuxiliaryLoss)]
        self.names = [*LOSSES, *_auxiliary_names(model, parallel)]
        self.losses = tokens.new_zeros(len(self.names), dtype=torch.float32)
        self.load = tokens.new_zeros(layers, config.n_routed_experts)
        self.health = tokens.new_zeros(layers, dtype=torch.float32)  # NaN where an output had one.

    def __call__(self, stage: Stage, number: int, h: Tensor | None) -> Tensor:
        """The stage's hidden state or, from the last one, a scalar. Backward starts from it."""
        out = MicroBatch(self, stage, number, h).run()
        return out if out.requires_grad else out.detach().requires_grad_(self.training)  # Frozen.

    def passed(self, layer: int, number: int) -> None:
        """Backward has gone through this layer, for this micro-batch."""
        if number == self.count - 1:
            self.layer_finished(layer)
        self.parallel.mesh.weight_grads.run()

    def finish(self) -> None:
        """Sum the tallies over all ranks, so that each knows of the whole step."""
        mesh = self.parallel.mesh
        totals = AllReduce(mesh["world"])(torch.cat([self.losses / mesh["tp"].size, self.health]))
        self.losses, self.health = totals.split([len(self.losses), len(self.health)])
        if self.training:
            repeats = mesh["tp"].size // self.parallel.sequence_axis.size
            self.load = AllReduce(mesh["world"])(self.load) // repeats


class MicroBatch(ShardedContext):
    """The model's call for one stage and micro-batch. It gathers the losses as the layers run."""

    def __init__(self, step: Objective, stage: Stage, number: int, h: Tensor | None) -> None:
        super().__init__(step.model, step.parallel, step.rotary)
        self.step, self.stage, self.number, self.received = step, stage, number, h
        self.rows = slice(number * step.size, (number + 1) * step.size)
        self.depth, *self.deeper = (Depth(*(t[self.rows] for t in depth)) for depth in step.depths)
        self.tokens = step.tokens[self.rows, :-1]
        self.shape = self.tokens.shape
        # A user's forward or hook gets real logits. Otherwise they never exist all at once.
        self.customised = is_customised(step.model, DeepseekV3)
        self.seeds: list[tuple[Tensor, Tensor]] = []  # Where else backward starts, and with what.
        self.added: list[tuple[Any, Tensor]] = []  # By auxiliary losses, and not yet weighed.

    def run(self) -> Tensor:
        with ExitStack() as hooks:
            for module in self.step.auxiliary if self.step.training else ():
                note = module.register_forward_hook(lambda m, _, out: self.added.append((m, out)))
                hooks.enter_context(note)
            out = call_model(self.model, self.tokens, self)
        if not self.customised:
            return out
        if not self.stage.last:
            assert self.hidden is not None
            return self.hidden
        # Each of several ranks has these same logits, and carries its share of their gradient.
        step, cp, copies = self.step, self.parallel.layout.cp, logit_copies(self.parallel)
        targets, scored = step.tokens[self.rows, 1:], step.scored[self.rows, 1:]
        losses = cross_entropy(out, targets, out.shape[-1], self.parallel.mesh.alone)
        loss = (losses * scored).sum() / step.num_tokens
        step.losses[0] += loss.detach() / cp
        self._weigh_added(scored, 1 / cp, 1 / copies)
        return self._seeded(loss / copies)

    def inputs(self, tokens: Tensor) -> Tensor:
        if self.hidden is not None:
            raise UsageError(
                "Under a Trainer, forward must call DeepseekV3.forward once: a second call would "
                "count the other losses twice. Call forward_backward twice instead."
            )
        return self.depth.inputs if tokens is self.tokens else own_part(tokens, self.parallel)

    def stages(self, run: RunStage) -> Tensor:
        return run(self.stage, self.received)

    def layer(self, index: int, block: nn.Module, *inputs: Tensor) -> Tensor:
        h, step, number = inputs[0], self.step, self.number
        if h.requires_grad and step.training:
            h = h.view_as(h)
            h.register_hook(lambda _: step.passed(index, number))
        h = super().layer(index, block, h, *inputs[1:])
        step.health[index] += 0 * h.detach().sum(dtype=torch.float32)
        self._weigh_in_layers()
        return h

    def routed(self, index: int, routing: Routing) -> None:
        step, config = self.step, self.model.config
        mesh, split = self.parallel.mesh, self.parallel.sequence_axis
        if not step.training:
            return
        live = Split(split)(self.depth.live)
        step.load[index] += count_choices(routing.experts, live, config.n_routed_experts).sum(0)
        if config.aux_loss_alpha:
            shares = balance_loss(
                routing.logits, live, config, lambda n: AllReduce(mesh["cp"])(AllReduce(split)(n))
            )
            loss = shares.sum() / step.num_sequences
            step.losses[2] += loss.detach() * split.size
            self.seeds.append((loss, torch.full_like(loss, config.aux_loss_alpha)))

    def output(self, h: Tensor) -> Tensor:
        step, config = self.step, self.model.config
        self._weigh_in_layers()
        if not self.stage.last:
            self.hidden = h = self._seeded(h)
            return h.new_zeros(*self.shape, config.vocab_size) if self.customised else h
        if self.customised:
            out = scale_gradient(self.whole_logits(h), logit_copies(self.parallel))
        else:
            step.losses[0] += self._score(h, 1)
        for index, depth in enumerate(self.deeper, config.num_hidden_layers):
            self.depth = depth
            h = self.model.model.predict(index, h, self.depth.inputs, self)
            loss = self._score(h, step.mtp_weight / len(self.deeper))
            step.losses[1] += loss / len(self.deeper)
        return out if self.customised else self._seeded(step.losses.new_zeros(()))

    def _score(self, h: Tensor, weight: float) -> Tensor:
        """Cross-entropy in chunks. Each chunk's backward runs at once, so no logits are kept."""
        step, vocabulary, mesh = self.step, self.model.config.vocab_size, self.parallel.mesh
        h = self.model.fan_out(h).flatten(0, 1)[None]
        chunks = max(4, -(-h.shape[1] * vocabulary // mesh["tp"].size // LOGITS_AT_ONCE))
        columns = h.detach(), self.depth.targets.reshape(1, -1), self.depth.scored.reshape(1, -1)
        total, gradients = step.losses.new_zeros(()), []
        for x, targets, scored in zip(*(t.chunk(chunks, 1) for t in columns), strict=True):
            x.requires_grad_(step.training)
            losses = cross_entropy(self.model.lm_head(x), targets, vocabulary, mesh["tp"])
            loss = (losses * scored).sum() / step.num_tokens
            total += loss.detach()
            if step.training:
                (weight * loss).backward()
                mesh.weight_grads.take()()
                gradients.append(x.grad)
        if step.training:
            self.seeds.append((h, torch.cat(gradients, 1)))
        self._weigh_added(None)
        return total

    def _weigh_in_layers(self) -> None:
        if self.added:
            split = self.parallel.sequence_axis
            self._weigh_added(Split(split)(self.depth.scored), split.size)

    def _weigh_added(self, scored: Tensor | None, logged: float = 1, share: float = 1) -> None:
        """Only `scored` tokens count. The other two are this rank's factors: log and gradient."""
        step = self.step
        while self.added:
            module, losses = self.added.pop()
            if scored is None or losses.shape not in (scored.shape, (scored.numel(),)):
                raise UsageError(
                    f"The auxiliary loss {module.name} needs one value for each token that enters "
                    f"its layer, and got {list(losses.shape)}. It can't be called in the head, "
                    "the experts or a module that tp splits."
                )
            loss = losses.float().reshape_as(scored).where(scored, 0).sum() / step.num_tokens
            step.losses[step.names.index(module.name)] += loss.detach() * logged
            if module.weight:
                self.seeds.append((loss, torch.full_like(loss, module.weight * share)))

    def _seeded(self, out: Tensor) -> Tensor:
        for tensor, gradient in self.seeds:
            out = _AlsoFrom.apply(out, tensor, gradient)
        self.seeds.clear()
        return out


def _auxiliary_names(model: DeepseekV3, parallel: Parallel) -> list[str]:
    own = loss_names(model)
    for name in own:
        if name in LOSSES:
            raise UsageError(f"An auxiliary loss can't be named {name}, as one of ours is.")
        if parallel.layout.pp > 1 and name not in parallel.loss_names:
            raise UsageError(f"Under pp, add the auxiliary loss {name} before parallelize.")
    return list(dict.fromkeys([*parallel.loss_names, *own]))


def _depth(tokens: Tensor, scored: Tensor, k: int, parallel: Parallel) -> Depth:
    """Position i reads token i+k and predicts token i+k+1. The last k have nothing to predict."""
    tokens, scored = (F.pad(t, (0, k))[:, k:] for t in (tokens, scored))
    live = scored[:, 1:].flip(1).cumsum(1).flip(1) > 0
    columns = tokens[:, :-1], tokens[:, 1:], scored[:, 1:], live
    return Depth(*(own_part(column, parallel) for column in columns))


class _AlsoFrom(torch.autograd.Function):
    """Gives `out` back. When backward passes through it, `other` receives `gradient`."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, other: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.saved_tensors[0], None
