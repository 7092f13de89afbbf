"""What some families spell in a way of their own. Each function edits a config.json in place."""

import math
from collections.abc import Mapping
from typing import Any

from dsv3.config.options import MAX_SIZE, Rule
from dsv3.errors import UsageError
from dsv3.files import brief

Fields = dict[str, Any]

BETA = "llama_4_scaling_beta"
_MISTRAL_ROPE = {
    "type": "yarn",
    "factor": 128.0,
    "original_max_position_embeddings": 8192,
    BETA: 0.1,
}
_MISTRAL_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 10000.0}
_ATTENTION_TYPES = "indexed_attention", "deepseek_sparse_attention", "full_attention"


def refuse_ambiguous_weights(document: Fields, defaults: Fields) -> None:
    fields = defaults | document
    if fields["norm_topk_prob"] and fields["routed_scaling_factor"] != 1:
        raise UsageError(
            "norm_topk_prob with a routed_scaling_factor is ambiguous in a deepseek_v2 model: "
            "DeepSeek's code applies only the first, transformers only the second. Keep one, or "
            'set model_type to "dsv3" to apply both.'
        )


def read_attention_types(document: Fields, defaults: Fields) -> None:
    """transformers derives `layer_types`, which would go stale if it were kept."""
    kinds = document.pop("layer_types", None) or []
    if not isinstance(kinds, list) or any(kind not in _ATTENTION_TYPES for kind in kinds):
        cause = "every layer has sparse attention. Remove it."
        raise UsageError(f"layer_types={brief(kinds)} is not supported: {cause}")


def read_indexer_types(document: Fields, defaults: Fields) -> None:
    """A list wins over a pattern, and a pattern over a frequency."""
    read_attention_types(document, defaults)
    if document.get("indexer_types") is not None:
        return
    layers, pattern = _layers(document, defaults), document.get("index_topk_pattern")
    if pattern is None:
        every = max(_whole(document, "index_topk_freq", 1, least=-MAX_SIZE), 1)
        offset = _whole(document, "index_skip_topk_offset", 2, least=-MAX_SIZE)
        pattern = "".join("S" if max(i - offset + 1, 0) % every else "F" for i in layers)
    if isinstance(pattern, str):
        if set(pattern) - {"F", "S"} or len(pattern) != len(layers):
            raise UsageError(
                f"index_topk_pattern must have an F (full) or an S (shared) for each of the "
                f"{len(layers)} layers, not {brief(pattern)}."
            )
        pattern = ["full" if letter == "F" else "shared" for letter in pattern]
    document["indexer_types"] = pattern


def write_indexer_types(document: Fields) -> None:
    """Always as a list, so that a pattern or a frequency that was kept has no say."""
    document.setdefault("indexer_types", ["full"] * document["num_hidden_layers"])


def read_one_dense_layer(document: Fields, defaults: Fields) -> None:
    if document.get("mlp_layer_types") is None:
        document["first_k_dense_replace"] = 1


def read_expert_frequency(document: Fields, defaults: Fields) -> None:
    """The frequency is not kept, since it could come to contradict the list."""
    if document.get("mlp_layer_types") is None:
        first = _whole(document, "first_k_dense_replace", 1, least=0)
        every = _whole(document, "moe_layer_freq", 1)
        document["mlp_layer_types"] = [
            "dense" if i < first or i % every else "sparse" for i in _layers(document, defaults)
        ]
    document.pop("moe_layer_freq", None)


def write_mlp_types(document: Fields) -> None:
    dense, layers = document["first_k_dense_replace"], range(document["num_hidden_layers"])
    document.setdefault("mlp_layer_types", ["dense" if i < dense else "sparse" for i in layers])


def read_initializer_ranges(document: Fields, defaults: Fields) -> None:
    if document.get("initializer_range") is None:
        hidden = _whole(document, "hidden_size", defaults["hidden_size"])
        document["initializer_range"] = 2 / (5 * hidden) ** 0.5
    if not document.get("embedding_initializer_range"):
        usual = Rule("initializer_range", float, above=0).checked(document["initializer_range"])
        document["embedding_initializer_range"] = 2 * usual


def read_head_widths(document: Fields, defaults: Fields) -> None:
    document.pop("q_head_dim", None)  # It follows from other fields, and would go stale.


def write_publishers_fields(document: Fields) -> None:
    """Sarvam's own code, which `auto_map` names, knows the model and its sizes by these names."""
    code = document.get("auto_map")
    if isinstance(code, Mapping) and isinstance(kind := code.get("AutoModelForCausalLM"), str):
        document["architectures"] = [kind.rpartition(".")[2]]
        document["q_head_dim"] = document["qk_nope_head_dim"] + document["qk_rope_head_dim"]
        document["head_dim"] = document["kv_lora_rank"] + document["qk_rope_head_dim"]
    document["num_experts"] = document["n_routed_experts"]
    document["num_shared_experts"] = document["n_shared_experts"]


def read_query_scale(document: Fields, defaults: Fields) -> None:
    """Mistral keeps the scale among the rotary fields, and counts those over the whole head."""
    key = "rope_scaling" if document.get("rope_scaling") else "rope_parameters"
    rope = _MISTRAL_ROPE if document.get(key) is None else document[key]
    if not isinstance(rope, Mapping):
        raise UsageError(f"{key} must be an object or null, not {brief(rope)}.")
    rope = document[key] = dict(rope)
    rope.pop("max_position_embeddings", None)
    document[BETA] = rope.pop(BETA, None)
    share = _rotary_share(defaults | document)
    for place in rope, document:
        stated = place.pop("partial_rotary_factor", None)
        if stated is not None and not (type(stated) is float and math.isclose(stated, share)):
            fix = f"Set it to {share}, the part of a head that qk_rope_head_dim is."
            raise UsageError(f"partial_rotary_factor={brief(stated)} is not supported. {fix}")
    document.setdefault("pad_token_id", 11)


def write_query_scale(document: Fields) -> None:
    rope = document.pop("rope_scaling")
    document["rope_parameters"] = rope | {
        "rope_type": rope["type"],
        "rope_theta": document.pop("rope_theta"),
        "partial_rotary_factor": _rotary_share(document),
        BETA: document.pop(BETA, 0.0),
    }
    document.setdefault("pad_token_id", None)


def _rotary_share(fields: Fields) -> float:
    plain, rotary = (_whole(fields, name, 0) for name in ("qk_nope_head_dim", "qk_rope_head_dim"))
    return rotary / (plain + rotary)


def _layers(document: Fields, defaults: Fields) -> range:
    return range(_whole(document, "num_hidden_layers", defaults["num_hidden_layers"], most=4096))


def _whole(document: Fields, name: str, default: int, least: int = 1, most: int = MAX_SIZE) -> int:
    return Rule(name, int, least=least, most=most, null=default).checked(document.get(name))
