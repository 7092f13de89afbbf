"""QK-Clip on one rank. test_muon_on_ranks.py holds the layouts to this."""

import pytest
import torch

from dsv3 import Config, DeepseekV3, Trainer
from dsv3.errors import UsageError
from dsv3.lora.attach import add_lora
from dsv3.model.attention import Attention, whole_sequence
from tests.checkpoint.runs import SMALL
from tests.optim.cases import TOKENS

FIELDS = SMALL | {"num_attention_heads": 4, "v_head_dim": 6, "num_nextn_predict_layers": 0}


def model_with(q_lora_rank=0):
    return DeepseekV3(Config(**FIELDS | {"q_lora_rank": q_lora_rank}), "eager", seed=0)


@torch.no_grad()
def first_layers_logits(model):
    """[B, H, S, S], zero where a key is hidden."""
    attention, found = model.model.layers[0].self_attn, []

    def core(module: Attention, q, latent, k_rope, *rest):
        k = module.up_project(latent, k_rope)[0]
        found.append(module.scale * torch.einsum("bshw,bthw->bhst", q, k).tril())
        return whole_sequence(module, q, latent, k_rope, *rest)

    attention.core = core
    model(TOKENS[:, :-1])
    attention.core = whole_sequence
    return found[0]


@pytest.mark.parametrize(("optimizer", "q_lora_rank"), [("adamw", 0), ("muon", 6)])
def test_only_the_heads_above_the_limit_are_scaled_and_they_to_it(optimizer, q_lora_rank):
    model = model_with(q_lora_rank)
    before = first_layers_logits(model)
    weights = {name: p.detach().clone() for name, p in model.named_parameters()}
    largest = before.amax((0, 2, 3))
    limit = largest.sort().values[1:3].mean().item()
    trainer = Trainer(model, optimizer, lr=0.0, qk_clip=limit, micro_batch_size=1)
    for half in TOKENS.chunk(2):
        trainer.forward_backward(half)
    trainer.step()
    factors = (limit / largest).clamp(max=1)
    torch.testing.assert_close(first_layers_logits(model), before * factors[:, None, None])
    changed = {name for name, p in model.named_parameters() if not torch.equal(p, weights[name])}
    query = "q_b_proj" if q_lora_rank else "q_proj"
    assert {name.split(".")[-2] for name in changed} == {query, "kv_b_proj"}
    name = "model.layers.0.self_attn.kv_b_proj.weight"
    ratios = (model.get_parameter(name) / weights[name]).detach().view(4, 4 + 6, -1)
    torch.testing.assert_close(ratios[:, :4], factors.sqrt()[:, None, None].expand(-1, 4, 8))
    assert (ratios[:, 4:] == 1).all()  # The values.


def test_weights_that_it_could_not_scale_are_refused_by_name():
    model = model_with()
    model.model.layers[1].self_attn.kv_b_proj.requires_grad_(False)
    with pytest.raises(UsageError, match=r"layers\.1\.self_attn\.kv_b_proj, which are frozen"):
        Trainer(model, qk_clip=100)
    with pytest.raises(UsageError, match="q_proj, which LoRA keeps frozen"):
        Trainer(add_lora(model_with(), 2), qk_clip=100)
    model = model_with()
    attention = model.model.layers[0].self_attn
    attention.q_proj = torch.nn.Sequential(attention.q_proj)
    with pytest.raises(UsageError, match="q_proj, which must be one matrix"):
        Trainer(model, qk_clip=100)


@pytest.mark.parametrize("limit", [0, -1.0, float("nan"), True])
def test_a_limit_that_is_no_positive_number_is_refused(limit):
    with pytest.raises(UsageError, match="qk_clip"):
        Trainer(model_with(), qk_clip=limit)
