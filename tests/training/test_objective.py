"""What transformers lacks, against the paper's equations written out token by token."""

import pytest
import torch

from dsv3 import Config, DeepseekV3, Trainer
from dsv3.model.block import Block
from dsv3.model.rope import rotary_at
from dsv3.model.router import balance_loss
from tests.parallel.layouts import AWKWARD

CONFIG = Config(**AWKWARD | {"num_hidden_layers": 3})
E, K = CONFIG.n_routed_experts, CONFIG.num_experts_per_tok


def rms(x, norm):
    return norm.weight * x / (x.square().mean(-1, keepdim=True) + CONFIG.rms_norm_eps).sqrt()


def paper_balance(logits):
    """(17) to (20) without α, for one sequence [T, E]."""
    s, total = logits.sigmoid(), 0
    for i in range(E):
        f = E / (K * len(s)) * sum(1 for row in s if (row > row[i]).sum() < K)
        total = total + f * sum(row[i] / row.sum() for row in s) / len(s)
    return total


def paper_losses(model, t, loads):
    """The three terms for one sequence of T+1 tokens."""
    T, layers, embed = len(t) - 1, model.model.layers, model.model.embed_tokens.weight
    balance = []

    def transformer(index, h):
        rotary = rotary_at(torch.arange(len(h))[None], CONFIG)
        h, routing = Block.forward(layers[str(index)], h[None], rotary)
        if routing:
            balance.append(paper_balance(routing.logits[0]))
            loads[index] += routing.experts.flatten().bincount(minlength=E)
        return h[0]

    def cross_entropy(h, k):  # (23), (24): the sum has T-k terms, and is still divided by T.
        log_p = (h @ model.lm_head.weight.T).log_softmax(-1)
        return -sum(log_p[i, t[i + k + 1]] for i in range(T - k)) / T

    h = embed[t[:T]]
    for index in range(3):
        h = transformer(index, h)
    h = rms(h, model.model.norm)
    main, predictions = cross_entropy(h, 0), []
    for k in (1, 2):
        module = layers[str(2 + k)]
        both = torch.cat([rms(embed[t[k:T]], module.enorm), rms(h[: T - k], module.hnorm)], -1)
        h = rms(transformer(2 + k, both @ module.eh_proj.weight.T), module.shared_head["norm"])
        predictions.append(cross_entropy(h, k))
    return torch.stack([main, sum(predictions) / 2, sum(balance)])


def model_with_uneven_norms_and_biases(backend):
    model, generator = DeepseekV3(CONFIG, backend, seed=0), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.ndim == 1:
                tensor += 0.2 * torch.randn(len(tensor), generator=generator)
    return model


@pytest.mark.parametrize(
    "backend", ["eager", "torch", *["triton"] * (not torch.cuda.is_available())]
)
def test_losses_gradients_and_bias_update_follow_the_paper(backend):
    tokens, loads = torch.randint(53, (3, 12)), torch.zeros(5, E, dtype=torch.int64)
    plain, model = map(model_with_uneven_norms_and_biases, ("eager", backend))
    expected = sum(paper_losses(plain, row, loads) for row in tokens) / len(tokens)
    (expected @ torch.tensor([1, 0.3, CONFIG.aux_loss_alpha])).backward()

    trainer = Trainer(model, micro_batch_size=1)
    losses = trainer.forward_backward(tokens)
    torch.testing.assert_close(torch.stack(list(losses.values())), expected)
    for name, p in model.named_parameters():
        torch.testing.assert_close(p.grad, plain.get_parameter(name).grad, rtol=1e-4, atol=1e-6)

    stats = trainer.step()
    assert torch.equal(stats["expert_load"], loads[2:])
    for layer, router in plain.routers().items():
        mean = loads[layer].sum().item() / E
        steps = [0.001 if n < mean else -0.001 if n > mean else 0 for n in loads[layer]]
        bias = router.e_score_correction_bias + torch.tensor(steps)
        assert torch.equal(model.routers()[layer].e_score_correction_bias, bias)


def test_balance_loss_of_a_case_worked_by_hand():
    # Both tokens prefer expert 0, so f = (2, 0); their shares of it are 3/4 and 2/3.
    config = Config(
        n_routed_experts=2, num_experts_per_tok=1, topk_method="greedy", n_group=1, topk_group=1
    )
    logits = torch.tensor([[[0.6, 0.2], [0.8, 0.4]]]).logit()
    loss = balance_loss(logits, torch.ones(1, 2, dtype=torch.bool), config)
    assert loss.item() == pytest.approx(2 * (3 / 4 + 2 / 3) / 2)


def test_counts_of_257_and_256_are_told_apart_in_a_bfloat16_model():
    router = DeepseekV3(CONFIG).bfloat16().routers()[2]
    router.update_bias(torch.tensor([257, 255, 256, 256, 256, 256, 256, 256]), 0.5)
    assert router.e_score_correction_bias.tolist() == [-0.5, 0.5, 0, 0, 0, 0, 0, 0]


def test_padding_changes_no_loss_gradient_or_count():
    tokens, results = torch.randint(53, (2, 13)), []
    scored = (torch.arange(13) >= 4) & (torch.arange(13) < 9)
    for length in (9, 13):
        trainer = Trainer(DeepseekV3(CONFIG, seed=0))
        losses = trainer.forward_backward(tokens[:, :length], scored[:length].expand(2, -1))
        results.append([losses, trainer.step()])
    torch.testing.assert_close(*results, rtol=1e-5, atol=0)


def test_only_scored_tokens_count_and_each_equally():
    model, tokens, scored = DeepseekV3(CONFIG), torch.randint(53, (4, 10)), torch.rand(4, 10) < 0.4
    losses = torch.nn.functional.cross_entropy(
        model(tokens[:, :-1]).mT, tokens[:, 1:], reduction="none"
    )
    expected, trainer = losses[scored[:, 1:]].mean(), Trainer(model, micro_batch_size=1)
    torch.testing.assert_close(trainer.forward_backward(tokens, scored)["loss"], expected)
    torch.testing.assert_close(trainer.evaluate(tokens, scored)["loss"], expected)


def test_the_logits_of_a_whole_batch_never_exist():
    model, rows = DeepseekV3(CONFIG), []
    model.lm_head.register_forward_hook(lambda _, args, out: rows.append(out.shape[1]))
    Trainer(model).forward_backward(torch.randint(53, (4, 17)))
    assert rows == [16] * 12
