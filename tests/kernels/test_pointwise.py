import pytest
import torch

from dsv3_kernels import ops, twins
from tests.kernels.helpers import (
    DEVICE,
    assert_matches_twin,
    every_dtype,
    poisoned,
    randn,
    tiles_of,
)


@every_dtype
@pytest.mark.parametrize(
    "shape", [(2, 9, 24), (13, 1536), (0, 8)], ids=["narrow", "2 parts", "empty"]
)
def test_rms_norm_of_a_slice_matches_the_twin(dtype, shape):
    x = randn(*shape[:-1], shape[-1] + 5, dtype=dtype)[..., :-5]
    with tiles_of(90), poisoned():
        assert_matches_twin(lambda m, x, w: m.rms_norm(x, w, 0.1), x, randn(shape[-1], dtype=dtype))


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
def test_rms_norm_rounds_before_the_weight_as_transformers_does(weight_dtype):
    x, weight = randn(8, 64, dtype=torch.bfloat16), randn(64, dtype=weight_dtype)
    got, want = ops.rms_norm(x, weight, 1e-6), twins.rms_norm(x, weight, 1e-6)
    assert got.dtype == want.dtype
    assert (got != want).float().mean() < 0.01  # Rounding once would change about a quarter.


@every_dtype
def test_swiglu_of_two_halves_matches_the_twin(dtype):
    with tiles_of(90), poisoned():
        assert_matches_twin(lambda m, x: m.swiglu(*x.chunk(2, -1)), randn(2, 3, 2060, dtype=dtype))


def test_swiglu_stays_finite_where_the_exponential_overflows():
    gate = torch.tensor([-200.0, -20, 0, 20, 200], device=DEVICE)
    assert_matches_twin(lambda m, g, u: m.swiglu(g, u), gate, randn(5))


@every_dtype
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("batch", "width", "half"), [(1, 192, 32), (2, 12, 6), (2, 7, 1)])
def test_rotate_matches_the_twin(dtype, interleaved, batch, width, half):
    x, angles = randn(2, 3, 5, width, dtype=dtype).transpose(1, 2), randn(batch, 5, half)
    with tiles_of(90), poisoned():
        assert_matches_twin(lambda m, x: m.rotate(x, angles.cos(), angles.sin(), interleaved), x)


@pytest.mark.parametrize("module", [ops, twins], ids=["triton", "twin"])
@pytest.mark.parametrize(
    ("interleaved", "want"), [(True, [9, -2, 1, 3, 4]), (False, [9, -3, 2, 1, 4])]
)
def test_a_quarter_turn_of_the_first_pair(module, interleaved, want):
    x = torch.tensor([[[[9.0, 1, 2, 3, 4]]]], device=DEVICE)
    sin = torch.tensor([[[1.0, 0]]], device=DEVICE)
    assert module.rotate(x, 1 - sin, sin, interleaved).flatten().tolist() == want
