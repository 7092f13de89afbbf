"""The same values in other places in memory. The gaps between floats hold NaN."""

import torch
from torch import Tensor

# Each layout, as messages describe it.
LAYOUTS = {
    "transposed": "has its last two dimensions transposed",
    "permuted": "has two outer dimensions transposed",
    "sliced": "is a slice of longer rows",
    "stepped": "has a last stride of 2",
    "misaligned": "starts at an address that is no multiple of 16",
    "expanded": "has a stride of 0 in its first dimension",
    "broadcast": "has a stride of 0 in its last dimension but one",
}
# These span 2³¹ elements of memory, of which a CPU allocates only the pages that are touched.
FAR = {"far": 0, "far rows": 1}


def laid_out(x: Tensor, layout: str) -> Tensor:
    """A copy of `x`. Where a stride is 0, the first slice takes the place of the others."""
    if layout == "constant":  # As `sum().backward()` sends it.
        return x.new_ones(()).expand(x.shape)
    if layout in ("expanded", "broadcast") and x.is_floating_point() and x.ndim > 1 and x.numel():
        return x.narrow(0 if layout == "expanded" else -2, 0, 1).clone().expand(x.shape)
    if layout in FAR and x.shape[FAR[layout]] > 1:
        return _far(x, FAR[layout])
    if layout == "transposed" and x.ndim > 1:
        return x.mT.contiguous().mT
    if layout == "permuted" and x.ndim > 2:
        return x.transpose(-3, -2).contiguous().transpose(-3, -2)
    if layout == "sliced":
        return _gaps(x, *x.shape[:-1], x.shape[-1] + 32)[..., 16:-16].copy_(x)
    if layout == "stepped":
        return _gaps(x, *x.shape, 2)[..., 0].copy_(x)
    if layout == "misaligned":
        return _gaps(x, x.numel() + 2)[1:-1].view(x.shape).copy_(x)
    return x.contiguous()


def memory_of(x: Tensor) -> Tensor:
    """A copy of the bytes of `x`, with those in its gaps unless there are gigabytes of them."""
    if x.untyped_storage().nbytes() >= 2**31:
        return bits(x).clone()
    return x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage()).clone()


def bits(x: Tensor) -> Tensor:
    """Integers that are equal where the bits are: a NaN equals itself, and -0 differs from 0."""
    kinds = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return x.detach().view(kinds[x.itemsize])


def _gaps(like: Tensor, *shape: int) -> Tensor:
    return like.new_full(shape, torch.nan if like.is_floating_point() else 0)


def _far(x: Tensor, dim: int) -> Tensor:
    inner, steps = x.select(dim, 0).contiguous(), x.shape[dim] - 1
    strides, step = list(inner.stride()), -(-(2**27) // steps) * 16
    strides.insert(dim, step)
    return x.new_empty(steps * step + inner.numel()).as_strided(x.shape, strides).copy_(x)
