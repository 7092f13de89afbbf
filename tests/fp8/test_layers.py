"""The FP8 linear and expert layer, against the recipe written out in float64."""

from importlib.util import find_spec

import pytest
import torch

from dsv3.backends import get_backend
from dsv3.backends.main_grad import attach_sink
from dsv3.fp8.backend import Fp8Backend
from tests.fp8 import oracle

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_KERNELS = find_spec("triton") and (
    DEVICE == "cpu" or torch.cuda.get_device_capability() >= (8, 9)
)
# Float32's own rounding tips a value to the next FP8 number now and then, and a GPU's does more
# often. Rounding one operand to FP8 makes a difference of about 2.7e-2.
LIMIT = 2e-3 if DEVICE == "cpu" else 1.5e-2

pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


@pytest.fixture(params=["torch", "triton"] if HAS_KERNELS else ["torch"])
def backend(request):
    return Fp8Backend(get_backend(request.param))


def randn(*size):
    return torch.randn(size, device=DEVICE)


def layer_inputs(tokens=150, hidden=144, width=136):
    """Expert 1 is idle, expert 0 has two tiles of rows, and some pairs are skipped."""
    ids = torch.stack([torch.zeros(tokens), torch.randint(2, 4, (tokens,))], 1).long().to(DEVICE)
    ids[::7, 1] = -1
    stacks = [randn(4, *shape) / 12 for shape in [(width, hidden)] * 2 + [(hidden, width)]]
    return randn(tokens, hidden), randn(tokens, 2), ids, *stacks


def results(function, inputs, dy):
    inputs = [t.detach().requires_grad_(t.is_floating_point()) for t in inputs]
    y = function(*inputs)
    return y, *torch.autograd.grad(y, [t for t in inputs if t.requires_grad], dy)


def test_linear_rounds_each_operand_of_its_three_products(backend):
    x, w, dy = randn(131, 200), randn(136, 200), randn(131, 136, 2)[..., 0]
    found = results(backend.linear, (x, w), dy)
    assert max(map(oracle.distance, found, oracle.linear(x, w, dy))) < LIMIT / 10
    assert 2e-2 < oracle.distance(found[0], x.double() @ w.double().T) < 6e-2


@pytest.mark.parametrize("counted", [pytest.param(False, marks=pytest.mark.slow), True])
def test_experts_follow_the_recipe(backend, counted):
    inputs = layer_inputs()
    dy, pairs = randn(*inputs[0].shape, 2)[..., 0], int((inputs[2] >= 0).sum()) if counted else None
    found = results(lambda *given: backend.experts(*given, pairs), inputs, dy)
    assert max(map(oracle.distance, found, oracle.experts(*inputs, dy))) < LIMIT
    assert not any(gradient[1].any() for gradient in found[3:])
    with torch.no_grad():
        assert torch.equal(backend.experts(*inputs, pairs), found[0])


def test_no_tokens_give_zero_gradients(backend):
    inputs = layer_inputs(0, 16, 16)
    found = results(backend.experts, inputs, inputs[0])
    found += results(backend.linear, (inputs[0], inputs[3][0]), inputs[0])
    assert found[0].shape == (0, 16) and not any(t.any() for t in found)


def test_a_nan_reaches_its_own_token_only(backend):
    x, *rest = layer_inputs(9, 16, 16)
    x[4, 3] = torch.nan
    assert backend.experts(x, *rest).isnan().any(1).tolist() == [n == 4 for n in range(9)]


def test_sinks_get_the_gradients_later_and_backward_keeps_only_fp8(backend):
    x, weights, ids, *stacks = layer_inputs(40, 256, 128)
    dense, dy, jobs, kept = randn(256, 256), randn(40, 256), [], []

    def both(x, weights, dense, *stacks):
        return backend.linear(backend.experts(x, weights, ids, *stacks), dense)

    want = results(both, (x, weights, dense, *stacks), dy)[3:]
    buffers = [torch.zeros_like(w) for w in (dense, *stacks)]
    for w, buffer in zip((dense, *stacks), buffers, strict=True):
        attach_sink(w.requires_grad_(), lambda add, buffer=buffer: jobs.append((add, buffer)))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        both(x.requires_grad_(), weights, dense, *stacks).backward(dy)
    assert dense.grad is None and len(jobs) == 4 and not any(b.any() for b in buffers)
    for add, buffer in jobs:
        add(buffer)
    assert max(map(oracle.distance, buffers, want)) < 1e-6
    activations = sum(t.nbytes for t in kept if all(t is not w for w in (dense, *stacks)))
    assert activations < 1.1 * (2 * 40 * 256 + 2 * 80 * 128)  # A byte each: two inputs, g and u.


def test_an_input_changed_in_place_is_quantised_anew(backend):
    x, w = randn(4, 16), randn(8, 16)
    before = backend.linear(x, w)
    assert torch.equal(backend.linear(x.mul_(2), w), 2 * before)
    assert torch.equal(backend.linear(x[2:], w), 2 * before[2:])
