import pytest
import torch

import dsv3_kernels
from dsv3_kernels import ops, twins
from tests.kernels.helpers import (
    Calls,
    assert_matches_twin,
    assert_near,
    ends,
    every_dtype,
    poisoned,
    randn,
    tiles_of,
)

# Tokens an expert in a real layer of 256, of which 19 were used; the zeros at the end are left out.
SKEWED = [0, 872, 0, 874, 0, 876, 0, 903, 0, 906, 0, 883, 0, 887, 0, 799, 0, 888, 0, 827, 0, 803]
SKEWED += [2048, 480, 0, 174, 0, 52, 0, 14, 0, 2, 0, 0, 2048, 0, 0, 0, 0, 0, 2048]


def check(sizes, n, k, dtype=torch.float32, spare=0):
    x, w = randn(sum(sizes) + spare, k, dtype=dtype), randn(len(sizes), n, k, dtype=dtype)
    with poisoned():
        return assert_matches_twin(lambda m, x, w: m.grouped_mm(x, w, ends(sizes)), x, w)


@every_dtype
@pytest.mark.parametrize(
    ("sizes", "n", "k"),
    [([0, 0, 70], 16, 32), ([1], 24, 1025), ([0, 0], 16, 16), ([1, 0, 0, 2] * 3, 1, 1)],
    ids=["all on one expert", "odd sizes", "no rows", "single columns"],
)
def test_matches_the_twin(sizes, n, k, dtype):
    with tiles_of(90):
        check(sizes, n, k, dtype)


@every_dtype
def test_empty_expert_gets_zero_weight_grad(dtype):
    _, _, d_w = check([0, 5, 0, 3], 16, 32, dtype)
    assert not d_w[::2].any()


def test_skewed_routing():
    check(SKEWED + [0] * (256 - len(SKEWED)), 16, 16)


@pytest.mark.parametrize("experts", [160, 384, 600])
def test_no_power_of_two_of_experts_is_assumed(experts):
    sizes = [2 * (e % 53 == 0 or e == experts - 1) for e in range(experts)]
    x, w = randn(sum(sizes), 8), randn(experts, 8, 8)
    want = dsv3_kernels.twins.grouped_mm(x, w, ends(sizes))
    assert_near(dsv3_kernels.grouped_mm(x, w, ends(sizes)), want, torch.float32)


@pytest.mark.parametrize(
    ("arch", "choice", "sizes"),
    [(90, choice, [131, 0, 170]) for choice in range(4)]
    + [(80, 0, [131, 0, 170]), (90, 0, [70, 0, 9]), (90, 0, [17, 0, 1]), (80, 0, [17, 0, 1])],
)
def test_every_tile_stops_at_its_groups_end(arch, choice, sizes):
    with tiles_of(arch, choice):
        y, d_x, _ = check(sizes, 272, 80, torch.bfloat16, spare=3)
    assert not y[-3:].any()
    assert not d_x[-3:].any()


def test_bands_of_tiles_cover_a_tall_group_once():
    with tiles_of(90):
        check([3, 650], 80, 16)


@pytest.mark.parametrize("arch", [80, 90])
def test_nan_past_the_last_offset_or_in_a_neighbour_does_not_spread(arch):
    x, w, upstream = (randn(*s, dtype=torch.float16) for s in [(20, 32), (2, 16, 32), (20, 16)])
    x[:5] = x[12:] = upstream[:5] = upstream[12:] = torch.nan
    with tiles_of(arch):
        y = ops.grouped_mm(x.requires_grad_(), w.requires_grad_(), ends([5, 7]))
        y.backward(upstream)
    assert all(result.isfinite().all() for result in (y[5:], x.grad[5:], w.grad[1]))


@pytest.mark.parametrize("view", ["transposed", "sliced", "misaligned", "expanded"])
def test_strided_operands(view):
    x, w = randn(48, 96, dtype=torch.bfloat16), randn(2, 32, 96, dtype=torch.bfloat16)
    x, w = {
        "transposed": (x.T.contiguous().T, w.mT.contiguous().mT),
        "sliced": (x[:, 16:48], w[:, 16:, 32:64]),
        "misaligned": (x[:, 1:33], w[..., ::3]),
        "expanded": (x[:1].expand(48, 96), w[:1].expand(2, 32, 96)),
    }[view]
    with tiles_of(90):
        assert_matches_twin(lambda m, x, w: m.grouped_mm(x, w, ends([30, 18])), x, w)
        assert_matches_twin(lambda m, x, w: m.grouped_mm(x, w, ends([30, 18])).sum(0), x, w)


def test_offsets_beyond_the_rows_touch_no_other_memory():
    x, w = randn(6, 8), randn(3, 4, 8)
    y = ops.grouped_mm(x, w, ends([-5, 9, 1000]))
    assert_near(y, torch.cat([x[:4] @ w[1].T, x[4:] @ w[2].T]), torch.float32)


@pytest.mark.parametrize(("wanted", "op"), [(0, "grouped_mm"), (1, "weight_grad")])
def test_one_gradient_does_not_compute_the_other(wanted, op):
    leaves = randn(6, 8).requires_grad_(), randn(2, 4, 8).requires_grad_()
    y, upstream = ops.grouped_mm(*leaves, ends([2, 4])), randn(6, 4)
    with Calls() as seen:
        torch.autograd.grad(y, leaves[wanted], upstream)
    assert seen.names == [op]


def test_a_second_derivative_is_refused_not_wrong():
    x = randn(6, 8).requires_grad_()
    y = ops.grouped_mm(x, randn(2, 4, 8), ends([2, 4]))
    with pytest.raises(RuntimeError, match="once only"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_a_forward_mode_derivative_is_refused_not_zero():
    x, w, offsets = randn(6, 8), randn(2, 4, 8), ends([2, 4])
    for function, at in [
        (lambda x: ops.grouped_mm(x, w, offsets), x),
        (lambda w: ops.grouped_mm(x, w, offsets), w),
        (lambda x: ops.route(x, None, top_k=2)[0], x),
    ]:
        with pytest.raises(ValueError, match="forward-mode"):
            torch.func.jvp(function, (at,), (at,))


def test_mistakes_are_named():
    x, w, offsets = randn(6, 8), randn(2, 4, 8), ends([2, 4])
    for message, arguments in {
        "int32": (x, w, offsets.long()),
        r"w \[E, N, K\]": (x, w.mT, offsets),
        "cast": (x.half(), w, offsets),
        "float64": (x.double(), w.double(), offsets),
        "one device": (x, w, offsets.to("meta")),
        "one expert": (x, w[:0], offsets[:0]),
        "not a list": (x, w, [2, 6]),
        "offsets must be a tensor": (x, w, None),
        "w must be a tensor": (x, list(w), offsets),
        "x must be a tensor": (x.cpu().numpy(), w, offsets),
        "x must be a dense": (x.to_sparse(), w, offsets),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            ops.grouped_mm(*arguments)


def test_the_twin_refuses_sizes_in_place_of_offsets():
    with pytest.raises(ValueError, match="cumulative sum"):
        twins.grouped_mm(torch.ones(10, 2), torch.ones(3, 2, 2), torch.tensor([4, 0, 6]).int())
