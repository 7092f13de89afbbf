"""Translates between the fields of `Config` and config.json, in the spelling of any family."""

import json
from collections.abc import Collection, Mapping
from copy import deepcopy
from difflib import get_close_matches
from typing import Any

from dsv3.config.families import (
    AS_IN_V3,
    FAMILIES,
    GENERAL,
    OUTER,
    REFUSED_IN_V3,
    WRAPPERS,
    Family,
    fitting_type,
)
from dsv3.config.presets import INDEXER
from dsv3.config.spellings import Fields
from dsv3.errors import UsageError, suggestion
from dsv3.files import brief

# Fields that follow from the others, and would go stale if they were kept.
_DERIVED = "architectures", "head_dim", "qk_head_dim", "transformers_version"
# These are written only where they differ, so that a V3 file has V3's fields alone.
_UNWRITTEN = AS_IN_V3 | {"embedding_initializer_range": None}
_LISTS = "eos_token_id", "indexer_types", "mlp_layer_types"
_TIED, _QUANTISED = "tie_word_embeddings", "quantization_config"


def from_json(document: Mapping[str, Any], declared: Collection[str]) -> Fields:
    """The arguments for a config class with the fields `declared`, from a parsed config.json.

    An absent field takes the default of the file's `model_type`, or else that of the class.
    """
    given = _unwrapped(dict(document))
    model_type = _model_type(given)
    family = FAMILIES[model_type]
    if model_type in (*GENERAL, "kimi_k2"):
        given.pop("model_type", None)  # The fields tell these apart. Any other type is kept.
    read = [name for name in declared if name not in family.constants]
    for alias, name in family.aliases.items():
        if alias in given and given.setdefault(name, given[alias]) != given.pop(alias):
            raise UsageError(f"{alias} and {name} mean the same, but differ. Keep one.")
    family.read(given, family.defaults)
    refuse_unimplemented({k: v for k, v in given.items() if k not in read}, family.refused)
    _read_rope(given)
    kv_heads = given.pop("num_key_value_heads", None)
    extra = {k: v for k, v in given.items() if k not in read and k not in _DERIVED}
    _refuse_misspelt(extra, missing=[name for name in read if name not in given])
    fields = family.defaults | family.constants | {k: v for k, v in given.items() if k in read}
    if kv_heads not in (None, fields["num_attention_heads"]):
        raise UsageError(
            f"num_key_value_heads={brief(kv_heads)} is not supported: latent attention (MLA) has "
            "a key for every head. Set it to num_attention_heads."
        )
    for name in family.required:
        if not fields[name]:
            cause = f"must be a whole number from 1 up in a model of type {model_type}"
            raise UsageError(f"{name} {cause}, not {brief(fields[name])}.")
    return fields | {"extra": extra}


def to_json(fields: Fields) -> Fields:
    """The publishers' spelling, which transformers 4 and 5 and the serving engines all read."""
    model_type, fields = fitting_type(fields), dict(fields)
    family, extra = FAMILIES[model_type], dict(fields.pop("extra"))
    outer = extra.pop(OUTER, None)
    # What another family ignored must not take effect in this one.
    extra = {
        name: value
        for name, value in extra.items()
        if (name not in fields or name in family.constants)
        and value in (None, family.refused.get(name, value))
        and name not in family.aliases
    }
    if yarn := fields["rope_scaling"]:
        stated = {key: value for key, value in yarn.items() if value is not None}
        fields["rope_scaling"] = {"type": "yarn"} | stated
    derived = {
        "architectures": [family.architecture],
        "model_type": model_type,
        "num_key_value_heads": fields["num_attention_heads"],
        "hidden_act": "silu",
        "attention_bias": False,
    } | ({"moe_layer_freq": 1} if "moe_layer_freq" in family.refused else {})
    written = {
        name: list(value) if name in _LISTS and isinstance(value, tuple) else value
        for name, value in fields.items()
        if name not in extra and _is_written(name, fields, family)
    }
    family.write(document := extra | derived | written)
    return _wrapped(document, outer) if outer else document


def text_config(document: Fields) -> Fields:
    """The part of a config.json that describes the language model."""
    return document["text_config"] if document.get("model_type") in WRAPPERS else document


def updated(document: Fields, changes: Fields) -> Fields:
    """With `changes` to the language model's fields. A wrapper's own copies of them follow."""
    if (text := text_config(document)) is document:
        return document | changes
    repeated = {name: value for name, value in changes.items() if name in document}
    return document | repeated | {"text_config": text | changes}


def refuse_unimplemented(given: Mapping[str, Any], refused: Fields = REFUSED_IN_V3) -> None:
    for name, value in given.items():
        if name in refused and value not in (None, refused[name]):
            fix = "Remove it" if refused[name] is None else f"Set it to {json.dumps(refused[name])}"
            if name == "moe_layer_freq":
                fix += ", and give mlp_layer_types"
            if name == "index_topk":
                fix = 'For sparse attention, set model_type to "deepseek_v32"'
            raise UsageError(f"{name}={brief(value)} is not supported. {fix}.")


def _is_written(name: str, fields: Fields, family: Family) -> bool:
    if name in family.constants:
        return name in family.stated
    if name in INDEXER:
        return bool(fields["index_topk"])
    return name not in _UNWRITTEN or fields[name] != _UNWRITTEN[name]


def _unwrapped(given: Fields) -> Fields:
    """A wrapper's `text_config`. As in transformers, the wrapper decides if the head is tied."""
    given.pop(OUTER, None)
    model_type = given.get("model_type")
    if not isinstance(model_type, str) or model_type not in WRAPPERS:
        return given
    text = given.pop("text_config", None)
    if not isinstance(text, Mapping | None):
        raise UsageError(f"text_config must be an object, not {brief(text)}.")
    ids = {key: given[key] for key in ("bos_token_id", "eos_token_id") if given.get(key)}
    text = {"model_type": WRAPPERS[model_type].text_type} | ids | dict(text or {})
    if settings := given.pop(_QUANTISED, None):
        text[_QUANTISED] = settings
    given.pop("transformers_version", None)
    return text | {_TIED: given.pop(_TIED, True), OUTER: deepcopy(given)}


def _wrapped(text: Fields, outer: Fields) -> Fields:
    own = {"architectures": [WRAPPERS[outer["model_type"]].architecture]} | outer
    if _QUANTISED in text:
        own[_QUANTISED] = text.pop(_QUANTISED)
    return own | {_TIED: text[_TIED], "text_config": text}


def _model_type(given: Fields) -> str:
    model_type = given.get("model_type")
    if not model_type:
        if "hidden_size" not in given:
            raise UsageError(
                "it has neither model_type nor hidden_size, so it is no Hugging Face config.json."
            )
        if given.get("index_topk"):
            return "deepseek_v32"
        return "deepseek_v2" if "DeepseekV2" in str(given.get("architectures")) else "deepseek_v3"
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        known = [*FAMILIES] if OUTER in given else [*FAMILIES, *WRAPPERS]
        raise UsageError(
            f"model_type={brief(model_type)}{' in text_config' * (OUTER in given)} is not "
            f"supported; these are: {', '.join(known)}.{suggestion(str(model_type), known)}"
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
