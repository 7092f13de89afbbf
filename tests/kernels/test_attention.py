"""`attention` and its twin, beside the definition in float64."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dsv3_kernels
from dsv3_kernels import ops, twins
from dsv3_kernels.flash import tiles
from dsv3_kernels.target import INTERPRETED, Target, pinned
from tests.kernels.attention_cases import (
    GLM,
    LIMITS,
    TINY,
    V3,
    Definition,
    Sdpa,
    check,
    documents,
    error,
    gradients,
    problem,
)
from tests.kernels.helpers import DEVICE, Calls, every_dtype, poisoned, tiles_of

BF16, LEAST = torch.bfloat16, (16, 0, 16)
GPU_TILES = (80, V3, 0), (89, TINY, 0), (90, V3, 0), (90, V3, 1), (90, GLM, 0), (100, TINY, 0)
both = pytest.mark.parametrize("module", [ops, twins], ids=["kernel", "twin"])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@both
@pytest.mark.parametrize(
    ("widths", "dtype"),
    [(V3, BF16), (GLM, BF16), *((TINY, dtype) for dtype in LIMITS)]
    + [slow(widths, dtype) for widths in (V3, GLM) for dtype in (torch.float32, torch.float16)],
    ids=str,
)
def test_output_and_gradients_at_each_models_widths(module, widths, dtype):
    check(problem(2, 37, 37, 2, widths, dtype), module=module)


@pytest.mark.parametrize(
    ("arch", "widths", "choice", "packed"),
    [(*case, True) for case in GPU_TILES] + [slow(*case, False) for case in GPU_TILES],
    ids=str,
)
def test_a_gpus_tiles_on_odd_lengths_after_a_prefix(arch, widths, choice, packed):
    first_keys = documents([[1, 70, 1, 1, 191, 1, 36]])[:, -259:] if packed else None
    with tiles_of(arch, choice), poisoned(), patch.object(tiles, "LONG", 0):
        check(problem(1, 259, 301, 1, widths, BF16), first_keys)


@pytest.mark.parametrize(
    ("queries", "keys", "first_keys"),
    [
        (3, 65, None),
        (3, 129, None),
        (4, 200, [0, 1, 1, 1]),
        (300, 300, [0] * 127 + [127] * 173),
        (300, 300, [0] + [1] * 299),
    ],
    ids=["65 keys", "129 keys", "one hidden key", "documents of 127 and 173", "of 1 and 299"],
)
def test_edges_that_are_one_key_from_a_tiles(queries, keys, first_keys):
    first_keys = first_keys and torch.tensor([first_keys], dtype=torch.int32, device=DEVICE)
    with tiles_of(90), poisoned():
        check(problem(1, queries, keys, 1, LEAST, torch.float16), first_keys)


def test_several_bands_of_heads():
    with tiles_of(90), poisoned(), patch.object(tiles, "L2_BYTES", 2 * 140 * 32 * 2):
        check(problem(1, 140, 140, 5, LEAST, torch.float16))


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


@both
def test_one_token_documents_give_their_own_values_and_no_gradient_to_the_scores(module):
    inputs = problem(2, 70, 70, 2, TINY)
    out, d_q, d_k, d_rope, _ = gradients(module, inputs, documents([[1] * 70] * 2))
    torch.testing.assert_close(out, inputs[3], rtol=1e-6, atol=0)
    assert max(d.abs().max() for d in (d_q, d_k, d_rope)) < 1e-5


@both
def test_left_padding_sees_nothing_and_gives_zeros(module):
    inputs = problem(2, 150, 150, 2, TINY, BF16)
    first_keys = torch.tensor([[140], [3]], dtype=torch.int32, device=DEVICE).expand(2, 150)
    with tiles_of(90), poisoned():
        found = check(inputs, first_keys, module)
    assert not any(x[0, :140].any() or x[1, :3].any() for x in found)


def test_first_keys_need_not_rise_or_be_in_range():
    first_keys = torch.randint(-20, 230, (2, 150), dtype=torch.int32, device=DEVICE)
    first_keys[0, :2] = torch.tensor([-(2**31), 2**31 - 1])
    with tiles_of(90), poisoned():
        check(problem(2, 150, 200, 1, TINY, BF16), first_keys)


@both
@every_dtype
def test_large_scores_do_not_overflow(module, dtype):
    q, k, k_rope, v = problem(1, 70, 70, 2, TINY, dtype)
    check([q * 6, k * 6, k_rope * 6, v], module=module)  # Scores reach ±150.


@both
def test_scores_that_are_all_far_below_zero(module):
    q, k, k_rope, v = problem(1, 70, 70, 2, TINY)
    q[..., -1], k_rope[..., -1] = 32, -32  # All are near -150.
    check([q, k, k_rope, v], module=module)


@pytest.mark.parametrize("case", ["values with an offset", "large scores from a common key"])
def test_where_16_bits_lose_the_gradient_the_error_is_near_sdpas(case):
    q, k, k_rope, v = problem(1, 70, 70, 2, TINY, BF16)
    offset = case == "values with an offset"
    inputs = [q, k, k_rope, v + 30] if offset else [q * 4, k + 200, k_rope, v]
    grad = torch.randn_like(v)
    wanted = gradients(Definition, [x.double() for x in inputs], grad=grad)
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
@pytest.mark.parametrize("scale", [0.135234, -0.3, 0])
def test_any_scale(module, scale):
    check(problem(1, 20, 31, 2, TINY), module=module, scale=scale)


@settings(max_examples=4)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 12), st.integers(0, 9), st.integers(1, 2)),
    st.tuples(st.sampled_from([0, 1, 24, 70]), st.sampled_from([1, 6]), st.sampled_from([1, 67])),
    st.permutations(range(4)),
)
def test_any_widths_and_strides(sizes, widths, order):
    batch, queries, prefix, heads = sizes
    inputs = problem(batch, queries, queries + prefix, heads, widths)
    back = [order.index(i) for i in range(4)]
    inputs = [x.permute(order).contiguous().permute(back) if x.ndim == 4 else x for x in inputs]
    with tiles_of(90), poisoned():
        check(inputs)


@pytest.mark.parametrize("widths", [(48, 0, 16), (96, 32, 48), (16, 16, 272)], ids=str)
def test_no_rotary_key_and_widths_that_are_padded_or_wide(widths):
    with tiles_of(90), poisoned():
        check(problem(1, 9, 11, 1, widths, BF16))


def test_keys_shared_by_heads_and_the_gradient_of_a_sum():
    q, k, k_rope, v = (x.requires_grad_() for x in problem(1, 20, 20, 3, TINY))
    found = []
    for module in ops, twins:
        out = module.attention(q, k[:, :, :1].expand_as(k), k_rope, v)
        found.append(torch.autograd.grad(out.sum(), [q, k, k_rope, v]))
    torch.testing.assert_close(*found, rtol=0, atol=2e-5)


@pytest.mark.skipif(DEVICE != "cpu", reason="only a CPU leaves untouched memory unallocated")
def test_rows_past_2_to_the_31_elements():
    q, k, k_rope, v = problem(1, 3, 3, 1, TINY, BF16)
    far = torch.empty(2**31 + 64, dtype=BF16).as_strided(k.shape, (0, 2**30, 0, 1)).copy_(k)
    check([q, far, k_rope, v])


@both
@pytest.mark.parametrize("sizes", [(0, 4, 4, 2), (2, 0, 4, 2), (2, 0, 0, 2), (2, 4, 4, 0)], ids=str)
def test_nothing_to_do_gives_zero_gradients(module, sizes):
    inputs = problem(*sizes, TINY)
    with poisoned():
        out, *found = gradients(module, inputs)
    assert out.shape == (sizes[0], sizes[1], sizes[3], TINY[2])
    assert all(torch.equal(d, torch.zeros_like(x)) for d, x in zip(found, inputs, strict=True))


def test_the_twins_blocks_of_queries_change_nothing():
    with patch.dict(twins.attention.__globals__, MOST_SCORES=2 * 2 * 30 * 5):
        check(problem(2, 23, 30, 2, TINY), documents([[9, 21], [30]])[:, -23:], twins)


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
