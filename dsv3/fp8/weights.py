"""Linears and experts that hold a published model's FP8 weights as they are.

The values are parameters, sharded as usual. The scales, 1/4096 as many bytes, are buffers under
their published names. A rank has all the scales of each matrix that it has any of.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from dsv3.fp8.backend import Fp8Backend
from dsv3.model.layers import Linear
from dsv3.model.moe import Experts
from dsv3.model.roles import Role
from dsv3.parallel.shards import SCALE, offset_of
from dsv3.torch_private import local
from dsv3_kernels.fp8.formats import E4M3, TILE, tiles
from dsv3_kernels.fp8.layers import Weight


class _Held(nn.Module):
    backend: Any
    corners: dict[str, tuple[int, ...]]  # Where the shard that a call multiplies by starts.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """They follow `.to()` between devices, but keep their types: values need their scales."""

        def moved(tensor: Tensor) -> Tensor:
            if tensor.dtype != E4M3 and not any(tensor is scales for scales in self.buffers()):
                return fn(tensor)  # An adapter's.
            probe = fn(local(tensor).new_empty(0))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        return super()._apply(moved, recurse)

    def parts(self, name: str, dim: int) -> Iterator[Weight]:
        """This rank's shard. If it starts inside a block along `dim`, that much goes apart."""
        shard, offset = local(getattr(self, name)), self.corners[name]
        whole = getattr(self, name + SCALE)
        size = shard.shape[dim]
        for start, stop in pairwise(sorted({0, min(-offset[dim] % TILE, size), size})):
            values, corner = shard.narrow(dim, start, stop - start), list(offset)
            corner[dim] += start
            scales = whole[..., corner[-2] // TILE :, corner[-1] // TILE :]
            scales = scales[..., : tiles(values.shape[-2]), : tiles(values.shape[-1])].float()
            yield Weight(values, scales, values.mT, scales.mT)

    def product(self, name: str, x: Tensor, offsets: Tensor | None = None) -> Tensor:
        """x times this rank's shard of a matrix or, given `offsets`, of a stack."""
        if self.corners[name][-1] % TILE:
            parts = list(self.parts(name, -1))
            inputs = x.split([w.values.shape[-1] for w in parts], -1)
            pairs = zip(inputs, parts, strict=True)
            first, *rest = (self.backend.multiply(piece, w, offsets) for piece, w in pairs)
            return sum(rest, first)
        first, *rest = (self.backend.multiply(x, w, offsets) for w in self.parts(name, -2))
        return torch.cat([first, *rest], -1) if rest else first


class HeldLinear(_Held, Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not (weight := local(self.weight)).numel():
            return x @ x.new_zeros(weight.T.shape)
        return self.product("weight", x)

    def widened(self, dtype: torch.dtype) -> Tensor:
        """For decoding, which folds `kv_b_proj` into the queries and the outputs."""
        ops, parts = self.backend.on(self.weight.device).fp8, []
        for values, scales, *_ in self.parts("weight", 0):
            of_rows = scales[:, None].expand(-1, TILE, -1).flatten(0, 1)[: len(values)]
            parts.append(ops.dequantize(values, of_rows, dtype))
        return torch.cat(parts) if parts[1:] else parts[0]


class HeldExperts(_Held, Experts):
    roles = Experts.roles | {name + SCALE: Role(expert=True) for name in Experts.roles}

    def forward(self, x: Tensor, weights: Tensor, experts: Tensor, pairs: int | None) -> Tensor:
        parts = self.parts("gate_proj", 1), self.parts("up_proj", 1), self.parts("down_proj", 2)
        first, *rest = (
            self.backend.mix(x, weights, experts, stacks, pairs)
            for stacks in zip(*parts, strict=True)
        )
        return sum(rest, first)


def hold_in_fp8(model: nn.Module, scale_dtypes: Mapping[str, torch.dtype]) -> None:
    """Make room for the named weights in FP8, in a model on the meta device that is not sharded."""
    for name, dtype in scale_dtypes.items():
        path, _, own = name.rpartition(".")
        module: Any = model.get_submodule(path)
        weight = module.get_parameter(own)
        if not isinstance(module, _Held):
            module.__class__ = HeldExperts if isinstance(module, Experts) else HeldLinear
            module.backend = Fp8Backend(module.backend)
        setattr(module, own, nn.Parameter(torch.empty_like(weight, dtype=E4M3), False))
        shape = *weight.shape[:-2], *map(tiles, weight.shape[-2:])
        module.register_buffer(own + SCALE, weight.new_empty(shape, dtype=dtype))
    note_corners(model)


def note_corners(model: nn.Module) -> None:
    """Call it again once `tp` and `ep` have cut the weights. ZeRO-3 joins its cuts for a call."""
    for module in model.modules():
        if isinstance(module, _Held):
            module.corners = {name: offset_of(p) for name, p in module.named_parameters()}
