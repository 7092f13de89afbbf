"""`attention` and its twin, beside the definition in float64."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dsv3_kernels
from dsv3_kernels import ops, twins
from dsv3_kernels.conformance.strides import LAYOUTS
from dsv3_kernels.flash import tiles
from dsv3_kernels.target import INTERPRETED, Target, pinned
from tests.kernels.attention_cases import (
    GLM,
    LIMITS,
    TINY,
    V3,
    Sdpa,
    check,
    documents,
    error,
    gradients,
    problem,
    sized,
    with_first_keys,
)
from tests.kernels.helpers import (
    DEVICE,
    Calls,
    assert_conforms,
    case_of,
    every_case,
    tiles_of,
)

BF16, LEAST = torch.bfloat16, (16, 0, 16)
GPU_TILES = (80, V3, 0), (89, TINY, 0), (90, V3, 0), (90, V3, 1), (90, GLM, 0), (100, TINY, 0)
both = pytest.mark.parametrize("module", [ops, twins], ids=["kernel", "twin"])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@every_case("attention")
def test_it_conforms(operation, case):
    assert_conforms(operation, case)


@both
@pytest.mark.parametrize(
    ("widths", "dtype"),
    [(V3, BF16), (GLM, BF16), *((TINY, dtype) for dtype in LIMITS)]
    + [slow(widths, dtype) for widths in (V3, GLM) for dtype in (torch.float32, torch.float16)],
    ids=str,
)
def test_output_and_gradients_at_each_models_widths(module, widths, dtype):
    check(sized(2, 37, 37, 2, widths, dtype), module)


@pytest.mark.parametrize(
    ("arch", "widths", "choice", "packed"),
    [(*case, True) for case in GPU_TILES] + [slow(*case, False) for case in GPU_TILES],
    ids=str,
)
def test_a_gpus_tiles_on_odd_lengths_after_a_prefix(arch, widths, choice, packed):
    options = {"mask": "documents", "starts": (1, 71, 72, 73, 264, 265)} if packed else {}
    with tiles_of(arch, choice), patch.object(tiles, "LONG", 0):
        check(sized(1, 259, 301, 1, widths, BF16, **options))


@pytest.mark.parametrize(
    "name",
    [
        "tile edges: 65 keys",
        "tile edges: 129 keys",
        "documents at tile edges",
        "documents of 1 and 299",
        "left padding",
        "no rotary key",
        "wide values",
        "odd sizes",
    ],
)
def test_a_gpus_tiles_at_their_edges(name):
    with tiles_of(90):
        check(case_of("attention", name, torch.float16))


def test_one_hidden_key_and_widths_that_are_padded():
    first_keys = torch.tensor([[0, 1, 1, 1]], dtype=torch.int32)
    with tiles_of(90):
        check(with_first_keys(sized(1, 4, 200, 1, LEAST, torch.float16), first_keys))
        check(sized(1, 9, 11, 1, (96, 32, 48), BF16))


def test_several_bands_of_heads():
    with tiles_of(90), patch.object(tiles, "L2_BYTES", 2 * 140 * 32 * 2):
        check(sized(1, 140, 140, 5, LEAST, torch.float16))


@pytest.mark.parametrize(("queries", "keys", "timed"), [(2047, 2047, 0), (3, 2048, 2)])
def test_tiles_are_timed_only_for_many_keys(queries, keys, timed):
    inputs = [x.to("meta") for x in problem(1, queries, keys, 1, LEAST, BF16)]
    with (
        pinned(Target(90)),
        patch.object(Target, "launch"),
        patch.object(Target, "choose", side_effect=lambda key, tiles, trial: tiles[0]) as choose,
        torch.autograd.set_multithreading_enabled(False),
    ):
        gradients(ops, inputs)
    assert choose.call_count == timed


def test_first_keys_need_not_rise_or_be_in_range():
    first_keys = torch.randint(-20, 230, (2, 150), dtype=torch.int32)
    first_keys[0, :2] = torch.tensor([-(2**31), 2**31 - 1])
    with tiles_of(90):
        check(with_first_keys(sized(2, 150, 200, 1, TINY, BF16), first_keys))


@both
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("scores far below zero", torch.float32), *(("huge scores", dtype) for dtype in LIMITS)],
    ids=str,
)
def test_large_scores_stay_in_float32(module, name, dtype):
    check(case_of("attention", name, dtype), module)


@pytest.mark.parametrize("case", ["values with an offset", "large scores from a common key"])
def test_where_16_bits_lose_the_gradient_the_error_is_near_sdpas(case):
    q, k, k_rope, v = problem(1, 70, 70, 2, TINY, BF16)
    offset = case == "values with an offset"
    inputs = [q, k, k_rope, v + 30] if offset else [q * 4, k + 200, k_rope, v]
    grad = torch.randn_like(v)
    wanted = gradients(twins, [x.double() for x in inputs], grad=grad)
    ours, theirs = (
        max(map(error, gradients(module, inputs, grad=grad), wanted)) for module in (ops, Sdpa)
    )
    assert ours <= 2 * theirs


def test_the_twin_stays_in_float32_under_autocast():
    inputs = problem(1, 20, 20, 2, TINY)
    with torch.autocast(DEVICE, BF16):
        out = twins.attention(*inputs)
    assert torch.equal(out, twins.attention(*inputs))


@both
@pytest.mark.parametrize("scale", [-0.3, 0])
def test_a_scale_that_is_negative_or_zero(module, scale):
    check(sized(1, 20, 31, 2, TINY, scale=scale), module)


@settings(max_examples=4)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 12), st.integers(0, 9), st.integers(1, 2)),
    st.tuples(st.sampled_from([0, 1, 24, 70]), st.sampled_from([1, 6]), st.sampled_from([1, 67])),
    st.sampled_from(list(LAYOUTS)),
)
def test_any_widths_and_strides(sizes, widths, layout):
    batch, queries, prefix, heads = sizes
    with tiles_of(90):
        check(sized(batch, queries, queries + prefix, heads, widths, layout=layout))


@both
@pytest.mark.parametrize("sizes", [(0, 4, 4, 2), (2, 0, 0, 2), (2, 4, 4, 0)], ids=str)
def test_no_sequences_no_keys_or_no_heads(module, sizes):
    check(sized(*sizes, TINY), module)


def test_the_twins_blocks_of_queries_change_nothing():
    with patch.dict(twins.attention.__globals__, MOST_SCORES=2 * 2 * 30 * 5):
        check(sized(2, 23, 30, 2, TINY, mask="documents", starts=(9,)), twins)


def test_the_rotary_keys_gradient_is_summed_over_heads_in_float32():
    """Two heads' large shares nearly cancel. Rounding each would lose what is left."""
    q, k, k_rope, v = problem(1, 32, 32, 1, TINY, BF16)
    q, k, v = (x.repeat(1, 1, 2, 1) for x in (q, k, v))
    k_rope.zero_()  # So the queries' rotary part changes no score, and both heads have one dS.
    q[:, 1::2, 1, 32:] *= -1
    q[:, 1::2, :, 32:] *= 4096
    grad = torch.randn_like(v[:, :, :1]).expand_as(v)
    found = gradients(ops, [q, k, k_rope, v], grad=grad)[3]
    q[:, 1::2, :, 32:] = 0
    assert error(found, gradients(ops, [q, k, k_rope, v], grad=grad)[3]) <= LIMITS[BF16]


def test_backward_keeps_the_inputs_the_output_and_one_float_for_each_query_and_head():
    q = torch.empty(1, 4096, 128, 192, dtype=BF16, device="meta", requires_grad=True)
    kv, k_rope = q.new_empty(1, 4096, 128, 256), q.new_empty(1, 4096, 64)
    kept = []
    hooks = torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None)
    with hooks, Calls() as calls:
        out = dsv3_kernels.attention(q, kv[..., :128], k_rope, kv[..., 128:])
    given = {x.untyped_storage() for x in (q, kv, k_rope, out)}
    others = [x for x in kept if x.untyped_storage() not in given]
    assert [(x.dtype, x.numel()) for x in others] == [(torch.float32, 4096 * 128)]
    assert calls.names == ["attention"]


def test_keys_that_need_no_gradient_cost_no_launch():
    q, *rest = problem(1, 5, 5, 1, TINY)
    with Calls() as calls:
        ops.attention(q.requires_grad_(), *rest).backward(torch.ones_like(rest[2]))
    assert "attention_query_grad" in calls.names
    assert "attention_key_grad" not in calls.names


def test_a_second_derivative_is_refused():
    q, *rest = problem(1, 5, 5, 1, TINY)
    out = ops.attention(q.requires_grad_(), *rest)
    with pytest.raises(RuntimeError, match="differentiated once"):
        torch.autograd.grad(out.sum(), q, create_graph=True)


def visits(tokens, first_keys):
    """For each kernel on sm_90's tiles: the scores that it makes, and those that it masks."""
    from triton.runtime.interpreter import interpreter_builder as builder

    counts, launch, exp2, select = {}, Target.launch, builder.create_exp2, builder.create_select

    def launching(self, kernel, *args, **options):
        now[:] = counts.setdefault(kernel.__name__, [0, 0]), (options.get("BM"), options.get("BN"))
        launch(self, kernel, *args, **options)

    def counting(slot, stock):
        def call(*operands):
            now[0][slot] += operands[0].data.size * (operands[0].data.shape == now[1])
            return stock(*operands)

        return call

    now = []
    with (
        tiles_of(90),
        patch.object(Target, "launch", launching),
        patch.object(builder, "create_exp2", counting(0, exp2)),
        patch.object(builder, "create_select", counting(1, select)),
    ):
        gradients(ops, problem(1, tokens, tokens, 1, LEAST, BF16), first_keys)
    return [count for name, count in counts.items() if "viewers" not in name]


def triangle(tokens):
    """The scores in the blocks of 128 on and below the diagonal."""
    return tokens * (tokens + 128) // 2


@pytest.mark.skipif(not INTERPRETED, reason="counts the interpreter's operations")
def test_hidden_tiles_are_skipped_and_only_the_diagonal_is_masked():
    assert visits(512, None) == [[triangle(512), 512 * 128]] * 3
    assert visits(512, documents([[256, 256]])) == [[2 * triangle(256), 512 * 128]] * 3


@pytest.mark.slow
@pytest.mark.skipif(not INTERPRETED, reason="counts the interpreter's operations")
def test_32_documents_in_32768_tokens_visit_a_twentieth_of_the_tiles():
    lengths = [1024 + 37, 1024 - 37] * 16  # Half of their edges cut tiles.
    shares = [made / triangle(32768) for made, _ in visits(32768, documents([lengths]))]
    print(shares)
    assert len(shares) == 3 and 0.03 < min(shares) <= max(shares) <= 0.05


@both
def test_mistakes_are_named(module):
    q, k, k_rope, v = problem(2, 4, 6, 2, TINY)
    for wrong in (
        (q, k, k_rope[:, :, None], v),
        (q, k[:, :, :1], k_rope, v),
        (q[..., 1:], k, k_rope, v),
        (q, k, k_rope.half(), v),
        (q, k, k_rope, v[:, 1:]),
    ):
        with pytest.raises(ValueError, match=r"need q \[B, S, H, N\+R\]"):
            module.attention(*wrong)
    with pytest.raises(ValueError, match="4 queries and only 3 keys"):
        module.attention(q, k[:, :3], k_rope[:, :3], v[:, :3])
    with pytest.raises(ValueError, match=r"first_keys must be int32 \[2, 4\].* not int64"):
        module.attention(q, k, k_rope, v, first_keys=torch.zeros(2, 4, device=DEVICE).long())
    with pytest.raises(TypeError, match="scale must be a number"):
        module.attention(q, k, k_rope, v, "0.1")
