"""The model's call for one stage and micro-batch, which gathers the losses as the layers run."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dsv3.errors import UsageError
from dsv3.inputs.mask import Mask
from dsv3.inputs.selection import Selection
from dsv3.model.attention import Core
from dsv3.model.router import Routing, balance_loss, count_choices
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.collectives import AllReduce, Split
from dsv3.parallel.context import all_positions
from dsv3.parallel.forward import (
    ShardedContext,
    call_model,
    is_customised,
    logit_copies,
    own_part,
    scale_gradient,
)
from dsv3.parallel.routing_record import stacked
from dsv3.parallel.tensor.vocabulary import cross_entropy
from dsv3.parallel.transfers import Wait
from dsv3.stages import RunStage, Stage
from dsv3.training.indexer_loss import IndexerLoss
from dsv3.training.rows import Depth
from dsv3.training.seeds import AlsoFrom

if TYPE_CHECKING:
    from dsv3.training.objective import Objective

LOGITS_AT_ONCE = 2**28  # 1 GiB in float32.


class MicroBatch(ShardedContext):
    """Its results go into the tallies of `step`, and its gradients start from its output."""

    def __init__(self, step: "Objective", stage: Stage, number: int, h: Tensor | None) -> None:
        super().__init__(step.model, step.parallel, step.rotary)
        self.step, self.stage, self.number, self.received = step, stage, number, h
        self.rows = slice(number * step.size, (number + 1) * step.size)
        self.depth, *self.deeper = (Depth(*(t[self.rows] for t in depth)) for depth in step.depths)
        self.tokens = step.rows.tokens[self.rows, :-1]
        self.given = step.rows.given.map(lambda x: x[self.rows])
        self.shape = self.tokens.shape
        # A user's forward or hook gets real logits. Otherwise they never exist all at once.
        self.customised = is_customised(step.model, DeepseekV3)
        self.seeds: list[tuple[Tensor, Tensor]] = []  # Where else backward starts, and with what.
        self.added: list[tuple[Any, Tensor]] = []  # By auxiliary losses, and not yet weighed.
        weight = step.terms.indexer_weight
        self.indexer_loss = IndexerLoss(step.model.backend, step.parallel, weight, self.seeds)

    def run(self) -> Tensor:
        overlap = self.parallel.mesh.overlap
        thread = overlap.thread

        def note(module: nn.Module, _: Any, losses: Tensor) -> None:
            if overlap.thread == thread:
                self.added.append((module, losses))

        with ExitStack() as hooks:
            for module in self.step.auxiliary if self.step.terms.auxiliary else ():
                hooks.enter_context(module.register_forward_hook(note))
            out = call_model(self.model, self.tokens, self)
        if not self.customised:
            return out
        if not self.stage.last:
            assert self.hidden is not None
            return self.hidden
        # Each of several ranks has these same logits, and carries its share of their gradient.
        step, cp, copies = self.step, self.parallel.layout.cp, logit_copies(self.parallel)
        targets, scored = step.rows.tokens[self.rows, 1:], step.rows.scored[self.rows, 1:]
        losses = cross_entropy(out, targets, out.shape[-1], self.parallel.mesh.alone)
        if step.log_probs is not None:
            step.log_probs[self.rows] = (-losses).where(scored, 0)
        if step.terms.loss_fn:
            loss = self._own_loss((-losses).where(scored, 0))
        else:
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
        own = self.depth.inputs if tokens is self.tokens else own_part(tokens, self.parallel)
        return self.keep_own(own)

    def stages(self, run: RunStage) -> Tensor:
        h = self.received
        if h is not None and self.step.terms.indexer_warmup:  # The schedule still wants a gradient.
            self.seeds.append((h, torch.zeros_like(h)))
            h = h.detach()
        return run(self.stage, h)

    def layer(self, index: int, block: nn.Module, *inputs: Tensor) -> Tensor:
        h, step, number = inputs[0], self.step, self.number
        step.layer_begins(index)
        if h.requires_grad and step.training:
            h = h.view_as(h)
            h.register_hook(lambda _: step.passed(index, number))
        h = super().layer(index, block, h, *inputs[1:])
        step.health[index] += 0 * h.detach().sum(dtype=torch.float32)
        self._weigh_in_layers()
        return h

    def core(self, index: int) -> Core | None:
        core, terms = super().core(index), self.step.terms
        if isinstance(core, Selection):
            core.teaches, core.dense = (
                bool(terms.indexer_weight),
                core.dense or terms.indexer_warmup,
            )
        return Mask(self.given.first_keys, measures=True) if terms.max_logits else core

    def attended(self, index: int, core: Mask) -> None:
        super().attended(index, core)
        step = self.step
        if isinstance(core, Selection) and core.attended:
            layers = self.model.config.num_hidden_layers + len(self.deeper)
            shares = self.depth.scored / (step.num_tokens * layers).float()
            loss = self.indexer_loss.add(core, self.chosen, shares)
            step.losses[step.names.index("indexer_loss")] += loss * self.parallel.sequence_axis.size
            core.attended = None
        if step.max_logits is not None and core.max_logits:
            self._note_logits(step.max_logits[index], core)

    def routed(self, index: int, routing: Routing) -> None:
        step, config = self.step, self.model.config
        mesh, split = self.parallel.mesh, self.parallel.sequence_axis
        if step.record:
            super().routed(index, routing)
        if not step.training:
            return
        live = Split(split)(self.depth.live)
        step.load[index] += count_choices(routing.experts, live, config.n_routed_experts).sum(0)
        if config.aux_loss_alpha and step.terms.auxiliary:
            documents = None
            if step.documents is not None:
                documents = Split(split)(step.documents[self.rows]), step.rows.most_documents

            def whole(counts: Tensor) -> Tensor:
                return AllReduce(mesh["cp"])(AllReduce(split)(counts))

            shares = balance_loss(routing.logits, live, config, whole, documents)
            loss = shares.sum() / step.num_sequences
            step.losses[2] += loss.detach() * split.size
            self.seeds.append((loss, torch.full_like(loss, config.aux_loss_alpha)))

    def output(self, h: Tensor) -> Tensor:
        step, config = self.step, self.model.config
        self._weigh_in_layers()
        if step.record:
            earlier = step.routings.get(self.number, 0)  # Of this rank's other stages.
            step.routings[self.number] = earlier + stacked(self.experts, h, config)
        if not self.stage.last:
            self.hidden = h = self._seeded(h)
            return h.new_zeros(*self.shape, config.vocab_size) if self.customised else h
        if self.customised:
            out = scale_gradient(self.whole_logits(h), logit_copies(self.parallel))
        elif step.terms.loss_fn or step.terms.keep_log_probs:
            self._score_log_probs(self._for_head(h))
        else:
            step.losses[0] += self._score(self._for_head(h), self.depth.scored, step.num_tokens)
        for index, depth in enumerate(self.deeper, config.num_hidden_layers):
            self.depth = depth
            h = self.model.model.predict(index, h, self.depth.inputs, self)
            weight = step.terms.mtp_weight / len(self.deeper)
            loss = self._score(self._for_head(h), depth.scored, step.num_tokens, weight)
            step.losses[1] += loss / len(self.deeper)
        return out if self.customised else self._seeded(step.losses.new_zeros(()))

    def _for_head(self, h: Tensor) -> Tensor:
        return self.model.fan_out(h).flatten(0, 1)[None]

    def _chunks(self, h: Tensor, *columns: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Parts of h [1, T, D], detached, with their targets and their parts of `columns`."""
        logits = h.shape[1] * self.model.config.vocab_size // self.parallel.mesh["tp"].size
        flat = h.detach(), *(column.reshape(1, -1) for column in (self.depth.targets, *columns))
        return zip(*(t.chunk(max(4, -(-logits // LOGITS_AT_ONCE)), 1) for t in flat), strict=True)

    def _token_losses(self, x: Tensor, targets: Tensor) -> Tensor:
        vocabulary, tp = self.model.config.vocab_size, self.parallel.mesh["tp"]
        return cross_entropy(self.model.lm_head(x), targets, vocabulary, tp)

    def _score(self, h: Tensor, factors: Tensor, count: Tensor | int, weight: float = 1) -> Tensor:
        """The sum of each token's loss times its factor, over `count`.

        It goes by chunks, and each one's backward runs at once, so no logits are kept.
        """
        step = self.step
        total, gradients = step.losses.new_zeros(()), []
        learns = step.training and not step.terms.indexer_warmup
        for x, targets, own_factors in self._chunks(h, factors):
            losses = self._token_losses(x.requires_grad_(learns), targets)
            self.parallel.mesh.transfers.advance(Wait.LONG)  # The other micro-batch's, if any.
            loss = (losses * own_factors).sum() / count
            total += loss.detach()
            if learns:
                (weight * loss).backward()
                self.parallel.mesh.weight_grads.run()
                assert x.grad is not None
                gradients.append(x.grad)
        if learns:
            self.seeds.append((h, torch.cat(gradients, 1)))
        self._weigh_added(None)
        return total

    def _score_log_probs(self, h: Tensor) -> None:
        """`loss_fn` needs whole rows. So the head runs once for those, and again for backward."""
        step, scored, cp = self.step, self.depth.scored, self.parallel.mesh["cp"]
        with torch.no_grad():
            losses = torch.cat([self._token_losses(*chunk) for chunk in self._chunks(h)], 1)
        own = (-losses.view_as(scored)).where(scored, 0)
        log_probs = all_positions(own, Split(cp))[:, : self.shape[1]].contiguous()
        if step.log_probs is not None:
            step.log_probs[self.rows] = log_probs
            return
        loss = self._own_loss(log_probs.requires_grad_().clone())  # It may be changed in place.
        step.losses[0] += loss.detach() / cp.size
        if loss.requires_grad:
            loss.backward()
        slopes = torch.zeros_like(log_probs) if log_probs.grad is None else log_probs.grad
        self._score(h, -own_part(slopes, self.parallel).where(scored, 0), 1)

    def _own_loss(self, log_probs: Tensor) -> Tensor:
        assert self.step.terms.loss_fn
        loss = self.step.terms.loss_fn(log_probs, self.rows)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = list(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
            raise UsageError(
                f"loss_fn must return a tensor of one number, its micro-batch's sum, not {found}."
            )
        return loss.reshape(())

    def _note_logits(self, heads: Tensor, mask: Mask) -> None:
        """Each head's largest attention logit, over the queries that are not padding."""
        logits = torch.cat(mask.max_logits, 1)
        largest = logits.where(self.depth.live[..., None], -torch.inf).amax((0, 1))
        by_rank = heads.view(-1, len(largest))
        by_rank[self.parallel.mesh["tp"].index % len(by_rank)].clamp_(min=largest)
        # Recomputation need not measure again, but must find a compiled layer's same graph.
        mask.max_logits, mask.measures = [], self.parallel.layout.compile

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
        if self.step.training and not out.requires_grad:  # Or ZeRO-3 would reduce no gradient.
            out = out.detach().requires_grad_().clone()
        for tensor, gradient in self.seeds:
            out = AlsoFrom.apply(out, tensor, gradient)
        self.seeds.clear()
        return out
