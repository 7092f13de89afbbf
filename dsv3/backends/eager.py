"""The reference: each operation as the paper states it. The others are checked against it."""

from contextlib import nullcontext
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv3.torch_private import lower_right_mask
from dsv3_kernels import twins
from dsv3_kernels.registration import recording
from dsv3_kernels.twins.decode import without_cudnn
from dsv3_kernels.twins.pointwise import widen

# Rows up to this length don't repay cuDNN's plan for each new length.
SHORT = 2048
# What a user's subclass may override. All else in a backend is private.
OPERATIONS = (
    *("grouped_mm", "route", "attention", "index_topk", "sparse_attention"),
    *("experts", "linear", "rms_norm", "swiglu"),
)


class Backend:
    """The `eager` backend, and the base of all others.

    Subclass it, `TorchBackend` or `TritonBackend`, and override any of `OPERATIONS`. The model then
    leaves every shortcut that would pass over your operation.
    """

    name = "eager"
    built_in: ClassVar[type["Backend"]]  # The class of ours that a user's derives from.
    grouped_mm = staticmethod(twins.grouped_mm)
    # Moving rows between ranks is bookkeeping, not mathematics; see `dsv3_kernels.twins`.
    sort = staticmethod(twins.sort)
    gather = staticmethod(twins.gather)
    combine = staticmethod(twins.combine)
    # Sparse attention's equations are written out in its twins.
    index_topk = staticmethod(twins.index_topk)
    index_scores = staticmethod(twins.index_scores)
    sparse_attention = staticmethod(twins.sparse_attention)
    attention_mass = staticmethod(twins.attention_mass)
    fp8: Any = twins.fp8  # What `Fp8Backend` quantises and multiplies with.

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("dsv3."):
            cls.built_in = cls

    def overrides(self, *operations: str) -> bool:
        """Whether the user has replaced any of these, in a subclass or on this instance."""
        for name in operations:
            if name in vars(self) or getattr(type(self), name) is not getattr(self.built_in, name):
                return True
        return False

    def replaced_by(self, backend: "Backend") -> "Backend":
        """What a module that has this backend gets when the model's becomes `backend`."""
        return backend

    def on(self, device: torch.device) -> "Backend":
        """The backend that does the work for tensors on `device`."""
        return self

    def supports(self, device: torch.device) -> bool:
        return True

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.linear(x, weight)

    def float_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """The router's product, in float32: rounding it would change the choice of experts."""
        return F.linear(widen(x), widen(weight))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = widen(x)
        return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).type_as(x)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        """Turn the last R values of each head of x [B, S, H, W], in pairs."""
        width = 2 * cos.shape[-1]
        plain, rotary = x.split([x.shape[-1] - width, width], -1)
        a, b = (rotary[..., 0::2], rotary[..., 1::2]) if interleaved else rotary.chunk(2, -1)
        cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
        return torch.cat([plain, turned.flatten(-2).type_as(x)], -1)

    def joins_keys(self, q: Tensor, keys: int, value_width: int) -> bool:
        """Whether `attention` would copy the rotary key to every head, for q over that many keys.

        The model then makes that copy itself, where selective recomputation can drop it.
        """
        return not self.overrides("attention")

    def masks_documents(self, q: Tensor) -> bool:
        """Whether q, given `first_keys`, goes to a kernel that takes the rotary key apart."""
        return False

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        k_rope: Tensor,
        v: Tensor,
        scale: float | None = None,
        first_keys: Tensor | None = None,
    ) -> Tensor:
        """Causal attention, equation (10), with the arguments of `dsv3_kernels.attention`."""
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        return self.attend(q, whole_keys(k, k_rope), v, scale, first_keys)

    def max_logits(
        self, q: Tensor, k: Tensor, k_rope: Tensor, scale: float, first_keys: Tensor | None
    ) -> Tensor:
        """The largest of the logits that `attention` gives each query and head: [B, S, H]."""
        return twins.max_logits(q, k, k_rope, scale, first_keys)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, first_keys: Tensor | None = None
    ) -> Tensor:
        """The same over whole keys [B, T, H, N+R], by torch's SDPA. Each query sees some key."""
        width = v.shape[-1]
        if q.is_cpu:  # With unequal widths the CPU would store all S × S scores.
            widest = max(width, q.shape[-1])
            q, k, v = (_padded(t, widest) for t in (q, k, v))
        mask: Tensor | None
        if first_keys is not None:
            keys = torch.arange(k.shape[1], device=q.device)
            causal = keys <= keys[k.shape[1] - q.shape[1] :, None]
            mask = causal & (keys >= first_keys[:, None, :, None])  # [B, 1, S, T]
        else:
            mask = None if q.shape[1] == k.shape[1] else lower_right_mask(q.shape[1], k.shape[1])
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        brief = not (torch.is_grad_enabled() or recording()) and q.shape[2] <= SHORT
        with without_cudnn(q) if brief else nullcontext():
            out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)
        return out.transpose(1, 2)[..., :width]

    def attend_latent(
        self, q: Tensor, cache: Tensor, positions: Tensor, latent: int, scale: float
    ) -> Tensor:
        """(10) for absorbed queries [B, S, H, C+R] at `positions` [B, S], over [B, L, C+R]."""
        return twins.attend_latent(q, cache, positions, latent, scale)

    def gate(self, x: Tensor, weight: Tensor, bias: Tensor | None, **rule: Any) -> tuple:
        """The router's logits, and what `route` makes of them."""
        logits = self.float_linear(x, weight)
        return logits, *self.route(logits, bias, **rule)

    def route(
        self,
        logits: Tensor,  # [T, E]
        bias: Tensor | None,
        *,
        top_k: int,
        n_group: int = 1,
        topk_group: int = 1,
        scoring: str = "sigmoid",
        normalize: bool = True,
        scale: float = 1.0,
        group_score: str = "top2",
    ) -> tuple[Tensor, Tensor]:
        """Each token's weights and experts, both [T, K]."""
        scores = logits.sigmoid() if scoring == "sigmoid" else logits.softmax(-1)  # (15)
        # (16): the bias steers the choice, and has no part in the weights.
        biased = scores if bias is None else scores + bias
        groups = biased.detach().unflatten(-1, (n_group, -1))
        best = groups.sort(descending=True).values[..., : 2 if group_score == "top2" else 1]
        dropped = _ranking(best.sum(-1))[:, topk_group:, None].expand(-1, -1, groups.shape[-1])
        experts = _ranking(groups.scatter(1, dropped, -torch.inf).flatten(1))[:, :top_k]
        weights = scores.gather(1, experts)  # (14)
        if normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)  # (13)
        return scale * weights, experts

    def grouped(self, x: Tensor, stack: Tensor, offsets: Tensor) -> Tensor:
        """`grouped_mm`, where the rows past the last offset may hold anything."""
        return self.grouped_mm(x, stack, offsets)

    def experts(
        self,
        x: Tensor,  # [T, D]
        weights: Tensor,  # [T, K]
        experts: Tensor,  # [T, K], where -1 is skipped
        gate: Tensor,  # [E, I, D]
        up: Tensor,  # [E, I, D]
        down: Tensor,  # [E, D, I]
        pairs: int | None = None,  # how many of `experts` are not -1, where any is
    ) -> Tensor:
        """The routed sum of (12): [T, D]."""
        if self.overrides("grouped_mm", "linear"):  # On any backend, `linear` is not for these.
            return self._unfused_experts(x, weights, experts, gate, up, down, pairs)
        out = torch.zeros_like(widen(x))
        for expert, (w_gate, w_up, w_down) in enumerate(zip(gate, up, down, strict=True)):
            token, slot = torch.where(experts == expert)
            # With no work at all, one expert still runs, so that the gradients are zero, not None.
            # A recorded graph needs every expert, for other tokens.
            if recording() or len(token) or (expert == 0 and (pairs == 0 or not len(x))):
                u = x[token]
                y = self.linear(self.swiglu(self.linear(u, w_gate), self.linear(u, w_up)), w_down)
                out.index_add_(0, token, weights[token, slot, None] * y)
        return out.type_as(x)

    def _unfused_experts(
        self,
        x: Tensor,
        weights: Tensor,
        experts: Tensor,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        pairs: int | None,
    ) -> Tensor:
        """The same as three grouped products, over the tokens sorted by expert."""
        order = self.sort(experts, gate.shape[0])
        rows = self.gather(x, order, pairs)
        hidden = self.swiglu(*[self.grouped(rows, w, order.offsets) for w in (gate, up)])
        return self.combine(self.grouped(hidden, down, order.offsets), order, weights)


Backend.built_in = Backend


def whole_keys(k: Tensor, k_rope: Tensor) -> Tensor:
    """Equation (4): each head's own key [B, T, H, N], then a copy of the rotary key [B, T, R]."""
    if not k_rope.shape[-1]:
        return k
    return torch.cat([k, k_rope.unsqueeze(2).expand(*k.shape[:3], -1)], -1)


def _ranking(values: Tensor) -> Tensor:
    """Indices from the largest value down. Unlike `topk`, it gives ties to the lower index."""
    return values.argsort(dim=-1, descending=True, stable=True)


def _padded(x: Tensor, width: int) -> Tensor:
    return F.pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x
