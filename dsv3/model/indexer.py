"""The lightning indexer of DeepSeek-V3.2's sparse attention: equation (1) of arXiv:2512.02556."""

from typing import NamedTuple

from torch import Tensor, nn

from dsv3.backends import Backend
from dsv3.config import Config
from dsv3.model.layers import FloatLinear, LayerNorm, Linear
from dsv3.model.rope import Rotary


class Index(NamedTuple):
    """Query t scores key s as Σ_h weights[t, h] · ReLU(q[t, h] · k[s]), and keeps the best."""

    q: Tensor  # [B, S, index heads, width]
    k: Tensor  # [B, S, width]
    weights: Tensor  # float32 [B, S, index heads]


class Indexer(nn.Module):
    def __init__(self, config: Config, backend: Backend) -> None:
        super().__init__()
        heads, width = config.index_n_heads, config.index_head_dim
        self.wq_b = Linear(config.q_lora_rank or 0, heads * width, backend)
        self.wk = Linear(config.hidden_size, width, backend)
        self.k_norm = LayerNorm(width, eps=1e-6)
        self.weights_proj = FloatLinear(config.hidden_size, heads, backend)
        self.chosen = nn.Identity()  # The chosen keys pass through it, so that a hook can see them.
        self.config, self.backend, self.scale = config, backend, (heads * width) ** -0.5

    def forward(self, x: Tensor, q_latent: Tensor, rotary: Rotary) -> Index:
        x, q_latent = x.detach(), q_latent.detach()  # It learns from its own loss alone.
        q = self.wq_b(q_latent).unflatten(-1, (self.config.index_n_heads, -1))
        k = self.rotate(self.k_norm(self.wk(x)).unsqueeze(2), rotary).squeeze(2)
        return Index(self.rotate(q, rotary), k, self.scale * self.weights_proj(x))

    def rotate(self, heads: Tensor, rotary: Rotary) -> Tensor:
        """Its rotary channels come first. Moving them last in both q and k changes no product."""
        c = self.config
        heads = heads.roll(-c.qk_rope_head_dim, -1)
        return self.backend.rotate(heads, rotary.cos, rotary.sin, c.indexer_rope_interleave)
