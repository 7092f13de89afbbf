"""Small models whose adapters are far from zero, so that a lost or misplaced factor shows."""

import torch

from dsv3.lora.attach import add_lora
from dsv3.lora.modules import is_factor
from tests.checkpoint.folders import SMALL

ATTENTION = "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"
EVERYTHING = (*ATTENTION, "gate_proj", "up_proj", "down_proj", "experts", "gate", "lm_head")
TOKENS = torch.randint(SMALL.vocab_size, (2, 13), generator=torch.Generator().manual_seed(0))


def adapted(model, targets=EVERYTHING, rank=3, alpha=5):
    add_lora(model, rank, alpha, targets)
    generator = torch.Generator().manual_seed(1)
    for name, p in model.named_parameters():
        if is_factor(name):
            p.data.normal_(std=0.1, generator=generator)
    return model


@torch.no_grad()
def logits(model):
    out = model(TOKENS)
    return getattr(out, "logits", out)


def gap(a, b):
    return (logits(a) - logits(b)).abs().max().item()
