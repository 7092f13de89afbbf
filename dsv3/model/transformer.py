"""The whole model. Modules and weights are named as in the published checkpoints."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dsv3.backends import Backend, BackendChoice, get_backend, hand_out
from dsv3.config import Config
from dsv3.inputs.given import checked
from dsv3.model.block import Block, PredictionBlock
from dsv3.model.context import Context
from dsv3.model.init import init_weights
from dsv3.model.layers import Embedding, Linear, RMSNorm
from dsv3.model.roles import roles_of
from dsv3.model.router import Router
from dsv3.stages import Layers, Stage, call


class Decoder(nn.Module):
    """Holds what the checkpoints keep under `model.`; prediction modules follow the layers."""

    def __init__(self, config: Config, backend: Backend) -> None:
        super().__init__()
        table = torch.empty(config.vocab_size, config.hidden_size)
        self.embed_tokens = Embedding.from_pretrained(table, False, config.padding_row)
        self.layers = Layers()
        for index in range(config.num_hidden_layers + config.num_nextn_predict_layers):
            kind = Block if index < config.num_hidden_layers else PredictionBlock
            self.layers[index] = kind(config, index, backend)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps, backend)

    def forward(self, tokens: Tensor, context: Context) -> Tensor:
        """int64 [B, S] -> the hidden state that the head reads [B, S, D]."""
        return context.stages(partial(self._run_stage, context.inputs(tokens), context))

    def _run_stage(
        self, tokens: Tensor, context: Context, stage: Stage, h: Tensor | None
    ) -> Tensor:
        h = self.embed_tokens(tokens) if h is None else h
        for index in stage.layers:
            h = context.layer(index, self.layers[index], h)
        return self.norm(h) if stage.last else h

    def predict(self, index: int, h: Tensor, following: Tensor, context: Context) -> Tensor:
        """One depth of multi-token prediction (MTP), by the module that is layer `index`."""
        return context.layer(index, self.layers[index], h, self.embed_tokens(following))


class DeepseekV3(nn.Module):
    """DeepSeek-V3 with fresh weights, which depend on `seed` alone.

    Without a seed, one is drawn from torch's generator. Built on the meta device, the model holds
    no memory, and `parallelize` then fills in each rank's part of those same weights.
    """

    def __init__(self, config: Config, backend: BackendChoice = "auto", *, seed: int | None = None):
        super().__init__()
        self.config, self.backend = config, get_backend(backend)
        self.model = Decoder(config, self.backend)
        self.fan_out = nn.Identity()
        self.new_context: Callable[[DeepseekV3], Context] = Context
        self.call_layer: Callable[..., Any] = call  # Activation checkpointing's seam.
        self.lm_head = Linear(config.hidden_size, config.vocab_size, self.backend)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight
        self.seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
        for name, module in self.named_modules():  # Weights keep these names in a later wrapper.
            vars(module)["first_name"] = name
        roles = roles_of(self)
        for name, tensor in (*self.named_parameters(), *self.named_buffers()):
            init_weights(name, tensor, self.seed, config.initial_std(name), init=roles[name].init)

    def __setattr__(self, name: str, value: Any) -> None:
        value = hand_out(self, value) if name == "backend" else value  # All modules follow.
        super().__setattr__(name, value)

    def forward(
        self,
        tokens: Tensor,
        context: Context | None = None,
        *,
        position_ids: Tensor | None = None,  # [B, S]; a position of 0 starts a new document.
        attention_mask: Tensor | None = None,  # [B, S]; 0 marks padding, on the left or the right.
        routed_experts: Tensor | None = None,  # [B, S, expert layers, K], from `record_routing`.
    ) -> Tensor:
        """int64 [B, S] -> the next token's logits [B, S, V].

        Training, evaluation and generation all call this, each with a `context` of its own.
        """
        context = context or self.new_context(self)
        if any(x is not None for x in (position_ids, attention_mask, routed_experts)):
            context.give(checked(tokens, self.config, position_ids, attention_mask, routed_experts))
        h = context.hidden = self.model(tokens, context)
        return context.output(h)

    def routers(self) -> dict[int, Router]:
        """The router of each layer that has one, by the layer's index."""
        layers = self.model.layers.items()
        return {int(i): m for i, block in layers for m in block.modules() if isinstance(m, Router)}
