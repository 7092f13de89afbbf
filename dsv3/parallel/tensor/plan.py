"""Tensor and sequence parallelism.

Weights are DTensors, and each rank multiplies by its own shard. Between a fan-out and the next
fan-in the `tp` ranks work on different heads, columns or words of the same tokens. Elsewhere they
repeat the same work or, under `sp`, each takes 1/tp of every sequence.
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Placement, Shard

from dsv3.model.moe import MoE
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.collectives import AllGather, AllReduce, Identity, ReduceScatter, Split, exchange
from dsv3.parallel.mesh import Axis
from dsv3.parallel.shards import distribute, offset_of
from dsv3.parallel.state import Parallel
from dsv3.torch_private import assert_on_device


class Style(NamedTuple):
    weight: Placement | None = None
    fan_out: bool = False  # Before the module.
    fan_in: bool = False  # After it.


FAN_OUT, FAN_IN = Style(fan_out=True), Style(fan_in=True)
COLUMNS = Style(Shard(0))  # Of the output, which are the weight's rows.
ROWS = Style(Shard(1), fan_in=True)

MODEL_PLAN = {
    "model.embed_tokens": Style(Shard(0), fan_in=True),
    "fan_out": FAN_OUT,
    "lm_head": COLUMNS,
}
ATTENTION_PLAN = {
    # The down-projections stay whole, so only the latents fan out: 2,112 values a token in V3.
    "fan_out": FAN_OUT,
    "q_proj": COLUMNS,
    "q_b_proj": COLUMNS,
    "kv_b_proj": COLUMNS,
    "o_proj": ROWS,
}
MLP_PLAN = {"": FAN_OUT, "gate_proj": COLUMNS, "up_proj": COLUMNS, "down_proj": ROWS}
MOE_PLAN = {
    # Shared and routed experts both give partial sums, so one fan-in serves the two.
    "fan_out": FAN_OUT,
    "shared_experts.gate_proj": COLUMNS,
    "shared_experts.up_proj": COLUMNS,
    "shared_experts.down_proj": Style(Shard(1)),
    "fan_in": FAN_IN,
}
# Under `sp`, tokens that must travel anyway leave from the rank that routed them.
DISPATCHED_MOE_PLAN = {f"shared_experts.{name}".rstrip("."): s for name, s in MLP_PLAN.items()}


def shard_dense(model: DeepseekV3, parallel: Parallel) -> None:
    layout, axis = parallel.layout, parallel.mesh["tp"]
    plans: list[tuple[nn.Module, dict[str, Style]]] = [(model, MODEL_PLAN)]
    moe_plan = DISPATCHED_MOE_PLAN if layout.sp and not experts_follow_tp(parallel) else MOE_PLAN
    for block in model.model.layers.values():
        attention, mlp = block.get_submodule("self_attn"), block.get_submodule("mlp")
        plans += [
            (attention, ATTENTION_PLAN),
            (mlp, moe_plan if isinstance(mlp, MoE) else MLP_PLAN),
        ]
    for root, plan in plans:
        for name, module in root.named_modules():
            style = plan.get(name, Style())
            if style.weight:
                whole = module.get_parameter("weight")
                module.weight = distribute(whole, parallel.mesh.dense["tp"], style.weight)
            if style.fan_out:
                module.register_forward_pre_hook(lambda _, a: fan_out(a[0], axis, layout.sp))
            if style.fan_in:
                module.register_forward_hook(lambda _, a, out: fan_in(out, axis, layout.sp))
            if isinstance(module, nn.Embedding):
                module.forward = partial(_embed, module, offset_of(module.weight)[0])  # type: ignore[method-assign]


def experts_follow_tp(parallel: Parallel) -> bool:
    """Whether every `tp` rank has columns of every expert, as it has of a dense MLP."""
    return parallel.layout.ep == 1 and parallel.layout.etp == parallel.layout.tp


def fan_out(x: Tensor, axis: Axis, sp: bool) -> Tensor:
    return (
        exchange(x, AllGather(axis), ReduceScatter(axis))
        if sp
        else exchange(x, Identity(axis), AllReduce(axis))
    )


def fan_in(x: Tensor, axis: Axis, sp: bool) -> Tensor:
    return (
        exchange(x, ReduceScatter(axis), AllGather(axis))
        if sp
        else exchange(x, AllReduce(axis), Identity(axis))
    )


def _embed(table: nn.Embedding, start: int, tokens: Tensor) -> Tensor:
    """Zero for the words that other ranks hold."""
    index, here = _local_words(tokens, start, len(table.weight), table.num_embeddings)
    rows = table.weight if len(table.weight) else F.pad(table.weight, (0, 0, 0, 1))
    padding = -1 if table.padding_idx is None else table.padding_idx - start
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
