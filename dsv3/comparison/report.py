"""What a comparison found, and its table."""

from dataclasses import asdict, dataclass, field
from typing import Any

from dsv3.files import printable


@dataclass
class Check:
    """One tensor of the two runs. Errors are relative."""

    tensor: str
    module: str  # The one that made it. A module's input is made by the module around it.
    phase: str  # "forward" or "backward"
    error: float  # Of the whole tensor, with all that it inherits.
    own_error: float | None  # Of its worst row, given the same inputs. None if those hold NaN.
    limit: float  # Of `own_error`. A choice has 0, and its errors are shares of the tokens.
    near_ties: int = 0  # The tokens whose other choice is explained by rounding.
    cause: str | None = None  # Where it is off.


@dataclass
class Comparison:
    """The checks are in the order of the reference's forward pass, and then of its backward."""

    checks: list[Check]
    dtype: str  # The coarser of the two, which sets the limits.
    notes: list[str] = field(default_factory=list)

    @property
    def first(self) -> str | None:
        """The first module that is off in forward, or else in backward."""
        return self.first_forward or self.first_backward

    @property
    def first_forward(self) -> str | None:
        return next((check.module for check in self._off("forward")), None)

    @property
    def first_backward(self) -> str | None:
        return next((check.module for check in self._off("backward")), None)

    def _off(self, phase: str) -> list[Check]:
        return [check for check in self.checks if check.cause and check.phase == phase]

    def by_depth(self) -> list[dict[str, Any]]:
        """For each pass and layer, the error that leaves it and the check nearest its limit."""
        groups: dict[tuple[str, str], list[Check]] = {}
        for check in self.checks:
            if check.module != "model" or check.cause:
                words = check.module.split(".")
                depth = ".".join(words[:3]) if words[1:2] == ["layers"] else check.module
                groups.setdefault((check.phase, depth), []).append(check)
        rows = []
        for (phase, depth), checks in groups.items():
            flowing = [check for check in checks if not check.tensor.endswith(".grad")] or checks
            off = next((check for check in checks if check.cause), None)
            worst = off or max(checks, key=lambda c: (c.own_error or 0) / (c.limit or 1))
            row = {"phase": phase, "depth": depth, "error": flowing[-1].error, "off": bool(off)}
            row |= {"module": worst.module, "own_error": worst.own_error, "limit": worst.limit}
            rows.append(row | {"near_ties": sum(check.near_ties for check in checks)})
        return rows

    def to_dict(self) -> dict[str, Any]:
        names = "first", "first_forward", "first_backward"
        firsts = {name: getattr(self, name) for name in names}
        return firsts | {"by_depth": self.by_depth()} | asdict(self)

    def __str__(self) -> str:
        cells = [["pass", "depth", "error", "own error", "limit", "in", "near ties", ""]]
        for row in self.by_depth():
            numbers = [row[key] for key in ("error", "own_error", "limit")]
            inner = row["module"].removeprefix(row["depth"]).removeprefix(".")
            cells.append(
                [
                    *(row["phase"], row["depth"]),
                    *("" if number is None else f"{number:.1e}" for number in numbers),
                    *(inner, str(row["near_ties"] or ""), "OFF" if row["off"] else "ok"),
                ]
            )
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        lines += ["", *self.notes]
        for phase in dict.fromkeys(check.phase for check in self.checks):
            if off := self._off(phase):
                lines.append(f"The first module that is off in {phase} is {off[0].module}.")
                lines.append(f"  {off[0].cause}")
            else:
                count = sum(check.phase == phase for check in self.checks)
                lines.append(f"In {phase}, all {count} tensors match, up to {self.dtype} rounding.")
        return printable("\n".join(lines))
