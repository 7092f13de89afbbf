"""The `torch` backend against `eager`, with each way of multiplying that a CPU may call for."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from dsv3 import Config, DeepseekV3
from dsv3.backends import blocked, get_backend, products
from dsv3.backends.main_grad import attach_sink

EAGER, FAST = get_backend("eager"), get_backend("torch")
LIMITS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 5e-2}
WAYS = {  # dtype, through oneDNN, widened
    "float64": (torch.float64, False, False),
    "float32": (torch.float32, False, False),
    "onednn": (torch.float32, True, False),
    "bfloat16": (torch.bfloat16, False, False),
    "widened": (torch.bfloat16, False, True),
}


@pytest.fixture(params=[*WAYS, pytest.param("cuda", marks=pytest.mark.gpu)])
def like(request, monkeypatch):
    """An empty tensor of the dtype and on the device to test."""
    if request.param == "cuda":
        return torch.empty(0, dtype=torch.bfloat16, device="cuda")
    dtype, onednn, widened = WAYS[request.param]
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(products, "ONEDNN_IS_FASTER", onednn)
    monkeypatch.setattr(products, "SMALL", 1)
    for module in (products, blocked):
        monkeypatch.setattr(module, "WIDENED", {dtype} if widened else set())
    return torch.empty(0, dtype=dtype)


def assert_near(ours, exact, dtype):
    assert ours.shape == exact.shape
    if exact.numel():  # Where the answer is zero, float64 has rounding of its own.
        assert (ours.cpu() - exact).abs().max() <= LIMITS[dtype] * exact.abs().max() + 1e-13


def assert_matches(call, inputs, like):
    """The result and every gradient, under a strided and a zero-stride upstream gradient."""
    ours = [t.to(like).requires_grad_() for t in inputs]
    exact = [t.detach().cpu().double().requires_grad_() for t in ours]
    out, wanted = call(FAST, *ours), call(EAGER, *exact)
    assert out.dtype == like.dtype
    assert_near(out, wanted, like.dtype)
    with torch.no_grad():
        assert_near(call(FAST, *ours), wanted, like.dtype)
    for seed in torch.randn(*out.shape, 2).to(like)[..., 0], like.new_ones(()).expand_as(out):
        found = torch.autograd.grad(out, ours, seed, retain_graph=True)
        known = torch.autograd.grad(wanted, exact, seed.cpu().double(), retain_graph=True)
        for a, b in zip(found, known, strict=True):
            assert_near(a, b, like.dtype)


def expert_inputs(tokens, hidden=19, width=11, experts=5, chosen=2):
    stacks = [torch.randn(experts, *s) / 4 for s in [(width, hidden)] * 2 + [(hidden, width)]]
    return [torch.randn(tokens, hidden), torch.rand(tokens, chosen), *stacks]


def choices(tokens, among=(0, 1, 3, 4)):
    return torch.tensor(among)[torch.rand(tokens, len(among)).argsort()[:, :2]]


def experts_with(ids, pairs=None):
    return lambda backend, x, w, *stacks: backend.experts(x, w, ids.to(x.device), *stacks, pairs)


@pytest.mark.parametrize("tokens", [0, 1, 3, 21, 90])  # Pair by pair, grouped, and rounded up.
def test_experts_of_unaligned_widths_with_an_idle_one(tokens, like):
    assert_matches(experts_with(choices(tokens)), expert_inputs(tokens), like)


@pytest.mark.parametrize("counted", [True, False])
@pytest.mark.parametrize("tokens", [2, 21, 120])
def test_garbage_in_the_rows_of_skipped_pairs_reaches_nothing(tokens, counted, like, monkeypatch):
    def poisoned(a, b, offsets):
        out = products.grouped_mm(a, b, offsets)
        if b.ndim == 3:
            out[offsets[-1] :] = torch.nan
        return out

    monkeypatch.setattr("dsv3.backends.gradients.grouped_mm", poisoned)
    ids = choices(tokens, (-1, 0, 1, 4))
    ids[0, 0] = -1
    pairs = int((ids >= 0).sum()) if counted else None
    assert_matches(experts_with(ids, pairs), expert_inputs(tokens), like)


def test_a_rank_with_no_pairs_gives_zeros(like):
    assert_matches(experts_with(torch.full((4, 2), -1), 0), expert_inputs(4), like)


@pytest.mark.parametrize("onednn", [True, False])
def test_groups_are_rounded_only_for_onednn_so_that_its_shapes_repeat(onednn, monkeypatch):
    monkeypatch.setattr(products, "ONEDNN_IS_FASTER", onednn)
    sizes = set()

    def noting(a, b, offsets):
        sizes.update(offsets.tolist())
        return products.grouped_mm(a, b, offsets)

    monkeypatch.setattr("dsv3.backends.gradients.grouped_mm", noting)
    experts_with(choices(91))(FAST, *expert_inputs(91))
    assert len(sizes) > 2 and all(size % 8 == 0 for size in sizes) == onednn


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (150, 150), (1, 70), (67, 140), (130, 520)])
def test_attention_across_blocks_and_after_a_prefix(queries, keys, like):
    shapes = (queries, 2, 16), (keys, 2, 16), (keys, 2, 8)
    inputs = [torch.randn(2, *shape) for shape in shapes]
    assert_matches(lambda backend, *qkv: backend.attend(*qkv, 0.3), inputs, like)


@pytest.mark.parametrize("width", [16, 72])  # For torch's fused kernel, and too wide for it.
def test_attention_reads_operands_with_gaps(width, like):
    def attend(backend, *qkv):
        return backend.attend(*(t[..., ::2] for t in qkv), width**-0.5)

    assert_matches(attend, [torch.randn(2, 70, 3, 2 * width) for _ in range(3)], like)


def test_pointwise_operations_and_linears(like):
    x, weight = torch.randn(2, 9, 24), torch.randn(13, 24)
    assert_matches(lambda b, x, w: b.rms_norm(x[..., 1:], w, 0.1), [x + 1, weight[0, 1:]], like)
    assert_matches(lambda b, x, y: b.swiglu(x, y), [x, x.flip(0)], like)
    assert_matches(lambda b, x, w: b.linear(x, w), [x, weight], like)
    assert_matches(lambda b, x, w: b.float_linear(x, w).type_as(x), [x[0], weight], like)


@pytest.mark.parametrize("shape", [(2, 5, 3, 11), (1, 1, 1, 7), (1, 2, 1, 4), (2, 5, 3, 10)])
def test_rotation_at_an_odd_and_an_even_offset(shape, like):
    angle = 9 * torch.rand(1, shape[1], 2)

    def rotate(backend, x):
        return backend.rotate(x, angle.cos().to(x.device), angle.sin().to(x.device), True)

    assert_matches(rotate, [torch.randn(shape)], like)
    assert_matches(lambda backend, x: rotate(backend, x[..., -4:]), [torch.randn(shape)], like)


def test_sinks_get_weight_gradients_only_when_their_owner_asks(like):
    inputs = [t.to(like).requires_grad_() for t in (*expert_inputs(90), torch.randn(7, 19))]
    weights, ids, jobs = inputs[2:], choices(90), []

    def loss():
        return FAST.linear(experts_with(ids)(FAST, *inputs[:5]), inputs[5]).square().sum()

    wanted = torch.autograd.grad(loss(), weights)
    buffers = [torch.zeros_like(w, dtype=torch.float32) for w in weights]
    for weight, buffer in zip(weights, buffers, strict=True):
        attach_sink(weight, lambda add, buffer=buffer: jobs.append((add, buffer)))
    loss().backward()
    assert all(w.grad is None for w in weights) and not any(b.any() for b in buffers)
    with torch.no_grad():
        for add, buffer in jobs * 2:
            add(buffer)
    for buffer, gradient in zip(buffers, wanted, strict=True):
        assert_near(buffer, 2 * gradient.cpu(), torch.float32 if like.itemsize > 2 else like.dtype)


def test_cheap_steps_and_blocked_attention_keep_only_their_inputs():
    x, weight = torch.randn(1, 9, 2, 8).requires_grad_(), torch.ones(8).requires_grad_()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        FAST.rms_norm(x, weight, 1e-6), FAST.swiglu(x, x), FAST.attend(x[:, :5], x, x, 1.0)
    assert {t.data_ptr() for t in kept} == {x.data_ptr(), weight.data_ptr()}


def test_fused_attention_keeps_nothing_padded(monkeypatch):
    monkeypatch.setattr(products, "ONEDNN_IS_FASTER", False)
    x, kept = torch.randn(1, 9, 2, 8).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        out = FAST.attend(x, x, x[..., :4], 1.0)
    made = [t.shape for t in kept if t.data_ptr() not in (x.data_ptr(), out.data_ptr())]
    assert made == [(1, 2, 9)] and out.untyped_storage().nbytes() == out.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_meta_model_steps_without_reading_a_value(dtype):
    with torch.device("meta"):
        model = DeepseekV3(Config(num_hidden_layers=2, moe_intermediate_size=12), "torch").to(dtype)
    with FlopCounterMode(display=False), torch.profiler.profile() as profile:
        model(torch.zeros(2, 9, dtype=torch.int64, device="meta")).sum().backward()
    assert model.model.layers["1"].mlp.experts.down_proj.grad.shape == (16, 128, 12)
    calls = {event.name for event in profile.events()}
    assert ("aten::_grouped_mm" in calls) == (dtype == torch.bfloat16)


def test_a_flop_counter_sees_the_dense_products():
    with FlopCounterMode(display=False) as counter:
        FAST.linear(torch.ones(128, 128), torch.ones(128, 128))
    assert counter.get_total_flops() == 2 * 128**3


def test_autocast_computes_low_and_gives_float32_gradients():
    config = Config(num_hidden_layers=2, num_nextn_predict_layers=0, num_experts_per_tok=8)
    model, tokens = DeepseekV3(config, "torch"), torch.randint(256, (2, 40))
    wanted = torch.autograd.grad(model(tokens).logsumexp(-1).sum(), model.parameters())
    with torch.autocast("cpu"):
        logits = model(tokens)
    assert logits.dtype == torch.bfloat16
    found = torch.autograd.grad(logits.float().logsumexp(-1).sum(), model.parameters())
    for a, b in zip(found, wanted, strict=True):
        assert a.dtype == torch.float32 and (a - b).norm() < 0.15 * b.norm()


@pytest.mark.parametrize("lead", [(), (1, 1), (2, 2), (3,)])
@pytest.mark.parametrize("outputs", [6, 7])
@torch.no_grad()
def test_few_strided_tokens_by_halves_are_a_plain_linear(lead, outputs, monkeypatch):
    monkeypatch.setattr("dsv3.backends.products.AMD", True)
    x, weight = torch.randn(*lead, 23)[..., 1:21:2], torch.randn(outputs, 10)
    torch.testing.assert_close(get_backend("torch").linear(x, weight), x @ weight.T)
