"""The `torch` backend: the fastest plain PyTorch, on any device.

Without gradients each operation skips its autograd function, which costs as much as one token.
A graph that is being recorded gets the reference's operations, whose gradients autograd knows.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv3.backends import gradients
from dsv3.backends.blocked import cpu_attention
from dsv3.backends.cheap import cheap
from dsv3.backends.eager import Backend
from dsv3.backends.main_grad import sink_of
from dsv3.backends.products import (
    FEW,
    by_halves,
    by_onednn,
    grouped_mm,
    halves_are_faster,
    has_values,
    mm,
)
from dsv3_kernels import twins
from dsv3_kernels.registration import recording

FEW_PAIRS = 32  # Up to here, sorting the pairs by expert costs more than it saves.
STEP = 8  # For oneDNN, each expert's rows are rounded up to a multiple of this.


class TorchBackend(Backend):
    """The `torch` backend. See `Backend` for how to override an operation."""

    name = "torch"
    route = staticmethod(twins.route)

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        if recording():
            return F.linear(x, weight)
        if 0 < x.numel() <= 4 * x.shape[-1] and halves_are_faster(x, weight) and not autocasting(x):
            return by_halves(x, weight)
        sink = sink_of(weight)
        if not (sink or (x.is_cpu and x.numel() >= FEW * x.shape[-1])) or autocasting(x):
            return F.linear(x, weight)
        rows = x.flatten(0, -2)
        learning = torch.is_grad_enabled()
        out = gradients.Linear.apply(rows, weight, sink) if learning else mm(rows, weight.T)
        return out.view(*x.shape[:-1], weight.shape[0])

    def float_linear(self, x: Tensor, weight: Tensor) -> Tensor:
        with _without_autocast(x):
            if recording():
                return super().float_linear(x, weight)
            if torch.is_grad_enabled():
                return gradients.FloatLinear.apply(x, weight)
            return gradients.float_linear(x, weight)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if recording():
            return super().rms_norm(x, weight, eps)
        if torch.is_grad_enabled():
            return gradients.RMSNorm.apply(x, weight, eps)
        return gradients.rms_norm(x, weight, eps)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if recording():
            return super().swiglu(gate, up)
        if torch.is_grad_enabled():
            return gradients.SwiGLU.apply(gate, up, None)
        return F.silu(gate).mul_(up)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        """Adjacent pairs are complex numbers, so one multiplication turns them."""
        if not interleaved or torch.compiler.is_compiling() or recording():
            return super().rotate(x, cos, sin, interleaved)  # A compiler fuses the plain form.
        width, turns = 2 * cos.shape[-1], torch.complex(cos, sin).unsqueeze(2)
        spare = x.shape[-1] - width
        if x.itemsize > 2 and x.is_contiguous() and spare % 2 == x.storage_offset() % 2 == 0:
            # Multiplying the plain part by 1 costs less than cutting it off and joining it again.
            pairs = torch.view_as_complex(x.view(*x.shape[:-1], x.shape[-1] // 2, 2))
            return torch.view_as_real(pairs * F.pad(turns, (spare // 2, 0), value=1)).flatten(-2)
        plain, rotary = x.split_with_sizes([spare, width], -1)
        wide = torch.promote_types(x.dtype, torch.float32)
        pairs = rotary.to(wide, copy=True, memory_format=torch.contiguous_format)
        pairs = torch.view_as_complex(pairs.view(*x.shape[:-1], width // 2, 2))
        turned = torch.view_as_real(pairs * turns).flatten(-2)
        return torch.cat([plain, turned.type_as(x)], -1)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, first_keys: Tensor | None = None
    ) -> Tensor:
        if torch.compiler.is_compiling() and first_keys is None and q.shape[1] != k.shape[1]:
            return attend_after_prefix(q, k, v, scale)
        if not q.is_cpu or torch.compiler.is_compiling() or autocasting(q) or recording():
            return super().attend(q, k, v, scale, first_keys)
        return cpu_attention(q, k, v, scale, first_keys)

    def grouped_mm(self, x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
        live = torch.arange(x.shape[0], device=x.device)[:, None] < offsets[-1]
        return self._grouped(x.where(live, 0), w, offsets.contiguous()).where(live, 0)

    def grouped(self, x: Tensor, stack: Tensor, offsets: Tensor) -> Tensor:
        if autocasting(x):
            dtype = torch.get_autocast_dtype(x.device.type)
            with _without_autocast(x):
                return self.grouped(x.to(dtype), stack.to(dtype), offsets)
        if self.overrides("grouped_mm"):
            return self.grouped_mm(x, stack, offsets)
        return self._grouped(x, stack, offsets)

    def _grouped(self, x: Tensor, stack: Tensor, offsets: Tensor) -> Tensor:
        if recording() or not torch.is_grad_enabled():
            return grouped_mm(x, stack.mT, offsets)
        return gradients.Grouped.apply(x, stack, offsets, sink_of(stack))

    def experts(
        self,
        x: Tensor,
        weights: Tensor,
        experts: Tensor,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        pairs: int | None = None,
    ) -> Tensor:
        if autocasting(x):
            dtype = torch.get_autocast_dtype(x.device.type)
            low, gate, up, down = (t.to(dtype) for t in (x, gate, up, down))
            with _without_autocast(x):
                return self.experts(low, weights, experts, gate, up, down, pairs).type_as(x)
        if self.overrides("grouped_mm", "swiglu"):
            return self._unfused_experts(x, weights, experts, gate, up, down, pairs)
        return self._experts(x, weights, experts, gate, up, down, pairs)

    def _experts(
        self,
        x: Tensor,
        weights: Tensor,
        experts: Tensor,
        gate: Tensor,
        up: Tensor,
        down: Tensor,
        pairs: int | None,
    ) -> Tensor:
        if recording():
            return self._unfused_experts(x, weights, experts, gate, up, down, pairs)
        generating = pairs is None and has_values(x) and not torch.is_grad_enabled()
        if generating and 0 < experts.numel() <= FEW_PAIRS:
            return _pair_by_pair(x, weights, experts, gate, up, down)
        tokens, live = x.shape[0], experts.numel() if pairs is None else pairs
        if has_values(x) and by_onednn(x.dtype) and live >= 2 * STEP * len(gate):
            x, weights, experts, pairs = _round_up_groups(x, weights, experts, len(gate))
        order = self.sort(experts, len(gate))
        none_skipped = has_values(x) and 0 < int(order.offsets[-1]) == experts.numel()
        moves = (order.pairs // experts.shape[1], order.rows) if none_skipped else None
        gather = (gradients.AllGather.apply, x, *moves) if moves else (self.gather, x, order, pairs)
        rows = cheap(*gather)

        def project(rows: Tensor, stack: Tensor) -> Tensor:
            return gradients.Grouped.apply(rows, stack, order.offsets, sink_of(stack))

        # Weighting before the down-projection touches I values a pair, not D, and saves none.
        # The rows of skipped pairs hold garbage, which `where` keeps out of the weights' gradient.
        scale = weights.where(experts >= 0, 0).flatten().index_select(0, order.pairs[:pairs])
        halves = project(rows, gate), project(rows, up)
        hidden = cheap(gradients.SwiGLU.apply, *halves, scale[:, None])
        results = project(hidden, down)
        out = gradients.Combine.apply(results, *moves) if moves else self.combine(results, order)
        return out if x.shape[0] == tokens else out[:tokens]


def attend_after_prefix(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Stands apart so that a compiler can take it as a whole: it can't follow the mask's making."""
    return Backend().attend(q, k, v, scale)


def _round_up_groups(
    x: Tensor, weights: Tensor, experts: Tensor, total: int
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Append tokens of zeros, whose choices bring each expert's rows to a multiple of STEP.

    oneDNN generates code for each new shape, which takes as long as several products, and the
    groups' sizes change with every batch. Rounded, they are few enough to stay in its cache.
    """
    counts = (experts.flatten() + 1).bincount(minlength=total + 1)[1:]
    filler = torch.repeat_interleave(-counts % STEP)
    more = F.pad(filler, (0, -len(filler) % experts.shape[1]), value=-1).view(-1, experts.shape[1])
    x, weights = (F.pad(t, (0, 0, 0, len(more))) for t in (x, weights))
    return x, weights, torch.cat([experts, more]), int(counts.sum()) + len(filler)


def _pair_by_pair(
    x: Tensor, weights: Tensor, experts: Tensor, gate: Tensor, up: Tensor, down: Tensor
) -> Tensor:
    """For decoding: one matrix-vector product for each projection of each chosen expert."""
    ids = experts.flatten().tolist()

    def project(rows: Tensor, stack: Tensor) -> Tensor:
        """One contiguous row for each pair."""
        total, outputs, inner = stack.shape
        parts = 2 if halves_are_faster(rows, stack) else 1
        stack = stack.view(total, parts, outputs // parts, inner)
        columns = rows.as_strided((len(ids), parts, inner, 1), (inner, 0, 1, inner)).unbind()
        products = [torch.bmm(stack[e], column) for e, column in zip(ids, columns, strict=True)]
        return torch.cat(products).view(len(ids), outputs)

    rows = x.repeat_interleave(experts.shape[1], 0)
    hidden = F.silu(project(rows, gate)).mul_(project(rows, up)).mul_(weights.reshape(-1, 1))
    results = project(hidden, down).view(*experts.shape, -1)
    return (results if min(ids) >= 0 else results.where(experts[..., None] >= 0, 0)).sum(1)


def autocasting(x: Tensor) -> bool:
    if x.is_cpu:
        return torch.is_autocast_enabled("cpu")
    return x.is_cuda and torch.is_autocast_enabled("cuda")


def _without_autocast(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if autocasting(x) else nullcontext()
