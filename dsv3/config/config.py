"""What a model is: its sizes and its choices, named as in the published config.json."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import Field, asdict, dataclass, field, fields, replace
from numbers import Real
from pathlib import Path
from typing import Any, Self

from dsv3.config import config_json
from dsv3.config.presets import PRESETS
from dsv3.errors import UsageError, suggestion
from dsv3.files import brief, file_error, line_of, parse_json, read_text
from dsv3.hub import locate

MAX_SIZE = 2**31 - 1
_LIMITS = {"num_hidden_layers": 4096, "num_nextn_predict_layers": 64, "n_routed_experts": 65536}
_CHOICES = {
    "topk_method": ("noaux_tc", "group_limited_greedy", "greedy"),
    "scoring_func": ("sigmoid", "softmax"),
}
_NULL_MEANS = {
    "n_shared_experts": 0,
    "num_nextn_predict_layers": 0,
    "first_k_dense_replace": 0,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": False,
    "rope_interleave": False,
    "aux_loss_alpha": 1e-4,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
}
_MAY_BE_ZERO = (
    "n_shared_experts",
    "num_nextn_predict_layers",
    "first_k_dense_replace",
    "aux_loss_alpha",
    "q_lora_rank",
    "bos_token_id",
    "eos_token_id",
    "mscale",
    "mscale_all_dim",
)


@dataclass(frozen=True)
class Yarn:
    """YaRN's stretching of the rotary frequencies, for contexts longer than the original."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float | None = None
    mscale_all_dim: float | None = None
    attention_factor: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        _check_fields(self)


@dataclass(frozen=True)
class Config:
    """The default sizes are those of the `tiny` preset, which trains on a laptop's CPU."""

    vocab_size: int = 256
    hidden_size: int = 128
    intermediate_size: int = 384
    moe_intermediate_size: int = 64
    num_hidden_layers: int = 4
    num_nextn_predict_layers: int = 1
    num_attention_heads: int = 4
    first_k_dense_replace: int = 1

    n_routed_experts: int = 16
    n_shared_experts: int = 1
    num_experts_per_tok: int = 4
    n_group: int = 4
    topk_group: int = 2
    topk_method: str = "noaux_tc"
    scoring_func: str = "sigmoid"
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 2.5
    aux_loss_alpha: float = 1e-4

    q_lora_rank: int | None = 64
    kv_lora_rank: int = 32
    qk_nope_head_dim: int = 32
    qk_rope_head_dim: int = 16
    v_head_dim: int = 32
    rope_theta: float = 10000.0
    rope_interleave: bool = True
    rope_scaling: Yarn | None = None
    max_position_embeddings: int = 4096

    rms_norm_eps: float = 1e-6
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False
    bos_token_id: int | None = None
    eos_token_id: int | tuple[int, ...] | None = None
    # The fields of a config.json that do not bear on the logits, kept for saving.
    extra: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        _check_fields(self)
        object.__setattr__(self, "q_lora_rank", self.q_lora_rank or None)
        object.__setattr__(self, "eos_token_id", _end_tokens(self.eos_token_id))
        object.__setattr__(self, "rope_scaling", _yarn(self))
        if self.qk_rope_head_dim % 2:
            raise UsageError(f"qk_rope_head_dim={self.qk_rope_head_dim} must be even: pairs turn.")
        if self.rope_theta <= 1:
            raise UsageError(f"rope_theta={self.rope_theta} must be above 1; 10000 is usual.")
        _check_routing(self)

    @property
    def padding_row(self) -> int | None:
        """The row of the embedding that gets no gradient, as in transformers."""
        pad, size = self.extra.get("pad_token_id"), self.vocab_size
        return pad % size if type(pad) is int and -size <= pad < size else None

    @classmethod
    def load(cls, source: str | Path) -> Self:
        """A preset, a config.json, or a folder or hub repository that holds one."""
        if isinstance(source, str) and source.lower() in PRESETS:
            return cls(**PRESETS[source.lower()])
        path = locate(source, ["config.json"], PRESETS)
        if not (path / "config.json").exists() and (path / "model" / "config.json").exists():
            raise file_error(path, f"it has no config.json. Did you mean {path / 'model'}?")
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
        """From a parsed config.json. Missing fields take the defaults of its `model_type`."""
        if not isinstance(document, Mapping):
            raise UsageError(f"a config must be a JSON object, not {brief(document)}.")
        return cls(**config_json.from_json(document))

    def to_dict(self) -> dict[str, Any]:
        """A config.json, for the class of transformers that computes the same model."""
        return config_json.to_json(asdict(self))

    def override(self, settings: Iterable[str]) -> Self:
        """A copy with each `KEY=VALUE` applied. `rope_scaling.KEY` reaches into YaRN."""
        changes: dict[str, Any] = {}
        for setting in settings:
            key, value = parse_setting(setting)
            if key.startswith("rope_scaling."):
                yarn = changes.get("rope_scaling", asdict(self)["rope_scaling"])
                yarn = yarn if isinstance(yarn, dict) else {}
                changes["rope_scaling"] = yarn | {key.removeprefix("rope_scaling."): value}
            elif key not in config_json.FIXED:
                changes[key] = value
        return replace(self, **changes)


def parse_setting(setting: str) -> tuple[str, Any]:
    """The key and value of `KEY=VALUE`, checked as far as they can be without the other fields."""
    key, equals, text = (part.strip() for part in setting.partition("="))
    if not equals:
        raise UsageError(f"--set takes KEY=VALUE, as in num_hidden_layers=4, not {brief(setting)}.")
    value = _parse_value(text)
    config_json.refuse_unimplemented({key: value})
    known = {spec.name: spec for spec in fields(Config) if spec.name != "extra"}
    if key in known:
        return key, _checked(known[key], value)
    if key.startswith("rope_scaling."):
        name = key.removeprefix("rope_scaling.")
        if name not in ("type", "rope_type") and value is not None:
            _checked(_yarn_field(name), value)
    elif key not in config_json.FIXED:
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


def _check_fields(record: Config | Yarn) -> None:
    for spec in fields(record):
        object.__setattr__(record, spec.name, _checked(spec, getattr(record, spec.name)))


def _checked(spec: Field, value: Any) -> Any:
    """Holds a plain field's value to its annotation, and gives it exactly that type."""
    name = spec.name
    if value is None:
        value = _NULL_MEANS.get(name)
    if spec.type is bool and not isinstance(value, bool):
        raise UsageError(f"{name} must be true or false, not {brief(value)}.")
    if spec.type is str and value not in _CHOICES[name]:
        raise UsageError(
            f"{name} must be one of {', '.join(_CHOICES[name])}, not {brief(value)}."
            + suggestion(str(value).lower(), _CHOICES[name])
        )
    for kind in (int, float):
        if spec.type is kind or (spec.type == kind | None and value is not None):
            return _number(name, value, kind)
    return value


def _number(name: str, value: Any, kind: type) -> Any:
    zero = name in _MAY_BE_ZERO
    limit = _LIMITS.get(name, MAX_SIZE if kind is int else 1e30)
    real = isinstance(value, Real) and not isinstance(value, bool)
    if real and (0 < value <= limit or (zero and value == 0)) and kind(value) == value:
        return kind(value)
    if kind is int:
        wanted = f"a whole number from {0 if zero else 1} to {limit:,}"
    else:
        wanted = "a finite number, 0 or above" if zero else "a finite number above 0"
    raise UsageError(f"{name} must be {wanted}, not {brief(value)}.")


def _end_tokens(value: Any) -> int | tuple[int, ...] | None:
    if isinstance(value, list | tuple):
        return tuple(_number("eos_token_id", token, int) for token in value) or None
    return None if value is None else _number("eos_token_id", value, int)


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
        _yarn_field(key)
    name = "original_max_position_embeddings"
    given[name] = _number(name, given.get(name, config.max_position_embeddings), int)
    if "factor" not in given:
        raise UsageError("rope_scaling needs a factor: how many times longer the context becomes.")
    if given["factor"] is None:
        given["factor"] = config.max_position_embeddings / given[name]
    return Yarn(**given)


def _yarn_field(name: str) -> Field:
    known = {spec.name: spec for spec in fields(Yarn)}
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
