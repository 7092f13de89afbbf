"""What a model is: its sizes and its choices, named as in the published config.json."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from dsv3.config import config_json
from dsv3.config.canonical import canonical
from dsv3.config.families import REFUSED_IN_V3
from dsv3.config.options import MAX_SIZE, Rule, check_fields, option, rules_of, size
from dsv3.config.presets import PRESETS
from dsv3.errors import UsageError, suggestion
from dsv3.files import brief, file_error, line_of, parse_json, read_text
from dsv3.hub import locate


@dataclass(frozen=True)
class Yarn:
    """YaRN, which stretches the rotary frequencies for contexts longer than the original."""

    factor: float = option(MISSING, above=0)
    original_max_position_embeddings: int = size(MISSING)
    beta_fast: float = option(32.0, above=0, null=32.0)
    beta_slow: float = option(1.0, above=0, null=1.0)
    mscale: float | None = option(None, least=0)
    mscale_all_dim: float | None = option(None, least=0)
    attention_factor: float | None = option(None, above=0)
    truncate: bool = True

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(frozen=True)
class Config:
    """A model's architecture. The default sizes are those of the `tiny` preset.

    A field is declared by one line, here or in a dataclass subclass. Checking, `override`, saving
    and loading all follow from that line. New fields go last, since positions are public.
    """

    vocab_size: int = size(256)
    hidden_size: int = size(128)
    intermediate_size: int = size(384)
    moe_intermediate_size: int = size(64)
    num_hidden_layers: int = size(4, most=4096)
    num_nextn_predict_layers: int = size(1, least=0, most=64, null=0)
    num_attention_heads: int = size(4)
    first_k_dense_replace: int = size(1, least=0, null=0)

    n_routed_experts: int = size(16, most=65536)
    n_shared_experts: int = size(1, least=0, null=0)
    num_experts_per_tok: int = size(4)
    n_group: int = size(4, null=1)
    topk_group: int = size(2, null=1)
    topk_method: str = option("noaux_tc", choices=("noaux_tc", "group_limited_greedy", "greedy"))
    scoring_func: str = option("sigmoid", choices=("sigmoid", "softmax"))
    norm_topk_prob: bool = option(True, null=False)
    routed_scaling_factor: float = option(2.5, above=0)
    aux_loss_alpha: float = option(1e-4, least=0, null=1e-4)

    q_lora_rank: int | None = size(64, least=0)
    kv_lora_rank: int = size(32)
    qk_nope_head_dim: int = size(32)
    qk_rope_head_dim: int = size(16)
    v_head_dim: int = size(32)
    rope_theta: float = option(10000.0, above=1)
    rope_interleave: bool = option(True, null=False)
    rope_scaling: Yarn | None = None
    max_position_embeddings: int = size(4096)

    rms_norm_eps: float = option(1e-6, above=0)
    initializer_range: float = option(0.02, above=0)
    tie_word_embeddings: bool = False
    bos_token_id: int | None = size(None, least=0)
    eos_token_id: int | tuple[int, ...] | None = None
    # The fields of a config.json that this class does not declare. They are saved again.
    extra: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    index_topk: int | None = size(None)  # The keys that a query attends to. None has no indexer.
    index_n_heads: int = size(64)
    index_head_dim: int = size(128)
    indexer_rope_interleave: bool = False
    indexer_types: tuple[str, ...] | None = None  # "full" or "shared", by layer. None is all full.
    prediction_indexer: bool = True  # Without one, an MTP module shares the last layer's choice.

    # "dense" or "sparse", by layer. It is None where `first_k_dense_replace` says the same.
    mlp_layer_types: tuple[str, ...] | None = None
    router_bias: bool = True  # Whether `noaux_tc` has its bias.
    post_mlp_layernorm: bool = False  # A norm on the result of each layer of experts.
    # The query at position p is multiplied by 1 + beta · ln(1 + p // length).
    llama_4_scaling_beta: float = option(0.0, least=0, null=0.0)
    embedding_initializer_range: float | None = option(None, above=0)

    def __post_init__(self) -> None:
        check_fields(self)
        object.__setattr__(self, "q_lora_rank", self.q_lora_rank or None)
        object.__setattr__(self, "eos_token_id", _end_tokens(self.eos_token_id))
        object.__setattr__(self, "rope_scaling", _yarn(self))
        if self.qk_rope_head_dim % 2:
            cause = "must be even, because RoPE rotates pairs of elements."
            raise UsageError(f"qk_rope_head_dim={self.qk_rope_head_dim} {cause}")
        _check_routing(self)
        for name, value in canonical(self).items():
            object.__setattr__(self, name, value)

    @property
    def padding_row(self) -> int | None:
        """The row of the embedding that gets no gradient, as in transformers."""
        pad, rows = self.extra.get("pad_token_id"), self.vocab_size
        return pad % rows if type(pad) is int and -rows <= pad < rows else None

    def has_indexer(self, layer: int) -> bool:
        """A layer of a sparse model that has none attends to the last indexer's choice of keys."""
        if layer >= self.num_hidden_layers:
            return bool(self.index_topk) and self.prediction_indexer
        shared = self.indexer_types and self.indexer_types[layer] == "shared"
        return bool(self.index_topk) and not shared

    def has_experts(self, layer: int) -> bool:
        if self.mlp_layer_types and layer < self.num_hidden_layers:
            return self.mlp_layer_types[layer] == "sparse"
        return layer >= self.first_k_dense_replace

    def initial_std(self, name: str) -> float:
        """Of the fresh values of the matrix of this name."""
        tied = self.tie_word_embeddings and name == "lm_head.weight"
        own = (tied or name == "model.embed_tokens.weight") and self.embedding_initializer_range
        return own or self.initializer_range

    @classmethod
    def load(cls, source: str | Path) -> Self:
        """Loads a preset, a config.json, or a folder, run or hub repository that holds one."""
        if isinstance(source, str) and source.lower() in PRESETS:
            return cls(**PRESETS[source.lower()])
        path = locate(source, ["config.json"], PRESETS)
        path = path / "config.json" if path.is_dir() else path
        text = read_text(path)
        document = parse_json(text, path)
        try:
            return cls.from_dict(document)
        except UsageError as error:
            named = re.findall(r"^\w+|\w+_\w+", str(error))  # The fields that the message names.
            raise file_error(path, str(error), line_of(text, named)) from None

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> Self:
        """Reads a parsed config.json. Missing fields take the defaults of its `model_type`."""
        if not isinstance(document, Mapping):
            raise UsageError(f"a config must be a JSON object, not {brief(document)}.")
        return cls(**config_json.from_json(document, rules_of(cls)))

    def to_dict(self) -> dict[str, Any]:
        """A config.json, for the class of transformers that computes the same model."""
        return config_json.to_json(asdict(self))

    def override(self, settings: Iterable[str]) -> Self:
        """A copy with each `KEY=VALUE` applied. `rope_scaling.KEY` reaches into YaRN."""
        changes: dict[str, Any] = {}
        for setting in settings:
            key, value = parse_setting(setting, type(self))
            if key.startswith("rope_scaling."):
                yarn = changes.get("rope_scaling", asdict(self)["rope_scaling"])
                yarn = yarn if isinstance(yarn, dict) else {}
                changes["rope_scaling"] = yarn | {key.removeprefix("rope_scaling."): value}
            elif key in rules_of(type(self)):
                changes[key] = value
        if "first_k_dense_replace" in changes:
            changes.setdefault("mlp_layer_types", None)
        for name in "indexer_types", "mlp_layer_types":  # Fewer layers keep the first entries.
            if kinds := getattr(self, name):
                changes.setdefault(name, kinds[: changes.get("num_hidden_layers")])
        return replace(self, **changes)


def parse_setting(setting: str, cls: type[Config] = Config) -> tuple[str, Any]:
    """The key and value of `KEY=VALUE`, checked as far as they can be without the other fields."""
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals:
        raise UsageError(f"--set takes KEY=VALUE, as in num_hidden_layers=4, not {brief(setting)}.")
    value, known = _parse_value(text), rules_of(cls)
    if rule := known.get(key):
        numeric_name = rule.kind is str and not isinstance(value, str | None)
        return key, rule.checked(text if numeric_name else value)
    config_json.refuse_unimplemented({key: value})
    if key.startswith("rope_scaling."):
        name = key.removeprefix("rope_scaling.")
        if name not in ("type", "rope_type") and value is not None:
            _yarn_rule(name).checked(value)
    elif key not in REFUSED_IN_V3:
        hint = suggestion(key.lower(), known) or f" The fields are {', '.join(known)}."
        raise UsageError(f"--set: {brief(key)} is not a field of the config.{hint}")
    return key, value


def _parse_value(text: str) -> Any:
    words = {"true": True, "false": False, "null": None, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    for parse in (int, float, json.loads):
        try:
            return parse(text)
        except (ValueError, RecursionError):
            continue
    return text


def _end_tokens(value: Any) -> int | tuple[int, ...] | None:
    rule = Rule("eos_token_id", int, least=0, most=MAX_SIZE)
    if isinstance(value, list | tuple):
        return tuple(map(rule.checked, value)) or None
    return None if value is None else rule.checked(value)


def _yarn(config: Config) -> Yarn | None:
    given: Any = config.rope_scaling
    if given is None or isinstance(given, Yarn):
        return given
    if not isinstance(given, Mapping):
        raise UsageError(f"rope_scaling must be an object or null, not {brief(given)}.")
    given = dict(given)
    kind = given.pop("rope_type", given.pop("type", "yarn" if given else "default"))
    if kind == "default":
        return None
    if kind not in ("yarn", "deepseek_yarn"):  # The second is how vLLM writes it.
        raise UsageError(f"rope_scaling of type {brief(kind)} is not supported. Only yarn is.")
    for key in given:
        _yarn_rule(key)
    name = "original_max_position_embeddings"
    given[name] = _yarn_rule(name).checked(given.get(name, config.max_position_embeddings))
    if "factor" not in given:
        raise UsageError("rope_scaling needs a factor: how many times longer the context becomes.")
    if given["factor"] is None:
        given["factor"] = config.max_position_embeddings / given[name]
    return Yarn(**given)


def _yarn_rule(name: str) -> Rule:
    known = rules_of(Yarn)
    if name not in known:
        raise UsageError(f"rope_scaling has no field {brief(name)}.{suggestion(name, known)}")
    return known[name]


def _check_routing(config: Config) -> None:
    experts, groups = config.n_routed_experts, config.n_group
    within_reach, reach = experts, f"n_routed_experts={experts}"
    if config.topk_method != "greedy":
        if experts % groups:
            divisors = ", ".join(str(n) for n in range(1, experts) if experts % n == 0)
            raise UsageError(f"n_group={groups} does not divide {reach}; use {divisors or 1}.")
        if config.topk_group > groups:
            raise UsageError(f"topk_group={config.topk_group} must be at most n_group={groups}.")
        if config.topk_method == "noaux_tc" and 1 < groups == experts:
            raise UsageError(
                f"n_group={groups} leaves one expert a group, but noaux_tc scores a group by its "
                "best two. Use fewer groups."
            )
        within_reach = config.topk_group * experts // groups
        reach = f"the {within_reach} experts in topk_group={config.topk_group} of n_group={groups}"
    if config.num_experts_per_tok > within_reach:
        raise UsageError(
            f"num_experts_per_tok={config.num_experts_per_tok} is more than {reach}. "
            f"Choose at most {within_reach}."
        )
