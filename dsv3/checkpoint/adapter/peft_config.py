"""adapter_config.json, and the names that PEFT gives an adapter's tensors."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from dsv3.config.families import IN_TOWERS
from dsv3.config.lora import Size, ends_with
from dsv3.files import brief, file_error, read_json
from dsv3.lora.attach import Matrix

PREFIX = "base_model.model."
WEIGHTS = "adapter_model.safetensors"
# transformers has no MTP modules, so their adapters lie in a file that PEFT doesn't read.
MTP_WEIGHTS = "adapter_mtp.safetensors"
BASE = "adapter_base.json"  # Its fingerprint, for which PEFT's config has no field.

_INNER = "model.language_model."
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
)
# PEFT turns each variant on with a `use_*` or a `*_config`. These few leave W + scale · B · A.
_HARMLESS = re.compile(r"use_rslora|(astra|corda|eva|loftq|lora_ga|megatron|runtime|velora)_config")
_REWRITES_THE_BASE = "astra", "corda", "loftq", "lora_ga", "olora", "pissa"


class PeftConfig:
    """What an adapter_config.json says of each matrix."""

    def __init__(self, path: Path) -> None:
        self.path, self.fields = path, read_json(path)
        self.wrapped = False  # Whether it names the modules of a model with a vision tower.
        if not isinstance(self.fields, dict):
            raise file_error(path, "it must hold a JSON object, as PEFT writes it.")
        if (kind := self.fields.get("peft_type", "LORA")) != "LORA":
            raise file_error(path, f"its peft_type is {brief(kind)}, and dsv3 reads only LORA.")
        for key, value in self.fields.items():
            variant = key.startswith("use_") or key.endswith("_config")
            if value and (key in _UNSUPPORTED or (variant and not _HARMLESS.fullmatch(key))):
                raise self._lacking(key)
        if str(self.fields.get("init_lora_weights")).lower().startswith(_REWRITES_THE_BASE):
            raise self._lacking("init_lora_weights")

    def size(self, name: str = "") -> Size:
        """Of the matrix of this name. rsLoRA's scale is given as the alpha that has its effect."""
        name = peft_name(name, self.wrapped)
        rank = self._patterned("r", "rank_pattern", name)
        alpha = self._patterned("lora_alpha", "alpha_pattern", name)
        if type(rank) is not int or rank < 1:
            raise file_error(self.path, f"a rank must be a positive integer, not {brief(rank)}.")
        if type(alpha) not in (int, float) or not 0 < alpha < math.inf:
            raise file_error(self.path, f"an alpha must be a positive number, not {brief(alpha)}.")
        return Size(rank, alpha * math.sqrt(rank) if self.fields.get("use_rslora") else alpha)

    def targets_parameter(self, name: str) -> bool:
        name = peft_name(name, self.wrapped)
        return any(ends_with(name, str(target)) for target in self._list("target_parameters"))

    def targets_module(self, name: str) -> bool:
        ours, name = name, peft_name(name, self.wrapped)
        if self._selects("exclude_modules", name) or not self._selects("target_modules", name):
            return False
        layers, targets = self._list("layers_to_transform"), self.fields["target_modules"]
        if not layers or isinstance(targets, str) or name in targets:
            return True
        return any(ours.startswith(f"model.layers.{layer}.") for layer in layers)

    def _selects(self, key: str, name: str) -> bool:
        if isinstance(pattern := self.fields.get(key), str):
            return self._matches(key, pattern, name)
        return any(ends_with(name, str(target)) for target in self._list(key))

    def _patterned(self, key: str, patterns: str, name: str) -> Any:
        if not isinstance(table := self.fields.get(patterns) or {}, dict):
            raise file_error(self.path, f"{patterns} must map names to numbers.")
        for pattern, value in table.items() if name else ():
            if self._matches(patterns, rf"(.*\.)?({pattern})", name):
                return value
        return self.fields.get(key, 8)  # PEFT's default for both.

    def _matches(self, key: str, pattern: str, name: str) -> bool:
        try:
            return re.fullmatch(pattern, name) is not None
        except re.error as error:
            raise file_error(self.path, f"{key} has a bad regular expression: {error}.") from None

    def _list(self, key: str) -> list[Any]:
        value = self.fields.get(key)
        return value if isinstance(value, list) else [] if value is None else [value]

    def _lacking(self, key: str) -> Exception:
        return file_error(
            self.path,
            f"it sets {key} to {brief(self.fields[key])}, which makes it other than plain LoRA on "
            "unchanged weights. Merge it with PEFT's merge_and_unload(), and load that model.",
        )


def peft_name(name: str, wrapped: bool) -> str:
    """In transformers, a model with a vision tower keeps its layers one level further down."""
    return re.sub(r"^model\.", _INNER, name) if wrapped else name


def our_name(name: str) -> str:
    return re.sub(f"^{re.escape(_INNER)}", "model.", name.removeprefix(PREFIX))


def holder(name: str, matrix: Matrix, adapted: Collection[str]) -> str:
    """The module of PEFT's model that holds this matrix's `lora_A` and `lora_B`.

    PEFT wraps the experts once for each stack, and the inner wrapper is the outer's `base_layer`.
    """
    inner = name.endswith(".gate_up_proj") and f"{matrix.module}.down_proj" in adapted
    return matrix.module + ".base_layer" * inner


def parameter_name(name: str, matrix: Matrix) -> str | None:
    """Where transformers has no linear for a matrix, the parameter that PEFT adapts instead."""
    if name.endswith(".mlp.gate"):
        return f"{name}.weight"
    return None if name == matrix.module else name


def document(
    sizes: Mapping[str, Size],
    matrices: Mapping[str, Matrix],
    base: str | None,
    wrapped: bool = False,
) -> dict[str, Any]:
    """adapter_config.json. `matrices` are those that transformers' model has."""
    usual = Counter(sizes.values()).most_common(1)[0][0]
    parameters = {n: p for n, m in matrices.items() if (p := parameter_name(n, m))}
    linears = matrices.keys() - parameters.keys()
    # PEFT takes a bare `gate_proj`, `up_proj` or `down_proj` to mean the routed experts as well.
    experts = {f"mlp.experts.{kind}_proj" for kind in ("gate", "up", "down")}
    plain = {parameters[name] for name in parameters.keys() - sizes.keys()}
    odd = {
        re.escape(peft_name(parameters.get(name, name), wrapped)): size
        for name, size in sizes.items()
        if size != usual
    }
    towers = {"exclude_modules": f"{IN_TOWERS}.*"} if wrapped else {}
    return towers | {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "inference_mode": True,
        "r": usual.rank,
        "lora_alpha": usual.alpha if usual.alpha % 1 else int(usual.alpha),
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _shortest(linears & sizes.keys(), linears - sizes.keys() | experts, 1),
        "target_parameters": _shortest(set(parameters.values()) - plain, plain, 3) or None,
        "rank_pattern": {pattern: size.rank for pattern, size in odd.items()},
        "alpha_pattern": {pattern: size.alpha for pattern, size in odd.items()},
    }


def _shortest(wanted: Collection[str], others: Collection[str], levels: int) -> list[str]:
    """Ends of the `wanted` names, of at least `levels` levels, that none of the `others` has."""

    def ends(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[-count:]) for count in range(levels, len(parts) + 1)]

    taken = {end for name in others for end in ends(name)}
    return sorted({next(end for end in ends(name) if end not in taken) for name in wanted})
