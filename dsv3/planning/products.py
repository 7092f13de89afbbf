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


# Each takes the operation's result, then its arguments.
PRODUCTS: dict[str, Callable[..., list[Product]]] = {
    **dict.fromkeys(["aten::mm", "aten::bmm", "aten::mv", "aten::_scaled_mm"], _plain),
    **dict.fromkeys(["aten::addmm", "aten::addmm_", "aten::baddbmm", "aten::baddbmm_"], _added),
    **dict.fromkeys(["aten::_grouped_mm", "dsv3::torch_grouped_mm"], _grouped),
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


def products_of(op: Any, args: tuple, result: Any) -> list[Product]:
    reader = PRODUCTS.get(op_name(op))
    return reader(result, *args) if reader else []


def attention_flops(op: Any, args: tuple, kwargs: dict[str, Any]) -> int:
    """Of a fused attention kernel, which skips what a causal mask hides; 0 for anything else."""
    name = op_name(op)
    if name == "dsv3::attend_latent":
        q, cache, _, latent = args[:4]
        return 2 * math.prod(q.shape[:3]) * cache.shape[1] * (q.shape[3] + latent)
    if not name.startswith("aten::_scaled_dot_product"):
        return 0
    given = op_arguments(op, args, kwargs)
    (*heads, queries, width), (keys, value) = given["query"].shape, given["value"].shape[-2:]
    causal = given.get("is_causal") or given.get("attn_mask") is not None
    scores = math.prod(heads) * (queries * keys - causal * queries * (queries - 1) // 2)
    # Backward makes the scores again, and then has two products for each of forward's.
    return 2 * scores * (3 * width + 2 * value if name.endswith("backward") else width + value)
