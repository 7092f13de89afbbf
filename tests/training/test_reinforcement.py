"""`log_probs`, `loss_fn`, and routing that is recorded and replayed."""

import pytest
import torch

from dsv3 import AuxiliaryLoss, Trainer, generate, record_routing
from dsv3.errors import UsageError
from tests.parallel.layouts import awkward_model
from tests.training.records import assert_close, gradient_error, reinforcement_errors

ROWS = torch.randint(53, (4, 13), generator=torch.Generator().manual_seed(0))


def gradients_of(trainer):
    return {name: p.grad.clone() for name, p in trainer.model.named_parameters()}


def routing_of(model, tokens):
    with record_routing(model) as seen:
        model(tokens)
    return seen.routed_experts


@pytest.mark.parametrize(
    "backend", ["eager", "torch", pytest.param("triton", marks=pytest.mark.slow)]
)
def test_the_trainer_gives_what_autograd_makes_of_whole_logits(backend):
    assert_close(reinforcement_errors({"backend": backend}))


@pytest.mark.parametrize("hooked", [False, True])
def test_the_mean_as_loss_fn_with_the_other_losses_is_the_usual_step(hooked):
    usual, own = (Trainer(awkward_model(), micro_batch_size=2) for _ in range(2))
    if hooked:  # Then the loss is taken from whole logits.
        own.model.register_forward_hook(lambda _, args, logits: logits)
    expected = usual.forward_backward(ROWS)
    torch.testing.assert_close(-own.log_probs(ROWS).mean(), expected["loss"])
    found = own.forward_backward(ROWS, loss_fn=lambda x, _: -x.sum() / 48, auxiliary_losses=True)
    torch.testing.assert_close(found, expected)
    assert gradient_error(own, gradients_of(usual)) < 1e-5


def test_loss_fn_leaves_out_a_users_auxiliary_loss_and_rests_the_prediction_modules():
    model = awkward_model()
    model.lm_head.extra = loss = AuxiliaryLoss("extra")
    model.model.norm.register_forward_hook(lambda _, args, h: [loss(h.square().mean(-1))] and h)
    before = model.model.layers[5].eh_proj.weight.clone()
    trainer = Trainer(model)
    losses = trainer.forward_backward(ROWS, loss_fn=lambda x, _: 0 * x.sum())
    assert not any(losses.values()) and trainer.step()["grad_norm"] == 0
    assert torch.equal(model.model.layers[5].eh_proj.weight, before)


def test_no_call_of_the_head_sees_a_whole_micro_batch():
    trainer, sizes = Trainer(awkward_model()), []
    trainer.model.lm_head.register_forward_hook(lambda _, x, out: sizes.append(out.shape[1]))
    trainer.log_probs(ROWS)
    trainer.forward_backward(ROWS, loss_fn=lambda x, _: x.sum())
    assert max(sizes) == 48 // 4


def test_loss_fn_gets_each_micro_batch_once_with_its_rows():
    trainer, calls = Trainer(awkward_model(), micro_batch_size=2), []

    def note(log_probs, part):
        calls.append((log_probs.detach().clone(), part))
        return log_probs.neg_().sum()

    expected = trainer.log_probs(ROWS)
    assert not expected.requires_grad
    torch.testing.assert_close(
        trainer.forward_backward(ROWS, loss_fn=note)["loss"], -expected.sum()
    )
    assert [part for _, part in calls] == [slice(0, 2), slice(2, 4)]
    torch.testing.assert_close(torch.cat([x for x, _ in calls]), expected)


def test_a_loss_for_each_row_is_refused():
    with pytest.raises(UsageError, match=r"one number, its micro-batch's sum, not \[4\]"):
        Trainer(awkward_model()).forward_backward(ROWS, loss_fn=lambda x, _: x.sum(1))


@pytest.mark.parametrize(
    "fields", [{}, {"scoring_func": "softmax", "norm_topk_prob": False, "topk_method": "greedy"}]
)
def test_replaying_a_calls_own_routing_changes_no_logit_or_gradient(fields):
    results = []
    for given in {}, {"routed_experts": routing_of(awkward_model(**fields), ROWS).int()}:
        model = awkward_model(**fields)
        (logits := model(ROWS, **given)).square().mean().backward()
        results.append([logits, model.routers()[2].weight.grad])
    assert results[1][1].abs().max() > 1e-4
    torch.testing.assert_close(*results)


def test_replay_overrides_the_bias_and_counts_toward_the_load():
    model = awkward_model()
    experts = routing_of(model, ROWS[:, :-1])
    assert experts.shape == (4, 12, 3, 3) and experts.dtype == torch.int64
    expected = model(ROWS[:, :-1])
    for bias in model.buffers():
        bias.normal_()
    assert not torch.allclose(model(ROWS[:, :-1]), expected, atol=1e-3)
    torch.testing.assert_close(model(ROWS[:, :-1], routed_experts=experts), expected)
    (trainer := Trainer(model)).forward_backward(ROWS, routed_experts=experts)
    load = [experts[:, :, layer].flatten().bincount(minlength=8) for layer in range(3)]
    assert torch.equal(trainer.step()["expert_load"][:3], torch.stack(load))


@pytest.mark.parametrize("speculate", [False, True])
def test_generate_records_what_a_plain_call_of_each_row_chooses(speculate):
    model, prompts = awkward_model(), [ROWS[0, :9], ROWS[1, :2], ROWS[2, :5]]
    end = int(generate(model, prompts[2:], 3)[0][-1])
    with record_routing(model) as seen:
        rows = generate(model, prompts, 8, end_tokens=[end], speculate=speculate, prefill_chunk=4)
    assert len(rows[2]) <= 8 and seen.routed_experts.shape[1] == max(map(len, rows)) - 1
    for row, experts in zip(rows, seen.routed_experts, strict=True):
        assert torch.equal(experts[: len(row) - 1], routing_of(model, row[None, :-1])[0])
        assert (experts[len(row) - 1 :] == -1).all()


def test_what_generate_recorded_serves_the_model_and_the_trainer():
    model = awkward_model()
    with record_routing(model) as seen:
        rows = generate(model, ROWS[:, :4], 5)
    torch.testing.assert_close(model(rows, routed_experts=seen.routed_experts), model(rows))
    trainer = Trainer(model)
    replayed = trainer.log_probs(rows, routed_experts=seen.routed_experts)
    torch.testing.assert_close(replayed, trainer.log_probs(rows))
    trainer.forward_backward(rows, routed_experts=seen.routed_experts)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[:, :, :2], r"here \[4, 13, 3, 3\], not torch.int64 \[4, 13, 2, 3\]"),
        (lambda x: x.float(), "must be integers"),
        (lambda x: x + 1, "different experts from 0 to 7"),
        (lambda x: x.clamp(max=0), "different experts"),
        (lambda x: x.where(x > 0, -1), "-1 for all of them"),
    ],
)
def test_routing_of_another_model_is_refused(change, message):
    model = awkward_model()
    with pytest.raises(UsageError, match=message):
        model(ROWS, routed_experts=change(routing_of(model, ROWS)))


def test_recording_ends_with_its_block():
    model = awkward_model()
    with record_routing(model) as seen:
        pass
    model(ROWS), Trainer(model).log_probs(ROWS), generate(model, ROWS, 1)
    with pytest.raises(UsageError, match="No routing was recorded"):
        _ = seen.routed_experts
