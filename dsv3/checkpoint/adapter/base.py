"""How an adapter names the weights that it was trained on."""

import hashlib
from dataclasses import asdict
from typing import Any, NamedTuple

from torch import nn

from dsv3.checkpoint.hf import names
from dsv3.checkpoint.hf.folder import Folder
from dsv3.config import Config
from dsv3.torch_private import uncompiled

SAMPLED = 32  # Values of each tensor.
# The fields that change what the weights compute, but not which tensors there are.
SETTINGS = (
    *("rope_theta", "rope_scaling", "rope_interleave", "max_position_embeddings", "rms_norm_eps"),
    *("num_experts_per_tok", "n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor"),
    *("index_topk", "indexer_rope_interleave", "llama_4_scaling_beta"),
)


class Base(NamedTuple):
    name: str | None = None  # A folder, a hub name or a preset.
    fingerprint: str | None = None


def base_of(model: nn.Module) -> Base:
    return vars(uncompiled(model)).get("lora_base", Base())


def settings_of(config: Config) -> dict[str, Any]:
    return {name: value for name, value in asdict(config).items() if name in SETTINGS}


def fingerprint(source: Folder) -> str:
    """Of a few values from every tensor, but for the middle experts and the MTP modules.

    It tells a fine-tuned or merged model from its original without reading a terabyte.
    """
    digest, config = hashlib.sha256(), source.config
    for name, stored in source.table.items():
        sampled = stored.expert in (None, 0, config.n_routed_experts - 1) and not stored.optional
        if sampled and (names.layer_of(name) or 0) < config.num_hidden_layers and not stored.added:
            *rows, columns = stored.shape
            box = *(slice(n // 2, n // 2 + 1) for n in rows), slice(0, min(columns, SAMPLED))
            digest.update(source.read(name, box).float().numpy().tobytes())
    return digest.hexdigest()[:16]
