"""Small models whose choices are clear, and the oracles for what they generate."""

from dataclasses import replace

import torch

from dsv3 import Config, DeepseekV3

SMALL = Config(
    vocab_size=67,
    hidden_size=36,
    intermediate_size=44,
    moe_intermediate_size=20,
    num_hidden_layers=2,
    n_routed_experts=8,
    num_experts_per_tok=2,
    n_group=2,
    topk_group=1,
    q_lora_rank=12,
    kv_lora_rank=10,
    qk_nope_head_dim=6,
    qk_rope_head_dim=4,
    v_head_dim=8,
    initializer_range=0.3,
)
PROMPTS = [[5, 9, 2, 44, 17, 3, 60, 21, 8], [7], [30, 31, 32, 1]]


def small_model(backend="torch", **changes):
    model = DeepseekV3(replace(SMALL, **changes), backend, seed=3)
    generator = torch.Generator().manual_seed(0)
    for tensor in model.state_dict().values():  # Norms and biases too, so that a mix-up shows.
        tensor.add_(0.1 * torch.randn(tensor.shape, generator=generator))
    return model


@torch.no_grad()
def uncached(model, prompt, count):
    """Greedy tokens, from the whole sequence each time."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens]))[0, -1].argmax()))
    return tokens


def by_transformers(folder, prompts, count):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    calls = (model.generate(torch.tensor([p]), max_new_tokens=count) for p in prompts)
    return [out[0].tolist() for out in calls]


def lists(rows):
    return [row.tolist() for row in rows]
