"""Each kernel against its twin, on drawn sizes and strides. Hypothesis draws the seed too."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsv3_kernels import ops, twins
from dsv3_kernels.contracts import FLOATS
from dsv3_kernels.fp8.formats import BLOCKS, COLUMNS, ROWS
from tests.fp8.oracle import same_bits
from tests.kernels.helpers import DEVICE, TOLERANCES, ends, outcome, poisoned, randn, tiles_of

HAS_FP8 = DEVICE == "cpu" or torch.cuda.get_device_capability() >= (8, 9)
VIEWS = {  # The same values, with other strides. The gaps hold NaN.
    "contiguous": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.nn.functional.pad(x, (16, 16), value=torch.nan)[..., 16:-16],
    "misaligned": lambda x: torch.stack([x * torch.nan, x], -1)[..., 1],
}
views = st.sampled_from(list(VIEWS))
dtypes = st.sampled_from(FLOATS)
seeds = st.integers(0, 2**16)
# Multiples of 16 reach a GPU's fast tiles; the others its general one.
widths = st.sampled_from([16, 32, 48]) | st.integers(0, 70)


def group_sizes(most):
    return st.lists(st.just(0) | st.integers(1, most), min_size=1, max_size=4)


def integers(*size, dtype):
    """So small that float32 sums them exactly, in any order."""
    return torch.randint(-3, 4, size, device=DEVICE).to(dtype)


def assert_equals_twin(function, inputs, upstream):
    """The result and every gradient are the exact ones, rounded once."""
    with poisoned():
        got, _ = outcome(function, ops, inputs, upstream)
    want, _ = outcome(function, twins, [x.double() for x in inputs], upstream)
    for ours, theirs in zip(got, want, strict=True):
        torch.testing.assert_close(ours, theirs.to(ours.dtype), rtol=0, atol=0)


@settings(max_examples=18)
@given(
    group_sizes(20), st.integers(0, 3), widths, widths, dtypes, views, views,
    st.sampled_from([80, 90]), seeds,
)  # fmt: skip
def test_grouped_mm_and_both_gradients(sizes, spare, n, k, dtype, x_view, w_view, arch, seed):
    torch.manual_seed(seed)
    x, upstream = (integers(sum(sizes) + spare, width, dtype=dtype) for width in (k, n))
    x[sum(sizes) :] = upstream[sum(sizes) :] = torch.nan
    inputs = VIEWS[x_view](x), VIEWS[w_view](integers(len(sizes), n, k, dtype=dtype))
    with tiles_of(arch):
        assert_equals_twin(lambda m, x, w: m.grouped_mm(x, w, ends(sizes)), inputs, upstream)


@st.composite
def routers(draw):
    topk_group, members = draw(st.integers(1, 4)), draw(st.integers(1, 11))
    n_group = topk_group + draw(st.sampled_from([1, 2, 3, 0]))
    top_k = draw(st.integers(1, min(topk_group * members, 8)))
    return n_group * members, {
        "top_k": top_k,
        "n_group": n_group,
        "topk_group": topk_group,
        "scoring": draw(st.sampled_from(["sigmoid", "softmax"])),
        "normalize": draw(st.booleans()),
        "scale": 2.5,
    }


@pytest.mark.parametrize("group_score", ["top2", "max"])
@settings(max_examples=15)
@given(st.sampled_from([20, 7, 1, 0]), routers(), st.booleans(), dtypes, views, seeds)
def test_route_and_its_gradient(group_score, tokens, router, biased, dtype, view, seed):
    torch.manual_seed(seed)
    experts, rule = router
    logits = VIEWS[view](randn(tokens, experts, dtype=dtype)).requires_grad_()
    bias = randn(experts) / 4 - 1 if biased else None
    upstream = VIEWS[view](randn(tokens, rule["top_k"]))

    def routed(module):
        weights, chosen = module.route(logits, bias, group_score=group_score, **rule)
        return chosen, weights, *torch.autograd.grad(weights, logits, upstream)

    with tiles_of(90), poisoned():
        got = routed(ops)
    for ours, theirs in zip(got, routed(twins), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=TOLERANCES.get(ours.dtype, 0), atol=1e-5)


@settings(max_examples=15)
@given(
    st.integers(0, 10), st.integers(1, 4), st.integers(1, 9), st.integers(1, 300) | st.just(1030),
    st.booleans(), st.booleans(), dtypes, views, seeds,
)  # fmt: skip
def test_gather_and_combine(tokens, top_k, groups, width, sized, weighted, dtype, view, seed):
    torch.manual_seed(seed)
    ids = torch.randint(-1, groups, (tokens, top_k), device=DEVICE)
    order = twins.sort(ids, groups)
    size = int((ids >= 0).sum()) if sized else ids.numel()
    x, rows = (VIEWS[view](integers(count, width, dtype=dtype)) for count in (tokens, size))
    weights = [integers(tokens, top_k, dtype=torch.float32)] if weighted else []
    with tiles_of(90):
        assert_equals_twin(lambda m, x: m.gather(x, order, size), [x], upstream=rows)
        assert_equals_twin(lambda m, r, *w: m.combine(r, order, *w), [rows, *weights], upstream=x)


@pytest.mark.skipif(not HAS_FP8, reason="this GPU has no FP8")
@pytest.mark.parametrize("tile", [ROWS, COLUMNS, BLOCKS], ids=str)
@settings(max_examples=12)
@given(
    sizes=group_sizes(140), width=st.sampled_from([0, 127, 128, 129]) | st.integers(1, 260),
    grouped=st.booleans(), power_of_two=st.booleans(), gpu_blocks=st.booleans(),
    dtype=dtypes, view=views, seed=seeds,
)  # fmt: skip
def test_quantize_fp8(tile, sizes, width, grouped, power_of_two, gpu_blocks, dtype, view, seed):
    torch.manual_seed(seed)
    x = randn(sum(sizes), width) * (2 * randn(sum(sizes), 1)).exp()
    x = VIEWS[view](x.to(dtype))
    offsets = ends(sizes) if grouped and tile == COLUMNS else None
    options = {"power_of_two": power_of_two, "offsets": offsets}
    with tiles_of(90) if gpu_blocks else nullcontext(), poisoned():
        ours = ops.quantize_fp8(x, tile, **options)
    assert same_bits(ours, twins.quantize_fp8(x, tile, **options))
