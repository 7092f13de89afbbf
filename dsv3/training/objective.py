"""The training loss of one step, computed stage by stage and micro-batch by micro-batch.

    next-token loss  +  λ · mean over depths of the prediction loss (24, 25)
                     +  α · sum over layers of the balance loss (17)
                     +  the mean over layers of the indexer's loss, times its weight
                     +  each `AuxiliaryLoss` of a user's, times its weight

Each term is this rank's share of the mean over the global batch, so gradients just add up. A user's
`loss_fn` takes the place of the first.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dsv3.auxiliary_loss import AuxiliaryLoss, loss_names
from dsv3.errors import UsageError
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.collectives import AllReduce
from dsv3.parallel.forward import (
    empty_hidden,
    own_part,
    own_rotary,
)
from dsv3.parallel.routing_record import gathered, record_of
from dsv3.parallel.state import Parallel
from dsv3.stages import Stage
from dsv3.torch_private import uncompiled
from dsv3.training.micro_batch import MicroBatch
from dsv3.training.rows import Rows

LOSSES = ("loss", "mtp_loss", "balance_loss")


LossFn = Callable[[Tensor, slice], Tensor]  # (log-probabilities [B, S], their rows) -> a scalar


class Terms(NamedTuple):
    """What a pass computes. By default that is the next-token loss alone."""

    auxiliary: bool = False  # The balance loss, and users' auxiliary losses.
    mtp_weight: float = 0
    loss_fn: LossFn | None = None
    num_tokens: Tensor | None = None  # What the means are over: by default, those scored here.
    num_sequences: Tensor | None = None
    keep_log_probs: bool = False
    max_logits: bool = False
    indexer_weight: float = 0
    indexer_warmup: bool = False  # Attention is dense, and no gradient enters the model.


class Objective:
    """Runs this rank's rows, and tallies what the step needs beside the gradients."""

    def __init__(
        self,
        model: DeepseekV3,
        parallel: Parallel,
        rows: Rows,
        micro_batch_size: int,
        terms: Terms,
        layer_finished: Callable[[int], None] = lambda layer: None,
        layer_begins: Callable[[int], None] = lambda layer: None,
    ) -> None:
        self.layer_begins = layer_begins
        self.model, self.parallel, self.layer_finished = uncompiled(model), parallel, layer_finished
        config, mesh, tokens = model.config, parallel.mesh, rows.tokens
        self.rows, self.terms, self.size = rows, terms, micro_batch_size
        self.count, self.training = len(tokens) // self.size, torch.is_grad_enabled()
        self.last = self.count - 1  # The micro-batch whose backward comes last.
        depths = 1 + config.num_nextn_predict_layers * bool(terms.mtp_weight)
        self.depths = [rows.depth(k, parallel) for k in range(depths)]
        self.rotary = own_rotary(tokens[:, 1:], model, parallel)
        numbers = rows.document_numbers()
        self.documents = None if numbers is None else own_part(numbers, parallel)
        counts = AllReduce(mesh["dp"])(rows.counts())
        self.targets = counts[0]
        self.num_tokens, self.num_sequences = (
            (own if given is None else given).clamp(min=1)
            for given, own in zip((terms.num_tokens, terms.num_sequences), counts, strict=True)
        )
        layers = config.num_hidden_layers + config.num_nextn_predict_layers
        self.auxiliary = [m for m in model.modules() if isinstance(m, AuxiliaryLoss)]
        self.names = [*_own_names(model), *_auxiliary_names(model, parallel)]
        zeros = partial(tokens.new_zeros, dtype=torch.float32)
        self.losses = zeros(len(self.names))
        self.load = tokens.new_zeros(layers, config.n_routed_experts)
        self.health = zeros(layers)  # NaN where an output had one.
        self.log_probs = zeros(tokens[:, 1:].shape) if terms.keep_log_probs else None
        heads = layers, config.num_attention_heads
        self.max_logits = zeros(heads).fill_(-torch.inf) if terms.max_logits else None
        self.record = record_of(model)
        self.routings: dict[int, Tensor] = {}  # By micro-batch, if they are being recorded.

    def hidden(self, count: int = 1) -> Tensor:
        """Room for what `count` micro-batches pass from stage to stage."""
        return empty_hidden(self.depths[0].inputs[: count * self.size], self.model, self.parallel)

    def __call__(self, stage: Stage, number: int, h: Tensor | None) -> Tensor:
        """The stage's hidden state or, from the last one, a scalar. Backward starts from it."""
        out = MicroBatch(self, stage, number, h).run()
        return out if out.requires_grad else out.detach().requires_grad_(self.training)  # Frozen.

    def pair(self, stage: Stage, number: int, h: Tensor | None) -> Tensor:
        """The same for micro-batches `number` and `number` + 1, which take turns."""
        if number + 2 == self.count:
            self.last = number
        return self.parallel.mesh.overlap.pair(lambda n, x: self(stage, number + n, x), h)

    def passed(self, layer: int, number: int) -> None:
        """Backward has gone through this layer, for this micro-batch."""
        if number == self.last:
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
        if self.log_probs is not None:  # The last stage has them, and the others have zeros.
            self.log_probs = AllReduce(mesh["pp"])(self.log_probs)
        if self.max_logits is not None and mesh.distributed:
            dist.all_reduce(self.max_logits, dist.ReduceOp.MAX, mesh["world"].group)
        if self.record:
            own = torch.cat([self.routings[number] for number in range(self.count)])
            self.record.latest = gathered(own, self.parallel, self.rows.tokens.shape[1] - 1)


def _own_names(model: DeepseekV3) -> list[str]:
    return [*LOSSES, *["indexer_loss"] * bool(model.config.index_topk)]


def _auxiliary_names(model: DeepseekV3, parallel: Parallel) -> list[str]:
    own = loss_names(model)
    for name in own:
        if name in _own_names(model):
            raise UsageError(f"An auxiliary loss can't be named {name}, as one of ours is.")
        if parallel.layout.pp > 1 and name not in parallel.loss_names:
            raise UsageError(f"Under pp, add the auxiliary loss {name} before parallelize.")
    return list(dict.fromkeys([*parallel.loss_names, *own]))
