"""Multi-head latent attention: equations (1) to (11)."""

from collections.abc import Callable
from functools import partial

from einops import rearrange
from torch import Tensor, nn

from dsv3.backends import Backend
from dsv3.backends.eager import whole_keys
from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.inputs.mask import CAUSAL, Mask
from dsv3.inputs.selection import Selection
from dsv3.model.indexer import Indexer
from dsv3.model.layers import Linear, RMSNorm
from dsv3.model.rope import Rotary, ScaledRotary, softmax_scale

LATENT_EPS = 1e-6  # The published code uses this for both latents, whatever `rms_norm_eps` says.

Keys = tuple[Tensor, Tensor, Tensor]  # [B, T, H, N], [B, T, R] and the values [B, T, H, value]
# (attention, queries [B, S, H, N+R], latent [B, S, C], rotary key [B, S, R]) -> [B, S, H, value]
Core = Callable[["Attention", Tensor, Tensor, Tensor], Tensor]


def whole_sequence(
    attention: "Attention", q: Tensor, latent: Tensor, k_rope: Tensor, mask: Mask = CAUSAL
) -> Tensor:
    """The plain core (10). Context parallelism and the generation cache bring their own."""
    return mask.attend(attention, q, mask.keys_values(attention, q, latent, k_rope))


class Attention(nn.Module):
    def __init__(self, config: Config, backend: Backend, layer: int = 0) -> None:
        super().__init__()
        c = self.config = config
        hidden, heads = c.hidden_size, c.num_attention_heads
        self.q_width = c.qk_nope_head_dim + c.qk_rope_head_dim
        self.kv_width = c.qk_nope_head_dim + c.v_head_dim
        if c.q_lora_rank:
            self.q_a_proj = Linear(hidden, c.q_lora_rank, backend)  # W^DQ
            self.q_a_layernorm = RMSNorm(c.q_lora_rank, LATENT_EPS, backend)
            self.q_b_proj = Linear(c.q_lora_rank, heads * self.q_width, backend)  # W^UQ, W^QR
        else:
            self.q_proj = Linear(hidden, heads * self.q_width, backend)
        compressed = c.kv_lora_rank + c.qk_rope_head_dim
        self.kv_a_proj_with_mqa = Linear(hidden, compressed, backend)  # W^DKV, W^KR
        self.kv_a_layernorm = RMSNorm(c.kv_lora_rank, LATENT_EPS, backend)
        self.kv_b_proj = Linear(c.kv_lora_rank, heads * self.kv_width, backend)  # W^UK, W^UV
        self.o_proj = Linear(heads * c.v_head_dim, hidden, backend)  # W^O
        self.indexer = Indexer(c, backend) if c.has_indexer(layer) else None
        self.fan_out = nn.Identity()
        self.core: Callable[..., Tensor] = whole_sequence  # A `Core` that also takes a `Mask`.
        self.scale, self.backend = softmax_scale(c), backend

    def forward(self, x: Tensor, rotary: Rotary, core: Core | None = None) -> Tensor:  # [B, S, D]
        c = self.config
        q_latent = self.q_a_layernorm(self.q_a_proj(x)) if c.q_lora_rank else x  # (6)
        latent, k_rope = self.kv_a_proj_with_mqa(x).split([c.kv_lora_rank, c.qk_rope_head_dim], -1)
        latent = self.fan_out(self.kv_a_layernorm(latent))  # (1)
        k_rope = self.rotate(self.fan_out(k_rope).unsqueeze(2), rotary).squeeze(2)  # (3)
        self.send_keys(latent, k_rope)
        q = self.queries(self.fan_out(q_latent), rotary)
        if c.index_topk and not (core or self.indexer):
            raise UsageError("This layer shares another's choice of keys: call the whole model.")
        if self.indexer is not None:  # V3.2's sparse attention.
            select: Callable[..., Tensor] = core or Selection()
            core = partial(select, index=self.indexer(x, q_latent, rotary))
        heads = (core or self.core)(self, q, latent, k_rope)  # (10)
        return self.o_proj(heads.flatten(2))  # (11)

    def send_keys(self, latent: Tensor, k_rope: Tensor) -> None:
        """Context parallelism replaces this: the keys travel while the queries are projected."""

    def queries(self, q_latent: Tensor, rotary: Rotary) -> Tensor:
        """(7) to (9): [B, S, H, N+R]."""
        q = self.q_b_proj(q_latent) if self.config.q_lora_rank else self.q_proj(q_latent)
        q = self.rotate(rearrange(q, "b s (h w) -> b s h w", w=self.q_width), rotary)
        if isinstance(rotary, ScaledRotary):  # Mistral's queries grow with their position.
            return q * rotary.scale[..., None, None].type_as(q)
        return q

    def keys_values(self, q: Tensor, latent: Tensor, k_rope: Tensor) -> Keys:
        """Each head's own key, the rotary key that all share, and the values.

        Where the backend wants whole keys for these queries, the first holds the second too.
        """
        if not self.backend.joins_keys(q, latent.shape[1], self.config.v_head_dim):
            k, v = self.up_project(latent, None)
            return k, k_rope, v
        k, v = self.up_project(latent, k_rope)
        return k, k_rope[..., :0], v

    def up_project(self, latent: Tensor, k_rope: Tensor | None) -> tuple[Tensor, Tensor]:
        """(2) and (5), and with a rotary key also (4)."""
        kv = rearrange(self.kv_b_proj(latent), "b s (h w) -> b s h w", w=self.kv_width)
        k, v = kv.split([self.config.qk_nope_head_dim, self.config.v_head_dim], -1)
        return k if k_rope is None else whole_keys(k, k_rope), v

    def attend(self, q: Tensor, k: Tensor, k_rope: Tensor, v: Tensor) -> Tensor:
        return self.backend.attention(q, k, k_rope, v, self.scale)

    def rotate(self, heads: Tensor, rotary: Rotary) -> Tensor:
        return self.backend.rotate(heads, rotary.cos, rotary.sin, self.config.rope_interleave)
