"""What varies from one call of the model to the next, and what a call collects."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from dsv3.inputs.given import Given, expert_layers
from dsv3.inputs.mask import Mask
from dsv3.inputs.replay import Replaying
from dsv3.inputs.selection import Selection
from dsv3.model.attention import Attention, Core
from dsv3.model.rope import Rotary, rotary_at
from dsv3.model.router import Router, Routing
from dsv3.stages import RunStage, Stage

if TYPE_CHECKING:
    from dsv3.model.transformer import DeepseekV3


class Context:
    """One call of the model on one device. Sharding, training and generation each subclass it."""

    def __init__(self, model: "DeepseekV3", rotary: Rotary | None = None) -> None:
        self.model = model
        self.rotary = rotary  # The positions, as angles. By default they count from 0.
        self.length = 0  # Of the whole rows.
        self.given = Given()  # For the tokens of the call and, after `inputs`, for this rank's.
        self.experts: dict[int, Tensor] = {}  # Each MoE layer's choices [B, S, K], once it has run.
        self.chosen: Tensor | None = None  # The keys of the latest sparse layer, [B, S, top-k].
        self.hidden: Tensor | None = None  # What the head reads, once the layers have run.

    def give(self, given: Given) -> None:
        self.given = self.given._replace(
            **{k: x for k, x in given._asdict().items() if x is not None}
        )

    def inputs(self, tokens: Tensor) -> Tensor:
        """The tokens [B, S] that this rank embeds."""
        self.length, positions = self.length or tokens.shape[1], self.given.positions
        if positions is None and self.rotary is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        if positions is not None:
            self.rotary = rotary_at(positions, self.model.config)
        return tokens

    def stages(self, run: RunStage) -> Tensor:
        """Run this rank's layers, and give the hidden state after them."""
        return run(Stage.whole(self.model.config), None)

    def layer(self, index: int, block: nn.Module, *inputs: Tensor) -> Tensor:
        """Run one layer. It returns its routing, as a layer that stored it could not be redone."""
        core, experts = self.core(index), self.given.experts
        layers = expert_layers(self.model.config)
        if experts is not None and index in layers:
            block = Replaying(block, Router, experts[:, :, layers.index(index)])
        h, routing = self.model.call_layer(block, *inputs, self.rotary, core)
        if isinstance(core, Mask):
            core.require_served(index, Attention)
            self.attended(index, core)
        if routing:
            self.routed(index, routing)
        return h

    def core(self, index: int) -> Core | None:
        """What this layer attends with in place of its own core, such as a KV cache."""
        config, first_keys = self.model.config, self.given.first_keys
        if not config.index_topk:
            return None if first_keys is None else Mask(first_keys)
        shared = None if config.has_indexer(index) else self.chosen
        known = isinstance(self.length, int)  # An exported program may be for any length.
        return Selection(first_keys, shared, dense=known and self.length <= config.index_topk)

    def attended(self, index: int, core: Mask) -> None:
        if isinstance(core, Selection):  # Recomputation keeps the core, and chooses again.
            self.chosen, core.chosen = core.chosen, None

    def routed(self, index: int, routing: Routing) -> None:
        self.experts[index] = routing.experts

    def output(self, h: Tensor) -> Tensor:
        """What the call returns, given the last hidden state."""
        return self.head(h)

    def head(self, h: Tensor) -> Tensor:
        return self.model.lm_head(self.model.fan_out(h))
