"""On a GPU, at the published models' sizes. Only here can a race or a miscompiled tile show."""

import pytest
import torch

from dsv3_kernels import ops, twins
from dsv3_kernels.conformance.grouped import GroupedMm
from tests.kernels.helpers import (
    DEVICE,
    assert_conforms,
    assert_matches_twin,
    assert_near,
    assert_repeats_its_bits,
    case_of,
    ends,
    every_case,
    every_dtype,
    layer,
    layer_inputs,
    outcome,
    poisoned,
    randn,
    sunk_gradients,
    tiles_of,
)

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16
# Tokens, hidden, expert width, experts, chosen. V3's experts are one rank's share.
LAYERS = {"v3": (4096, 7168, 2048, 8, 2), "v2-lite": (4096, 2048, 1408, 64, 6)}
LAYERS |= {"prefill": (300, 2048, 1408, 64, 6), "decode": (2, 2048, 1408, 64, 6)}


@every_case("grouped_mm", "route", real=True)
def test_it_conforms(operation, case):
    assert_conforms(operation, case)


@pytest.mark.parametrize("choice", range(4))
def test_every_tile_under_skewed_routing(choice):
    case = next(case for case in GroupedMm.real() if "skewed" in case.name)
    with tiles_of(0, choice):
        assert_conforms("grouped_mm", case.but(dtype=BF16))


@every_dtype
def test_odd_sizes_and_no_rows_launch(dtype):
    odd = case_of("grouped_mm", "odd sizes", dtype).but(groups=(0, 300, 0, 3), spare=5)
    assert_conforms("grouped_mm", odd)
    assert_conforms("grouped_mm", case_of("grouped_mm", "no rows", dtype))


@pytest.mark.parametrize("choice", range(2))
@pytest.mark.parametrize("sizes", LAYERS.values(), ids=LAYERS)
def test_expert_layer_matches_the_twin_and_repeats_its_bits(sizes, choice):
    ids, inputs = layer_inputs(*sizes, BF16, skip=0.05)
    with tiles_of(0, choice), poisoned():
        assert_matches_twin(layer(ids), *inputs)
        upstream = randn(*inputs[0].shape, dtype=BF16)
        assert_repeats_its_bits(lambda: outcome(layer(ids), ops, inputs, upstream)[0])


@pytest.mark.parametrize("name", ["v3", "prefill"])
def test_adding_to_gradient_buffers_repeats_its_bits(name):
    ids, inputs = layer_inputs(*LAYERS[name], BF16)
    assert_repeats_its_bits(lambda: sunk_gradients(ids, inputs))


def test_tuned_sinks_add_each_micro_batch_once():
    ids, inputs = layer_inputs(*LAYERS["v3"], BF16)
    want, upstream = outcome(layer(ids), ops, inputs)
    buffers = [torch.zeros_like(w, dtype=torch.float32) for w in inputs[2:]]
    sinks = [lambda add, buffer=buffer: add(buffer) for buffer in buffers]
    inputs[0].requires_grad_()
    for _ in range(2):
        layer(ids, sinks=sinks)(ops, *inputs).backward(upstream)
    for buffer, gradient in zip(buffers, want[3:], strict=True):
        assert_near(buffer, 2 * gradient.float(), BF16)


def test_routing_and_moving_past_2_to_the_31_elements():
    logits = (randn(37_450, 256) * 16).round() / 16  # Ties are exact, or far from close.
    weights, ids = ops.route(logits, None, top_k=8)
    assert torch.equal(ids, twins.route(logits, None, top_k=8)[1])
    order, x = ops.sort(ids, 256), randn(37_450, 7168, dtype=BF16)
    assert all(map(torch.equal, order, twins.sort(ids, 256)))
    assert_near(ops.combine(ops.gather(x, order), order, weights), x, BF16)


def test_expert_147_lies_past_2_to_the_31_elements():
    x, w = randn(200, 7168, dtype=BF16), torch.empty(148, 2048, 7168, dtype=BF16, device=DEVICE)
    w[147].normal_()
    y = ops.grouped_mm(x, w.requires_grad_(), ends([0] * 147 + [200]))
    y.backward(y.detach())
    assert_near(y, x.float() @ w[147].float().T, BF16)
    assert_near(w.grad[147], y.float().T @ x.float(), BF16)


def test_pointwise_kernels():
    x, angles = randn(4096, 7168, dtype=BF16), randn(1, 512, 32)
    assert_matches_twin(lambda m, x, w: m.rms_norm(x, w, 1e-6), x, randn(7168, dtype=BF16))
    assert_matches_twin(lambda m, x: m.swiglu(*x.chunk(2, -1)), x)
    q = randn(2, 512, 128, 192, dtype=BF16)
    assert_matches_twin(lambda m, q: m.rotate(q, angles.cos(), angles.sin(), True), q)


def test_a_cuda_graph_replays_the_layer_for_other_choices():
    ids, inputs = layer_inputs(*LAYERS["decode"], BF16)
    layer(ids)(ops, *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(ids)(ops, *inputs)
    ids.copy_(63 - ids)
    graph.replay()
    assert torch.equal(y, layer(ids)(ops, *inputs))
