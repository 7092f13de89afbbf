"""Matrix products, plain and grouped, each by the fastest routine that torch has for it."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv3.torch_private import cpu_multiplies, is_watched, onednn_mm
from dsv3_kernels.registration import has_tangent, recording

CPU = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
# The 16-bit types that this CPU has no instructions for. Float32 is several times faster.
WIDENED = frozenset(t for t in (torch.bfloat16, torch.float16) if not cpu_multiplies(t))
AMD = bool(CPU.get("sse4a"))  # No other maker has these instructions.
# torch gives float32 to MKL, which leaves AMD's AVX-512 unused. With AVX2 alone it is the faster.
ONEDNN_IS_FASTER = torch.backends.mkldnn.is_available() and AMD and bool(CPU.get("avx512_f"))
FEW = 8  # With fewer rows, reading the other operand is all of a product's cost.
SMALL = 2**20  # With fewer multiplications, a call to oneDNN costs more than it saves.


def has_values(x: Tensor) -> bool:
    """Whether this is an ordinary run on the CPU: not compiled, traced or counted."""
    return x.is_cpu and not (torch.compiler.is_compiling() or is_watched() or recording())


def mm(a: Tensor, b: Tensor) -> Tensor:
    """[M, K] @ [K, N]."""
    if torch.compiler.is_compiling():
        return _opaque_mm(a, b) if a.is_cpu and _rerouted(a.dtype) else a @ b
    (rows, inner), columns = a.shape, b.shape[1]
    if rows < FEW or not has_values(a) or torch.is_grad_enabled():
        return torch.mm(a, b)
    if a.dtype in WIDENED:
        return mm(a.float(), b.float()).to(a.dtype)
    large = rows * inner * columns >= SMALL and min(inner, columns) >= FEW
    large = large and not has_tangent(a, b)
    if large and a.dtype == torch.float32 and ONEDNN_IS_FASTER and torch.backends.mkldnn.enabled:
        return onednn_mm(a, b if b.is_contiguous() or b.T.is_contiguous() else b.contiguous())
    return torch.mm(a, b)


def by_onednn(dtype: torch.dtype) -> bool:
    """Whether this CPU's large products of this type go to oneDNN, not to torch's own BLAS."""
    return ONEDNN_IS_FASTER or (dtype.itemsize == 2 and dtype not in WIDENED)


def halves_are_faster(x: Tensor, weight: Tensor) -> bool:
    """Whether to multiply a few tokens by `weight` as a batch of its two halves.

    On AMD, MKL's matrix-vector routine reads short rows at half the speed of memory, and its
    batched one at the full speed. A batch of two may not keep more than two threads busy.
    """
    rows, inner = weight.shape[-2:]
    fits = inner <= 2048 and rows % 2 == 0 and x.dtype == weight.dtype == torch.float32
    plain = AMD and not torch.is_grad_enabled() and has_values(x)
    return plain and fits and weight.is_contiguous() and torch.get_num_threads() <= 2


def by_halves(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear`. The strides of the tokens' columns decide which routine MKL takes."""
    (rows, inner), lead = weight.shape, x.shape[:-1]
    tokens = x.numel() // inner
    columns = x.contiguous().as_strided((2, inner, tokens), (0, 1, inner))
    out = torch.bmm(weight.view(2, rows // 2, inner), columns)
    return (out if tokens == 1 else out.view(rows, tokens).T.contiguous()).view(*lead, rows)


def add_mm(buffer: Tensor, a: Tensor, b: Tensor) -> None:
    """buffer += a @ b, for a float32 buffer."""
    if not a.is_cpu and a.dtype != buffer.dtype:
        torch.addmm(buffer, a, b, out_dtype=buffer.dtype, out=buffer)
    elif has_values(a) and (ONEDNN_IS_FASTER or a.dtype != buffer.dtype):
        buffer += mm(a, b)
    else:
        buffer.addmm_(a.type_as(buffer), b.type_as(buffer))


def grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """As `F.grouped_mm`: [M, K] @ [E, K, N] -> [M, N], or [N, M] @ [M, K] -> [E, N, K].

    `offsets` divides M among the E groups. Rows past its end are not read, and hold garbage.
    """
    # torch knows the result's shape in bfloat16 only.
    if a.is_cpu or a.dtype != torch.bfloat16 or recording():
        return _opaque_grouped_mm(a, b, offsets)
    return torch_grouped_mm(a, b, offsets)


def add_grouped_mm(buffer: Tensor, a: Tensor, b: Tensor, offsets: Tensor) -> None:
    if has_values(a):
        sizes = _group_sizes(offsets, len(b))
        for total, left, right in zip(buffer, a.split(sizes, 1), b.split(sizes), strict=False):
            if left.numel():
                add_mm(total, left, right)
    else:
        buffer += grouped_mm(a, b, offsets)


def torch_grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """`F.grouped_mm` for operands of any size and stride."""
    if not a.shape[0] or not a.shape[1]:
        return _like_product(a, b, offsets).zero_()
    return F.grouped_mm(_aligned(a), _aligned(b), offs=offsets)


def _aligned(x: Tensor) -> Tensor:
    """The same values, with the strides of 16 bytes that `F.grouped_mm` asks for."""
    if x.stride(-1) != 1 and x.stride(-2) == 1:
        return _aligned(x.mT).mT
    # `contiguous` leaves any stride to a dimension of size 1, as in an adapter of rank 1.
    x, spare = x.contiguous().view(-1).view(x.shape), -x.shape[-1] % (16 // x.itemsize)
    return F.pad(x, (0, spare))[..., : x.shape[-1]] if spare else x


def _like_product(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return a.new_empty(*(offsets.shape if b.ndim == 2 else ()), a.shape[0], b.shape[-1])


@torch.library.custom_op("dsv3::torch_mm", mutates_args=())
def _opaque_mm(a: Tensor, b: Tensor) -> Tensor:
    with torch.no_grad():
        return mm(a, b)


@torch.library.custom_op("dsv3::torch_grouped_mm", mutates_args=())
def _opaque_grouped_mm(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """One operation to a compiler or a tracer, so that neither needs the offsets' values."""
    small = a.dtype == torch.float32 and a.numel() * b.shape[-1] < SMALL * len(offsets)
    if not a.is_cpu or small or not (_rerouted(a.dtype) or a.dtype == torch.float64):
        return torch_grouped_mm(a, b, offsets).contiguous()
    out = _like_product(a, b, offsets)
    sizes = _group_sizes(offsets, len(a) if b.ndim == 3 else len(b))
    if b.ndim == 3:
        groups = zip(out.split(sizes), a.split(sizes), b, strict=False)
    else:
        groups = zip(out, a.split(sizes, 1), b.split(sizes), strict=False)
    with torch.no_grad():
        for result, left, right in groups:
            if left.numel():
                result.copy_(mm(left, right))
            else:
                result.zero_()
    return out


def _grouped_grads(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
    """Of [M, K] @ [E, K, N], for recorded graphs."""
    (a, b, offsets), grad = ctx.saved_tensors, grad.contiguous()
    if b.ndim == 2:
        raise RuntimeError("The experts have no second derivative here; use the eager backend.")
    grad_b = grouped_mm(grad.T, a, offsets).mT if ctx.needs_input_grad[1] else None
    return grouped_mm(grad, b.mT, offsets), grad_b, None


_opaque_mm.register_fake(torch.mm)
_opaque_grouped_mm.register_fake(_like_product)
_opaque_grouped_mm.register_autograd(
    _grouped_grads, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


def _rerouted(dtype: torch.dtype) -> bool:
    """Whether `mm` does better than `torch.mm` on this CPU."""
    return dtype in WIDENED or (dtype == torch.float32 and ONEDNN_IS_FASTER)


def _group_sizes(offsets: Tensor, rows: int) -> list[int]:
    """Of each group, and then of the rows that are left."""
    return [end - start for start, end in pairwise([0, *offsets.tolist(), rows])]
