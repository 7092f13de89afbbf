import pytest
import torch

from dsv3.backends import get_backend
from dsv3.fp8.backend import Fp8Backend


@pytest.mark.parametrize("view", [torch.t, lambda weight: weight[:8]], ids=["turned", "cut"])
def test_a_view_that_starts_where_its_weight_does_is_not_given_the_weights_copy(view):
    x, weight = torch.randn(2, 16, 16)
    backend = Fp8Backend(get_backend("torch"))
    wanted = backend.linear(x, view(weight))
    backend.copies, backend.sources = [backend.copy_of(weight)], [weight]
    assert torch.equal(backend.linear(x, view(weight)), wanted)
