import pytest
import torch

from dsv3_kernels import ops, twins
from dsv3_kernels.conformance.grouped import GroupedMm
from dsv3_kernels.conformance.strides import LAYOUTS
from tests.kernels.helpers import (
    Calls,
    assert_conforms,
    assert_near,
    case_of,
    ends,
    every_case,
    every_dtype,
    randn,
    tiles_of,
)


@every_case("grouped_mm")
def test_it_conforms(operation, case):
    assert_conforms(operation, case)


@every_dtype
@pytest.mark.parametrize(
    "name", ["empty experts", "all rows on one expert", "odd sizes", "no rows", "single columns"]
)
def test_a_gpus_tiles_on_few_rows_and_odd_sizes(name, dtype):
    with tiles_of(90):
        assert_conforms("grouped_mm", case_of("grouped_mm", name, dtype))


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("name", ["NaN past the last offset", "NaN in one row"])
def test_a_gpus_tiles_do_not_spread_a_nan(name, arch):
    with tiles_of(arch):
        assert_conforms("grouped_mm", case_of("grouped_mm", name, torch.float16))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gpus_tiles_on_strided_operands(layout):
    with tiles_of(90):
        assert_conforms("grouped_mm", case_of("grouped_mm", f"strides: {layout}"))


@pytest.mark.parametrize(
    ("arch", "choice", "sizes"),
    [(90, choice, [131, 0, 170]) for choice in range(4)]
    + [(80, 0, [131, 0, 170]), (90, 0, [70, 0, 9]), (90, 0, [17, 0, 1]), (80, 0, [17, 0, 1])],
)
def test_every_tile_stops_at_its_groups_end(arch, choice, sizes):
    with tiles_of(arch, choice):
        case = GroupedMm(groups=tuple(sizes), n=272, k=80, spare=3, dtype=torch.bfloat16)
        assert_conforms("grouped_mm", case)


def test_bands_of_tiles_cover_a_tall_group_once():
    with tiles_of(90):
        assert_conforms("grouped_mm", GroupedMm(groups=(3, 650), n=80, k=16))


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
