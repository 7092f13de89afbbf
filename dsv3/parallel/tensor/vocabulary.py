"""The embedding and the cross-entropy loss, where each `tp` rank holds some of the words."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv3.model.layers import Embedding
from dsv3.parallel.collectives import AllGather, Split, exchange
from dsv3.parallel.mesh import Axis
from dsv3.parallel.shards import offset_of
from dsv3.torch_private import assert_on_device


class ShardedEmbedding(Embedding):
    """Gives zeros for the words that other ranks hold."""

    start: int  # This rank's first word.

    @classmethod
    def adopt(cls, table: Any) -> None:
        table.__class__, table.start = cls, offset_of(table.weight)[0]

    def forward(self, tokens: Tensor) -> Tensor:
        index, here = _local_words(tokens, self.start, len(self.weight), self.num_embeddings)
        rows = self.weight if len(self.weight) else F.pad(self.weight, (0, 0, 0, 1))
        padding = -1 if self.padding_idx is None else self.padding_idx - self.start
        embedded = F.embedding(index, rows, padding if 0 <= padding < len(rows) else None)
        return embedded.where(here[..., None], 0)


def _local_words(tokens: Tensor, start: int, count: int, total: int) -> tuple[Tensor, Tensor]:
    known = ((tokens >= 0) & (tokens < total)).all()  # Or no rank would notice the word.
    assert_on_device(known, f"Token ids must lie from 0 to {total - 1}.")
    here = (tokens >= start) & (tokens < start + count)
    return (tokens - start).where(here, 0), here


def whole_vocabulary(logits: Tensor, vocab_size: int, axis: Axis) -> Tensor:
    """Each rank's [B, S, V/tp] -> [B, S, V] on all."""
    if axis.size == 1:
        return logits
    even = F.pad(logits, (0, -(-vocab_size // axis.size) - logits.shape[-1]))
    whole = exchange(even.flatten(0, 1), AllGather(axis), Split(axis))
    return whole.unflatten(0, logits.shape[:2])[..., :vocab_size].contiguous()


def cross_entropy(logits: Tensor, targets: Tensor, vocab_size: int, axis: Axis) -> Tensor:
    """Each token's loss, from this rank's words [B, S, V/tp]. Two numbers a token travel."""
    logits = logits.float()
    if axis.size == 1:
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return losses.view_as(targets)
    start = axis.index * -(-vocab_size // axis.size)
    index, here = _local_words(targets, start, logits.shape[-1], vocab_size)
    if not logits.shape[-1]:
        logits = F.pad(logits, (0, 1), value=torch.finfo(logits.dtype).min)
    picked = logits.gather(-1, index[..., None]).squeeze(-1).where(here, 0)
    own = torch.stack([logits.logsumexp(-1), picked])[:, None]
    totals, picks = exchange(own, AllGather(axis), Split(axis))
    return totals.logsumexp(0) - picks.sum(0)
