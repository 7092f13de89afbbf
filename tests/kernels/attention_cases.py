"""Attention's inputs, and its definition in float64, which shares no code with the twin."""

import torch
import torch.nn.functional as F

from dsv3_kernels import ops
from tests.kernels.helpers import DEVICE, randn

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


class Definition:
    @staticmethod
    def attention(q, k, k_rope, v, scale, first_keys):
        plain, keys = k.shape[-1], torch.arange(k.shape[1], device=q.device)
        scores = torch.einsum("bshn,bthn->bhst", q[..., :plain], k)
        scores = scores + torch.einsum("bshr,btr->bhst", q[..., plain:], k_rope)
        scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
        seen = keys <= keys[len(keys) - q.shape[1] :, None]
        if first_keys is not None:
            seen = seen & (keys >= first_keys[:, None, :, None])
        return torch.einsum("bhst,bthv->bshv", scores.where(seen, -1e300).softmax(-1) * seen, v)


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


def check(inputs, first_keys=None, module=ops, scale=None):
    q, dtype = inputs[0], inputs[0].dtype
    grad = randn(*q.shape[:3], inputs[3].shape[3], 2, dtype=dtype)[..., 0]
    found = gradients(module, inputs, first_keys, scale, grad)
    wanted = gradients(Definition, [x.double() for x in inputs], first_keys, scale, grad)
    for name, ours, theirs in zip(["out", "q", "k", "k_rope", "v"], found, wanted, strict=True):
        assert (ours.dtype, ours.shape) == (dtype, theirs.shape), name
        if theirs.numel():
            assert error(ours, theirs) <= LIMITS[dtype], name
    return found
