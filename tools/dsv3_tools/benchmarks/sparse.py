"""Sparse attention: each of its operations, then a whole layer of it beside a dense one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsv3.model.rope import rotary_at, softmax_scale
from dsv3_tools.benchmarks import models
from dsv3_tools.benchmarks.cases import (
    DENSE,
    Case,
    Run,
    Setting,
    with_gradients,
    without_gradients,
)

QUERIES = 4096  # The operations take the last so many of a row, which bounds their memory.
SHIFTED = 0.05  # The slots that may differ: one other key, near a tie, shifts those after it.
LONGEST_BACKWARD = 16384  # Of a layer: the reference's would not fit on one GPU much beyond that.


def everything(setting: Setting) -> Iterator[Case]:
    """A model without an indexer is given V3.2's, with fewer keys if the rows are short."""
    c = setting.config
    for length in setting.attention_lengths:
        top_k = c.index_topk or max(min(2048, length // 2), 1)
        config = replace(c, index_topk=top_k, q_lora_rank=c.q_lora_rank or c.kv_lora_rank)
        yield from _operations(sparse := replace(setting, config=config, seq_len=length))
        yield from _layer(sparse)


def _operations(setting: Setting) -> Iterator[Case]:
    c, batch, length = setting.config, setting.batch_size, setting.seq_len
    queries, value, scale = min(length, QUERIES), c.kv_lora_rank, softmax_scale(c)
    heads, width, top_k = c.num_attention_heads, value + c.qk_rope_head_dim, c.index_topk or 0
    index = [
        setting.random(batch, queries, c.index_n_heads, c.index_head_dim),
        setting.random(batch, length, c.index_head_dim),
        setting.random(batch, queries, c.index_n_heads).float(),
    ]
    q, latents = setting.random(batch, queries, heads, width), setting.random(batch, length, width)
    chosen = setting.ours().index_topk(index[0], index[1], index[2], top_k)
    # Only the keys that a query sees count, and only the products that the result needs.
    seen, used = batch * queries * (2 * length - queries + 1) // 2, int((chosen >= 0).sum())
    each_key = 2 * c.index_n_heads * c.index_head_dim

    def case(name: str, operation: str, flops: int, *args: Any, grad: Tensor | None = None) -> Case:
        def run(function: Callable[..., Tensor]) -> Run:
            call = partial(function, *args)
            if grad is None:
                return without_gradients(call)
            floats = [x for x in args if isinstance(x, Tensor) and x.is_floating_point()]
            return with_gradients(call, [x.requires_grad_() for x in floats], grad)

        label = f"{operation}{name}, {top_k} of {length} keys, {batch} × {queries} queries"
        runs = {label: run(function) for label, function in setting.functions(operation).items()}
        limit = SHIFTED if operation == "index_topk" else None
        return Case(label, runs, q.dtype, flops, long=True, limit=limit)

    both, attention = " forward and backward", (q, latents, chosen, value, scale)
    yield case("", "index_topk", seen * each_key, *index, top_k)
    yield case(" forward", "sparse_attention", 2 * used * heads * (width + value), *attention)
    grad, flops = setting.random(*q.shape[:3], value), 2 * used * heads * (4 * width + 3 * value)
    yield case(both, "sparse_attention", flops, *attention, grad=grad)
    yield case("", "attention_mass", 2 * used * heads * width, q, latents, chosen, scale)
    grad = setting.random(*chosen.shape).float()
    yield case(both, "index_scores", 4 * used * each_key, *index, chosen, grad=grad)


def _layer(setting: Setting) -> Iterator[Case]:
    """Attention with its projections and its indexer, but without the indexer's loss."""
    c, length = setting.config, setting.seq_len
    x, grad = (setting.random(setting.batch_size, length, c.hidden_size) for _ in range(2))
    rotary = rotary_at(torch.arange(length, device=x.device)[None], c)

    def runs(backward: bool, top_k: int | None) -> dict[str, Run]:
        model = models.one_layer(
            setting, first_k_dense_replace=1, intermediate_size=8, index_topk=top_k
        )
        module = model.get_submodule("model.layers.0.self_attn")
        forward: Callable[[], Tensor] = partial(module, x, rotary)
        if not backward:
            return models.on_each_backend(setting, model, without_gradients(forward))
        run = with_gradients(forward, [x.requires_grad_(), *models.trained(module)], grad)
        return models.on_each_backend(setting, model, lambda: run()[:2])

    for backward in (False, True) if length <= LONGEST_BACKWARD else (False,):
        dense = runs(backward, None)
        peers = {name: dense[own] for name, own in DENSE.items() if own in dense}
        name = f"layer forward{' and backward' * backward}, {setting.batch_size} × {length} tokens"
        yield Case(name, runs(backward, c.index_topk) | peers, x.dtype, routed=True, long=True)
