"""Declares a dataclass field together with its range, and checks values against both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from dsv3.errors import UsageError, suggestion
from dsv3.files import brief

MAX_SIZE = 2**31 - 1


def option(default: Any, **limits: Any) -> Any:
    """A dataclass field with a range, as in `z_loss_alpha: float = option(0.0, least=0)`.

    `limits` are those of `Rule`. A field that is declared without them takes any value of its type.
    """
    return field(default=default, metadata={"limits": limits})


def size(default: Any, **limits: Any) -> Any:
    """A field that counts something: a whole number from 1 up, unless `limits` say otherwise."""
    return option(default, **{"least": 1, "most": MAX_SIZE} | limits)


@dataclass(frozen=True)
class Rule:
    """The values that one field accepts."""

    name: str
    kind: Any  # The annotation, without its `| None`.
    optional: bool = False
    least: float = -math.inf
    above: float = -math.inf  # As `least`, but the bound itself is refused.
    most: float = math.inf
    choices: Sequence[Any] = ()
    null: Any = None  # What a null in config.json stands for.

    def checked(self, value: Any) -> Any:
        """Returns `value` as the field's exact type, or raises an error that names the field."""
        value = self.null if value is None else value
        if value is None and self.optional:
            return None
        if self.choices and value not in self.choices:
            names = list(map(str, self.choices))
            hint = suggestion(str(value).lower(), names)
            raise self._refusal(f"one of {', '.join(names)}", value, hint)
        if self.kind in (int, float):
            return self._number(value)
        if self.kind in (bool, str) and not isinstance(value, self.kind):
            raise self._refusal("true or false" if self.kind is bool else "a string", value)
        return tuple(value) if self.kind is tuple and isinstance(value, list) else value

    def _number(self, value: Any) -> Any:
        real = isinstance(value, Real) and not isinstance(value, bool)
        inside = real and self.above < value and self.least <= value <= self.most
        if inside and abs(value) <= 1e30 and self.kind(value) == value:
            return self.kind(value)
        limits = f" above {self.above:,}" if self.above > -math.inf else ""
        if self.least > -math.inf and self.most < math.inf:
            limits += f" from {self.least:,} to {self.most:,}"
        elif self.least > -math.inf:
            limits += f", {self.least:,} or above"
        elif self.most < math.inf:
            limits += f", {self.most:,} or below"
        wanted = "a whole number" if self.kind is int else "a finite number"
        raise self._refusal(wanted + limits, value)

    def _refusal(self, wanted: str, value: Any, hint: str = "") -> UsageError:
        return UsageError(f"{self.name} must be {wanted}, not {brief(value)}.{hint}")


def rules_of(cls: Any) -> dict[str, Rule]:
    """The rule for each argument of a dataclass. A subclass's new default keeps the old range."""
    hints, rules = get_type_hints(cls), {}
    for name in (spec.name for spec in fields(cls) if spec.init and spec.name != "extra"):
        hint, limits = hints[name], dict[str, Any]()
        kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        kind, *others = [kind for kind in kinds if kind is not NoneType]
        if get_origin(kind) is Literal:
            limits["choices"] = get_args(kind)
        for base in reversed(cls.__mro__):
            if spec := vars(base).get("__dataclass_fields__", {}).get(name):
                limits |= spec.metadata.get("limits", {})
        kind = object if others else get_origin(kind) or kind
        rules[name] = Rule(name, kind, NoneType in kinds, **limits)
    return rules


def check_fields(record: Any) -> None:
    """Checks every field of a frozen dataclass, and gives each value its exact type."""
    for name, rule in rules_of(type(record)).items():
        object.__setattr__(record, name, rule.checked(getattr(record, name)))
