"""Translates between the fields of `Config` and config.json, in both of its spellings."""

import json
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from dsv3.config.presets import DEEPSEEK_V2_LITE, DEEPSEEK_V3
from dsv3.errors import UsageError, suggestion
from dsv3.files import brief

# The type for a model that no class of transformers computes. Its Auto classes refuse this type.
# Under one of their own types they would run the model and ignore the fields that differ.
OWN_MODEL_TYPE = "dsv3"

# What a file means by leaving a field out, as in the configuration classes of transformers.
_V3_DEFAULTS = DEEPSEEK_V3 | {"rope_scaling": None, "max_position_embeddings": 4096}
_V2_DEFAULTS = DEEPSEEK_V2_LITE | {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "moe_intermediate_size": 1407,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "first_k_dense_replace": 0,
    "num_experts_per_tok": None,
    "aux_loss_alpha": 1e-4,
    "q_lora_rank": 1536,
    "rope_scaling": None,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DEFAULTS = {
    "deepseek_v3": _V3_DEFAULTS,
    "deepseek_v2": _V2_DEFAULTS,
    "kimi_k2": _V3_DEFAULTS,
    OWN_MODEL_TYPE: _V3_DEFAULTS,
}
_CLASSES = {"deepseek_v3": "DeepseekV3ForCausalLM", "deepseek_v2": "DeepseekV2ForCausalLM"}
_ALIASES = {
    "num_mtp_layers": "num_nextn_predict_layers",
    "num_local_experts": "n_routed_experts",
    "num_experts": "n_routed_experts",
}
# Fields that change the mathematics, each with the one value that is implemented.
FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0.0,
    "moe_layer_freq": 1,
    "seq_aux": True,
    "partial_rotary_factor": 1.0,
    "sliding_window": None,
    "llama_4_scaling": None,
    "per_layer_config": None,
}
# Fields that follow from the others, and would go stale if they were kept.
_DERIVED = ("model_type", "architectures", "head_dim", "qk_head_dim", "transformers_version")


def from_json(document: Mapping[str, Any], declared: Collection[str]) -> dict[str, Any]:
    """The arguments for a config class with the fields `declared`, from a parsed config.json.

    An absent field takes the default of the file's `model_type`, or else that of the class.
    """
    given = dict(document)
    refuse_unimplemented({name: value for name, value in given.items() if name not in declared})
    model_type = _model_type(given)
    for alias, name in _ALIASES.items():
        if alias in given and given.setdefault(name, given[alias]) != given.pop(alias):
            raise UsageError(f"{alias} and {name} mean the same, but differ. Keep one.")
    _read_rope(given)
    kv_heads = given.pop("num_key_value_heads", None)
    extra = {k: v for k, v in given.items() if k not in declared and k not in _DERIVED}
    _refuse_misspelt(extra, missing=[name for name in declared if name not in given])
    fields = _DEFAULTS[model_type] | {k: v for k, v in given.items() if k in declared}
    if kv_heads not in (None, fields["num_attention_heads"]):
        raise UsageError(
            f"num_key_value_heads={brief(kv_heads)} is not supported: latent attention (MLA) has "
            "a key for every head. Set it to num_attention_heads."
        )
    normalised_v2 = model_type == "deepseek_v2" and fields["norm_topk_prob"]
    if normalised_v2 and fields["routed_scaling_factor"] != 1:
        raise UsageError(
            "norm_topk_prob with a routed_scaling_factor is ambiguous in a deepseek_v2 model: "
            "DeepSeek's code applies only the first, transformers only the second. Keep one, or "
            f'set model_type to "{OWN_MODEL_TYPE}" to apply both.'
        )
    return fields | {"extra": extra}


def to_json(fields: dict[str, Any]) -> dict[str, Any]:
    """The publishers' spelling, which transformers 4 and 5 and the serving engines all read."""
    fields = dict(fields)
    extra = fields.pop("extra")
    model_type = _fitting_type(fields)
    if yarn := fields["rope_scaling"]:
        stated = {key: value for key, value in yarn.items() if value is not None}
        fields["rope_scaling"] = {"type": "yarn"} | stated
    if isinstance(fields["eos_token_id"], tuple):
        fields["eos_token_id"] = list(fields["eos_token_id"])
    derived = {
        "architectures": [_CLASSES.get(model_type, "Dsv3ForCausalLM")],
        "model_type": model_type,
        "num_key_value_heads": fields["num_attention_heads"],
        "hidden_act": "silu",
        "attention_bias": False,
        "moe_layer_freq": 1,
    }
    return extra | derived | fields


def refuse_unimplemented(given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if name.startswith("index_") and value is not None:
            raise UsageError(
                f"{brief(name)} belongs to the sparse attention of DeepSeek-V3.2, which is not "
                "supported. Use V3, V3.1 or R1."
            )
        if name in FIXED and value not in (None, FIXED[name]):
            fix = "Remove it" if FIXED[name] is None else f"Set it to {json.dumps(FIXED[name])}"
            raise UsageError(f"{name}={brief(value)} is not supported. {fix}.")


def _fitting_type(fields: dict[str, Any]) -> str:
    biased, sigmoid = fields["topk_method"] == "noaux_tc", fields["scoring_func"] == "sigmoid"
    if biased and sigmoid:
        return "deepseek_v3"
    if not (biased or sigmoid or fields["norm_topk_prob"]) and fields["rope_interleave"]:
        return "deepseek_v2"
    return OWN_MODEL_TYPE


def _model_type(given: dict[str, Any]) -> str:
    model_type = given.get("model_type")
    if not model_type:
        if "hidden_size" not in given:
            raise UsageError(
                "it has neither model_type nor hidden_size, so it is no Hugging Face config.json."
            )
        return "deepseek_v2" if "DeepseekV2" in str(given.get("architectures")) else "deepseek_v3"
    if not isinstance(model_type, str) or model_type not in _DEFAULTS:
        raise UsageError(
            f"model_type={brief(model_type)} is not supported; these are: "
            f"{', '.join(_DEFAULTS)}.{suggestion(str(model_type), _DEFAULTS)}"
        )
    return model_type


def _read_rope(given: dict[str, Any]) -> None:
    """Turns `rope_parameters` into `rope_scaling` and `rope_theta`. The inner theta wins."""
    modern = given.pop("rope_parameters", None)
    rope = given.get("rope_scaling") or modern or {}
    if not isinstance(rope, Mapping):
        raise UsageError(f"rope_scaling must be an object or null, not {brief(rope)}.")
    rope = dict(rope)
    if isinstance(modern, Mapping) and "rope_theta" in modern:
        given.setdefault("rope_theta", modern["rope_theta"])
    if "rope_theta" in rope:
        given["rope_theta"] = rope.pop("rope_theta")
    refuse_unimplemented({"partial_rotary_factor": rope.pop("partial_rotary_factor", None)})
    if rope and not rope.keys() & {"type", "rope_type"}:
        raise UsageError('rope_scaling names no type. Add "type": "yarn", or remove it.')
    if rope and "original_max_position_embeddings" in given:
        rope["original_max_position_embeddings"] = given.pop("original_max_position_embeddings")
    given["rope_scaling"] = rope or None


def _refuse_misspelt(extra: dict[str, Any], missing: list[str]) -> None:
    """An unknown field is kept, unless it looks like a misspelling of an absent one."""
    for name in extra:
        for meant in get_close_matches(name.strip().lower(), missing, n=1, cutoff=0.9):
            raise UsageError(f"{brief(name)} is not a field. Did you mean {meant}?")
