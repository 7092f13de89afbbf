import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from dsv3_kernels.target import INTERPRETED

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="the kernels are compiled here")


@triton.jit
def square_kernel(x, out, FUNCTION: tl.constexpr, READ: tl.constexpr, WRITE: tl.constexpr):
    at = 8 * tl.arange(0, 8)[:, None] + tl.arange(0, 8)[None, :]
    tl.store(out + WRITE + at, FUNCTION(tl.load(x + READ + at)))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda v: 0.75 * v - tl.trans(v), lambda x: 0.75 * x - x.T),
        (lambda v: v > -v, lambda x: (x > 0).float()),
        (lambda v: tl.dot(v, v), lambda x: x.float() @ x.float()),
        (lambda v: tl.sum(v, 0)[None, :], lambda x: x.sum(0).repeat(8, 1)),
        (lambda v: v.to(tl.float32) / 3, lambda x: x / 3),
        (lambda v: v * 16, lambda x: (x * 16).clamp(-448, 448).to(torch.float8_e4m3fn)),
    ],
    ids=["arithmetic", "comparison", "dot", "sum", "rounding", "saturating fp8"],
)
def test_bfloat16_is_computed_as_numbers_not_as_bits(function, expected):
    x = torch.randint(-99, 99, (8, 8)).bfloat16()
    out = torch.empty_like(expected(x))
    square_kernel[(1,)](x, out, function, 0, 0)
    assert torch.equal(out.float(), expected(x).float())


@pytest.mark.parametrize("shifts", [(1, 0), (-1, 0), (0, 1)])
def test_an_access_outside_a_view_is_caught(shifts):
    x, out = torch.zeros(2, 100)[:, 10:74]
    with pytest.raises(InterpreterError, match="out of bounds"):
        square_kernel[(1,)](x, out, lambda v: v, *shifts)
