"""A rank's rows of tokens, checked, and which of them each depth of prediction reads and scores."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv3.errors import UsageError
from dsv3.inputs.given import Given, checked
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.forward import own_part
from dsv3.parallel.state import Parallel


class Depth(NamedTuple):
    """What the main model (depth 0) or a prediction module sees: all [B, S/cp]."""

    inputs: Tensor
    targets: Tensor
    scored: Tensor
    live: Tensor  # False for padding, which comes after a document's last scored token.


class Rows(NamedTuple):
    """A row is one document, unless `first_keys` says where several start."""

    tokens: Tensor  # [B, S+1]
    scored: Tensor  # [B, S+1]; never the first token of a document
    given: Given  # For the S tokens that the model reads.
    most_documents: int = 1  # In one row.

    def depth(self, k: int, parallel: Parallel) -> Depth:
        """Position i reads token i+k and predicts token i+k+1, if those are in its own document."""
        tokens, scored = (F.pad(t, (0, k))[:, k:] for t in (self.tokens, self.scored))
        scored = scored[:, 1:]
        if (first := self.given.first_keys) is not None:
            # A scored token is in the document of the token before it.
            scored = scored & (F.pad(first, (0, k))[:, k:] == first)
        columns = tokens[:, :-1], tokens[:, 1:], scored, self._live(scored)
        return Depth(*(own_part(column, parallel) for column in columns))

    def filled(self, count: int) -> "Rows":
        """With copies of the last row, in which nothing is scored, to make `count`."""
        if count == len(self.tokens):
            return self
        at = torch.arange(count, device=self.tokens.device)
        source, real = at.clamp(max=len(self.tokens) - 1), at[:, None] < len(self.tokens)
        given = self.given.map(lambda x: x[source])
        return Rows(self.tokens[source], self.scored[source] & real, given, self.most_documents)

    def counts(self) -> Tensor:
        """The scored tokens, and the documents that have any."""
        scored, first = self.scored[:, 1:], self.given.first_keys
        learning = scored.any(1) if first is None else self._live(scored) & _starts(first)
        return torch.stack([scored.sum(), learning.sum()])

    def document_numbers(self) -> Tensor | None:
        """From 0 in each row: [B, S]."""
        first = self.given.first_keys
        return None if first is None else _starts(first).cumsum(1) - 1

    def _live(self, scored: Tensor) -> Tensor:
        if (first := self.given.first_keys) is None:
            return scored.flip(1).cumsum(1).flip(1) > 0
        of_next_scored = first.where(scored, first.shape[1]).flip(1).cummin(1).values.flip(1)
        return of_next_scored == first


def checked_rows(
    model: DeepseekV3,
    tokens: Tensor,
    scored: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    routed_experts: Tensor | None = None,
) -> Rows:
    """They are checked where they are, which on the host costs a GPU no wait, and then moved."""
    config, device = model.config, next(model.parameters()).device
    if tokens.ndim != 2 or tokens.shape[1] < 2 or not len(tokens) or tokens.is_floating_point():
        raise UsageError(
            f"tokens must be integers of shape [sequences, length + 1], with a length of at "
            f"least 1, not {tokens.dtype} {list(tokens.shape)}."
        )
    if scored is not None and scored.shape != tokens.shape:
        raise UsageError(f"scored is {list(scored.shape)}, but tokens {list(tokens.shape)}.")
    if tokens.is_cpu and not 0 <= tokens.min() <= tokens.max() < config.vocab_size:
        raise UsageError(
            f"Token ids must lie from 0 to {config.vocab_size - 1}, the vocabulary's end."
        )
    given, most = checked(tokens, config, position_ids, attention_mask, None), 1
    experts = checked(tokens[:, :-1], config, None, None, routed_experts).experts
    tokens = tokens.to(device, torch.int64)
    scored = (torch.ones_like(tokens) if scored is None else scored).to(device, torch.bool)
    if attention_mask is not None:
        scored = scored & attention_mask.to(device, torch.bool)
    if given.first_keys is not None:
        starts = _starts(given.first_keys)
        most = int(starts.sum(1).max()) if starts.is_cpu else starts.shape[1]
        scored = scored & ~starts.to(device)
    given = given.map(lambda x: x[:, :-1])._replace(experts=experts)
    return Rows(tokens, scored, given.map(lambda x: x.to(device)), most)


def _starts(first_keys: Tensor) -> Tensor:
    return first_keys == torch.arange(first_keys.shape[1], device=first_keys.device)
