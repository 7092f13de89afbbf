"""Naming the likely cause of a failure.

The evidence is, in this order: a common mistake that gives the same numbers; which elements are
wrong; the options that the failure needs; the size of the errors; and the sizes that it needs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsv3_kernels.conformance.case import Case, rounded_up
from dsv3_kernels.conformance.checking import UPSTREAM, Failure
from dsv3_kernels.conformance.shrinking import options_of
from dsv3_kernels.conformance.strides import FAR, LAYOUTS
from dsv3_kernels.conformance.tolerance import WORST

LOST_PRECISION = "Lost precision"
_EDGE = "A tile's edge is mishandled"
_CALLS = {
    "twice": "A later call goes wrong: state is kept between calls.",
    "often": "A later call goes wrong: state is kept between calls.",
    "backward twice": "A second backward goes wrong: the first one changes what forward saved.",
    "interleaved": "Calls share state: a buffer or a cache of one call is reused by the next.",
    "refilled": "A stale cache: new values at the same address are not read again.",
}


def evident(case: Case, failure: Failure) -> str:
    """A cause that shows in the results alone, or nothing."""
    if not failure.excess:
        return ""
    name, given = failure.subject, failure.given
    found, value = failure.found[name].double(), failure.expected[name].value
    if case.calls in ("once", "twice", "often"):
        for words, results in case.mistakes(given, failure.found):
            if name in results:
                near = min(_distance(found, value), _distance(results[name], 0 * found)) / 20
                if _distance(found, results[name]) < near:
                    return words
        return case.explain(given, name, failure.found[name], failure.excess.wrong)
    return ""


def is_small(failure: Failure) -> bool:
    """Whether the errors are such as coarser rounding would give."""
    if not failure.excess or not (precision := failure.expected[failure.subject].precision):
        return False
    return failure.excess.units * precision < 0.1


def cause_of(
    plain: tuple[Case, Failure],
    small: tuple[Case, Failure],
    passes: Callable[[Case], bool],
    declined: Callable[[Case], bool],
) -> str:
    """From the failing case without its needless options, and the same with its least sizes."""
    (case, failure), subject = plain, plain[1].subject
    # A size that is needed in the hundreds says more as a size than as an option.
    large = [n for n in case.SIZES if isinstance(size := getattr(small[0], n), int) and size > 512]
    # An option that the function insists on is no evidence.
    needed = [name for name in options_of(small[0]) if not declined(small[0].without(name))]
    options = [_option(small[0], name) for name in needed if name not in large]
    if case.DIFFERENTIABLE and case.gradients == "none" and passes(small[0].but(gradients="all")):
        options.append("It goes wrong only where no gradient is needed, as in inference.")
    options = [words for words in options if words]
    if failure.kind == "values":
        basis = failure if subject == small[1].subject else small[1]
        reason = evident(*plain) or " ".join(options[:2]) or _by_errors(basis, small, passes)
        if (subject := small[1].subject).startswith("gradient"):
            return f"The {subject} is wrong, though the output is right. {reason}".strip()
        return reason or "It computes something else than the definition, even on plain inputs."
    if failure.kind == "bits":
        return (
            f"It is not deterministic: the {subject} is right, but its bits differ from call to "
            "call. If it sums with atomics, pass --allow-nondeterminism."
        )
    if failure.kind == "unrepeatable" and case.calls != "backward twice":
        return (
            f"It is not deterministic: the {subject} differs from call to call and can be wrong, "
            "as from a race or stale memory."
        )
    lead = {
        "exception": f"It raises {subject}.",
        "form": f"A result has the wrong {subject}.",
        "changed": f"It changes its input in place: {subject}.",
        "detached": f"The {subject} is missing. If there is no backward, pass --forward-only.",
        "unrepeatable": "",
    }[failure.kind]
    return f"{lead} {' '.join(options[:2]) or _by_sizes(small[0], passes)}".strip()


def _option(case: Case, name: str) -> str:
    value = getattr(case, name)
    if name == "layout" and value in FAR:
        return f"32-bit offsets overflow where {case.strided} spans 2^31 elements."
    if name == "layout":
        return f"Strides are mishandled where {case.strided or 'each input'} {LAYOUTS[value]}."
    if name == "upstream" and value in ("constant", "expanded"):
        return "A zero-stride gradient, as from sum().backward(), is mishandled."
    if name == "upstream":
        return f"Strides are mishandled where the {UPSTREAM} {LAYOUTS[value]}."
    if name == "gradients":
        return "" if value == "none" else f"It goes wrong when only {value} needs a gradient."
    if name == "defaults":
        return f"The default of an optional argument is wrong: {', '.join(case.OPTIONAL)}."
    return _CALLS[value] if name == "calls" else case.CAUSES.get((name, value)) or case.CAUSES[name]


def _by_errors(
    failure: Failure, small: tuple[Case, Failure], passes: Callable[[Case], bool]
) -> str:
    assert failure.excess
    found, expected = failure.found[failure.subject].double(), failure.expected[failure.subject]
    factor = float((found * expected.value).sum() / expected.value.square().sum())
    if _distance(found, factor * expected.value) < _distance(found, expected.value) / 5:
        return f"It is off by a constant factor of {factor:.4g}." if factor else "It is all zeros."
    sizes = _by_sizes(small[0], passes)
    at_an_edge = sizes.startswith(_EDGE) and failure.excess.units > WORST
    if is_small(failure) and is_small(small[1]) and not at_an_edge:
        if failure.found[failure.subject].dtype == torch.float32:
            return f"{LOST_PRECISION}: it rounds to fewer bits than float32, as to TF32 or 16 bits."
        return f"{LOST_PRECISION}: it accumulates in 16 bits, or rounds its results badly."
    wrong, reasons = found[failure.excess.wrong], [sizes]
    if wrong.isnan().all():
        reasons.append("The wrong elements are NaN, as memory that is never written is here.")
    elif not wrong.any():
        reasons.append("The wrong elements are zero: they are dropped.")
    return " ".join(filter(None, reasons))


def _by_sizes(case: Case, passes: Callable[[Case], bool]) -> str:
    """For a case that has been shrunk."""
    sizes = {name: getattr(case, name) for name in case.SIZES}
    largest = {name: max(n, default=0) if isinstance(n, tuple) else n for name, n in sizes.items()}
    groups = sizes.get("groups", ())
    for name, most in sorted(largest.items(), key=lambda item: (item[1] % 16 > 4, -item[1])):
        # Just past an edge, the fault may show in a gradient alone, which shrinking passes over.
        for n in range(most, max(most - 4, 8), -1) if case.SIZES[name].tiled else ():
            if passes(case.but(**{name: _each(sizes[name], partial(min, n - 1))})):
                edge = n % 32 == 1 or n == 17 or n.bit_count() == 1
                words = f"it fails with {n} {case.SIZES[name].noun}, and passes with {n - 1}."
                return f"{_EDGE if edge else 'A size is mishandled'}: {words}"
    if len(groups) > 8:
        return f"Many experts are mishandled: it fails with {len(groups)}."
    if (groups and not any(groups)) or 0 in [sizes.get(n) for n in ("tokens", "queries", "rows")]:
        return "An empty input, with no rows, is mishandled."
    if 0 in groups:
        return "An empty expert is mishandled."
    tiled = [name for name, size in case.SIZES.items() if size.tiled]
    for tile in 4, 8, 16, 32, 64, 128:
        whole = {name: _each(sizes[name], partial(rounded_up, tile)) for name in tiled}
        if passes(case.but(**whole)):
            odd = [name for name in tiled if not passes(case.but(**whole | {name: sizes[name]}))]
            nouns = " and the ".join(case.SIZES[name].noun for name in odd) or "sizes"
            return (
                f"Odd sizes are mishandled: it passes where the {nouns} are a multiple of {tile}."
            )
    return ""


def _each(sizes: Any, change: Callable[[int], int]) -> Any:
    return tuple(map(change, sizes)) if isinstance(sizes, tuple) else change(sizes)


def _distance(a: Tensor, b: Tensor) -> float:
    """Elements that are not finite are passed over."""
    return float((a - b).nan_to_num(0, 0, 0).norm())
