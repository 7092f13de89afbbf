from dataclasses import fields, replace

import pytest
import torch

from dsv3 import Config, DeepseekV3, Layout, Trainer, parallelize
from dsv3.errors import NotFiniteError, UsageError
from dsv3.training.loop import Recipe
from tests.parallel.layouts import AWKWARD

CONFIG = Config(**AWKWARD | {"num_hidden_layers": 3})
TOKENS = torch.randint(53, (4, 13), generator=torch.Generator().manual_seed(0))


def fresh(backend="torch"):
    return DeepseekV3(CONFIG, backend, seed=0)


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters()}


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def test_the_update_is_adamw_after_clipping_with_no_decay_of_norms():
    model, twin = fresh(), fresh()
    trainer = Trainer(model, lr=0.01, clip=0.5)
    groups = [
        {
            "params": [p for p in twin.parameters() if (p.ndim > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, 0.01, betas=(0.9, 0.95))
    for _ in range(2):
        trainer.forward_backward(TOKENS)
        for name, gradient in gradients(model).items():
            twin.get_parameter(name).grad = gradient
        norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        optimizer.step()
        assert trainer.step()["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
        assert norm > 0.5
    torch.testing.assert_close(dict(model.named_parameters()), dict(twin.named_parameters()))


def test_a_users_optimizer_gets_the_clipped_gradient():
    model = fresh()
    before, trainer = weights(model), Trainer(model, torch.optim.SGD(model.parameters(), lr=1))
    trainer.forward_backward(TOKENS)
    found, norm = gradients(model), trainer.step()["grad_norm"]
    assert norm > 1
    for name, p in model.named_parameters():
        torch.testing.assert_close(p.detach(), before[name] - found[name] / norm)


def test_bfloat16_keeps_updates_too_small_for_it_in_the_masters():
    model = fresh().bfloat16()
    norm = model.model.norm.weight
    trainer = Trainer(model, torch.optim.Adam([norm], lr=1e-3))
    for step in range(12):
        trainer.forward_backward(TOKENS)
        assert norm.grad.dtype == torch.float32
        trainer.step()
        assert step > 0 or (norm == 1).all()
    assert norm.dtype == torch.bfloat16
    assert (norm != 1).any()


def test_gradients_add_up_until_a_step_or_zero_grad():
    model = fresh()
    trainer = Trainer(model)
    trainer.forward_backward(TOKENS)
    once = gradients(model)
    trainer.forward_backward(TOKENS)
    torch.testing.assert_close(gradients(model), {name: 2 * g for name, g in once.items()})
    model.zero_grad()
    trainer.forward_backward(TOKENS)
    torch.testing.assert_close(gradients(model), once)
    assert trainer.step()["expert_load"][0].sum() == 4 * 12 * 3


def test_a_plain_backward_does_not_bring_back_the_last_steps_gradient():
    model = DeepseekV3(replace(CONFIG, num_nextn_predict_layers=0))
    trainer, stats = Trainer(model, lr=0, bias_update_rate=0), []
    for _ in range(2):
        trainer.forward_backward(TOKENS)
        stats.append(trainer.step())
        model(TOKENS).sum().backward()
    torch.testing.assert_close(*stats)
    with pytest.raises(UsageError, match="forward_backward first"):
        trainer.step()


def test_weights_loaded_later_are_not_overwritten_by_old_masters():
    model, loaded = fresh().bfloat16(), DeepseekV3(CONFIG, seed=1).bfloat16().state_dict()
    trainer = Trainer(model, torch.optim.Adagrad(model.parameters(), lr=0), bias_update_rate=0)
    model.load_state_dict(loaded)
    trainer.forward_backward(TOKENS)
    trainer.step()
    torch.testing.assert_close(model.state_dict(), loaded, rtol=0, atol=0)


def test_selective_recomputation_repeats_autocast():
    results = []
    for recompute in ("none", "selective"):
        model = parallelize(fresh(), Layout(recompute=recompute))
        with torch.autocast("cpu"):
            loss = model(TOKENS).float().square().mean()
        results.append(torch.autograd.grad(loss, model.model.embed_tokens.weight))
    torch.testing.assert_close(*results)


def test_frozen_weights_stay_as_they_are():
    model = fresh()
    for name, p in model.named_parameters():
        p.requires_grad_("layers.2.mlp.experts" in name)
    before, trainer = weights(model), Trainer(model, bias_update_rate=0)
    trainer.forward_backward(TOKENS)
    trainer.step()
    moved = [name for name, now in weights(model).items() if not torch.equal(now, before[name])]
    assert moved == [name for name, p in model.named_parameters() if p.requires_grad]


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_tokens_count_once_and_only_in_training(recompute):
    plain, trainer = Trainer(fresh()), Trainer(parallelize(fresh(), Layout(recompute=recompute)))
    trainer.evaluate(TOKENS)
    trainer.forward_backward(TOKENS)
    trainer.evaluate(TOKENS)
    trainer.model(TOKENS)
    plain.forward_backward(TOKENS)
    torch.testing.assert_close(trainer.step(), plain.step())


@pytest.mark.parametrize("backend", ["eager", "torch"])
def test_tied_scores_choose_the_same_experts_when_recomputed(backend):
    results = []
    for recompute in ("none", "full"):
        model = parallelize(fresh(backend), Layout(recompute=recompute))
        for router in model.routers().values():
            router.weight.detach().zero_()
        Trainer(model).forward_backward(TOKENS)
        results.append(gradients(model))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("broken", "place"),
    [
        ("model.layers.2.mlp.gate.weight", "output of model.layers.2 is the first"),
        ("lm_head.weight", "outputs are finite, but the loss is nan"),
    ],
)
def test_a_nan_stops_before_the_update_and_says_where(broken, place):
    model = fresh()
    model.get_parameter(broken).detach()[0, 0] = torch.nan
    before, trainer = weights(model), Trainer(model)
    trainer.forward_backward(TOKENS)
    with pytest.raises(NotFiniteError, match=place):
        trainer.step()
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0, equal_nan=True)


def test_an_infinite_gradient_is_named():
    trainer = Trainer(fresh())
    trainer.forward_backward(TOKENS)
    trainer.model.model.layers["1"].self_attn.o_proj.weight.grad[0, 0] = torch.inf
    with pytest.raises(
        NotFiniteError, match=r"gradient of model.layers.1.self_attn.o_proj.weight\."
    ):
        trainer.step()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.step(), "call forward_backward first"),
        (lambda t: t.forward_backward(TOKENS[0]), "shape"),
        (lambda t: t.forward_backward(TOKENS + 40), "from 0 to 52"),
        (lambda t: t.forward_backward(TOKENS, TOKENS[:, 1:] > 0), r"scored is \[4, 12\]"),
        (lambda t: t.forward_backward(TOKENS[:3]), "size of 2 does not divide the 3"),
        (lambda t: Trainer(t.model, torch.optim.SGD(fresh().parameters())), "model doesn't"),
    ],
)
def test_mistakes_are_refused_with_their_cause(call, message):
    with pytest.raises(UsageError, match=message):
        call(Trainer(fresh(), micro_batch_size=2))


def test_the_rate_warms_up_holds_and_decays_to_a_tenth():
    recipe = Recipe(**dict.fromkeys(f.name for f in fields(Recipe)) | {"steps": 300, "lr": 1.0})
    rates = [recipe.lr_at(step) for step in (1, 15, 30, 200, 250, 300)]
    assert rates == pytest.approx([1 / 30, 0.5, 1, 1, 0.55, 0.1])
