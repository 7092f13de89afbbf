"""The training loss of one step, computed stage by stage and micro-batch by micro-batch.

    next-token loss  +  λ · mean over depths of the prediction loss (24, 25)
                     +  α · sum over layers of the balance loss (17)

Each term is this rank's share of the mean over the global batch, so gradients just add up.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv3.model.router import balance_loss, count_choices
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.collectives import AllReduce, Split
from dsv3.parallel.forward import own_part, own_rotary
from dsv3.parallel.fsdp import as_forward
from dsv3.parallel.pipeline.stages import Stage
from dsv3.parallel.state import Parallel
from dsv3.parallel.tensor.plan import cross_entropy

LOSSES = ("loss", "mtp_loss", "balance_loss")
LOGITS_AT_ONCE = 2**28  # 1 GiB in float32.
Seeds = list[tuple[Tensor, Tensor]]  # Other places where backward starts, and with what.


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
    ) -> None:
        self.model, self.parallel, self.layer_finished = model, parallel, layer_finished
        config, mesh = model.config, parallel.mesh
        self.mtp_weight, self.size = mtp_weight, micro_batch_size
        self.count, self.sequences = len(tokens) // self.size, len(tokens) * mesh["dp"].size
        self.training = torch.is_grad_enabled()
        depths = 1 + config.num_nextn_predict_layers * self.training
        self.depths = [_depth(tokens, scored, k, parallel) for k in range(depths)]
        self.rotary = own_rotary(tokens[:, 1:], model, parallel)
        self.targets = AllReduce(mesh["dp"])(scored[:, 1:].sum())
        layers = config.num_hidden_layers + config.num_nextn_predict_layers
        self.losses = tokens.new_zeros(len(LOSSES), dtype=torch.float32)
        self.load = tokens.new_zeros(layers, config.n_routed_experts)
        self.health = tokens.new_zeros(layers, dtype=torch.float32)  # NaN where an output had one.

    def __call__(self, stage: Stage, number: int, h: Tensor | None) -> Tensor:
        """The stage's hidden state or, from the last one, a scalar. Backward starts from it."""
        return as_forward(self.model, self._run, stage, number, h)

    def _run(self, stage: Stage, number: int, h: Tensor | None) -> Tensor:
        model, config = self.model.model, self.model.config
        rows = slice(number * self.size, (number + 1) * self.size)
        main, *deeper = (Depth(*(t[rows] for t in depth)) for depth in self.depths)
        seeds: Seeds = []
        h = model.embed_tokens(main.inputs) if h is None else h
        for layer in stage.layers:
            h = self._layer(layer, number, main.live, seeds, h)
        if stage.last:
            h = model.norm(h)
            self.losses[0] += self._score(h, main, 1, seeds)
            for layer, depth in enumerate(deeper, config.num_hidden_layers):
                embedded = model.embed_tokens(depth.inputs)
                h = self._layer(layer, number, depth.live, seeds, h, embedded)
                loss = self._score(h, depth, self.mtp_weight / len(deeper), seeds)
                self.losses[1] += loss / len(deeper)
            h = self.losses.new_zeros(())
        for tensor, gradient in seeds:
            h = _AlsoFrom.apply(h, tensor, gradient)
        return h

    def _layer(
        self, layer: int, number: int, live: Tensor, seeds: Seeds, h: Tensor, *more: Tensor
    ) -> Tensor:
        config, mesh, split = self.model.config, self.parallel.mesh, self.parallel.sequence_axis
        if h.requires_grad and self.training:
            h = h.view_as(h)
            h.register_hook(lambda _: self._passed(layer, number))
        h, routing = self.model.model.layers[str(layer)](h, *more, self.rotary)
        self.health[layer] += 0 * h.detach().sum(dtype=torch.float32)
        if routing and self.training:
            live = Split(split)(live)
            self.load[layer] += count_choices(routing.experts, live, config.n_routed_experts).sum(0)
            if config.aux_loss_alpha:
                shares = balance_loss(
                    routing.logits,
                    live,
                    config,
                    lambda n: AllReduce(mesh["cp"])(AllReduce(split)(n)),
                )
                loss = shares.sum() / self.sequences
                self.losses[2] += loss.detach() * split.size
                seeds.append((loss, torch.full_like(loss, config.aux_loss_alpha)))
        return h

    def _passed(self, layer: int, number: int) -> None:
        if number == self.count - 1:
            self.layer_finished(layer)
        self.parallel.mesh.weight_grads.run()

    def _score(self, h: Tensor, depth: Depth, weight: float, seeds: Seeds) -> Tensor:
        """Cross-entropy in chunks. Each chunk's backward runs at once, so no logits are kept."""
        vocabulary, mesh = self.model.config.vocab_size, self.parallel.mesh
        h = self.model.fan_out(h).flatten(0, 1)[None]
        chunks = max(4, -(-h.shape[1] * vocabulary // mesh["tp"].size // LOGITS_AT_ONCE))
        columns = h.detach(), depth.targets.reshape(1, -1), depth.scored.reshape(1, -1)
        total, gradients = self.losses.new_zeros(()), []
        for x, targets, scored in zip(*(t.chunk(chunks, 1) for t in columns), strict=True):
            x.requires_grad_(self.training)
            losses = cross_entropy(self.model.lm_head(x), targets, vocabulary, mesh["tp"])
            loss = (losses * scored).sum() / self.targets.clamp(min=1)
            total += loss.detach()
            if self.training:
                (weight * loss).backward()
                mesh.weight_grads.take()()
                gradients.append(x.grad)
        if self.training:
            seeds.append((h, torch.cat(gradients, 1)))
        return total

    def finish(self) -> None:
        """Sum the tallies over all ranks, so that each knows of the whole step."""
        mesh = self.parallel.mesh
        totals = AllReduce(mesh["world"])(torch.cat([self.losses / mesh["tp"].size, self.health]))
        self.losses, self.health = totals.split([len(self.losses), len(self.health)])
        if self.training:
            repeats = mesh["tp"].size // self.parallel.sequence_axis.size
            self.load = AllReduce(mesh["world"])(self.load) // repeats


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
