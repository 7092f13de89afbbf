"""One rank: the adapters' gradients on every backend, and what a frozen base must not cost."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dsv3 import Config, Trainer, generate, load_pretrained
from dsv3.checkpoint.adapter.merge import merge
from dsv3.checkpoint.adapter.writing import save_adapter
from dsv3.checkpoint.hf.fp8_models import build_with, usual_types
from dsv3.config.lora import Lora
from dsv3.errors import UsageError
from dsv3.lora.attach import add_lora
from dsv3.lora.modules import is_factor
from dsv3.parallel.build import build
from tests.checkpoint.folders import random_model
from tests.lora.models import ATTENTION, EVERYTHING, TOKENS, adapted, gap

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def gradients(model, **options):
    Trainer(model, **options).forward_backward(TOKENS)
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def worst(got, expected):
    assert got.keys() == expected.keys()
    return max(((got[n].cpu() - g).norm() / g.norm()).item() for n, g in expected.items())


def test_eager_gradients_follow_from_those_of_the_merged_weights(base, tmp_path):
    """With W' = W + s·B·A and G its gradient, A gets s·Bᵀ·G and B gets s·G·Aᵀ."""
    model = adapted(load_pretrained(base, backend="eager"), (*EVERYTHING, "eh_proj"))
    save_adapter(model, tmp_path / "adapter")
    merge(base, tmp_path / "adapter", tmp_path / "merged")
    whole, expected = gradients(load_pretrained(tmp_path / "merged", backend="eager")), {}
    p = {name: factor.detach() for name, factor in model.named_parameters()}
    for b in (name for name in p if ".lora_B" in name):
        module, _, kind = b.partition(".lora_B")
        a = f"{module}.lora_A{'_gate_up' if kind in ('_gate', '_up') else kind}"
        g = 5 / 3 * whole[f"{module}.{kind[1:]}_proj" if kind else f"{module}.weight"]
        expected |= {b: g @ p[a].mT, a: expected.get(a, 0) + p[b].mT @ g}
    assert worst(gradients(model), expected) < 1e-4


@pytest.mark.parametrize(
    "backend",
    [
        "torch",
        pytest.param("triton", marks=pytest.mark.sweep),
        pytest.param("auto", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("fp8", [False, True])
def test_backends_give_the_eager_gradients(base, backend, fp8):
    options = {"dtype": torch.float32, "fp8": fp8}
    expected = gradients(adapted(load_pretrained(base, backend="eager", **options)))
    model = adapted(load_pretrained(base, backend=backend, **options)).to(DEVICE)
    assert worst(gradients(model), expected) < (0.15 if fp8 else 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rank_of_one_gets_strides_that_grouped_mm_takes(base, dtype):
    eager, fast = (
        gradients(adapted(load_pretrained(base, backend=name, dtype=dtype), ["experts"], rank=1))
        for name in ("eager", "torch")
    )
    assert worst(fast, eager) < (1e-4 if dtype == torch.float32 else 0.5)


def test_fp8_base_passes_gradients_near_those_of_its_own_values(base):
    model = adapted(load_pretrained(base, dtype=torch.float32, fp8=True), ["experts", "o_proj"])
    wide = adapted(load_pretrained(base), ["experts", "o_proj"])
    got, expected = gradients(model), gradients(wide)
    pair = (torch.cat([g.flatten() for g in each.values()]) for each in (got, expected))
    assert torch.cosine_similarity(*pair, dim=0) > 0.9


class Products(TorchDispatchMode):
    """The last two dimensions of what each matrix product gives, or adds to."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        if any(word in op.name() for word in ("mm", "weight_grad")):
            result = args[-1] if out is None else out
            self.shapes.append(tuple(result.shape[-2:]))
        return out


@pytest.mark.parametrize(
    ("backend", "fp8"),
    [
        *product(["eager", "torch"], ["", "held", "quantised"]),
        pytest.param("triton", "", marks=pytest.mark.sweep),
        pytest.param("triton", "held", marks=pytest.mark.slow),
        pytest.param("triton", "quantised", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("targets", [ATTENTION, ["q_a_proj", "experts", "lm_head"]])
def test_frozen_weights_get_no_gradient_product(base, backend, fp8, targets):
    def count(model):
        trainer, tokens = Trainer(model, fp8=fp8 == "quantised"), TOKENS[:1, :6]
        frozen = [p.shape[-2:] for n, p in model.named_parameters() if not is_factor(n)]
        with Products() as seen:
            trainer.forward_backward(tokens.to(DEVICE))
        return sum(shape in frozen or shape[::-1] in frozen for shape in seen.shapes)

    options = {"backend": backend, "dtype": torch.float32, "device": DEVICE}
    assert count(adapted(load_pretrained(base, fp8=fp8 == "held", **options), targets)) == 0
    if not fp8:  # The count does see such products.
        assert count(load_pretrained(base, **options)) >= 30


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("backend", ["eager", "torch", "triton"])
@pytest.mark.parametrize("tokens", [0, 2])
def test_experts_that_get_no_token_get_zero_gradients(base, backend, fp8, tokens):
    options = {"backend": backend, "dtype": torch.float32, "device": DEVICE, "fp8": fp8}
    experts = adapted(load_pretrained(base, **options), ["experts"]).model.layers[1].mlp.experts
    x, weights = (torch.ones(tokens, n, device=DEVICE, requires_grad=True) for n in (36, 2))
    out = experts(x, weights, torch.full((tokens, 2), -1, device=DEVICE), None if tokens else 0)
    out.sum().backward()
    factors = [p for p in experts.parameters() if p.requires_grad]
    assert len(factors) == 5 and not any(t.grad.any() for t in (x, weights, *factors))
    assert not out.any()


def test_a_loss_of_ones_own_reaches_every_factor(base):
    usual, own = (adapted(load_pretrained(base), ["lm_head", "o_proj"]) for _ in range(2))
    for model in usual, own:
        model.config = replace(model.config, aux_loss_alpha=0)
    Trainer(own).forward_backward(TOKENS, loss_fn=lambda log_probs, _: -log_probs.mean())
    expected = {n: g for n, g in gradients(usual, mtp_weight=0).items() if g.any()}
    assert worst({name: own.get_parameter(name).grad for name in expected}, expected) < 1e-4


def test_only_adapters_change_and_their_masters_are_exact(base):
    lora = Lora(3, targets=["gate", "o_proj", "experts"])
    model = load_pretrained(base, dtype=torch.bfloat16, lora=lora)
    assert gap(model, load_pretrained(base, dtype=torch.bfloat16)) < 0.1
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    trainer = Trainer(model, lr=1e-2, bias_update_rate=0.1)
    masters = {master.name: master.values for master in trainer._masters.all}
    assert masters.keys() == set(filter(is_factor, before))
    assert all(m.dtype == torch.float32 and m.equal(before[n]) for n, m in masters.items())
    losses = []
    for _ in range(4):
        losses.append(trainer.forward_backward(TOKENS)["loss"].item())
        trainer.step()
    changed = {n for n, t in model.state_dict().items() if not t.equal(before[n].to(t.dtype))}
    assert changed == masters.keys() and losses[-1] < losses[0]
    assert len(trainer.optimizer.state) == len(masters)


@pytest.mark.sweep
@pytest.mark.parametrize("fp8", [False, True])
def test_rank_16_on_v3s_attention_adds_under_a_twentieth(fp8):
    config, options = Config.load("deepseek-v3"), {"device": "meta", "dtype": torch.bfloat16}
    options["lora"] = Lora(16)
    model = build_with(config, usual_types(config), **options) if fp8 else build(config, **options)
    trainer = Trainer(model, fp8=fp8)
    frozen = sum(p.nbytes for p in model.parameters() if not p.requires_grad)
    # The weight, and four float32 values: its master, its gradient and AdamW's two moments.
    trained = sum(m.parameter.nbytes + 4 * m.values.nbytes for m in trainer._masters.all)
    assert not trainer._copies.modules and 0 < trained < 0.05 * frozen


@pytest.mark.parametrize("fp8", [False, True])
def test_the_cache_absorbs_an_adapter(base, fp8):
    model = adapted(load_pretrained(base, dtype=torch.float32, fp8=fp8), (*EVERYTHING, "eh_proj"))
    calls, tokens = [], TOKENS[:1, :5]
    up_project = (attention := model.model.layers[0].self_attn).up_project
    attention.up_project = lambda *args: calls.append(1) or up_project(*args)
    whole = generate(model, tokens, max_new_tokens=8)
    assert len(calls) == 1  # Only the prompt's keys are ever made.
    assert generate(model, tokens, max_new_tokens=8, speculate=True).equal(whole)
    if not fp8:  # Decoding leaves the latents unrounded.
        with torch.no_grad():
            assert model(whole)[:, 4:-1].argmax(-1).equal(whole[:, 5:])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((0,), "rank must be"),
        ((4, float("nan")), "alpha must be"),
        ((4, 4, []), "needs a target"),
        ((4, 4, ["o_prj"]), "'o_prj' names no linear.*Did you mean o_proj"),
        ((4, 4, ["embed_tokens"]), "names no linear"),
    ],
)
def test_bad_settings_are_refused_and_freeze_nothing(arguments, cause):
    model = random_model()
    with pytest.raises(UsageError, match=cause):
        add_lora(model, *arguments)
    assert all(p.requires_grad for p in model.parameters())
