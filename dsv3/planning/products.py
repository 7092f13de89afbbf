"""The operations that multiply matrices, and where each has its operands."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from dsv3.torch_private import op_arguments, op_name


class Product(NamedTuple):
    """out = a @ b. A grouped one has `offsets`; a batched one has three dimensions throughout."""

    a: Tensor
    b: Tensor
    out: Tensor
    offsets: Tensor | None = None
    a_index: Tensor | None = None  # The kernel gathers these tokens of `a` as it loads them.
    b_index: Tensor | None = None
    a_scales: Tensor | None = None  # In FP8.
    b_scales: Tensor | None = None

    @property
    def mnk(self) -> tuple[int, int, int]:
        index = self.b_index if self.a_index is None else self.a_index
        summed = self.offsets is not None and self.b.ndim == 2  # Over each group's tokens.
        k = len(index) if summed and index is not None else self.a.shape[-1]
        return self.out.shape[-2], self.out.shape[-1], k

    @property
    def batch(self) -> int:
        return len(self.out) if self.offsets is None and self.out.ndim == 3 else 1

    @property
    def flops(self) -> int:
        return 2 * self.batch * math.prod(self.mnk)


def _plain(out: Tensor, a: Tensor, b: Tensor, *_: Any) -> list[Product]:
    return [Product(a, b, out) if b.ndim > 1 else Product(a, b[:, None], out[:, None])]


def _added(out: Tensor, _: Tensor, *args: Any) -> list[Product]:
    return _plain(out, *args)


def _grouped(out: Tensor, a: Tensor, b: Tensor, offsets: Any = None, *_: Any) -> list[Product]:
    return [Product(a, b, out, offsets)]


def _fp8_mm(out: Tensor, x: Tensor, x_scales: Tensor, w: Tensor, *rest: Any) -> list[Product]:
    w_scales, offsets, index = rest[:3]
    return [Product(x, w.mT, out, offsets, index, None, x_scales, w_scales.mT)]


def _fp8_pair(out: Tensor, x: Tensor, x_scales: Tensor, *rest: Any) -> list[Product]:
    return [_fp8_mm(out, x[i], x_scales[i], *rest[2 * i :][:2], rest[4], None)[0] for i in (0, 1)]


def _fp8_weight_grad(out: Tensor | None, *args: Any) -> list[Product]:
    """The operands are padded to whole tiles. Their strides show that, and their sizes don't."""
    grad, grad_scales, x, x_scales, offsets, count, buffer = args
    operands = grad[:, :count], x[:, :count].T, buffer if out is None else out
    return [Product(*operands, offsets, None, None, grad_scales, x_scales.T)]


FP8_PREFIXES = "dsv3::fp8_", "dsv3::torch_fp8_"  # Of the kernels, and of their twins.
_FP8: dict[str, Callable[..., list[Product]]] = {"mm": _fp8_mm, "mm_pair": _fp8_pair}
_FP8 |= dict.fromkeys(["weight_grad", "weight_grad_add"], _fp8_weight_grad)

# Each takes the operation's result, then its arguments.
PRODUCTS: dict[str, Callable[..., list[Product]]] = {
    **dict.fromkeys(["aten::mm", "aten::bmm", "aten::mv", "aten::_scaled_mm"], _plain),
    **dict.fromkeys(["aten::addmm", "aten::addmm_", "aten::baddbmm", "aten::baddbmm_"], _added),
    **dict.fromkeys(["aten::_grouped_mm", "dsv3::torch_grouped_mm"], _grouped),
    **{prefix + name: reader for prefix in FP8_PREFIXES for name, reader in _FP8.items()},
    "dsv3::grouped_mm": lambda out, x, w, offsets, *_: [Product(x, w.mT, out, offsets)],
    "dsv3::grouped_mm_pair": lambda out, x, w, offsets, x2, w2, *_: [
        Product(x, w.mT, out, offsets),
        Product(x2, w2.mT, out, offsets),
    ],
    "dsv3::expert_up": lambda out, x, gate, offsets, tokens, up, *_: [
        Product(x, w.mT, out[0], offsets, tokens) for w in (gate, up)
    ],
    "dsv3::expert_down_grad": lambda out, grad, down, offsets, tokens, *_: [
        Product(grad, down.mT, out[0], offsets, tokens)
    ],
    "dsv3::weight_grad": lambda out, grad, x, *rows: [Product(grad.T, x, out, *rows)],
    "dsv3::weight_grad_add": lambda _, grad, x, *rest: [Product(grad.T, x, rest[3], *rest[:3])],
}

# The products at the keys' whole width, for each head and pair of a query and a key.
SPARSE = dict.fromkeys(["dsv3::index_topk", "dsv3::index_scores", "dsv3::sparse_attention"], 1)
SPARSE |= {"dsv3::attention_mass": 2, "dsv3::index_scores_grad": 3}
SPARSE |= {"dsv3::sparse_attention_grad": 5}


def products_of(op: Any, args: tuple, result: Any) -> list[Product]:
    reader = PRODUCTS.get(op_name(op))
    return reader(result, *args) if reader else []


def _sparse_flops(name: str, args: tuple) -> int | None:
    """A query counts all its slots, in use or not, and the indexer the keys up to its query."""
    if name not in SPARSE:
        return None
    (batch, queries, heads, width), keys = args[0].shape, args[1].shape[1]
    if name == "dsv3::index_topk":
        pairs = batch * (queries * keys - min(queries, keys) * (min(queries, keys) - 1) // 2)
    else:
        pairs = args[3 if "index_scores" in name else 2].numel()
    value = args[3] if name == "dsv3::sparse_attention" else 0
    return 2 * pairs * heads * (SPARSE[name] * width + value)


def attention_flops(op: Any, args: tuple, kwargs: dict[str, Any]) -> int:
    """Of a fused attention kernel, which skips what a causal mask hides; 0 for anything else."""
    name = op_name(op)
    if (flops := _sparse_flops(name, args)) is not None:
        return flops
    if name == "dsv3::attend_latent":
        q, cache, _, latent = args[:4]
        return 2 * math.prod(q.shape[:3]) * cache.shape[1] * (q.shape[3] + latent)
    if name in ("dsv3::attention", "dsv3::attention_query_grad"):  # That one stands for backward.
        batch, queries, heads, width = args[0].shape
        keys, value, causal = args[3].shape[1], args[3].shape[3], True
    elif name == "dsv3::max_logits":
        batch, queries, heads, width = args[0].shape
        keys, value, causal = args[1].shape[1], 0, True
    elif name.startswith("aten::_scaled_dot_product"):
        given = op_arguments(op, args, kwargs)
        (*_, queries, width), (keys, value) = given["query"].shape, given["value"].shape[-2:]
        batch, heads = 1, math.prod(given["query"].shape[:-2])
        causal = bool(given.get("is_causal")) or given.get("attn_mask") is not None
    else:
        return 0
    scores = batch * heads * (queries * keys - causal * queries * (queries - 1) // 2)
    # Backward makes the scores again, and then has two products for each of forward's.
    backward = name.endswith(("backward", "grad"))
    return 2 * scores * (3 * width + 2 * value if backward else width + value)
