"""Checks the fields that V3 does not have, and gives each model one way to state them.

So two configs of the same model are equal, and a config reads back as it was saved.
"""

from typing import TYPE_CHECKING

from dsv3.config.families import NO_INDEXER
from dsv3.config.spellings import Fields
from dsv3.errors import UsageError
from dsv3.files import brief

if TYPE_CHECKING:
    from dsv3.config.config import Config


def canonical(config: "Config") -> Fields:
    """The values to put in place of the config's own."""
    if config.llama_4_scaling_beta and not config.rope_scaling:
        raise UsageError(
            "llama_4_scaling_beta counts positions by YaRN's original_max_position_embeddings. "
            "Give a rope_scaling, or set it to 0."
        )
    bias = {"router_bias": config.router_bias or config.topk_method != "noaux_tc"}
    return bias | _indexer(config) | _mlp_types(config)


def _indexer(config: "Config") -> Fields:
    if not config.index_topk:
        return NO_INDEXER
    if not config.q_lora_rank:
        raise UsageError(
            "index_topk needs a q_lora_rank, since the indexer's queries come from the query "
            "latent. This model has none."
        )
    if config.index_head_dim < config.qk_rope_head_dim:
        raise UsageError(
            f"index_head_dim={config.index_head_dim} must be at least qk_rope_head_dim="
            f"{config.qk_rope_head_dim}, since RoPE turns that many of its channels."
        )
    kinds = _by_layer(config, "indexer_types", "full", "shared")
    if kinds[:1] == ("shared",):
        raise UsageError("indexer_types must start with full: layer 0 has no choice to share.")
    return {
        "indexer_types": kinds if "shared" in kinds else None,
        "prediction_indexer": config.prediction_indexer or not config.num_nextn_predict_layers,
    }


def _mlp_types(config: "Config") -> Fields:
    if not (kinds := _by_layer(config, "mlp_layer_types", "dense", "sparse")):
        return {}
    if "sparse" not in kinds:
        dense = max(len(kinds), config.first_k_dense_replace)
    else:
        dense = kinds.index("sparse")
    mixed = "dense" in kinds[dense:]
    return {"first_k_dense_replace": dense, "mlp_layer_types": kinds if mixed else None}


def _by_layer(config: "Config", name: str, *choices: str) -> tuple[str, ...]:
    kinds, either = getattr(config, name), " or ".join(choices)
    if kinds is None:
        return ()
    if not isinstance(kinds, tuple):
        raise UsageError(f"{name} must be a list with {either} for each layer, not {brief(kinds)}.")
    for kind in kinds:
        if kind not in choices:
            raise UsageError(f"{name} may hold only {either}, not {brief(kind)}.")
    if len(kinds) != config.num_hidden_layers:
        raise UsageError(
            f"{name} has {len(kinds)} entries, but num_hidden_layers={config.num_hidden_layers}. "
            f"Give it {either} for each layer."
        )
    return kinds
