"""Kimi K2's QK-Clip: after a step, scale down each head whose attention logits passed a limit.

A logit is the product of the plain parts of the query and the key, plus that of the rotary parts.
To scale it by γ, the plain parts take √γ each. All heads share the rotary key, so that is left
alone, and the head's rotary query takes the whole of γ.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from dsv3.errors import UsageError
from dsv3.lora.attach import lora_of
from dsv3.model.attention import Attention
from dsv3.optim.master import Master
from dsv3.optim.masters import Masters
from dsv3.parallel.shards import offset_of
from dsv3.torch_private import local, uncompiled


def check(model: nn.Module, limit: float) -> None:
    """Refuse a model whose logits the scaling would not bound."""
    if isinstance(limit, bool) or not isinstance(limit, int | float) or not 0 < limit < math.inf:
        raise UsageError(f"qk_clip is the largest attention logit allowed: above 0, not {limit!r}.")
    for _, name, module, _ in _projections(model):
        held, scales = dict(module.named_parameters()), f"QK-Clip scales the weights of {name}"
        if not all(p.requires_grad for p in held.values()):
            cause = "LoRA keeps frozen" if lora_of(model) else "are frozen"
            raise UsageError(f"{scales}, which {cause}. Train them, or leave out --qk-clip.")
        if held.keys() != {"weight"}:
            raise UsageError(f"{scales}, which must be one matrix, with no bias or wrapper.")


@torch.no_grad()
def clip_heads(model: nn.Module, masters: Masters, largest: Tensor, limit: float) -> None:
    """Scale the masters, which are yet to be published. `largest` is float32 [layers, heads].

    A head within the limit is multiplied by exactly 1, so that nothing waits on the host.
    """
    factors = torch.where(largest > limit, limit / largest, 1.0)[..., None]
    roots, by_name = factors.sqrt(), {master.name: master for master in masters.all}
    for layer, name, module, attention in _projections(model):
        c, master = attention.config, by_name[f"{name}.weight"]
        if module is attention.kv_b_proj:
            rest = torch.ones_like(factors[layer]).expand(-1, c.v_head_dim)
        else:
            rest = factors[layer].expand(-1, c.qk_rope_head_dim)
        if master.parameter.requires_grad:  # Or it was frozen after `check`.
            _scale_rows(master, torch.cat([roots[layer].expand(-1, c.qk_nope_head_dim), rest], 1))


def _projections(model: nn.Module) -> Iterator[tuple[int, str, nn.Module, Attention]]:
    """The layer, name and module of each of this rank's linears that give queries or keys."""
    for path, attention in uncompiled(model).named_modules():
        if isinstance(attention, Attention) and path.startswith("model.layers."):
            for name in "q_b_proj" if attention.config.q_lora_rank else "q_proj", "kv_b_proj":
                yield int(path.split(".")[2]), f"{path}.{name}", getattr(attention, name), attention


def _scale_rows(master: Master, factors: Tensor) -> None:
    shard, first = local(master.parameter), offset_of(master.parameter)[0]
    own = factors.view(-1, 1)[first : first + len(shard)]
    master.values.mul_(master.own(own.expand_as(shard).contiguous()) if master.sliced else own)
