"""Making a failing case as plain and as small as it can be while it fails in the same way."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from dsv3_kernels.conformance.case import Case
from dsv3_kernels.conformance.checking import Failure
from dsv3_kernels.conformance.strides import FAR

Fails = Callable[[Case, Failure], Failure | None]  # A case's failure, if it is like the one given.
SHARED = "layout", "upstream", "gradients", "calls", "defaults"
# Sizes to try, in order: the least ones, then those around the usual tiles' edges.
STOPS = sorted({0, 1, 2, 3, 4, *(2**power + more for power in range(3, 17) for more in (0, 1))})


def options_of(case: Case) -> list[str]:
    """The fields that have a cause, and are not plain."""
    own = (key if isinstance(key, str) else key[0] for key in case.CAUSES)
    names = dict.fromkeys([*SHARED, *own])
    return [name for name in names if getattr(case, name) != getattr(type(case), name)]


def plainest(
    case: Case, failure: Failure, fails: Fails, afresh: bool = True
) -> tuple[Case, Failure]:
    """With only the options that the failure needs. If `afresh`, the plain case is tried first."""
    plain = type(case)(dtype=case.dtype, gradients=case.gradients, deterministic=case.deterministic)
    if afresh and (again := fails(plain, failure)):
        case, failure = plain, again
    while True:
        for other in _plainer(case, failure):
            if other != case and (again := fails(other, failure)):
                case, failure = other, again
                break
        else:
            return case, failure


def _plainer(case: Case, failure: Failure) -> Iterator[Case]:
    for name in options_of(case):
        if name == "layout":
            yield case.but(layout="contiguous", strided="")
            yield case.but(layout="sliced") if case.layout in FAR else case
        elif name == "gradients" and case.gradients == "none":
            continue  # It may have no backward.
        elif name != "calls" or failure.kind != "unrepeatable" or case.calls != "often":
            yield case.without(name)
    if case.layout != "contiguous" and not case.strided:
        yield from (case.but(strided=n) for n, x in failure.given.items() if isinstance(x, Tensor))


def smallest(case: Case, failure: Failure, fails: Fails) -> tuple[Case, Failure]:
    """With each size as small as it can be, given the others."""

    def attempt(name: str, value: Any) -> bool:
        nonlocal case, failure
        if isinstance(value, tuple) and any(getattr(case, name)) and not any(value):
            return False  # No rows at all is a hazard of its own.
        if again := fails(other := case.but(**{name: value}), failure):
            case, failure = other, again
        return bool(again)

    before = None
    while case != before:
        before = case
        for name, size in case.SIZES.items():
            if isinstance(getattr(case, name), int):
                _lower(getattr(case, name), size.least, lambda n, name=name: attempt(name, n))
            else:
                _shorten(getattr(case, name), size.least, lambda t, name=name: attempt(name, t))
    return case, failure


def _lower(size: int, least: int, attempt: Callable[..., bool]) -> int:
    passing = least - 1
    for stop in (n for n in STOPS if least <= n < size):
        if attempt(stop):
            size = stop
            break
        passing = stop
    while size - passing > 1:
        middle = (size + passing) // 2
        passing, size = (passing, middle) if attempt(middle) else (middle, size)
    return size


def _shorten(sizes: tuple[int, ...], least: int, attempt: Callable[..., bool]) -> None:
    """Drops runs of entries, from half of them down to single ones, and then lowers the rest."""
    run = len(sizes) // 2
    while run:
        for start in reversed(range(0, len(sizes), run)[-16:]):
            if (fewer := sizes[:start] + sizes[start + run :]) and attempt(fewer):
                sizes = fewer
        run //= 2
    for at in [at for at, size in enumerate(sizes) if size > least][:16]:
        head, tail = sizes[:at], sizes[at + 1 :]
        size = _lower(sizes[at], least, lambda n, a=head, b=tail: attempt((*a, n, *b)))
        sizes = *head, size, *tail
