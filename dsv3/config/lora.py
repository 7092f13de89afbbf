"""Which matrices get a low-rank update (LoRA), and of what size."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dsv3.errors import UsageError

ATTENTION = "q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"


class Size(NamedTuple):
    """Of one matrix's update, which is `scale` · B · A."""

    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class Lora:
    """Each target W computes as W + alpha / rank · B · A, and only A and B train.

    `alpha` defaults to `rank`. A target is the end of a linear's name, such as `o_proj` or
    `shared_experts.up_proj`, or `experts` for the routed experts. The default is all of attention.
    """

    rank: int
    alpha: float | None = None
    targets: tuple[str, ...] | None = None
    # The size of each adapted matrix. A saved adapter sets them, and may give each another.
    _sizes: Mapping[str, Size] = field(default_factory=dict, init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if type(self.rank) is not int or self.rank < 1:
            raise UsageError(f"LoRA's rank must be an integer of at least 1, not {self.rank!r}.")
        alpha = self.rank if self.alpha is None else self.alpha
        if not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
            raise UsageError(f"LoRA's alpha must be a number above 0, not {self.alpha!r}.")
        object.__setattr__(self, "alpha", alpha)
        if self.targets is not None:
            given = self.targets.split(",") if isinstance(self.targets, str) else self.targets
            targets = tuple(dict.fromkeys(filter(None, (str(name).strip() for name in given))))
            if not targets:
                raise UsageError("LoRA needs a target, as in kv_b_proj,o_proj,experts.")
            object.__setattr__(self, "targets", targets)


def with_sizes(lora: Lora, sizes: Mapping[str, Size]) -> Lora:
    object.__setattr__(copy := replace(lora), "_sizes", sizes)
    return copy


def as_flags(lora: Lora | None) -> str:
    if not lora:
        return "no LoRA"
    targets = f" --lora-targets {','.join(lora.targets)}" if lora.targets else ""
    return f"--lora-rank {lora.rank} --lora-alpha {lora.alpha:g}{targets}"


def ends_with(name: str, target: str) -> bool:
    """Whether `target` is the dotted `name`, or its last few levels."""
    return name == target or name.endswith(f".{target}")
