from collections import Counter
from threading import Thread

import pytest
import torch
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.checkpoint import checkpoint

from dsv3_kernels import ops, twins
from dsv3_kernels.target import Gpu, Target
from tests.kernels.helpers import (
    DEVICE,
    Calls,
    assert_matches_twin,
    assert_near,
    every_dtype,
    layer,
    layer_inputs,
    outcome,
    poisoned,
    randn,
    tiles_of,
)


def test_the_twin_is_the_sum_over_chosen_experts():
    ids, (x, weights, gate, up, down) = layer_inputs(5, 8, 6, 4, 2, torch.float64, skip=0.3)
    g, u = (torch.einsum("tkid,td->tki", w[ids], x) for w in (gate, up))
    want = torch.einsum(
        "tkdi,tki,tk->td", down[ids], g * g.sigmoid() * u, weights.double() * (ids >= 0)
    )
    torch.testing.assert_close(twins.experts(x, weights, ids, gate, up, down), want)


@every_dtype
@pytest.mark.parametrize("sized", [False, True])
def test_matches_the_twin_with_odd_sizes_and_skipped_pairs(dtype, sized):
    ids, inputs = layer_inputs(13, 50, 37, 5, 3, dtype, skip=0.3)
    ids[ids == 2] = -1
    with poisoned():
        got = assert_matches_twin(
            layer(ids, size=int((ids >= 0).sum()) if sized else None), *inputs
        )
    with torch.no_grad():
        assert torch.equal(layer(ids)(ops, *inputs), got[0])


@pytest.mark.parametrize(
    ("arch", "choice", "tokens"),
    [(90, 0, 150), (90, 1, 150), (80, 0, 150), (90, 0, 40), (90, 0, 9)],
)
def test_every_tile_matches_the_twin_also_into_sinks(arch, choice, tokens):
    ids, inputs = layer_inputs(tokens, 80, 144, 2, 2, torch.bfloat16, skip=0.1)
    buffers = [torch.ones_like(w, dtype=torch.float32) for w in inputs[2:]]
    sinks = [lambda add, buffer=buffer: add(buffer) for buffer in buffers]
    upstream = randn(tokens, 80, 2, dtype=torch.bfloat16)[..., 0]
    with tiles_of(arch, choice), poisoned():
        assert_matches_twin(layer(ids), *inputs)
        stacks = [w.detach().requires_grad_() for w in inputs[2:]]
        layer(ids, sinks=sinks)(ops, *inputs[:2], *stacks).backward(upstream)
    want, _ = outcome(layer(ids), twins, [x.double() for x in inputs], upstream)
    for buffer, gradient in zip(buffers, want[3:], strict=True):
        assert_near(buffer - 1, gradient, torch.bfloat16)


@pytest.mark.parametrize(("tokens", "size"), [(0, None), (4, 0), (4, None)])
def test_no_pairs_give_zeros(tokens, size):
    ids, inputs = layer_inputs(tokens, 32, 16, 3, 2, torch.bfloat16, skip=1)
    with tiles_of(90), poisoned():
        results, _ = outcome(layer(ids, size=size), ops, inputs)
    assert not any(result.any() for result in results)


@pytest.mark.parametrize("module", [ops, twins], ids=["triton", "twin"])
@pytest.mark.parametrize("frozen_input", [False, True])
def test_a_sink_takes_the_gradient_once_and_may_add_it_later(module, frozen_input):
    ids, inputs = layer_inputs(9, 16, 8, 3, 2)
    want, upstream = outcome(layer(ids), twins, inputs)
    for i, x in enumerate(inputs):
        x.requires_grad_(i >= 2 or not frozen_input)
    gate_adds, down_adds = [], []
    layer(ids, sinks=(gate_adds.append, None, down_adds.append))(module, *inputs).backward(upstream)
    assert inputs[2].grad is inputs[4].grad is None
    assert_near(inputs[3].grad, want[4], torch.float32)
    for (add,), gradient in (gate_adds, want[3]), (down_adds, want[5]):
        buffer = gradient.clone()
        add(buffer)
        assert_near(buffer, 2 * gradient, torch.float32)


def test_tuning_trials_do_not_reach_the_gradient_buffer(monkeypatch):
    def try_all(self, key, choices, trial):
        for choice in choices:
            trial(choice)
        return choices[0]

    for kind in (Target, Gpu):
        monkeypatch.setattr(kind, "choose", try_all)
    ids, inputs = layer_inputs(9, 16, 8, 6, 2)
    want, upstream = outcome(layer(ids), twins, inputs)
    buffer = torch.zeros_like(inputs[2])
    inputs[0].requires_grad_()
    layer(ids, sinks=(lambda add: add(buffer), None, None))(ops, *inputs).backward(upstream)
    assert_near(buffer, want[3], torch.float32)


def test_zero_bubble_runs_each_gemm_once():
    ids, inputs = layer_inputs(9, 16, 8, 3, 2)
    router = randn(16, 2)

    def stage(module, x, router, *w):
        return module.experts(x, x @ router, ids, *w)

    want, upstream = outcome(stage, twins, [inputs[0], router, *inputs[2:]])
    x, *weights = (t.requires_grad_() for t in (inputs[0], router, *inputs[2:]))
    graph = stage(ops, x, *weights)  # torch 2.11 needs it kept alive between the two halves.
    y = graph.clone()
    with Calls() as first:
        _, groups = stage_backward_input([y], [upstream], [x], iter(weights))
    with Calls() as second:
        stage_backward_weight(iter(weights), groups)
    assert "weight_grad" not in first.names
    assert Counter(op.name() for op, _ in second.calls if op.namespace == "dsv3") == {
        "dsv3::weight_grad": 3
    }
    for leaf, gradient in zip([x, *weights], want[1:], strict=True):
        assert_near(leaf.grad, gradient, torch.float32)


def test_recomputation_gives_the_same_bits():
    ids, inputs = layer_inputs(9, 16, 8, 3, 2)
    want, upstream = outcome(layer(ids), ops, inputs)
    got, _ = outcome(
        lambda *a: checkpoint(layer(ids), *a, use_reentrant=False), ops, inputs, upstream
    )
    assert all(map(torch.equal, got, want))


def test_backward_needs_nothing_of_the_forward_thread():
    ids, inputs = layer_inputs(9, 32, 16, 3, 2, torch.bfloat16)
    want, upstream = outcome(layer(ids), twins, [x.double() for x in inputs])
    y = layer(ids)(ops, *(x.requires_grad_() for x in inputs))

    def backward():
        with tiles_of(90):
            y.backward(upstream.to(y.dtype))

    thread = Thread(target=backward)
    thread.start()
    thread.join()
    for leaf, gradient in zip(inputs, want[1:], strict=True):
        assert_near(leaf.grad, gradient, torch.bfloat16)


def v3_layer(experts=256, tokens=4096):
    """The router's input and weights, then the experts', in bfloat16 without data."""
    sizes = [(tokens, 7168), (experts, 7168), *[(experts, 2048, 7168)] * 2, (experts, 7168, 2048)]
    return [torch.empty(s, dtype=torch.bfloat16, device="meta", requires_grad=True) for s in sizes]


def routed(x, router, *w, **options):
    weights, ids = ops.route(torch.mm(x, router.T), None, top_k=8, n_group=8, topk_group=4)
    return ops.experts(x, weights, ids, *w, **options)


@pytest.mark.parametrize("experts", [32, 384])
@pytest.mark.parametrize("into_sinks", [False, True])
def test_launches_stay_within_8_and_10_with_no_wait_on_the_host(experts, into_sinks):
    leaves = v3_layer(experts)
    buffers = [torch.empty_like(w, dtype=torch.float32) for w in leaves[2:]]
    sinks = [(lambda add, b=b: add(b)) if into_sinks else None for b in buffers]
    with Calls() as forward:
        y = routed(*leaves, sinks=sinks)
    with Calls() as backward:
        torch.autograd.grad(y, leaves, torch.empty_like(y), allow_unused=into_sinks)
    assert (len(forward.names), len(backward.names)) == (7, 10), (forward.names, backward.names)


def test_backward_keeps_little_beyond_the_input_and_the_up_projections():
    leaves, kept = v3_layer(), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add(t.untyped_storage()), id):
        routed(*leaves)
    kept -= {w.untyped_storage() for w in leaves[1:]}
    least = 2 * 4096 * 7168 + 4 * 4096 * 8 * 2048
    assert least <= sum(storage.nbytes() for storage in kept) <= 1.01 * least


@pytest.mark.skipif(DEVICE == "cuda", reason="needs 4 GiB that is never touched")
@pytest.mark.parametrize("arch", [80, 90])
def test_addresses_past_2_to_the_31(arch):
    ids, inputs = layer_inputs(3, 32, 16, 3, 2, torch.bfloat16)
    memory = torch.empty(2**31 + 2**16, dtype=torch.bfloat16)
    far = [
        memory.as_strided(x.shape, (2**30, *x.stride()[1:]), 2**12 * i).copy_(x)
        for i, x in enumerate(inputs)
    ]
    offsets, order = torch.tensor([1, 2, 3], dtype=torch.int32), ops.sort(ids[:, :1], 3)
    with tiles_of(arch):
        assert_matches_twin(layer(ids), *far)
        assert_matches_twin(lambda m, x, w: m.grouped_mm(x, w, offsets), far[0], far[2])
        assert_matches_twin(lambda m, x: m.gather(x, order) + m.combine(x, order), far[0])
        assert_matches_twin(lambda m, x: m.rms_norm(x, x[0], 1e-6) + m.swiglu(x, x), far[0])
        assert_matches_twin(lambda m, x: m.route(x, None, top_k=3)[0], far[0])
        cos = randn(1, 3, 4)
        assert_matches_twin(lambda m, x: m.rotate(x[None, :, None], cos, cos, True), far[0])
