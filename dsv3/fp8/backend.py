"""FP8 on top of any backend: with the kernels under `triton`, and with their twins elsewhere.

A tensor is quantised once however many linears read it. Its FP8 rows are noted on its storage, by
the norm, SwiGLU or dispatch that made it, or by its first reader, and are freed with it.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsv3.backends.eager import Backend
from dsv3.backends.main_grad import sink_of
from dsv3.backends.own import refuse
from dsv3.errors import UsageError
from dsv3.torch_private import writes_to
from dsv3_kernels.fp8 import layers
from dsv3_kernels.fp8.formats import Pair
from dsv3_kernels.fp8.layers import Weight
from dsv3_kernels.registration import recording

FUSED = "linear", "grouped_mm", "experts", "swiglu"  # What FP8 does with kernels of its own.


class Fp8Backend(Backend):
    """One module's backend. Scales are powers of two, as in DeepSeek-V3.1.

    Rounding then depends on a value alone, not on its tile, short of underflow. So shards,
    micro-batches and quantising again by columns all leave the numbers as they were.
    """

    def __init__(self, plain: Backend) -> None:
        _refuse_overrides(plain)
        self.plain, self.name = plain, plain.name
        self.copies: list[tuple[Tensor, ...]] = []  # Of the module's weights, during a step.
        self.sources: list[Tensor] = []  # What they were made from.

    def overrides(self, *operations: str) -> bool:
        return self.plain.overrides(*operations)

    def replaced_by(self, backend: Backend) -> Backend:
        return Fp8Backend(backend)

    def on(self, device: torch.device) -> Backend:
        return self.plain.on(device)

    def copy_of(self, weight: Tensor) -> tuple[Tensor, ...]:
        """The blocks of a weight and of its transpose."""
        ops = self.on(weight.device).fp8
        return *ops.blocks(weight, True), *ops.blocks(weight.mT, True)

    def _weight(self, position: int, weight: Tensor) -> Weight:
        # A parametrisation, as LoRA's, passes another tensor than the one that was copied.
        if self.copies and (torch.compiler.is_compiling() or _same(weight, self.sources[position])):
            values, scales, turned, turned_scales = self.copies[position]
            return Weight(values, scales, turned, turned_scales, weight, sink_of(weight))
        values, scales = self.on(weight.device).fp8.blocks(weight.detach(), True)
        return Weight(values, scales, None, None, weight, sink_of(weight))

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.multiply(x, self._weight(0, weight))

    def grouped(self, x: Tensor, stack: Tensor, offsets: Tensor) -> Tensor:
        if stack.requires_grad:
            raise UsageError("In FP8, routed experts that have an adapter must stay frozen.")
        return self.multiply(x, self._weight(0, stack), offsets)

    def multiply(self, x: Tensor, weight: Weight, offsets: Tensor | None = None) -> Tensor:
        ops, flat = self.on(x.device).fp8, x.reshape(x.shape[:-1].numel(), x.shape[-1])
        out = layers.linear(ops, flat, note_rows(flat, rows_of(ops, flat)), weight, offsets)
        return out.view(*x.shape[:-1], weight.values.shape[-2])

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
        stacks = self._weight(0, gate), self._weight(1, up), self._weight(2, down)
        return self.mix(x, weights, experts, stacks, pairs)

    def mix(
        self, x: Tensor, weights: Tensor, experts: Tensor, stacks: Any, pairs: int | None
    ) -> Tensor:
        plain = self.on(x.device)
        order = plain.sort(experts, stacks[0].values.shape[0])
        mover = layers.Mover(plain.combine, partial(rows_of, plain.fp8))
        return layers.experts(plain.fp8, mover, x, weights, order, pairs, stacks)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if not self._fuses(x):
            return self._with_rows(self.on(x.device).rms_norm(x, weight, eps))
        ops = self.on(x.device).fp8
        y, _, values, scales = ops.rms_norm(x.flatten(0, -2), weight.contiguous(), eps)
        note_rows(y, (values, scales))
        return y.view(x.shape)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if not self._fuses(gate):
            return self._with_rows(self.on(gate.device).swiglu(gate, up))
        y, values, scales = self.on(gate.device).fp8.swiglu(gate.flatten(0, -2), up.flatten(0, -2))
        note_rows(y, (values, scales))
        return y.view(gate.shape)

    def _fuses(self, x: Tensor) -> bool:
        kernels = self.on(x.device).built_in.name == "triton"
        return kernels and _may_note() and not self.overrides("rms_norm")

    def _with_rows(self, y: Tensor) -> Tensor:
        if _may_note():
            flat = y.flatten(0, -2)
            note_rows(flat, rows_of(self.on(y.device).fp8, flat))
        return y


def _same(a: Tensor, b: Tensor) -> bool:
    alike = (a.shape, a.stride(), a.storage_offset()) == (b.shape, b.stride(), b.storage_offset())
    return alike and a.untyped_storage() is b.untyped_storage()


def _may_note() -> bool:
    """Under `inference_mode`, a hook's change to a norm's result would go unnoticed."""
    return not (_in_graph() or torch.is_inference_mode_enabled())


def _in_graph() -> bool:
    """A graph would keep noted rows as constants."""
    return torch.compiler.is_compiling() or recording()


def _refuse_overrides(backend: Backend) -> None:
    refuse(backend, FUSED, "FP8 has kernels of its own, and", "Go without FP8, or without that.")


def require_fp8(backend: Backend, device: torch.device) -> None:
    _refuse_overrides(backend)
    if device.type == "cuda" and backend.on(device).built_in.name == "triton":
        major, minor = torch.cuda.get_device_capability(device)
        if (major, minor) < (8, 9):
            raise UsageError(
                f"The FP8 kernels need a GPU of sm_89 or later, and this one is sm_{major}{minor}. "
                "Go without FP8, or use the torch backend, which rounds alike but is slow."
            )


def rows_of(ops: Any, x: Tensor) -> Pair:
    """x [T, K] in 1×128 tiles."""
    if not _in_graph():
        view, *rows = getattr(x.untyped_storage(), "fp8_rows", [None])
        if view == _view(x):
            return rows[0], rows[1]
    return ops.rows(x.detach(), True)


def note_rows(x: Tensor, rows: Pair) -> Pair:
    if not _in_graph():
        vars(x.untyped_storage())["fp8_rows"] = _view(x), *rows
    return rows


def noted_rows(x: Tensor) -> tuple[Tensor, ...]:
    return getattr(x.untyped_storage(), "fp8_rows", ())[1:]


def _view(x: Tensor) -> tuple:
    writes = 0 if x.is_inference() else writes_to(x)  # Under `inference_mode` nobody counts.
    return x.shape, x.stride(), x.storage_offset(), x.dtype, writes
