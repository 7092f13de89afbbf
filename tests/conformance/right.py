"""Right implementations, in other orders of summation and with other roundings than ours."""

from itertools import pairwise, product
from math import inf

import torch
import torch.nn.functional as F

E4M3 = torch.float8_e4m3fn


def spans(offsets):
    return list(pairwise([0, *offsets.tolist()]))


def by_expert(x, w, offsets):
    out = x.new_zeros(len(x), w.shape[1])
    for e, (first, end) in enumerate(spans(offsets)):
        if end > first:
            out[first:end] = x[first:end] @ w[e].T
    return out


def with_product(matmul):
    """A grouped GEMM whose three products are all `matmul(a, b)`."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return matmul(x, w.T).to(x.dtype)

        @staticmethod
        def backward(ctx, grad):
            x, w = ctx.saved_tensors
            return matmul(grad, w).to(x.dtype), matmul(grad.T, x).to(x.dtype)

    def grouped_mm(x, w, offsets):
        rows = x.tensor_split(offsets.tolist())
        parts = [Product.apply(own, weight) for own, weight in zip(rows, w, strict=False)]
        return torch.cat([*parts, x.new_zeros(len(rows[-1]), w.shape[1])])

    return grouped_mm


def one_term_at_a_time(a, b):
    total = torch.zeros(len(a), b.shape[1])
    for column, row in zip(a.T.float(), b.float(), strict=True):
        total.addr_(column, row)
    return total


def split_k(a, b):
    """Each of four parts is stored in the operands' type, as cuBLAS may do."""
    parts = zip(a.tensor_split(4, 1), b.tensor_split(4), strict=True)
    return sum((left @ right).float() for left, right in reversed(list(parts)))


def route_by_token(
    logits, bias, *, top_k, n_group=1, topk_group=1, scoring="sigmoid", normalize=True, scale=1.0,
    group_score="top2",
):  # fmt: skip
    wide, ids = logits.float(), []
    scores = F.logsigmoid(wide).exp() if scoring == "sigmoid" else wide.log_softmax(-1).exp()
    size = logits.shape[1] // n_group
    for merit in (scores if bias is None else scores + bias).nan_to_num(inf).tolist():
        best = 1 if group_score == "max" else 2
        groups = [sum(sorted(merit[g * size :][:size])[-best:]) for g in range(n_group)]
        kept = sorted(range(n_group), key=lambda g: -groups[g])[:topk_group]
        experts = [e for e in range(len(merit)) if e // size in kept]
        ids.append(sorted(experts, key=lambda e: -merit[e])[:top_k])
    ids = torch.tensor(ids, dtype=torch.int64).view(-1, top_k)
    weights = scores.gather(1, ids)
    return weights * (scale / (weights.sum(1, True) + 1e-20) if normalize else scale), ids


def by_heads(q, k, k_rope, v, first_keys):
    """q, the whole keys and v as [B, H, rows, width], and the mask."""
    k = torch.cat([k, k_rope[:, :, None].expand(*k.shape[:3], -1)], -1)
    keys = torch.arange(k.shape[1])
    seen = (keys <= keys[len(keys) - q.shape[1] :, None]).expand(len(q), 1, -1, -1)
    if first_keys is not None:
        seen = seen & (keys >= first_keys[:, None, :, None])
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), seen


def attention_with(core):
    def attention(q, k, k_rope, v, scale=None, first_keys=None):
        scale = q.shape[3] ** -0.5 if scale is None else scale
        return core(*by_heads(q, k, k_rope, v, first_keys), scale).transpose(1, 2).to(q.dtype)

    return attention


def sparse_with(core):
    def sparse_attention(q, latents, indices, value_width, scale=None):
        scale = q.shape[3] ** -0.5 if scale is None else scale
        used = indices >= 0
        rows = latents.float()[torch.arange(len(q))[:, None, None], indices]
        rows = rows.where(used[..., None], 0).to(q.dtype)
        seen = used[:, :, None].expand(*q.shape[:3], -1)
        return core(q, rows, rows[..., :value_width], seen, scale).to(q.dtype)

    return sparse_attention


def eager(q, k, v, seen, scale):
    """As transformers does it: all but the softmax is in the operands' type."""
    scores = (q @ k.mT * scale).masked_fill(~seen & seen.any(-1, keepdim=True), -inf)
    return (scores.softmax(-1, dtype=torch.float32) * seen).to(q.dtype) @ v


def sdpa(q, k, v, seen, scale):
    wide = F.pad(v, (0, max(q.shape[3] - v.shape[3], 0)))
    return F.scaled_dot_product_attention(q, k, wide, seen, scale=scale)[..., : v.shape[3]]


def by_query(q, k, v, seen, scale):
    q, k, v, rows = q.float(), k.float(), v.float(), []
    for b, s in product(range(len(q)), range(q.shape[2])):
        keys = seen[b, 0, s].nonzero()[:, 0]
        shares = ((q[b, :, s, None] * k[b][:, keys]).sum(-1) * scale).softmax(-1)
        rows.append((shares[..., None] * v[b][:, keys]).sum(1))
    shape = len(q), q.shape[2], q.shape[1], v.shape[3]
    return (torch.stack(rows).view(shape) if rows else q.new_zeros(shape)).transpose(1, 2)


def flash(block=64, prescale=False, total_type=torch.float32, rescale=True):
    """FlashAttention's passes, which round P and its gradient. The last two options are faults."""

    def scores_of(q, k, seen, scale, keys):
        q = (q * scale).float() if prescale else q.float() * scale
        return (q @ k[..., keys, :].float().mT).masked_fill(~seen[..., keys], -inf)

    class Flash(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, seen, scale):
            top, total = torch.full((*q.shape[:3], 1), -3e38), torch.zeros(*q.shape[:3], 1)
            out = torch.zeros(*q.shape[:3], v.shape[3])
            for keys in torch.arange(k.shape[2]).split(block):
                scores = scores_of(q, k, seen, scale, keys)
                higher = top.maximum(scores.amax(-1, keepdim=True))
                shares, fade = (scores - higher).exp(), (top - higher).exp()
                total, top = total * fade + shares.sum(-1, keepdim=True), higher
                part = shares.to(q.dtype).float() @ v[..., keys, :].float()
                out = (out * (fade if rescale else 1) + part).to(total_type).float()
            total = total.where(total > 0, 1)
            out, ctx.scale = (out / total).to(q.dtype), scale
            ctx.save_for_backward(q, k, v, seen, out, top + total.log())
            return out

        @staticmethod
        def backward(ctx, grad):
            q, k, v, seen, out, log_sums = ctx.saved_tensors
            shares = (scores_of(q, k, seen, ctx.scale, slice(None)) - log_sums).exp()
            grad = grad.float()
            d_s = shares * (grad @ v.float().mT - (grad * out).sum(-1, keepdim=True))
            shares, d_s = shares.to(q.dtype).float(), d_s.to(q.dtype).float() * ctx.scale
            grads = d_s @ k.float(), d_s.mT @ q.float(), shares.mT @ grad
            return *(x.to(q.dtype) for x in grads), None, None

    return Flash.apply


def index_by_head(q, k, weights, top_k, first_keys=None, last_keys=None):
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    scores = torch.zeros(batch, queries, keys)
    for h in reversed(range(heads)):
        scores += (
            weights[..., h, None] * (q[:, :, h].float().flip(-1) @ k.float().flip(-1).mT).relu()
        )
    out = torch.full((batch, queries, min(top_k, keys)), -1, dtype=torch.int32)
    for b, s in product(range(batch), range(queries)):
        first = 0 if first_keys is None else first_keys[b, s]
        last = keys - queries + s if last_keys is None else last_keys[b, s]
        row = scores[b, s].nan_to_num(inf).tolist()
        best = sorted(sorted(range(first, last + 1), key=lambda t: -row[t])[:top_k])
        out[b, s, : len(best)] = torch.tensor(best)
    return out


def quantize_by_reciprocals(x, tile, *, power_of_two=False, offsets=None):
    x = x.float()
    if tile == (128, 1):
        count = -(-len(x) // 128) if offsets is None else len(x) // 128 + len(offsets)
        spaced = x.new_zeros(count * 128, x.shape[1])
        for e, (first, end) in enumerate([(0, len(x))] if offsets is None else spans(offsets)):
            spaced[(first // 128 + e) * 128 :][: end - first] = x[first:end]
        x = spaced
    rows, columns = x.shape[-2:]
    x = F.pad(x, (0, -columns % tile[1], 0, -rows % tile[0]))
    grid = x.shape[-2] // tile[0], x.shape[-1] // tile[1]
    tiles = x.reshape(*x.shape[:-2], grid[0], tile[0], grid[1], tile[1])
    scales = (tiles.abs().amax((-3, -1), keepdim=True) * (1 / 448)).clamp(min=2.0**-126)
    scales = scales.log2().ceil().exp2() if power_of_two else scales
    values = (tiles * (1 / scales)).to(E4M3).reshape(x.shape)
    return values[..., :rows, :columns], scales.squeeze((-3, -1))


def fp8_by_steps(x, w, offsets=None, *, out_dtype=torch.bfloat16):
    """As DeepGEMM does it: each 128 of K is summed, and then scaled."""
    (x, x_scales), (w, w_scales) = x, w
    if offsets is None:
        w, w_scales, offsets = w[None], w_scales[None], torch.tensor([len(x)])
    out = torch.zeros(len(x), w.shape[1])
    for e, (first, end) in enumerate(spans(offsets)):
        steps = zip(x[first:end].float().split(128, 1), w[e].float().split(128, 1), strict=True)
        for i, (a, b) in enumerate(steps):
            of_columns = w_scales[e, :, i].repeat_interleave(128)[: len(b)]
            out[first:end] += a @ b.T * (x_scales[first:end, i, None] * of_columns)
    return out.to(out_dtype)


RIGHT = {
    ("grouped_mm", "a loop over experts"): by_expert,
    ("grouped_mm", "one term at a time"): with_product(one_term_at_a_time),
    ("grouped_mm", "split-K"): with_product(split_k),
    ("route", "a loop over tokens"): route_by_token,
    ("attention", "eager"): attention_with(eager),
    ("attention", "SDPA"): attention_with(sdpa),
    ("attention", "a loop over queries"): attention_with(by_query),
    ("attention", "online softmax"): attention_with(flash(32)),
    ("attention", "online softmax with scaled queries"): attention_with(flash(prescale=True)),
    ("sparse_attention", "eager"): sparse_with(eager),
    ("sparse_attention", "online softmax"): sparse_with(flash(32)),
    ("index_topk", "a loop over heads"): index_by_head,
    ("quantize_fp8", "reciprocals"): quantize_by_reciprocals,
    ("grouped_mm_fp8", "scaled at each step"): fp8_by_steps,
}
