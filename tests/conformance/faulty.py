"""Implementations with one planted fault each, and words that the cause must hold."""

from functools import partial
from math import inf

import torch
import torch.nn.functional as F

from dsv3_kernels import twins
from tests.conformance import right
from tests.conformance.right import attention_with, flash, spans, sparse_with, with_product

FAULTS = {}  # name: (operation, function, a pattern for the cause, a dtype that must show it)


def plant(operation, name, cause, function, dtype="bfloat16"):
    FAULTS[f"{operation}: {name}"] = operation, function, cause, dtype


def fault(operation, cause, dtype="bfloat16"):
    return lambda function: plant(operation, function.__name__, cause, function, dtype) or function


def with_gradient(x, change):
    """x, whose gradient is changed on its way back."""
    x = x.view_as(x)
    if x.requires_grad:
        x.register_hook(change)
    return x


def as_if_contiguous(x):
    inside = x.untyped_storage().nbytes() >= (x.storage_offset() + x.numel()) * x.itemsize
    wrong = x.detach().as_strided(x.shape, torch.empty(x.shape).stride()) if inside else x.detach()
    return x - x.detach() + wrong


def tf32(x):
    return ((x.float().contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def in_steps(a, b, step, dtype):
    total = torch.zeros(len(a), b.shape[1], dtype=dtype)
    for left, right_ in zip(a.split(step, 1), b.split(step), strict=True):
        total = (total + left.float() @ right_.float()).to(dtype)
    return total


gemm, mm = partial(fault, "grouped_mm"), twins.grouped_mm


@gemm("edge.* 65 rows in a group, and passes with 64")
def drops_row_65(x, w, offsets):
    keep = torch.ones(len(x), 1, dtype=torch.bool)
    keep[[first + 64 for first, end in spans(offsets) if end - first > 64]] = False
    return mm(x, w, offsets).where(keep, 0)


@gemm("Odd sizes.*columns of x")
def drops_the_tail_of_k(x, w, offsets):
    whole = x.shape[1] // 16 * 16
    return mm(x[:, :whole], w[..., :whole], offsets)


@gemm("136 columns of x")
def drops_half_a_step_of_k(x, w, offsets):
    k = x.shape[1] - 8 * (x.shape[1] > 64 and x.shape[1] % 16 == 8)
    return mm(x[:, :k], w[..., :k], offsets)


@gemm("edge.* 257 columns of the output")
def stops_at_column_256(x, w, offsets):
    return mm(x, w, offsets).where(torch.arange(w.shape[1]) < 256, 0)


@gemm("Strides are mishandled where w ")
def ignores_the_strides_of_w(x, w, offsets):
    return mm(x, as_if_contiguous(w), offsets)


@gemm("Strides are mishandled where the upstream gradient")
def ignores_the_strides_of_the_gradient(x, w, offsets):
    return with_gradient(mm(x, w, offsets), as_if_contiguous)


@gemm("gradient of w is wrong.*factor of 2")
def doubles_one_gradient(x, w, offsets):
    return mm(x, with_gradient(w, lambda grad: 2 * grad), offsets)


@gemm("gradient of x is missing")
def detaches_x(x, w, offsets):
    return mm(x.detach(), w, offsets)


@gemm("only w needs a gradient")
def needs_both_gradients(x, w, offsets):
    return mm(x, with_gradient(w, lambda grad: grad * x.requires_grad), offsets)


@gemm("only where no gradient is needed")
def has_a_wrong_path_for_inference(x, w, offsets):
    return mm(x if torch.is_grad_enabled() else x.roll(1, 1), w, offsets)


@gemm("empty expert's weight gradient is not zeroed")
def leaves_stale_gradients(x, w, offsets):
    used = torch.tensor([end > first for first, end in spans(offsets)])[:, None, None]
    return mm(
        x, with_gradient(w, lambda grad: grad.where(used, torch.empty(w.shape).to(w))), offsets
    )


@gemm("past the last offset are not zeroed")
def leaves_rows_unwritten(x, w, offsets):
    out = x.new_empty(len(x), w.shape[1])
    out[: offsets[-1]] = mm(x, w, offsets)[: offsets[-1]]
    return out


@gemm("NaN past the last offset spreads")
def masks_by_multiplying(x, w, offsets):
    return mm(x, w, offsets) + 0 * x[:, :1].where(torch.arange(len(x))[:, None] >= offsets[-1], 0)


@gemm("Empty experts are skipped")
def skips_empty_experts(x, w, offsets):
    ends = [end for first, end in spans(offsets) if end > first] or [0]
    return mm(x, w[: len(ends)], torch.tensor(ends).int())


@gemm("Many experts.* 257")
def counts_experts_in_a_byte(x, w, offsets):
    return mm(x, w[torch.arange(len(w)) % 256], offsets)


@gemm("changes its input in place: x")
def zeroes_spare_rows_in_place(x, w, offsets):
    x.data[offsets[-1] :] = 0
    return mm(x, w, offsets)


@gemm("changes its input in place: upstream gradient")
def overwrites_the_gradient(x, w, offsets):
    return with_gradient(mm(x, w, offsets), lambda g: (g.clone(), g.data[:1, :1].zero_())[0])


@gemm("not deterministic.*--allow-nondeterminism", "float32")
def sums_in_a_random_order(x, w, offsets):
    order = torch.randperm(x.shape[1])
    return mm(x[:, order], w[..., order], offsets)


@gemm("not deterministic.*race")
def loses_a_row_in_every_other_call(x, w, offsets):
    calls = vars(x)["calls"] = vars(x).get("calls", 0) + 1
    return mm(x, w, offsets).where(torch.arange(len(x))[:, None] >= calls % 2, 0)


@gemm("Calls share state")
def returns_one_buffer(x, w, offsets, kept={}):  # noqa: B006
    out = mm(x, w, offsets)
    out.data = kept.setdefault((out.shape, out.dtype), out.data).copy_(out.data)
    return out


@gemm("stale cache")
def caches_the_offsets(x, w, offsets):
    return mm(x, w, vars(offsets).setdefault("cached", offsets.clone()))


@gemm("raises ValueError in forward.*empty input")
def raises_without_rows(x, w, offsets):
    if not len(x):
        raise ValueError("a grid of no programs")
    return mm(x, w, offsets)


gemm_fault = partial(plant, "grouped_mm")
gemm_fault("returns float32", "wrong dtype", lambda x, w, o: mm(x, w, o).float())
gemm_fault("drops spare rows", "wrong shape.*past the last", lambda x, w, o: mm(x, w, o)[: o[-1]])
gemm_fault("clamps", "Huge results", lambda x, w, o: mm(x, w, o).clamp(-1e15, 1e15))
gemm_fault("flushes", "Tiny results", lambda x, w, o: F.hardshrink(mm(x, w, o), 1e-14))
gemm_fault("hides NaN", "NaN in one row is hidden", lambda x, w, o: mm(x.nan_to_num(), w, o))
gemm_fault("through float16", "overflow", lambda x, w, o: mm(x.half(), w.half(), o).to(x.dtype))
for step in 16, 128:
    steps = with_product(partial(in_steps, step=step, dtype=torch.bfloat16))
    gemm_fault(f"sums steps of {step} in bfloat16", "Lost precision.*16 bits", steps)
steps = with_product(partial(in_steps, step=64, dtype=torch.float16))
gemm_fault("sums in float16", "Lost precision.*16 bits", steps, "float16")
gemm_fault("TF32", "Lost precision.*TF32", with_product(lambda a, b: tf32(a) @ tf32(b)), "float32")
cut = with_product(
    lambda a, b: ((a.float() @ b.float()).view(torch.int32) & -65536).view(torch.float32)
)
gemm_fault("truncates", "Lost precision", cut)


def router(flaw):
    def route(
        logits, bias, *, top_k, n_group, topk_group, scoring, normalize, scale, group_score
    ):  # fmt: skip
        wide = logits.float()
        scores = wide.sigmoid() if scoring == "sigmoid" else wide.softmax(-1)
        if flaw == "no maximum" and scoring == "softmax":
            scores = wide.exp() / wide.exp().sum(1, True)
        if flaw == "16-bit scores":
            scores = scores.to(logits.dtype).float()
        bias = torch.zeros(()) if bias is None else bias
        merit = scores + (bias.bfloat16() if flaw == "16-bit bias" else bias)

        def ranked(x):
            x = x.nan_to_num(-inf if flaw == "NaN loses" else inf, inf, -inf)
            if flaw == "ties":
                return x.argsort(dim=1, stable=True).flip(1)
            return x.argsort(dim=1, descending=True, stable=True)

        groups = (scores if flaw == "unbiased groups" else merit).unflatten(1, (n_group, -1))
        best = 1 if group_score == "max" or flaw == "max groups" else min(2, groups.shape[2])
        kept = ranked(groups.topk(best).values.sum(2)).argsort() < topk_group
        kept = kept.repeat_interleave(groups.shape[2], 1)
        ids = ranked(merit.where(kept, 0 if flaw == "mask of 0" else -inf))[:, :top_k]
        ids = ids.sort().values if flaw == "order" else ids
        source = {"bias in weights": merit, "bias taken out again": merit - bias}.get(flaw, scores)
        weights = source.gather(1, ids) * (scale if flaw == "early scale" else 1)
        total = weights.sum(1, True) + {"epsilon": 1e-9, "no epsilon": 0}.get(flaw, 1e-20)
        if normalize:
            weights = weights / (total.detach() if flaw == "constant sum" else total)
        weights = weights * (1 if flaw == "early scale" else scale)
        return weights, ids.int() if flaw == "int32 ids" else ids

    return route


for flaw, cause in {
    "no maximum": "subtract a softmax's maximum",
    "16-bit scores": "Lost precision",
    "16-bit bias": "bias is rounded to 16 bits",
    "NaN loses": "NaN must show",
    "ties": "Ties .* lower",
    "unbiased groups": "bias is left out of the groups",
    "max groups": "scored by max",
    "mask of 0": "masked with 0",
    "order": "wrong order",
    "bias in weights": "bias leaks into the weights",
    "bias taken out again": "Tiny scores are lost",
    "early scale": "scale is left out, or applied before",
    "epsilon": "large epsilon",
    "no epsilon": "0/0",
    "constant sum": "gradient of logits is wrong",
    "int32 ids": "wrong dtype",
}.items():
    plant("route", flaw, cause, router(flaw))


def attender(flaw):
    def core(q, k, v, seen, scale):
        q, k, v = q.float(), k.float(), v.float()
        if flaw == "sees the next key":
            seen = seen | F.pad(seen, (1, -1))
        elif flaw == "sees the last document's end":
            seen = seen | F.pad(seen, (-1, 1))
        elif flaw == "top left":
            seen = seen.tril()
        elif flaw == "drops key 129":
            seen = seen & (torch.arange(seen.shape[-1]) != 128)
        elif flaw == "first head's values":
            v = v[:, :1].expand_as(v)
        scores = q @ k.mT * (q.shape[3] ** -0.5 if flaw == "own scale" else scale)
        if flaw == "TF32":
            scores = scores + (tf32(q.detach()) @ tf32(k.detach()).mT * scale - scores).detach()
        live = seen.any(-1, keepdim=True)
        mask = {"mask of 0": 0, "mask of -10000": -1e4}.get(flaw, -inf)
        scores = scores.masked_fill(~seen & (live | (flaw == "NaN for padding")), mask)
        if flaw == "no maximum":
            return scores.exp() / scores.exp().sum(-1, keepdim=True) * live @ v
        return scores.softmax(-1) * live @ v

    return core


for flaw, cause in {
    "sees the next key": "causal edge is off by one",
    "sees the last document's end": "document's edge is off by one",
    "top left": "top left",
    "drops key 129": "edge.* 129 queries, and passes with 128",
    "first head's values": "several heads",
    "own scale": "scale argument is ignored",
    "mask of 0": "masked with 0",
    "NaN for padding": "sees no key must give zeros",
    "no maximum": "subtract each row's maximum",
}.items():
    plant("attention", flaw, cause, attention_with(attender(flaw)))
for flaw, cause in {"TF32": "TF32", "mask of -10000": "finite number"}.items():
    plant("attention", flaw, cause, attention_with(attender(flaw)), "float32")
for operation, wrap in ("attention", attention_with), ("sparse_attention", sparse_with):
    plant(operation, "no rescaling", "not rescaled", wrap(flash(rescale=False)))
    plant(operation, "sums in bfloat16", "Lost precision", wrap(flash(total_type=torch.bfloat16)))
plant("sparse_attention", "no maximum", "subtract each row's", sparse_with(attender("no maximum")))


@fault("attention", "gradient of k_rope is wrong.*several heads")
def averages_over_heads(q, k, k_rope, v, **options):
    return twins.attention(q, k, with_gradient(k_rope, lambda g: g / q.shape[2]), v, **options)


@fault("attention", "gradient of k_rope is wrong.*several heads")
def sums_over_8_heads(q, k, k_rope, v, **options):
    pieces = zip(*(x.split(8, 2) for x in (q, k, v)), strict=True)
    outputs = [
        twins.attention(q, k, k_rope.detach() if i else k_rope, v, **options)
        for i, (q, k, v) in enumerate(pieces)
    ]
    return torch.cat(outputs, 2)


@fault("attention", "first one's first_keys")
def shares_first_keys(q, k, k_rope, v, scale=None, first_keys=None):
    first_keys = None if first_keys is None else first_keys[:1].expand_as(first_keys)
    return twins.attention(q, k, k_rope, v, scale, first_keys)


@fault("attention", "rotary key is left out")
def forgets_the_rotary_key(q, k, k_rope, v, **options):
    return twins.attention(q, k, 0 * k_rope, v, **options)


@fault("attention", "leaves out the rotary width")
def has_a_wrong_default(q, k, k_rope, v, scale=None, first_keys=None):
    return twins.attention(q, k, k_rope, v, scale or k.shape[3] ** -0.5, first_keys)


@fault("sparse_attention", "Unused slots")
def reads_the_first_latent_for_unused_slots(q, latents, indices, *rest, **options):
    return twins.sparse_attention(q, latents, indices.clamp(min=0), *rest, **options)


@fault("sparse_attention", "may come before used")
def stops_at_an_unused_slot(q, latents, indices, *rest, **options):
    indices = indices.where((indices >= 0).cumprod(2).bool(), -1)
    return twins.sparse_attention(q, latents, indices, *rest, **options)


@fault("index_topk", "weights are left out")
def ignores_the_weights(q, k, weights, *rest, **options):
    return twins.index_topk(q, k, torch.ones_like(weights), *rest, **options)


@fault("index_topk", "Ties must go to the lower")
def prefers_later_keys(q, k, weights, top_k, first_keys=None, last_keys=None):
    keys = k.shape[1]
    own = torch.arange(keys - q.shape[1], keys).int().expand(q.shape[:2])
    first, last = (
        own * 0 if first_keys is None else first_keys,
        own if last_keys is None else last_keys,
    )
    found = twins.index_topk(q, k.flip(1), weights, top_k, keys - 1 - last, keys - 1 - first)
    found = (keys - 1 - found).sort().values
    return found.where(found < keys, -1)


@fault("index_topk", "too few bits", "float32")
def rounds_to_bfloat16(q, k, weights, *rest, **options):
    return twins.index_topk(q.bfloat16(), k.bfloat16(), weights.bfloat16(), *rest, **options)


plant("index_topk", "pads with 0", "must hold -1", lambda *a, **k: twins.index_topk(*a, **k).relu())


@fault("quantize_fp8", "factor of 1.867")
def takes_240_for_the_largest(x, tile, **options):
    values, scales = twins.quantize_fp8(x, tile, **options)
    return (values.float() * 240 / 448).to(values.dtype), scales * (448 / 240)


@fault("quantize_fp8", "tile of zeros")
def divides_zero_by_zero(x, tile, **options):
    values, scales = twins.quantize_fp8(x, tile, **options)
    zero = (scales == 2.0**-126).any() and not x[..., :1, :1].any()
    return (values.float() / (not zero)).to(values.dtype), scales


@fault("quantize_fp8", "rounded to the nearest", "float32")
def rounds_twice(x, tile, **options):
    values, scales = twins.quantize_fp8(x, tile, **options)
    if tile == (1, 128):
        each = scales.repeat_interleave(128, -1)[..., : x.shape[-1]]
        values = (x / each).bfloat16().to(values.dtype)
    return values, scales


@fault("grouped_mm_fp8", "first scale of w along K")
def keeps_one_scale(x, w, *rest, **options):
    return right.fp8_by_steps(x, (w[0], w[1][..., :1].expand_as(w[1])), *rest, **options)


@fault("grouped_mm_fp8", "Lost precision", "float32")
def rounds_its_output_to_bfloat16(*operands, out_dtype=torch.bfloat16):
    return right.fp8_by_steps(*operands).to(out_dtype)
