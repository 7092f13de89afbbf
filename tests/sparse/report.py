"""Sparse attention and the indexer's loss as V3.2's report states them, on S × S scores."""

import torch
import torch.nn.functional as F

from dsv3.model.attention import Attention

# With so few heads, many scores are exactly 0, and ties decide.
SPARSE = {"index_topk": 5, "index_n_heads": 3, "index_head_dim": 8}
SHARED = SPARSE | {"indexer_types": ("full", "shared", "full", "full", "shared")}


def turned(x, rotary, interleaved):
    """x [B, S, H, R], as complex numbers times the angles."""
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    z = torch.complex(a, b) * torch.complex(rotary.cos, rotary.sin)[:, :, None]
    return torch.cat([z.real, z.imag], -1)


def index_scores(attention, x, rotary):
    """Equation (1): [B, S, S]."""
    c, own, width = attention.config, attention.indexer, attention.config.qk_rope_head_dim
    x, q_latent = x.detach(), attention.q_a_layernorm(attention.q_a_proj(x)).detach()
    q = F.linear(q_latent, own.wq_b.weight).unflatten(-1, (c.index_n_heads, -1))
    k = own.k_norm(F.linear(x, own.wk.weight))[:, :, None]
    q, k = (
        torch.cat([turned(t[..., :width], rotary, c.indexer_rope_interleave), t[..., width:]], -1)
        for t in (q, k)
    )
    products = torch.einsum("bshd,btd->bsht", q, k[:, :, 0]) * c.index_head_dim**-0.5
    weights = F.linear(x, own.weights_proj.weight) * c.index_n_heads**-0.5
    return (weights[..., None] * products.relu()).sum(2)


def chosen_mask(scores, top_k):
    causal = torch.ones_like(scores, dtype=torch.bool).tril()
    order = scores.masked_fill(~causal, -torch.inf).argsort(descending=True, stable=True)
    return causal & (order.argsort() < top_k)


def probabilities(attention, x, rotary, seen):
    """Of each head over the keys that are `seen`, [B, H, S, S], and the values."""
    c = attention.config
    q = attention.queries(attention.q_a_layernorm(attention.q_a_proj(x)), rotary)
    latent, k_rope = attention.kv_a_proj_with_mqa(x).split([c.kv_lora_rank, c.qk_rope_head_dim], -1)
    k_rope = attention.rotate(k_rope[:, :, None], rotary)[:, :, 0]
    k, v = attention.up_project(attention.kv_a_layernorm(latent), k_rope)
    logits = attention.scale * torch.einsum("bshw,bthw->bhst", q, k)
    return logits.masked_fill(~seen[:, None], -torch.inf).softmax(-1), v


def follow_the_report(model, dense=False):
    """Replaces each attention's forward. Returns a list that gets each layer's mean KL."""
    losses, latest = [], {}

    def forward(attention, x, rotary, core=None):
        if attention.indexer:
            latest["scores"] = index_scores(attention, x, rotary)
        scores = latest["scores"]
        seen = chosen_mask(scores, x.shape[1] if dense else attention.config.index_topk)
        p, v = probabilities(attention, x, rotary, seen)
        target = F.normalize(p.detach().sum(1), p=1, dim=-1)
        log_q = scores.masked_fill(~seen, -torch.inf).log_softmax(-1).masked_fill(~seen, 0)
        losses.append(F.kl_div(log_q, target, reduction="none").sum(-1).mean())
        if core:
            core.served = Attention
        return attention.o_proj(torch.einsum("bhst,bthv->bshv", p, v).flatten(2))

    for module in model.modules():
        if isinstance(module, Attention):
            module.forward = forward.__get__(module)
    return losses
