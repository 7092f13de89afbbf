"""One transformer layer, and the multi-token prediction module built on it."""

import torch
from torch import Tensor, nn

from dsv3.backends import Backend
from dsv3.config import Config
from dsv3.model.attention import Attention, Core
from dsv3.model.layers import MLP, Linear, RMSNorm
from dsv3.model.moe import MoE
from dsv3.model.rope import Rotary
from dsv3.model.router import Routing


class Block(nn.Module):
    def __init__(self, config: Config, index: int, backend: Backend) -> None:
        super().__init__()
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = RMSNorm(hidden, eps, backend)
        self.self_attn = Attention(config, backend, index)
        self.post_attention_layernorm = RMSNorm(hidden, eps, backend)
        dense = not config.has_experts(index)
        self.mlp = MLP(hidden, config.intermediate_size, backend) if dense else MoE(config, backend)
        normed = config.post_mlp_layernorm and not dense
        self.post_mlp_layernorm = RMSNorm(hidden, eps, backend) if normed else None

    def forward(
        self, h: Tensor, rotary: Rotary, core: Core | None = None
    ) -> tuple[Tensor, Routing | None]:  # [B, S, D]
        """The routing is returned, never stored: a call changes no state, so it can be redone."""
        h = h + self.self_attn(self.input_layernorm(h), rotary, core)
        out = self.mlp(self.post_attention_layernorm(h))
        out, routing = out if isinstance(out, tuple) else (out, None)
        return h + (self.post_mlp_layernorm(out) if self.post_mlp_layernorm else out), routing


class PredictionBlock(Block):
    """Depth k of multi-token prediction, (21) and (22): at position i it predicts token i+k+1.

    It takes and gives the hidden state as the head reads it, that is after the last norm.
    """

    def __init__(self, config: Config, index: int, backend: Backend) -> None:
        super().__init__(config, index, backend)
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.enorm = RMSNorm(hidden, eps, backend)
        self.hnorm = RMSNorm(hidden, eps, backend)
        self.eh_proj = Linear(2 * hidden, hidden, backend)  # M_k
        self.shared_head = nn.ModuleDict({"norm": RMSNorm(hidden, eps, backend)})

    def forward(  # type: ignore[override]
        self, h: Tensor, embedded: Tensor, rotary: Rotary, core: Core | None = None
    ) -> tuple[Tensor, Routing | None]:
        """`h` comes from depth k-1, and `embedded` is the embedding of token i+k."""
        # The published weights take the embedding first; the paper writes the other order.
        h = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(h)], -1))
        h, routing = super().forward(h, rotary, core)
        return self.shared_head["norm"](h), routing
