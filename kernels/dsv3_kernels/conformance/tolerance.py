"""How far a right result may be from float64, and whether a given one is.

Each element has its own unit of error: what one rounding does to a number as large as the terms
that were summed for it. A few roundings pass, in any order. Dozens, as in a 16-bit accumulator,
do not.
"""

from typing import NamedTuple

import torch
from torch import Tensor

FLOAT32 = 2.0**-24  # The largest relative error of one rounding.
# In units: for any one element, for the root mean square, and for the mean error away from zero.
WORST, TYPICAL, BIAS = 7.0, 0.8, 0.4


class Expected(NamedTuple):
    value: Tensor  # In float64. Where it is NaN, the result must not be finite.
    unit: Tensor  # 0 where the result must be exact, and inf where it may be anything.
    precision: float = 0.0  # A unit over the size of the terms.
    unbiased: bool = False  # Whether the elements' errors are independent, and so must cancel.


class Excess(NamedTuple):
    wrong: Tensor  # Which elements are.
    units: float  # The largest error.
    words: str


def precision_of(dtype: torch.dtype, length: int) -> float:
    """Of a float32 sum of `length` terms, in any order, that is then rounded to `dtype`."""
    return torch.finfo(dtype).eps / 2 + FLOAT32 * (8 + 2 * length**0.5)


def underflow_of(dtype: torch.dtype) -> float:
    """The error of a number too small for `dtype`. Hardware may flush float32's subnormals."""
    return 2.0**-25 if dtype == torch.float16 else 2.0**-126


def rounded(value: Tensor, unit: Tensor, dtype: torch.dtype, precision: float) -> Expected:
    return Expected(
        value, unit.nan_to_num(0, torch.inf) + underflow_of(dtype) * (unit > 0), precision
    )


def exactly(value: Tensor) -> Expected:
    return Expected(value.double(), torch.zeros_like(value, dtype=torch.float64))


def excess(found: Tensor, expected: Expected) -> Excess | None:
    """How `found` is further from what is expected than rounding explains, if it is."""
    found, (value, unit, _, unbiased) = found.double(), expected
    settled = (found == value) | unit.isinf() | (value.isnan() & ~found.isfinite())
    errors = (
        ((found - value) / unit).nan_to_num(torch.inf, torch.inf, -torch.inf).where(~settled, 0)
    )
    if not errors.numel():
        return None
    worst, wrong = float(errors.abs().max()), errors.abs() > WORST
    if worst > WORST:
        at = tuple(wrong.nonzero()[0].tolist())
        allowed = f" ± {WORST * unit[at]:.2g}" if unit[at] else ""
        words = f"{int(wrong.sum())} of {wrong.numel()} elements are wrong. The first, at "
        return Excess(
            wrong, worst, f"{words}{list(at)}, is {found[at]:.7g} for {value[at]:.7g}{allowed}"
        )
    counted = (unit > 0) & unit.isfinite() & value.isfinite()
    errors = errors[counted]
    # Repeated rows, as under a stride of 0, repeat their errors and are no further evidence.
    chance = max(len(errors[:: len(errors) // 2**16 + 1].abs().unique()), 1) ** -0.5
    if (typical := float(errors.square().mean().sqrt())) > TYPICAL + 4 * chance:
        return Excess(
            counted, worst, f"its typical error is {typical / TYPICAL:.2f} times the limit"
        )
    bias = float((errors * value[counted].sign()).mean())
    if unbiased and abs(bias) > BIAS + 4 * chance:
        return Excess(
            counted, worst, f"its errors lean {'toward' if bias < 0 else 'away from'} zero"
        )
    return None
