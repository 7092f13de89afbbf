"""Small models whose choices are clear, and the oracles for what they generate."""

from dataclasses import replace

import torch

from dsv3 import DeepseekV3
from tests.checkpoint import folders

SMALL = replace(folders.SMALL, initializer_range=0.3)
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
