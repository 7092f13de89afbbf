"""Attention: the whole module, then its core beside SDPA's back ends and FlexAttention."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from dsv3.model.rope import softmax_scale
from dsv3_kernels import twins
from dsv3_tools.benchmarks import attention_peers, models
from dsv3_tools.benchmarks.cases import OURS, REFERENCE, Case, Setting, with_gradients

DOCUMENT_TOKENS = 1024  # On average. A short row still has four documents.
REFERENCE_SCORES = 2**28  # The reference takes as many heads at a time as have this many scores.


def everything(setting: Setting) -> Iterator[Case]:
    yield from models.attention(setting)
    if setting.compile or setting.fp8:  # Neither changes the core.
        return
    for length in setting.attention_lengths:
        if setting.device.type == "cuda":
            torch.compiler.reset()  # FlexAttention compiles for each length, and Dynamo allows 8.
        yield from _core(setting, f"causal, {length} tokens", length, length)
        if setting.backend == "triton" or setting.own_backend or setting.peers:
            count = max(length // DOCUMENT_TOKENS, min(length, 4))
            first_keys = _documents(setting.batch_size, length, count).to(setting.device)
            name = f"{count} documents in {length} tokens"
            yield from _core(setting, name, length, length, first_keys)
        if half := length // 2:
            yield from _core(setting, f"the last {half} of {length} tokens", half, length)


def _documents(batch: int, length: int, count: int) -> Tensor:
    """Each token's first key [B, S], in rows that are cut at random places."""
    starts = torch.zeros(batch, length, dtype=torch.int64)
    cuts = 1 + torch.rand(batch, length - 1).argsort(-1)[:, : count - 1]
    return starts.scatter_(1, cuts, cuts).cummax(1).values.int()


def _core(
    setting: Setting, name: str, queries: int, keys: int, first_keys: Tensor | None = None
) -> Iterator[Case]:
    """Keys and values are the two halves of one tensor, as `kv_b_proj` leaves them."""
    c, batch, scale = setting.config, setting.batch_size, softmax_scale(setting.config)
    heads, plain, rope = c.num_attention_heads, c.qk_nope_head_dim, c.qk_rope_head_dim
    width, value = plain + rope, c.v_head_dim
    q, grad = (setting.random(batch, queries, heads, size) for size in (width, value))
    k, v = setting.random(batch, keys, heads, plain + value).split([plain, value], -1)
    inputs = [t.detach().requires_grad_() for t in (q, k, setting.random(batch, keys, rope), v)]

    functions = setting.functions("attention") if setting.own_backend or setting.peers else {}
    functions = {OURS: setting.ours().attention} | functions
    functions.pop(REFERENCE, None)
    ways: dict[str, Callable[..., Tensor]] = {
        label: partial(_called, function, scale, first_keys)
        for label, function in functions.items()
    }
    ways |= attention_peers.peers(q, keys, scale, first_keys)
    calls = {label: partial(way, *inputs) for label, way in ways.items()}
    wanted = {REFERENCE: cache(partial(_reference, inputs, grad, scale, first_keys))}
    forward = {label: partial(_as_in_training, call) for label, call in calls.items()}
    both = {label: with_gradients(call, inputs, grad) for label, call in calls.items()}

    # Only the scores that a query sees count. Forward has two products: Q Kᵀ and P V. Backward has
    # five: Q Kᵀ again, dQ and dK at the queries' width, and dP and dV at the values'.
    skipped = 0 if first_keys is None else int(first_keys.sum())
    scores = heads * (batch * queries * (2 * keys - queries + 1) // 2 - skipped)
    for step, runs, widths in (
        ("forward", forward, width + value),
        ("forward and backward", both, 4 * width + 3 * value),
    ):
        label = f"core {step}, {name}, {batch} × {heads} heads"
        yield Case(label, {**runs, **wanted}, q.dtype, 2 * scores * widths, timed_reference=False)


def _called(
    attention: Callable[..., Tensor], scale: float, first_keys: Tensor | None, *inputs: Tensor
) -> Tensor:
    return attention(*inputs, scale, first_keys)


def _as_in_training(forward: Callable[[], Tensor]) -> Sequence[Tensor]:
    """With gradients on, so that each contender writes what its backward needs."""
    return [forward().detach()]


def _reference(
    inputs: Sequence[Tensor], grad: Tensor, scale: float, first_keys: Tensor | None
) -> Sequence[Tensor]:
    """The twin's result and gradients in float32, a few heads at a time to bound its memory."""
    q, k, k_rope, v = (t.detach() for t in inputs)
    out, d_q, d_k, d_v = (t.new_empty(t.shape) for t in (grad, q, k, v))
    d_rope = torch.zeros_like(k_rope, dtype=torch.float32)
    step = max(REFERENCE_SCORES // (len(q) * q.shape[1] * k.shape[1]), 1)
    for first in range(0, q.shape[2], step):
        own = slice(None), slice(None), slice(first, first + step)
        wide = [t.float().detach().requires_grad_() for t in (q[own], k[own], k_rope, v[own])]
        found = twins.attention(wide[0], wide[1], wide[2], wide[3], scale, first_keys)
        d_q[own], d_k[own], part, d_v[own] = torch.autograd.grad(found, wide, grad[own].float())
        out[own] = found.detach()
        d_rope += part
    return out, d_q, d_k, d_rope, d_v
