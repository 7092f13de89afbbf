"""transformers and Liger, where they are installed, computing with our weights."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from dsv3.fp8.backend import Fp8Backend
from dsv3.fp8.linears import projections
from dsv3.model.transformer import DeepseekV3


def their_weights(model: DeepseekV3) -> dict[str, Tensor]:
    """Ours, not copied, but for each layer's gate and up projections, which they keep as one."""
    weights = dict(model.state_dict())
    for name in [name for name in weights if name.endswith(".experts.gate_proj")]:
        both = [weights.pop(name), weights.pop(name.replace("gate_proj", "up_proj"))]
        weights[name.replace("gate_proj", "gate_up_proj")] = torch.cat(both, 1)
    return weights


def transformers_models(
    model: DeepseekV3, settings: list[tuple[str, str]], notes: list[str]
) -> dict[str, Any]:
    """One for each pair of attention and experts implementations, or none and a note of why."""
    if any(isinstance(module.backend, Fp8Backend) for module in projections(model).values()):
        notes.append("transformers is left out, since it would not round to FP8 as ours does.")
        return {}
    if not find_spec("transformers"):
        notes.append("transformers is not installed.")
        return {}
    try:
        weights = their_weights(model)
        return {f"transformers ({', '.join(s)})": _built(model, weights, *s) for s in settings}
    except Exception as error:  # Older releases lack the model, or its fused experts.
        notes.append(f"transformers can't build this model: {type(error).__name__}: {error}"[:300])
        return {}


def _built(model: DeepseekV3, weights: dict[str, Tensor], attention: str, experts: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**model.config.to_dict() | {"use_cache": False})
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(
            config, attn_implementation=attention, experts_implementation=experts
        )
    theirs.load_state_dict(weights, assign=True)
    rotary = type(theirs.model.rotary_emb)(config)
    theirs.model.rotary_emb = rotary.to(model.lm_head.weight.device)
    return theirs


def liger_experts(x: Tensor, weights: Tensor, ids: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(x, gate_up, down, ids.int(), weights.type_as(x))


def has_liger(device: torch.device, notes: list[str]) -> bool:
    found = device.type == "cuda" and find_spec("liger_kernel") is not None
    if not found:
        notes.append("Liger is left out: it needs a GPU, and liger-kernel installed.")
    return found
