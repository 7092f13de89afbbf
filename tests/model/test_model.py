import copy
import inspect
import io
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dsv3 import Config, DeepseekV3, Trainer
from dsv3.backends import get_backend
from dsv3.errors import UsageError
from dsv3.model.init import init_weights
from dsv3.model.rope import rotary_at, softmax_scale
from dsv3.model.router import Router
from tests.parallel.layouts import AWKWARD
from tests.ranks import ROOT

SMALL = Config(**AWKWARD | {"num_hidden_layers": 3})
BACKENDS = ["eager", "torch", "triton"]
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")


def tokens(*shape):
    return torch.randint(SMALL.vocab_size, shape, device="cpu")


@pytest.mark.parametrize(
    ("preset", "scale"),
    [("deepseek-v3", 0.135234), ("deepseek-v2-lite", 0.114721), ("kimi-k2", 0.130861)],
)
def test_softmax_scale_is_the_published_one(preset, scale):
    assert softmax_scale(Config.load(preset)) == pytest.approx(scale, abs=1e-6)


def test_yarn_applies_to_short_sequences_too():
    v3, positions = Config.load("deepseek-v3"), torch.arange(8)[None]
    stretched, plain = (rotary_at(positions, c).sin for c in (v3, replace(v3, rope_scaling=None)))
    torch.testing.assert_close(stretched[..., 0], plain[..., 0])
    torch.testing.assert_close(stretched[..., -1] * 40, plain[..., -1], rtol=1e-4, atol=0)


def test_published_checkpoints_rotate_adjacent_elements():
    x, quarter_turn = (
        torch.tensor([[[[9.0, 1, 2, 3, 4]]]]),
        (torch.zeros(1, 1, 2), torch.ones(1, 1, 2)),
    )
    turned = get_backend("eager").rotate(
        x, *quarter_turn, Config.load("deepseek-v3").rope_interleave
    )
    assert turned.flatten().tolist() == [9, -2, 1, -4, 3]


@pytest.mark.parametrize("rank", [None, 0])
def test_no_query_latent_means_one_projection(rank):
    names = [name for name, _ in DeepseekV3(replace(SMALL, q_lora_rank=rank)).named_modules()]
    assert "model.layers.0.self_attn.q_proj" in names
    assert not any("q_a_" in name or "q_b_" in name for name in names)


@pytest.mark.parametrize("backend", ["eager", "torch"])
@pytest.mark.parametrize("queries", [6, 4])
def test_unequal_widths_still_reach_fused_attention(backend, queries):
    q, k, v = torch.randn(1, queries, 2, 192), torch.randn(1, 6, 2, 192), torch.randn(1, 6, 2, 128)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        out = get_backend(backend).attend(q, k, v, 0.1)
    future = torch.ones(queries, 6).triu(7 - queries).bool()
    scores = (0.1 * torch.einsum("bqhw,bkhw->bhqk", q, k)).masked_fill(future, -torch.inf)
    torch.testing.assert_close(out, torch.einsum("bhqk,bkhw->bqhw", scores.softmax(-1), v))


def route(backend, logits, bias):
    options = {"group_score": "top2", "scoring": "sigmoid", "normalize": True, "scale": 1.0}
    return get_backend(backend).route(logits, bias, top_k=3, n_group=4, topk_group=2, **options)


@cpu_only
@pytest.mark.parametrize("backend", BACKENDS)
class TestRouting:
    def test_dropped_groups_stay_dropped_under_negative_biases(self, backend):
        logits = torch.tensor([[-1.0, -1, 3, 2, -1, -1, 1, 0]])
        assert route(backend, logits, torch.full((8,), -2.0))[1].tolist() == [[2, 3, 6]]

    def test_ties_go_to_the_lower_index(self, backend):
        assert route(backend, torch.zeros(2, 8), None)[1].tolist() == [[0, 1, 2]] * 2

    def test_many_tokens_with_many_ties_choose_as_eager_does(self, backend):
        logits, bias = torch.randint(-1, 2, (300, 8)).float(), torch.tensor([-0.5] * 4 + [-2.0] * 4)
        assert torch.equal(route(backend, logits, bias)[1], route("eager", logits, bias)[1])

    def test_nan_keeps_ids_in_range_and_shows_in_the_weights(self, backend):
        logits = torch.tensor([[torch.nan] * 8, [0, 1, torch.nan, 0, 0, torch.inf, -torch.inf, 0]])
        weights, experts = route(backend, logits, torch.zeros(8))
        assert all(len(set(row) & set(range(8))) == 3 for row in experts.tolist())
        assert weights.sum(1).isnan().all()


def test_bias_stays_float32_through_casts():
    router = Router(SMALL, get_backend("eager"))
    router.e_score_correction_bias.copy_(7 + 0.01 * torch.arange(8))
    before = router.e_score_correction_bias.clone()
    router.bfloat16().to(torch.float16)
    assert router.weight.dtype == torch.float16
    assert torch.equal(router.e_score_correction_bias, before)
    assert router.to("meta", torch.bfloat16).e_score_correction_bias.is_meta


def test_a_plain_call_changes_no_state_and_adds_no_loss():
    model = DeepseekV3(SMALL)
    before = copy.deepcopy(model.state_dict())
    (0 * model(tokens(2, 9)).sum()).backward()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(p.grad.any() for p in model.parameters() if p.grad is not None)


@cpu_only
@pytest.mark.parametrize("backend", BACKENDS)
def test_no_tokens_give_empty_outputs_and_zero_gradients(backend):
    moe = DeepseekV3(SMALL, backend).model.layers["2"].mlp
    out, _ = moe(torch.zeros(1, 0, SMALL.hidden_size, requires_grad=True))
    out.sum().backward()
    assert out.shape == (1, 0, SMALL.hidden_size)
    assert not any(p.grad.any() for p in moe.parameters())


@cpu_only
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.sweep
def test_no_tensor_is_made_on_the_default_device(backend):
    trainer, batch = Trainer(DeepseekV3(SMALL, backend)), tokens(2, 9)
    with torch.device("meta"):
        trainer.forward_backward(batch)
        assert trainer.step()["grad_norm"] > 0
        assert trainer.model(batch).is_cpu


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_step_never_waits_on_the_host(backend):
    with torch.device("meta"):
        trainer = Trainer(DeepseekV3(SMALL, backend), dtype=torch.bfloat16)
    assert trainer.forward_backward(tokens(2, 9).to("meta"))["loss"].is_meta
    assert trainer.step()["expert_load"].shape == (3, 8)


@cpu_only
@pytest.mark.parametrize("backend", BACKENDS)
def test_backward_works_from_another_thread(backend):
    model, batch = DeepseekV3(SMALL, backend), tokens(1, 9)
    weight = model.model.embed_tokens.weight
    (expected,) = torch.autograd.grad(model(batch).square().mean(), weight)
    thread = threading.Thread(target=model(batch).square().mean().backward)
    thread.start()
    thread.join()
    torch.testing.assert_close(weight.grad, expected)


def test_the_model_survives_copying_and_pickling():
    model, batch, file = DeepseekV3(SMALL), tokens(1, 5), io.BytesIO()
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded(batch), model(batch))
    assert torch.equal(copy.deepcopy(model)(batch), model(batch))


def test_the_model_is_no_longer_than_deepseeks_own():
    files = Path(inspect.getfile(DeepseekV3)).parent.glob("*.py")
    assert sum(len(file.read_text().splitlines()) for file in files) <= 808


def test_eager_in_float64_is_an_oracle_for_gradients():
    model, batch = DeepseekV3(SMALL, "eager").double(), tokens(1, 5)
    name = "model.layers.2.mlp.gate.weight"

    def loss(weight):
        return torch.func.functional_call(model, {name: weight}, batch).square().mean()

    assert torch.autograd.gradcheck(loss, model.get_parameter(name), fast_mode=True)


def test_auto_is_torch_on_a_cpu_and_an_unknown_backend_is_refused():
    assert get_backend("auto").on(torch.device("cpu")).name == "torch"
    with pytest.raises(UsageError, match="no backend 'fast'"):
        DeepseekV3(SMALL, "fast")


def test_a_box_of_first_weights_equals_that_box_of_the_whole():
    whole, part = torch.empty(5, 70, 301), torch.empty(2, 33, 17)
    init_weights("w", whole, 3, 0.02)
    init_weights("w", part, 3, 0.02, whole.shape, (3, 9, 100))
    assert torch.equal(part, whole[3:, 9:42, 100:117])


def test_first_weights_are_normal_and_independent():
    draws = torch.empty(3, 400, 500)
    for out, (name, seed) in zip(draws, [("a", 0), ("b", 0), ("a", 1)], strict=True):
        init_weights(name, out, seed, 1.0)
    rows = torch.cat(
        [draws.flatten(1), draws[:1].roll(1, 1).flatten(1), draws[:1].roll(1, 2).flatten(1)]
    )
    torch.testing.assert_close(rows @ rows.T / rows.shape[1], torch.eye(5), atol=0.015, rtol=0)
    assert draws.pow(4).mean() == pytest.approx(3, abs=0.06)


def test_first_weights_follow_torchs_seed():
    def weight(seed):
        torch.manual_seed(seed)
        return DeepseekV3(SMALL).lm_head.weight

    assert torch.equal(weight(1), weight(1))
    assert not torch.equal(weight(1), weight(2))


def test_the_model_and_the_kernels_know_nothing_of_ranks():
    # import-linter sees torch only as a whole.
    files = [*ROOT.glob("dsv3/model/*.py"), *ROOT.glob("kernels/**/*.py")]
    assert [file.name for file in files if "torch.distributed" in file.read_text()] == []


def test_layers_take_integers_as_well_as_their_released_names():
    layers = DeepseekV3(Config()).model.layers
    assert layers[1] is layers["1"] is layers[-4] and 1 in layers
    assert list(layers[1:3]) == [layers["1"], layers["2"]]
    layers[0] = layers[1]
    assert layers["0"] is layers["1"] and list(layers) == ["0", "1", "2", "3", "4"]


def test_an_integer_names_a_layer_and_not_a_place_in_a_pipeline_stage():
    layers = DeepseekV3(Config()).model.layers
    del layers[0]
    assert layers[1] is layers["1"]
    with pytest.raises(IndexError, match="no layer 0 here, only 1, 2, 3, 4"):
        layers[0]
