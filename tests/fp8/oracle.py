"""FP8 written out tile by tile in float64, sharing nothing with the kernels or their twins."""

import math

import torch
import torch.nn.functional as F

E4M3 = torch.float8_e4m3fn


def bits(x):
    """NaN has two codes, and a GPU gives the positive one."""
    x = x.cpu()
    if x.dtype == E4M3:
        return x.view(torch.uint8).masked_fill(x.float().isnan(), 0x7F)
    return x.nan_to_num(-1, math.inf).contiguous().view(torch.int32)


def same_bits(ours, theirs):
    return all(torch.equal(bits(a), bits(b)) for a, b in zip(ours, theirs, strict=True))


def by_tiles(x, tile, power_of_two):
    values = torch.empty(x.shape, dtype=E4M3)
    scales = torch.empty(-(-x.shape[0] // tile[0]), -(-x.shape[1] // tile[1]))
    for i, j in torch.ones_like(scales).nonzero().tolist():
        box = slice(i * tile[0], (i + 1) * tile[0]), slice(j * tile[1], (j + 1) * tile[1])
        part = x[box].float().cpu()
        scale = max(part.abs().max().item() / 448, 2.0**-126)
        scales[i, j] = 2.0 ** math.ceil(math.log2(scale)) if power_of_two else scale
        values[box] = (part / scales[i, j]).to(E4M3)
    return values, scales


def numbers(pair, tile):
    values, scales = pair
    spread = scales.double().repeat_interleave(tile[0], -2).repeat_interleave(tile[1], -1)
    return values.double() * spread[..., : values.shape[-2], : values.shape[-1]]


def rounded(x, tile=(1, 128)):
    return numbers(by_tiles(x, tile, True), tile).to(x.device) if len(x) else x.double()


def linear(x, w, dy):
    """The result, and the gradients of x and w."""
    x, w = rounded(x), rounded(w, (128, 128))
    return x @ w.T, rounded(dy) @ w, rounded(dy, (128, 1)).T @ rounded(x, (128, 1))


def experts(x, weights, ids, gate, up, down, dy):
    """The result, and the gradients of x, the routing weights, gate, up and down."""
    x, dy = rounded(x), rounded(dy)
    y, dx, d_weights, *d_stacks = (
        torch.zeros_like(t, dtype=torch.float64) for t in (x, x, weights, gate, up, down)
    )
    for e in range(len(gate)):
        token, slot = torch.where(ids == e)
        w_gate, w_up, w_down = (rounded(w[e], (128, 128)) for w in (gate, up, down))
        factor, g, u = weights[token, slot, None], x[token] @ w_gate.T, x[token] @ w_up.T
        y.index_add_(0, token, rounded(factor * F.silu(g) * u) @ w_down.T)
        kept = [t.requires_grad_() for t in (factor.double(), rounded(g), rounded(u))]
        hidden = kept[0] * F.silu(kept[1]) * kept[2]
        d_factor, dg, du = torch.autograd.grad(hidden, kept, dy[token] @ w_down)
        d_weights[token, slot] = d_factor[:, 0]
        dx.index_add_(0, token, rounded(dg) @ w_gate + rounded(du) @ w_up)
        sides = (dg, x[token]), (du, x[token]), (dy[token], hidden.detach())
        for total, (left, right) in zip(d_stacks, sides, strict=True):
            total[e] = rounded(left, (128, 1)).T @ rounded(right, (128, 1))
    return y, dx, d_weights, *d_stacks


def distance(got, want):
    return ((got.double() - want).norm() / want.norm()).item()
