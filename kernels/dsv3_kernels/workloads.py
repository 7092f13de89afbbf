"""Calls that reach every kernel, on meta tensors, for compiling without a GPU.

To have another kernel compiled and checked, call its wrapper from a function listed in WORKLOADS.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from dsv3_kernels import ops
from dsv3_kernels.flash.tiles import LONG
from dsv3_kernels.fp8 import layers
from dsv3_kernels.fp8 import ops as fp8
from dsv3_kernels.machine_code import Report
from dsv3_kernels.offline import Compiler
from dsv3_kernels.routing import route_grad_op


@dataclass(frozen=True)
class Shapes:
    """What the kernels see of a model. The defaults are DeepSeek-V3's."""

    hidden: int = 7168
    expert_width: int = 2048
    experts: int = 256
    top_k: int = 8
    n_group: int = 8
    topk_group: int = 4
    scoring: str = "sigmoid"
    group_score: str = "top2"
    normalize: bool = True
    biased: bool = True
    heads: int = 128
    head_width: int = 192
    rotary_width: int = 64
    value_width: int = 128
    latents: tuple[int, ...] = (1536, 512)
    index_heads: int = 0  # With none, attention is dense.
    index_width: int = 128
    index_top_k: int = 2048
    dtype: torch.dtype = torch.bfloat16

    def tensor(self, *size: int, dtype: torch.dtype | None = None) -> Tensor:
        x = torch.empty(size, dtype=dtype or self.dtype, device="meta")
        return x.requires_grad_(x.is_floating_point())

    def tokens_for(self, rows_each: int) -> int:
        return max(rows_each * self.experts // self.top_k, 1)


def backward(y: Tensor) -> None:
    y.backward(torch.empty_like(y))


def sink_for(w: Tensor) -> ops.Sink:
    return lambda add: add(torch.empty_like(w, dtype=torch.float32))


def routing(s: Shapes, rows_each: int) -> None:
    tokens = s.tokens_for(rows_each)
    options: dict[str, Any] = {"scoring": s.scoring, "group_score": s.group_score}
    options |= {"n_group": s.n_group, "topk_group": s.topk_group, "normalize": s.normalize}
    bias = s.tensor(s.experts, dtype=torch.float32) if s.biased else None
    logits = s.tensor(tokens, s.experts, dtype=torch.float32)
    weights, ids = ops.route(logits, bias, top_k=s.top_k, **options)
    wide, softmax = logits.detach(), s.scoring == "softmax"
    for more in (None, wide):  # As a router calls it, without and with a balance loss.
        route_grad_op(weights.detach(), wide, ids, softmax, s.normalize, 1.0, more, s.dtype)
    order = ops.sort(ids, s.experts)
    backward(ops.combine(ops.gather(s.tensor(tokens, s.hidden), order), order, weights))


def grouped(s: Shapes, rows_each: int) -> None:
    x, offsets = s.tensor(rows_each * s.experts, s.hidden), s.tensor(s.experts, dtype=torch.int32)
    backward(ops.grouped_mm(x, s.tensor(s.experts, s.expert_width, s.hidden), offsets))


def expert_layer(s: Shapes, rows_each: int) -> None:
    tokens = s.tokens_for(rows_each)
    x, ids = s.tensor(tokens, s.hidden), s.tensor(tokens, s.top_k, dtype=torch.int64)
    weights = s.tensor(tokens, s.top_k, dtype=torch.float32)
    gate, up = (s.tensor(s.experts, s.expert_width, s.hidden) for _ in range(2))
    down = s.tensor(s.experts, s.hidden, s.expert_width)
    with torch.no_grad():
        ops.experts(x, weights, ids, gate, up, down)
    for sinks in (None, None, None), (sink_for(gate), sink_for(up), sink_for(down)):
        backward(ops.experts(x, weights, ids, gate, up, down, sinks=sinks))


def pointwise(s: Shapes, rows_each: int) -> None:
    tokens = s.tokens_for(rows_each)
    for width in (s.hidden, *s.latents):
        backward(ops.rms_norm(s.tensor(tokens, width), s.tensor(width), 1e-6))
    backward(ops.swiglu(s.tensor(tokens, s.expert_width), s.tensor(tokens, s.expert_width)))
    cos = s.tensor(1, tokens, s.rotary_width // 2, dtype=torch.float32).detach()
    for heads, width in (s.heads, s.head_width), (1, s.rotary_width):
        for interleaved in True, False:
            backward(ops.rotate(s.tensor(2, tokens, heads, width), cos, cos, interleaved))


def attention(s: Shapes, rows_each: int) -> None:
    """Without and with documents, on the two halves of one projection, for all the tiles."""
    tokens, plain = max(s.tokens_for(rows_each), LONG), s.head_width - s.rotary_width
    q = s.tensor(2, tokens, s.heads, s.head_width)
    k, v = s.tensor(2, tokens, s.heads, plain + s.value_width).split([plain, s.value_width], -1)
    k_rope = s.tensor(2, tokens, s.rotary_width)
    for first_keys in None, s.tensor(2, tokens, dtype=torch.int32):
        backward(ops.attention(q, k, k_rope, v, None, first_keys))
        ops.max_logits(q, k, k_rope, None, first_keys)


def decoding(s: Shapes, rows_each: int) -> None:
    """Whole and sharded heads, for few sequences, which are split, or for many."""
    sequences, latent = s.tokens_for(rows_each) // 64 + 1, s.latents[-1]
    cache = s.tensor(sequences, 4096, latent + s.rotary_width).detach()
    for heads in {s.heads, min(s.heads, 32), min(s.heads, 16)}:
        q = s.tensor(sequences, 1, heads, cache.shape[2]).detach()
        ops.attend_latent(q, cache, s.tensor(sequences, 1, dtype=torch.int64), latent, 0.1)


def sparse(s: Shapes, rows_each: int) -> None:
    """The indexer, and attention with whole and sharded heads."""
    if not s.index_heads:
        return
    tokens, latent = min(s.tokens_for(rows_each) // 8 + 1, 256), s.latents[-1]
    length = max(2 * s.index_top_k, tokens)
    q, k = s.tensor(1, tokens, s.index_heads, s.index_width), s.tensor(1, length, s.index_width)
    weights = s.tensor(1, tokens, s.index_heads, dtype=torch.float32)
    indices = ops.index_topk(q, k, weights, s.index_top_k)
    backward(ops.index_scores(q, k, weights, indices))
    latents = s.tensor(1, length, latent + s.rotary_width)
    for heads in {max(s.heads // tp, 1) for tp in (1, 2, 4, 8)}:
        q = s.tensor(1, tokens, heads, latents.shape[2])
        backward(ops.sparse_attention(q, latents, indices, latent))
        ops.attention_mass(q, latents, indices)


def _fp8_weight(s: Shapes, sunk: bool, *size: int) -> layers.Weight:
    w = s.tensor(*size)
    values, scales = fp8.blocks(w.detach(), True)
    return layers.Weight(values, scales, source=w, sink=sink_for(w) if sunk else None)


def fp8_linear(s: Shapes, rows_each: int) -> None:
    x = s.tensor(rows_each, s.hidden)
    for sunk in False, True:
        w = _fp8_weight(s, sunk, s.latents[-1] + s.rotary_width, s.hidden)
        backward(layers.linear(fp8, x, fp8.rows(x.detach(), True), w))


def fp8_expert_layer(s: Shapes, rows_each: int) -> None:
    tokens = s.tokens_for(rows_each)
    x, weights = s.tensor(tokens, s.hidden), s.tensor(tokens, s.top_k, dtype=torch.float32)
    order = ops.sort(s.tensor(tokens, s.top_k, dtype=torch.int64), s.experts)
    mover = layers.Mover(ops.combine, lambda x: fp8.rows(x.detach(), True))
    for sunk in False, True:
        gate, up = (_fp8_weight(s, sunk, s.experts, s.expert_width, s.hidden) for _ in range(2))
        stacks = gate, up, _fp8_weight(s, sunk, s.experts, s.hidden, s.expert_width)
        backward(layers.experts(fp8, mover, x, weights, order, None, stacks))
    with torch.no_grad():
        layers.experts(fp8, mover, x, weights, order, None, stacks)


@torch.no_grad()
def fp8_pointwise(s: Shapes, rows_each: int) -> None:
    tokens = s.tokens_for(rows_each)
    x, offsets = s.tensor(tokens, s.hidden), s.tensor(s.experts, dtype=torch.int32)
    fp8.dequantize(*ops.quantize_fp8(x), s.dtype)
    ops.quantize_fp8(x, (128, 1), offsets=offsets)
    ops.quantize_fp8(s.tensor(s.expert_width, s.hidden), (128, 128))
    fp8.swiglu(s.tensor(tokens, s.expert_width), s.tensor(tokens, s.expert_width))
    for width in (s.hidden, *s.latents):
        fp8.rms_norm(s.tensor(tokens, width), s.tensor(width), 1e-6)


FP8_WORKLOADS = fp8_expert_layer, fp8_linear, fp8_pointwise  # From sm_89 on.
WORKLOADS: tuple[Callable[[Shapes, int], None], ...] = (
    expert_layer,
    grouped,
    routing,
    pointwise,
    attention,
    decoding,
    sparse,
)
ROWS_EACH = (1024, 64, 2)  # Rows an expert: one count from each range that has its own tiles.


def compile_all(arch: int, models: Iterable[Shapes], only_fp8: bool = False) -> list[Report]:
    """Every distinct kernel that these models could launch on sm_<arch>."""
    compiler = Compiler(arch)
    workloads = () if only_fp8 else WORKLOADS
    if arch >= 89:
        workloads += FP8_WORKLOADS
    for shapes, workload, rows_each in product(models, workloads, ROWS_EACH):
        compiler.compile(partial(workload, shapes, rows_each))
    return [r for r in compiler.reports() if r.name.startswith("fp8") or not only_fp8]
