import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dsv3_kernels import ops, twins
from tests.kernels.helpers import DEVICE, assert_near, outcome, poisoned, randn, tiles_of

both = pytest.mark.parametrize("module", [ops, twins], ids=["triton", "twin"])


def assert_sorted(order, ids, groups):
    flat = [i if 0 <= i < groups else groups for i in ids.flatten().tolist()]
    pairs = sorted(range(len(flat)), key=flat.__getitem__)
    rows = {pair: row for row, pair in enumerate(pairs) if flat[pair] < groups}
    assert order.pairs.tolist() == pairs
    assert order.offsets.tolist() == [sum(i <= group for i in flat) for group in range(groups)]
    assert order.rows.flatten().tolist() == [rows.get(pair, -1) for pair in range(len(flat))]
    assert {part.dtype for part in order} == {torch.int32}


@both
@given(tokens=st.integers(0, 40), top_k=st.integers(1, 6), groups=st.sampled_from([1, 3, 16, 160]))
def test_sort_is_stable_and_skips_what_is_in_no_group(module, tokens, top_k, groups):
    ids = torch.randint(-1, groups + 1, (tokens, top_k), device=DEVICE)
    with tiles_of(90), poisoned():
        assert_sorted(module.sort(ids, groups), ids, groups)


def test_sort_joins_more_runs_than_one_block_holds():
    ids = torch.randint(-1, 384, (6, 60), device=DEVICE, dtype=torch.int32).T
    with tiles_of(90), poisoned():
        assert_sorted(ops.sort(ids, 384), ids, 384)


@both
def test_counts_257_and_256_differ(module):
    ids = (torch.arange(513, device=DEVICE) % 2)[:, None]
    assert module.sort(ids, 2).offsets.tolist() == [257, 513]


@both
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("sized", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_there_and_back_equals_the_sum_over_choices(module, dtype, sized, weighted):
    ids = torch.randint(-1, 5, (7, 3), device=DEVICE)
    ids[2] = -1
    size = int((ids >= 0).sum()) if sized else None
    inputs = [randn(1030, 7, dtype=dtype).T, *[randn(7, 3, dtype=dtype)] * weighted]

    def moved(m, x, weights=None):
        order = m.sort(ids, 5)
        return m.combine(m.gather(x, order, size).sin(), order, weights)

    def direct(_, x, weights=1):
        return x.sin() * ((ids >= 0) * weights).sum(1, keepdim=True)

    with tiles_of(90), poisoned():
        got, upstream = outcome(moved, module, inputs)
    want, _ = outcome(direct, None, [x.double() for x in inputs], upstream)
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype == dtype
        assert_near(ours, theirs, dtype)


@both
def test_nan_in_skipped_rows_and_weights_reaches_nothing(module):
    ids = torch.tensor([[1, -1], [-1, -1], [0, 1]], device=DEVICE)
    order, rows, weights = module.sort(ids, 2), randn(6, 8), randn(3, 2).where(ids >= 0, torch.nan)
    rows[3:] = torch.nan
    results, _ = outcome(lambda m, r, w: m.combine(r, order, w), module, [rows, weights])
    assert all(result.isfinite().all() for result in results)
    assert not module.gather(randn(3, 8), order)[3:].any()


@both
def test_combine_sums_in_float32(module):
    order = module.sort(torch.arange(5, device=DEVICE)[None], 5)
    rows = torch.tensor([[256.0], [1], [1], [1], [1]], device=DEVICE).bfloat16()
    assert module.combine(rows, order).item() == 260


@both
@pytest.mark.parametrize("tokens", [0, 3])
def test_nothing_to_move_gives_zeros(module, tokens):
    order = module.sort(torch.full((tokens, 2), -1, device=DEVICE), 4)
    with poisoned():
        results, _ = outcome(
            lambda m, x, w: m.combine(m.gather(x, order, 0), order, w),
            module,
            [randn(tokens, 8), randn(tokens, 2)],
        )
    assert [r.tolist() for r in results] == [[[0] * n] * tokens for n in (8, 8, 2)]
