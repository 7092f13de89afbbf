"""The types and the argument checks that a kernel and its twin share."""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLOATS = torch.float32, torch.float16, torch.bfloat16  # What the kernels take.

Sink = Callable[[Callable[[Tensor], None]], None]
"""Takes a weight's gradient in place of autograd.

Backward calls `sink(add)`. The sink's owner calls `add(buffer)`, at once or later, and that adds
the gradient to a float32 buffer of the weight's shape.
"""

Sinks = tuple[Sink | None, Sink | None, Sink | None]


class Order(NamedTuple):
    """The (token, choice) pairs, sorted by group. All int32."""

    offsets: Tensor  # [groups] the row at which each group ends
    pairs: Tensor  # [T * K] the pair t * K + k in each row; the skipped ones come last
    rows: Tensor  # [T, K] the row of each pair, or -1 if it is skipped


def check_route(
    logits: Tensor,
    bias: Tensor | None,
    top_k: int,
    n_group: int,
    topk_group: int,
    scoring: str,
    normalize: bool,
    scale: float,
    group_score: str,
) -> None:
    check_tensors(logits=logits)
    if logits.ndim != 2 or not logits.is_floating_point():
        raise ValueError(f"logits must be floats [tokens, experts], not {describe(logits)}")
    experts = logits.shape[1]
    if bias is not None:
        check_tensors(logits=logits, bias=bias)
        if bias.shape != (experts,):
            raise ValueError(f"bias must be [{experts}], one for each expert, not {describe(bias)}")
    for name, count in ("top_k", top_k), ("n_group", n_group), ("topk_group", topk_group):
        if isinstance(count, bool) or not _is_number(count, (int, Integral, torch.SymInt)):
            hint = "" if name == "top_k" else "; 1 means no groups"
            raise TypeError(f"{name} must be an int, not {count!r}{hint}")
    if not _is_number(scale, (float, Real, torch.SymFloat)):
        raise TypeError(f"scale must be a number, not {scale!r}")
    check_flag("normalize", normalize)
    if scoring not in ("sigmoid", "softmax"):
        raise ValueError(f"scoring must be 'sigmoid' or 'softmax', not {scoring!r}")
    if group_score not in ("top2", "max"):
        raise ValueError(f"group_score must be 'top2' or 'max', not {group_score!r}")
    if n_group < 1 or experts % n_group:
        raise ValueError(f"n_group={n_group} must divide the {experts} experts")
    if not 1 <= topk_group <= n_group:
        raise ValueError(f"topk_group={topk_group} must be from 1 to n_group={n_group}")
    eligible = topk_group * experts // n_group
    if not 1 <= top_k <= eligible:
        raise ValueError(f"top_k={top_k} must be from 1 to {eligible}, the kept groups' experts")


def check_grouped_mm(x: Tensor, w: Tensor, offsets: Tensor) -> None:
    check_tensors(x=x, w=w, offsets=offsets)
    if x.ndim != 2 or w.ndim != 3 or x.shape[1] != w.shape[2]:
        raise ValueError(f"need x [M, K] and w [E, N, K], not {describe(x)} and {describe(w)}")
    if x.dtype != w.dtype:
        raise ValueError(f"x is {x.dtype} and w is {w.dtype}; cast one to the other")
    check_offsets(offsets, w.shape[0])


def check_offsets(offsets: Tensor, experts: int) -> None:
    if experts == 0:
        raise ValueError("There must be at least one expert, with its end row in offsets")
    if offsets.dtype != torch.int32 or offsets.shape != (experts,):
        raise ValueError(
            f"offsets must be int32 [{experts}], each expert's end row, not {describe(offsets)}"
        )


def check_experts(
    x: Tensor, weights: Tensor, ids: Tensor, gate: Tensor, up: Tensor, down: Tensor
) -> None:
    check_tensors(x=x, weights=weights, ids=ids, gate=gate, up=up, down=down)
    if x.ndim != 2 or ids.ndim != 2 or weights.shape != ids.shape or ids.shape[0] != x.shape[0]:
        got = ", ".join([describe(t) for t in (x, weights, ids)])
        raise ValueError(f"need x [T, D], weights [T, K] and ids [T, K], not {got}")
    fits = gate.ndim == 3 and gate.shape[2] == x.shape[1] and gate.shape == up.shape
    fits = fits and down.shape == (gate.shape[0], gate.shape[2], gate.shape[1])
    if not (fits and x.dtype == gate.dtype == up.dtype == down.dtype):
        got = ", ".join([describe(t) for t in (x, gate, up, down)])
        raise ValueError(
            f"need x [T, D], gate and up [E, I, D] and down [E, D, I] of one dtype, not {got}"
        )


def check_attention(
    q: Tensor, k: Tensor, k_rope: Tensor, v: Tensor, scale: float | None, first_keys: Tensor | None
) -> None:
    check_tensors(q=q, k=k, k_rope=k_rope, v=v)
    fits = q.ndim == k.ndim == v.ndim == 4 and k_rope.ndim == 3
    fits = fits and k.shape[:3] == v.shape[:3] and k.shape[:2] == k_rope.shape[:2]
    fits = fits and q.shape[::2] == k.shape[::2] and 0 < q.shape[3] == k.shape[3] + k_rope.shape[2]
    if not (fits and q.is_floating_point() and q.dtype == k.dtype == k_rope.dtype == v.dtype):
        got = ", ".join([describe(t) for t in (q, k, k_rope, v)])
        raise ValueError(
            "need q [B, S, H, N+R], k [B, T, H, N], k_rope [B, T, R] and v [B, T, H, V], floats of "
            f"one dtype, not {got}"
        )
    if q.shape[1] > k.shape[1]:
        raise ValueError(
            f"There are {q.shape[1]} queries and only {k.shape[1]} keys. The queries are the last "
            "of the keys' positions, so they can't be more."
        )
    if scale is not None and not _is_number(scale, (float, Real, torch.SymFloat)):
        raise TypeError(f"scale must be a number, not {scale!r}")
    if first_keys is not None:
        check_tensors(q=q, first_keys=first_keys)
        if first_keys.dtype != torch.int32 or first_keys.shape != q.shape[:2]:
            raise ValueError(
                f"first_keys must be int32 {list(q.shape[:2])}, each query's first key, "
                f"not {describe(first_keys)}"
            )


def check_attend_latent(q: Tensor, cache: Tensor, positions: Tensor, latent: int) -> None:
    fits = q.ndim == 4 and cache.ndim == 3 and cache.shape[::2] == q.shape[::3] and cache.shape[1]
    if not (fits and q.dtype == cache.dtype and positions.shape == q.shape[:2]):
        got = ", ".join([describe(t) for t in (q, cache, positions)])
        raise ValueError(
            f"need q [B, S, H, W] and cache [B, L > 0, W] of one dtype, and positions [B, S], "
            f"not {got}"
        )
    if not 0 < latent <= q.shape[3]:
        raise ValueError(f"latent={latent} must be from 1 to the cache's width of {q.shape[3]}")


def check_index_topk(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    top_k: int,
    first_keys: Tensor | None,
    last_keys: Tensor | None,
) -> None:
    _check_indexer(q, k, weights)
    _check_count("top_k", top_k)
    for name, keys in ("first_keys", first_keys), ("last_keys", last_keys):
        if keys is not None:
            check_tensors(q=q, **{name: keys})
            if keys.dtype != torch.int32 or keys.shape != q.shape[:2]:
                raise ValueError(f"{name} must be int32 {list(q.shape[:2])}, not {describe(keys)}")
    if last_keys is None and q.shape[1] > k.shape[1]:
        raise ValueError(
            f"There are {q.shape[1]} queries and only {k.shape[1]} keys. Without last_keys the "
            "queries are the last of the keys' positions, so they can't be more."
        )


def check_index_scores(q: Tensor, k: Tensor, weights: Tensor, indices: Tensor) -> None:
    _check_indexer(q, k, weights)
    _check_indices(q, indices)


def check_sparse_attention(
    q: Tensor, latents: Tensor, indices: Tensor, value_width: int, scale: float | None
) -> None:
    check_tensors(q=q, latents=latents)
    if not (_shares_keys(q, latents) and q.dtype == latents.dtype):
        raise ValueError(
            "need q [B, S, H, C+R] and latents [B, T, C+R], floats of one dtype, "
            f"not {describe(q)} and {describe(latents)}"
        )
    _check_indices(q, indices)
    _check_count("value_width", value_width)
    if value_width > q.shape[3]:
        raise ValueError(f"value_width={value_width} is over the latents' width of {q.shape[3]}")
    if scale is not None and not _is_number(scale, (float, Real, torch.SymFloat)):
        raise TypeError(f"scale must be a number, not {scale!r}")


def _shares_keys(q: Tensor, keys: Tensor) -> bool:
    fits = q.ndim == 4 and keys.ndim == 3 and q.shape[::3] == keys.shape[::2] and q.shape[3] > 0
    return fits and q.is_floating_point() and keys.is_floating_point()


def _check_indexer(q: Tensor, k: Tensor, weights: Tensor) -> None:
    check_tensors(q=q, k=k, weights=weights)
    if not (_shares_keys(q, k) and weights.shape == q.shape[:3] and weights.is_floating_point()):
        got = ", ".join([describe(t) for t in (q, k, weights)])
        raise ValueError(f"need floats q [B, S, H, D], k [B, T, D], weights [B, S, H], not {got}")


def _check_indices(q: Tensor, indices: Tensor) -> None:
    check_tensors(q=q, indices=indices)
    if indices.dtype != torch.int32 or indices.ndim != 3 or indices.shape[:2] != q.shape[:2]:
        raise ValueError(
            f"indices must be int32 [{q.shape[0]}, {q.shape[1]}, K], each query's keys, "
            f"not {describe(indices)}"
        )


def _check_count(name: str, count: int) -> None:
    if isinstance(count, bool) or not isinstance(count, (int, Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an int, not {count!r}")
    if count < 1:
        raise ValueError(f"{name}={count} must be at least 1")


def check_tensors(**tensors: Any) -> None:
    """That they are dense tensors, on one device."""
    first = next(iter(tensors))
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, not a {type(x).__name__}")
        if x.layout != torch.strided:
            raise ValueError(f"{name} must be a dense tensor, not {x.layout}")
        if x.device != tensors[first].device:
            got = f"{first} is on {tensors[first].device} and {name} on {x.device}"
            raise ValueError(f"Move the tensors to one device: {got}")


def check_flag(name: str, value: bool) -> None:
    if value not in (True, False, None):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def _is_number(value: Any, kinds: tuple[type, ...]) -> bool:
    if isinstance(value, Tensor):  # A kernel would drop its gradient.
        return value.numel() == 1 and not value.requires_grad
    return isinstance(value, kinds)


def describe(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)}"
