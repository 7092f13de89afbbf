"""Attention's inputs, and the limits that we hold our own kernel to."""

import torch
import torch.nn.functional as F

from dsv3_kernels import ops
from dsv3_kernels.conformance.attention import Attention
from dsv3_kernels.conformance.checking import arguments_of, upstream_of
from tests.kernels.helpers import DEVICE, assert_conforms, randn

V3, GLM, TINY = (128, 64, 128), (192, 64, 256), (32, 16, 32)  # N, R and V
# The largest error allowed, as a share of the largest value.
LIMITS = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


def problem(batch, queries, keys, heads, widths, dtype=torch.float32):
    """q, k, k_rope and v, laid out as the model has them: slices of its projections."""
    plain, rotary, value = widths
    k, v = randn(batch, keys, heads, plain + value, dtype=dtype).split([plain, value], -1)
    k_rope = randn(batch, keys, 16 + rotary, dtype=dtype)[..., 16:]
    return [randn(batch, queries, heads, plain + rotary, dtype=dtype), k, k_rope, v]


def documents(rows):
    """`first_keys` for rows that hold documents of these lengths."""
    lengths = [torch.tensor(row) for row in rows]
    firsts = [(n.cumsum(0) - n).repeat_interleave(n) for n in lengths]
    return torch.stack(firsts).to(DEVICE, torch.int32)


class Sdpa:
    """torch's fused kernel, for plain causal rows. On a CPU it needs equal widths."""

    @staticmethod
    def attention(q, k, k_rope, v, scale, first_keys):
        k = torch.cat([k, k_rope[:, :, None].expand(*k.shape[:3], -1)], -1)
        heads = (x.transpose(1, 2) for x in (q, k, F.pad(v, (0, q.shape[3] - v.shape[3]))))
        out = F.scaled_dot_product_attention(*heads, is_causal=True, scale=scale)
        return out.transpose(1, 2)[..., : v.shape[3]]


def error(found, wanted):
    return float((found - wanted).abs().max() / wanted.abs().max().clamp(min=0.1))


def gradients(module, inputs, first_keys=None, scale=None, grad=None):
    """The output, then the gradients of q, k, k_rope and v."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = module.attention(*leaves, scale, first_keys)
    grad = torch.randn_like(out) if grad is None else grad.to(out.dtype)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad)]


def sized(batch, queries, keys, heads, widths, dtype=torch.float32, **options):
    """A case whose operands are slices, as the model's are."""
    named = dict(zip(("plain", "rotary", "value"), widths, strict=True))
    options = {"layout": "sliced", "dtype": dtype} | named | options
    return Attention(batch=batch, queries=queries, prefix=keys - queries, heads=heads, **options)


def with_first_keys(case, first_keys):
    """The case with a `first_keys` that no mask of its own gives."""
    kind = type("Given", (Attention,), {"first_keys": lambda self, draw: first_keys})
    return kind(**vars(case))


def check(case, module=ops):
    """It conforms, and keeps within LIMITS, which for large scores in 16 bits are tighter."""
    found = assert_conforms("attention", case, module)
    inputs = arguments_of(case, DEVICE)
    wanted = case.expect(inputs, found, upstream_of(case, inputs, DEVICE))
    for name, ours in found.items():
        if ours.numel():
            assert error(ours, wanted[name].value) <= LIMITS[case.dtype], name
