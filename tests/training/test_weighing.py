"""What a step trains and how it weighs its tokens, alone and under each kind of layout."""

import traceback
import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.flop_counter import FlopCounterMode

import dsv3
from dsv3 import Layout, Trainer
from dsv3.errors import UsageError
from dsv3.parallel.shards import local_shards
from dsv3_tools.__main__ import main
from tests.parallel.additions import CONFIG, model_with
from tests.ranks import on_ranks

TOKENS = torch.randint(CONFIG.vocab_size, (8, 9), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.arange(9)
# Two calls of four rows, with 3 and 21 scored tokens. Three rows have none.
SCORED = (torch.tensor([[0], [7], [0], [0], [1], [3], [1], [2]]) <= POSITIONS) & (
    torch.tensor([[2], [9], [1], [0], [9], [9], [8], [0]]) > POSITIONS
)
COUNTS = {"num_tokens": 24, "num_sequences": 5}
MTP = "model.layers.2."
LAYOUTS = {
    "one": None,
    "sp": Layout(tp=2, sp=True),
    "cp": Layout(cp=2),
    "pp": Layout(pp=2),
    "zero1": Layout(ep=2, zero=1),
    "zero3": Layout(zero=3),
}


def model_for(layout=None, trained=""):
    model = model_with("z_loss")
    for name, p in model.named_parameters():
        p.requires_grad_(trained in name)
    return dsv3.parallelize(model, layout) if layout else model


def call(trainer, rows=slice(None), **counts):
    shares = (t[rows].chunk(trainer.data_ranks)[trainer.data_rank] for t in (TOKENS, SCORED))
    return trainer.forward_backward(*shares, **counts)


def weights(model):
    return {own.name: own.tensor.clone() for own in local_shards(model)}


def changed(trainer):
    before = weights(trainer.model)
    call(trainer)
    trainer.step()
    return {name for name, x in weights(trainer.model).items() if not x.equal(before[name])}


def with_sgd(model):
    """At a rate of 1, the weights show the gradients."""
    return Trainer(model, torch.optim.SGD(model.parameters(), 1), clip=None, micro_batch_size=1)


def assert_same_weights(model, plain):
    for own in local_shards(model):
        torch.testing.assert_close(own.tensor, plain.state_dict()[own.name][own.box], msg=own.name)


def calls_given_the_steps_counts_are_one_batch(layout):
    whole, parts = with_sgd(model_for()), with_sgd(model_for(layout))
    wanted = call(whole)
    first, second = call(parts, slice(4), **COUNTS), call(parts, slice(4, 8), **COUNTS)
    torch.testing.assert_close({name: first[name] + second[name] for name in first}, wanted)
    torch.testing.assert_close(parts.step(), whole.step(), rtol=1e-5, atol=0)
    assert_same_weights(parts.model, whole.model)


def rows_with_nothing_scored_change_nothing(layout):
    few, padded = with_sgd(model_for()), with_sgd(model_for(layout))
    torch.testing.assert_close(call(padded), call(few, SCORED[:, 1:].any(1)))
    torch.testing.assert_close(padded.step(), few.step(), rtol=1e-5, atol=0)
    assert_same_weights(padded.model, few.model)


def only_what_requires_grad_changes(layout):
    for trained in "self_attn", "lm_head", "embed_tokens":
        trainer = Trainer(model_for(layout, trained), micro_batch_size=1)
        assert changed(trainer) == {name for name in weights(trainer.model) if trained in name}


def an_mtp_weight_of_zero_leaves_its_module_alone(layout):
    trainer = Trainer(model_for(layout), mtp_weight=0, micro_batch_size=1)
    assert changed(trainer) == {name for name in weights(trainer.model) if MTP not in name}


CHECKS = {
    f"{check.__name__} {name}": partial(check, layout)
    for check in (
        calls_given_the_steps_counts_are_one_batch,
        rows_with_nothing_scored_change_nothing,
        only_what_requires_grad_changes,
        an_mtp_weight_of_zero_leaves_its_module_alone,
    )
    for name, layout in LAYOUTS.items()
}


def failures():
    found = {}
    for name, check in CHECKS.items():
        try:
            found[name] = check()
        except Exception:
            found[name] = traceback.format_exc()
    return found


@pytest.fixture(scope="module")
def launch():
    return on_ranks(2, failures)


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.sweep
def test_under_each_layout(launch, name):
    for rank in launch:
        assert rank[name] is None, rank[name]


def test_without_counts_each_call_weighs_the_same():
    both, gradients = with_sgd(model_for()), []
    for rows in slice(4), slice(4, 8):
        call(both, rows)
        call(alone := with_sgd(model_for()), rows)
        gradients.append(alone.model.lm_head.weight.grad)
    torch.testing.assert_close(both.model.lm_head.weight.grad, sum(gradients))


def test_a_count_may_be_a_tensor():
    given = call(with_sgd(model_for()), num_tokens=2 * SCORED[:, 1:].sum())["loss"]
    torch.testing.assert_close(2 * given, call(with_sgd(model_for()))["loss"])


@pytest.mark.parametrize("count", [-1, float("nan"), torch.ones(2)])
def test_what_cannot_be_a_count_is_refused(count):
    with pytest.raises(UsageError, match="num_tokens is a count"):
        call(Trainer(model_for()), num_tokens=count)


def biases(names):
    return {name for name in names if name.endswith("bias")}


def test_a_frozen_routers_bias_moves_when_asked_to():
    assert len(biases(changed(Trainer(model_for(None, "attn"), update_frozen_bias=True)))) == 2


def test_a_router_that_the_optimizer_does_not_hold_keeps_its_bias():
    model = model_for()
    optimizer = torch.optim.SGD(model.routers()[1].parameters(), 1)
    assert biases(changed(Trainer(model, optimizer))) == {
        "model.layers.1.mlp.gate.e_score_correction_bias"
    }


def test_what_is_frozen_after_the_trainer_was_made_rests():
    trainer = Trainer(model := model_for())
    model.model.layers[1].requires_grad_(False)
    assert changed(trainer) == {name for name in weights(model) if ".layers.1." not in name}


def test_what_is_unfrozen_after_the_trainer_was_made_is_named():
    trainer = Trainer(model := model_for(None, "attn"))
    model.lm_head.requires_grad_()
    with pytest.warns(UserWarning, match="lm_head.weight was frozen .* make a new Trainer"):
        call(trainer)
    assert "lm_head.weight" in changed(Trainer(model))


def test_an_mtp_weight_of_zero_trains_and_costs_as_a_model_without_the_module():
    results = []
    for depth in 0, 1:
        config = replace(CONFIG, num_nextn_predict_layers=depth, aux_loss_alpha=0.1)
        trainer = Trainer(dsv3.DeepseekV3(config, "eager", seed=0), mtp_weight=0)
        with FlopCounterMode(display=False) as flops:
            losses = call(trainer)
        norm, state = trainer.step()["grad_norm"], trainer.optimizer.state
        results.append([losses, norm, flops.get_total_flops(), len(state)])
    torch.testing.assert_close(*results)


def test_an_mtp_weight_raised_from_zero_trains_the_module():
    changed(trainer := Trainer(model_for(), mtp_weight=0))
    trainer.mtp_weight = 0.3
    assert changed(trainer) == weights(trainer.model).keys()


def test_an_auxiliary_loss_of_weight_zero_sends_no_gradient():
    (model := model_for()).routers()[1].z_loss.weight = 0
    model.routers()[1].z_loss.register_forward_hook(lambda _, args, out: (0 * out).sqrt())
    call(trainer := Trainer(model))
    assert trainer.step()["grad_norm"] > 0  # The root's slope at 0 would make it NaN.


def test_a_state_dict_with_a_resting_module_loads_into_a_fresh_trainer(tmp_path):
    changed(first := Trainer(model_for(), mtp_weight=0))
    second = Trainer(model_for(), mtp_weight=0)
    with warnings.catch_warnings(action="ignore"):
        dcp.save(first.state_dict(), checkpoint_id=tmp_path)
        dcp.load(state := second.state_dict(), checkpoint_id=tmp_path)
    second.load_state_dict(state)
    for trainer in first, second:
        trainer.mtp_weight = 0.3
        changed(trainer)
    torch.testing.assert_close(weights(second.model), weights(first.model), rtol=0, atol=0)


@pytest.mark.parametrize(("before", "after"), [(0, 0), (0, 0.3), (0.3, 0)])
def test_a_run_resumes_with_the_mtp_module_on_or_off(before, after, tmp_path, capsys):
    flags = "train --set num_hidden_layers=2 --batch-size 2 --seq-len 8 --device cpu --resume"
    for steps, weight in (1, before), (2, after):
        more = f"--steps {steps} --mtp-weight {weight} --out {tmp_path}"
        assert main(f"{flags} {more}".split()) == 0
    assert "Resuming from the checkpoint of step 1" in capsys.readouterr().out


def test_one_normalised_choice_warns_that_the_router_cannot_learn():
    config = replace(CONFIG, num_experts_per_tok=1, aux_loss_alpha=0)
    with pytest.warns(UserWarning, match="routers get no gradient .* norm_topk_prob=false"):
        Trainer(dsv3.DeepseekV3(config))
    with warnings.catch_warnings(action="error"):
        call(trainer := Trainer(dsv3.DeepseekV3(replace(config, norm_topk_prob=False))))
    assert trainer.model.routers()[1].weight.grad.abs().max() > 1e-3
