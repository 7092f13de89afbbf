"""Running many cases, and shrinking and naming each kind of failure once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from dsv3_kernels.conformance.case import Case
from dsv3_kernels.conformance.causes import LOST_PRECISION, cause_of, evident, is_small
from dsv3_kernels.conformance.checking import Declined, Failure, Function, check
from dsv3_kernels.conformance.shrinking import options_of, plainest, smallest

TRIALS = 1500  # The most cases that one run spends on shrinking.


@dataclass(eq=False)
class Diagnosis:
    cause: str
    case: Case  # The shrunk one.
    failure: Failure


class Outcome(NamedTuple):
    case: Case
    status: str  # "ok", "failed" or "declined"
    detail: str = ""
    diagnosis: Diagnosis | None = None  # Failures that look alike share one.
    checked: tuple[str, ...] = ()  # The results that were compared, unless the output was empty.
    resized: str = ""  # If `case` has the models' widths, why the case's own were declined.


def outcomes(function: Function, cases: Iterable[Case], device: str) -> Iterator[Outcome]:
    """It ends early if the function breaks the GPU's context, since nothing can run after that."""
    diagnoser = _Diagnoser(function, device)
    for case in cases:
        outcome = first = _outcome(diagnoser, case)
        for other in dict.fromkeys(case.at_model_widths()):
            if outcome.status == "declined" and other != case and other.valid():
                outcome = _outcome(diagnoser, other)
        if outcome.status == "declined":  # The last reason is the one that no width cures.
            outcome = outcome._replace(case=case)
        elif outcome is not first:
            outcome = outcome._replace(resized=first.detail)
        yield outcome
        if outcome.status == "failed" and not _usable(device):
            return


def _outcome(diagnoser: "_Diagnoser", case: Case) -> Outcome:
    try:
        found = check(diagnoser.function, case, diagnoser.device)
    except Declined as reason:
        return Outcome(case, "declined", str(reason))
    except Failure as failure:
        if _usable(diagnoser.device):
            return Outcome(case, "failed", failure.detail, diagnoser.diagnose(case, failure))
        cause = "It breaks the GPU's context, as an illegal address does."
        failure.given = failure.found = {}
        return Outcome(case, "failed", failure.detail, Diagnosis(cause, case, failure))
    empty = not next(iter(found.values())).numel()
    return Outcome(case, "ok", checked=() if empty else tuple(found))


def _usable(device: str) -> bool:
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        return False
    return True


class _Diagnoser:
    def __init__(self, function: Function, device: str) -> None:
        self.function, self.device, self.trials = function, device, TRIALS
        self.known: dict[tuple, Diagnosis] = {}

    def diagnose(self, case: Case, failure: Failure) -> Diagnosis:
        attempt = cache(self._attempt)

        def fails(other: Case, before: Failure) -> Failure | None:
            found = attempt(other)
            return found if isinstance(found, Failure) and before.may_become(found) else None

        often = case.but(calls="often")
        if failure.kind in ("unrepeatable", "bits") and (
            case.calls != "backward twice" or (failure.kind == "bits" and fails(often, failure))
        ):
            case = often
        case, failure = plain = plainest(case, failure, fails)
        sign, coarse = evident(case, failure), ("rounding", case.dtype.itemsize)
        if is_small(failure) and not sign and coarse in self.known:
            return self.known[coarse]
        options = [n if n in case.SIZES else (n, getattr(case, n)) for n in options_of(case)]
        key = failure.symptom, sign or (is_small(failure), case.strided, *options)
        if key not in self.known:
            small = smallest(case, failure, fails)
            if (plainer := plainest(*small, fails, afresh=False)) != small:
                small = smallest(*plainer, fails)
            cause = cause_of(
                plain, small, lambda c: attempt(c) is True, lambda c: attempt(c) is None
            )
            same = (known for known in self.known.values() if known.cause == cause)
            self.known[key] = next(same, Diagnosis(cause, *small))
            if LOST_PRECISION in cause:
                self.known[coarse] = self.known[key]
        return self.known[key]

    def _attempt(self, case: Case) -> Failure | bool | None:
        """Its failure, True if it passes, None if it is declined, and False if it was not tried."""
        if not (self.trials and case.valid() and _usable(self.device)):
            return False
        self.trials -= 1
        try:
            check(self.function, case, self.device)
        except Declined:
            return None
        except Failure as failure:
            return failure
        return True
