"""A batch of sequences on the device: reading their prompts, and adding to each in one step.

Nothing here waits on the host, so all of it also runs on meta tensors.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.generation.cache import (
    absorbed_core,
    cache_elements,
    cache_shape,
    indexer_layers,
    prefill_core,
    require_cached_attention,
)
from dsv3.generation.sampling import Sampling
from dsv3.generation.selection import CachedSelection
from dsv3.inputs.given import Given, expert_layers
from dsv3.model.attention import Core
from dsv3.model.context import Context
from dsv3.model.rope import Rotary, rotary_at
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.capacity import require_room
from dsv3.parallel.forward import call_model, is_customised
from dsv3.parallel.layout import Layout
from dsv3.parallel.mesh import Axis
from dsv3.parallel.routing_record import stacked
from dsv3.parallel.state import compute_dtype, parallel_of
from dsv3.parallel.tensor.vocabulary import whole_vocabulary
from dsv3.torch_private import uncompiled

CHUNK = 2048
GREEDY = Sampling()


class Chunk(NamedTuple):
    """What one call of prefill reads."""

    rows: slice
    start: int
    stop: int


def chunks(lengths: Sequence[int], size: int = CHUNK) -> Iterator[Chunk]:
    """At most `size` tokens each, padding included: short prompts together, a long one in parts."""
    first = 0
    while first < len(lengths):
        end, longest = first + 1, lengths[first]
        while end < len(lengths) and (end + 1 - first) * max(longest, lengths[end]) <= size:
            end, longest = end + 1, max(longest, lengths[end])
        for start in range(0, longest, size):
            yield Chunk(slice(first, end), start, min(start + size, longest))
        first = end


def check_supported(config: Config, layout: Layout, speculate: bool = False) -> None:
    unusable = {
        f"pp={layout.pp}": layout.pp > 1,
        f"cp={layout.cp}": layout.cp > 1,
        "sp": layout.sp and layout.tp > 1,
        "zero=3": layout.zero == 3 and layout.least_world_size > 1,
    }
    if named := [name for name, used in unusable.items() if used]:
        raise UsageError(
            f"Generation can't use {' or '.join(named)}. Load the model under a layout of "
            "tp, ep, etp and dp alone."
        )
    if speculate and not config.num_nextn_predict_layers:
        raise UsageError(
            "Speculation drafts with the multi-token prediction module, and this model has none "
            "(num_nextn_predict_layers is 0). Generate without it."
        )


def require_cache_room(elements: int, dtype: torch.dtype, device: torch.device) -> None:
    fix = "Ask for fewer new tokens, or give fewer prompts at a time."
    require_room(elements * dtype.itemsize, device, "its cache", fix)


class Cached(Context):
    """A call that reads and extends the KV cache. With `at` [B, 1], it gives only those logits."""

    def __init__(
        self, model: DeepseekV3, rotary: Rotary, core: Callable[[int], Core], tp: Axis
    ) -> None:
        super().__init__(model, rotary)
        self.cores, self.tp = core, tp
        self.at: Tensor | None = None

    def give(self, given: Given) -> None:
        raise UsageError(
            "`generate` sets the positions and the routing itself, so your forward can't pass "
            "position_ids, attention_mask or routed_experts there."
        )

    def core(self, index: int) -> Core:
        return self.cores(index)

    def output(self, h: Tensor) -> Tensor:
        logits = self.head(h if self.at is None else _at(h, self.at))
        return whole_vocabulary(logits, self.model.config.vocab_size, self.tp)


class Batch:
    """Each sequence starts at position 0 of its row of the cache, and grows at its own pace.

    After `prefill` of every chunk, `pending` holds each one's first new token. Call both methods
    without autograd.
    """

    def __init__(
        self,
        model: DeepseekV3,
        prompts: Sequence[Sequence[int]],
        new_tokens: int,
        sampling: Sampling = GREEDY,
        keys: Sequence[int] | None = None,
        speculate: bool = False,
        record: bool = False,
    ) -> None:
        config, parallel = model.config, parallel_of(model)
        check_supported(config, parallel.layout, speculate)
        require_cached_attention(model.model.layers)
        self.model, self.sampling, self.tp = uncompiled(model), sampling, parallel.mesh["tp"]
        self.drafter = config.num_hidden_layers if speculate else None  # The MTP module's layer.

        device, dtype = next(model.parameters()).device, compute_dtype(model)
        longest = max(map(len, prompts))
        sizes = config, len(prompts), longest + new_tokens, speculate
        require_cache_room(cache_elements(*sizes), dtype, device)
        self.cache = torch.zeros(shape := cache_shape(*sizes), dtype=dtype, device=device)
        self.index_keys = {
            layer: self.cache.new_zeros(*shape[1:3], config.index_head_dim)
            for layer in indexer_layers(config, speculate)
        }
        self.rotary = rotary_at(torch.arange(shape[2], device=device), config)

        ints = partial(torch.tensor, dtype=torch.int64, device=device)
        self.prompts = ints([[*prompt, *[0] * (longest + 1 - len(prompt))] for prompt in prompts])
        self.lengths = ints([len(prompt) for prompt in prompts])
        self.keys = ints(keys or [0] * len(prompts))
        # The newest token, which is not in the cache yet, and then its draft: [B, 1 or 2].
        self.positions = self.lengths[:, None] + torch.arange(1 + speculate, device=device)
        self.pending = torch.zeros_like(self.positions)
        self.limits = self.positions + (new_tokens - 1)
        # With `record`, the experts of the token at each place in the cache.
        each = len(expert_layers(config)), config.num_experts_per_tok
        self.routed = self.lengths.new_zeros(*shape[1:3], *each) if record else None

    def _rotary_at(self, places: Tensor | tuple[None, slice]) -> Rotary:
        return type(self.rotary)(*(table[places] for table in self.rotary))

    def prefill(self, chunk: Chunk) -> None:
        rows, start, stop = chunk
        rotary = self._rotary_at((None, slice(start, stop)))
        last = self.lengths[rows, None].clamp(max=stop) - 1  # [B, 1]

        def core(layer: int) -> Core:
            if self.index_keys:
                positions = torch.arange(start, stop, device=last.device).expand(len(last), -1)
                return self._selection(context, layer, rows, positions, stop)
            return partial(prefill_core, self.cache[layer, rows], start)

        context = Cached(self.model, rotary, core, self.tp)
        logits = self._logits(self.prompts[rows, start:stop], context, last - start)
        new = self.sampling.pick(logits, self.keys[rows], last)
        if self.routed is not None:
            self.routed[rows, start:stop] = self._routing(context)
        if self.drafter is not None:
            known = self.prompts[rows, start + 1 : stop + 1]
            places = torch.arange(start + 1, stop + 1, device=known.device)
            following = known.where(places < self.lengths[rows, None], new)
            logits = self._draft_logits(following, context, last - start)
            new = torch.cat([new, self.sampling.pick(logits, self.keys[rows], last + 1)], 1)
        self.pending[rows] = new

    def step(self, reach: int | None = None) -> Tensor:
        """Each sequence's next token, [B, 1]. Its shapes and addresses are the same every time.

        With a drafter it is [B, 3]: the next two tokens, and 1 where the second counts, which is
        where the first was the draft. `reach` spares reading the cache from that position on.
        """
        positions = self.positions
        rotary = self._rotary_at(positions)

        def core(layer: int) -> Core:
            if self.index_keys:
                return self._selection(context, layer, slice(None), positions, reach)
            return partial(absorbed_core, self.cache[layer], positions, reach)

        context = Cached(self.model, rotary, core, self.tp)
        new = self.sampling.pick(self._logits(self.pending, context), self.keys, positions)
        if self.routed is not None:
            experts = self._routing(context)
            self.routed.scatter_(1, positions[..., None, None].expand_as(experts), experts)
        if self.drafter is None:
            self._advance(new, 1)
            return new
        # What a wrong draft leaves in the cache, the next step overwrites before reading it.
        right = (new[:, :1] == self.pending[:, 1:]).long()
        logits = self._draft_logits(new, context, right)
        draft = self.sampling.pick(logits, self.keys, positions.gather(1, right) + 1)
        self._advance(torch.cat([new.gather(1, right), draft], 1), 1 + right)
        return torch.cat([new, right], 1)

    def _selection(
        self, context: Cached, layer: int, rows: slice, positions: Tensor, reach: int | None
    ) -> Core:
        keys = self.index_keys[layer][rows] if layer in self.index_keys else None
        return CachedSelection(context.chosen, self.cache[layer, rows], keys, positions, reach)

    def _routing(self, context: Cached) -> Tensor:
        assert context.hidden is not None
        return stacked(context.experts, context.hidden, self.model.config)

    def _advance(self, pending: Tensor, count: Tensor | int) -> None:
        """A sequence that has used up its row treads on the spot, while the others finish."""
        self.pending.copy_(pending)
        self.positions.add_(count).clamp_(max=self.limits)

    def _logits(self, tokens: Tensor, context: Cached, at: Tensor | None = None) -> Tensor:
        """A user's forward or hook gets the logits of every position, as in a plain call."""
        whole = at is not None and is_customised(self.model, DeepseekV3)
        context.at = None if whole else at
        logits = call_model(self.model, tokens.clamp(min=0), context)  # -1 reports NaN logits.
        return _at(logits, at) if whole and at is not None else logits

    def _draft_logits(self, following: Tensor, context: Cached, at: Tensor) -> Tensor:
        assert self.drafter is not None and context.hidden is not None
        h = self.model.model.predict(self.drafter, context.hidden, following.clamp(min=0), context)
        context.at = at
        return context.output(h)


def _at(h: Tensor, index: Tensor) -> Tensor:
    """One position [B, 1] of each sequence of h [B, S, D]."""
    return h.gather(1, index[..., None].expand(-1, -1, h.shape[-1]))
