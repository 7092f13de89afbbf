"""Calling a function on one case, and finding the first thing that is wrong.

A case's `calls` says how:

    once             and again if it is wrong, to see whether it is wrong in the same way
    twice, often     2 or 5 times on the same tensors. The bits must repeat, if `deterministic`
    backward twice   one forward, whose graph is kept for a second backward
    interleaved      a forward on other values comes between forward and backward
    refilled         a first call, then new values are copied into the same tensors
"""

import inspect
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dsv3_kernels.conformance.case import Arguments, Case, Draw, Results
from dsv3_kernels.conformance.strides import FAR, bits, laid_out, memory_of
from dsv3_kernels.conformance.tolerance import Excess, Expected, excess
from dsv3_kernels.contracts import describe

Function = Callable[..., Any]
UPSTREAM = "upstream gradient"


class Declined(Exception):
    """The case was not checked."""


@dataclass(eq=False)
class Failure(Exception):
    # "exception", "form", "changed", "detached" or "values". If calls disagree, "unrepeatable"
    # where one of them is wrong, and "bits" where all are right.
    kind: str
    subject: str  # The result or the argument. For an exception, its type and the pass.
    detail: str
    given: Arguments = field(default_factory=dict)
    found: Results = field(default_factory=dict)
    expected: dict[str, Expected] = field(default_factory=dict)
    excess: Excess | None = None

    def __str__(self) -> str:
        return self.detail

    def may_become(self, other: "Failure") -> bool:
        """Whether shrinking may go on from `other`. A wrong output explains wrong gradients."""
        outputs = self.kind == other.kind == "values" and not other.subject.startswith("gradient")
        return outputs or self.symptom == other.symptom

    @property
    def symptom(self) -> tuple[str, ...]:
        """Equal for two failures that may well be one."""
        words = re.sub(r"[^a-zA-Z]", "", self.detail)[:60] if self.kind == "exception" else ""
        return self.kind, self.subject, words


def arguments_of(case: Case, device: torch.device | str) -> Arguments:
    """What the function is called with."""
    given = case.arguments(Draw(case.seed))
    for name, x in given.items():
        if isinstance(x, Tensor):
            layout = case.layout if case.strided in ("", name) else "contiguous"
            try:
                given[name] = laid_out(x.to(device), layout)
            except RuntimeError:
                if layout not in FAR:
                    raise
                raise Declined("There is no room here for a tensor that spans 4 GiB.") from None
    return given


def upstream_of(case: Case, given: Arguments, device: torch.device | str) -> Tensor:
    """The gradient of the first output."""
    shape, dtype = next(iter(case.outputs(given).values()))
    upstream = case.spoil(Draw(case.seed + 1000).normal(*shape))
    return laid_out(upstream.to(device, dtype), case.upstream)


def check(function: Function, case: Case, device: torch.device | str) -> Results:
    """The function's results, if they are right. Otherwise it raises `Failure` or `Declined`."""
    call = _Call(function, case, device)
    try:
        return _check(call, device)
    except Failure as failure:
        failure.given = call.tensors
        raise


def takes(function: Function, case: Case, given: Arguments) -> str:
    """Why the function's signature does not fit the call, or nothing."""
    try:
        case.call(inspect.signature(function, follow_wrapped=False).bind, given)
    except TypeError as error:
        return str(error)
    except ValueError:  # A compiled extension has no signature.
        pass
    return ""


def _check(call: "_Call", device: torch.device | str) -> Results:
    case = call.case
    if case.defaults and (reason := takes(call.function, case, call.given)):
        raise Declined(f"It has no defaults: {reason}.")
    if case.calls in ("interleaved", "refilled"):
        other = _Call(call.function, case.but(seed=case.seed + 1), device)
        if case.calls == "refilled":
            other.backward(other.forward())
            other.refill(call)
            return other.judge(other.backward(other.forward()))
        first, second = call.forward(), other.forward()
        found, more = call.backward(first), other.backward(second)
        other.judge(more)
        return call.judge(found)
    outputs, keep = call.forward(), case.calls == "backward twice"
    try:
        found = {name: x.detach().clone() for name, x in call.backward(outputs, keep).items()}
    except Declined:
        call.judge(outputs)
        raise

    def repeat() -> Results:
        return call.backward(outputs if keep else call.forward(), keep)

    try:
        call.judge(found)
    except Failure as failure:
        if failure.kind == "values" and _goes_otherwise(call, failure, repeat):
            raise _unrepeatable(failure) from None
        raise
    for _ in range({"once": 0, "often": 4}.get(case.calls, 1)):
        again = repeat()
        if names := [name for name in again | found if not _same_bits(name, found, again)]:
            try:
                call.judge(again)
            except Failure as failure:
                raise _unrepeatable(failure) from None
            if case.deterministic:
                detail = f"The bits of the {names[0]} differ in a later call on the same inputs."
                raise Failure("bits", names[0], detail, found=found)
    return found


def _same_bits(name: str, first: Results, second: Results) -> bool:
    return name in first and name in second and bits(first[name]).equal(bits(second[name]))


def _goes_otherwise(call: "_Call", failure: Failure, repeat: Callable[[], Results]) -> bool:
    """Whether, after wrong values, another call is right or further off than rounding explains."""
    try:
        again, name = repeat(), failure.subject
    except (Declined, Failure):
        return False
    if name not in again or _same_bits(name, failure.found, again):
        return name not in again
    try:
        call.judge(again)
    except Failure:
        unit = 2 * failure.expected[name].unit  # Each of the two calls has its rounding.
        return bool(excess(again[name].detach(), Expected(failure.found[name].double(), unit)))
    return True


def _unrepeatable(failure: Failure) -> Failure:
    detail = f"Calls on the same inputs disagree, and one is wrong. {failure.detail}"
    return Failure("unrepeatable", failure.subject, detail, {}, failure.found, failure.expected)


class _Call:
    """One set of arguments, and a copy that the function never sees."""

    def __init__(self, function: Function, case: Case, device: torch.device | str) -> None:
        self.function, self.case, self.device = function, case, torch.device(device)
        self.given, self.declined = arguments_of(case, device), False
        self.forms = case.outputs(self.given)
        self.leaves = {name: self.given[name].requires_grad_() for name in case.differentiated()}
        self.lent = {name: x for name, x in self.given.items() if isinstance(x, Tensor)}
        if self.leaves:
            self.lent[UPSTREAM] = upstream_of(case, self.given, device)
        self._remember()

    def _remember(self) -> None:
        self.tensors = self.given | {name: x.detach().clone() for name, x in self.lent.items()}
        self.before = {name: (memory_of(x), x.shape, x.stride()) for name, x in self.lent.items()}

    def refill(self, source: "_Call") -> None:
        for name, x in self.lent.items():
            x.detach().copy_(source.lent[name].detach())
        self._remember()

    def forward(self) -> Results:
        with self._running("forward"), torch.set_grad_enabled(bool(self.leaves)):
            returned = self.case.call(self.function, self.given)
        several = len(self.forms) > 1 and isinstance(returned, tuple | list)
        outputs = list(returned) if several else [returned]
        if len(outputs) != len(self.forms) or not all(isinstance(x, Tensor) for x in outputs):
            kinds, wanted = ", ".join(type(x).__name__ for x in outputs), " and ".join(self.forms)
            raise Failure("form", "type", f"It returns {kinds}, in place of a tensor of {wanted}.")
        for (name, (shape, dtype)), x in zip(self.forms.items(), outputs, strict=True):
            wanted = describe(torch.empty(shape, dtype=dtype, device="meta"))
            if describe(x) != wanted:
                subject = "dtype" if x.shape == shape else "shape"
                raise Failure("form", subject, f"The {name} must be {wanted}, not {describe(x)}.")
            if x.device.type != self.device.type or x.layout != torch.strided:
                raise Failure("form", "device", f"The {name} must be dense, and on {self.device}.")
        return dict(zip(self.forms, outputs, strict=True))

    def backward(self, outputs: Results, keep: bool = False) -> Results:
        """The outputs, and the gradients that autograd gives."""
        output = next(iter(outputs.values()))
        if not (self.leaves and output.requires_grad):
            return outputs
        with self._running("backward"):
            leaves, upstream = list(self.leaves.values()), self.lent[UPSTREAM]
            grads = torch.autograd.grad(output, leaves, upstream, keep, allow_unused=True)
        named = zip(self.leaves, grads, strict=True)
        return outputs | {f"gradient of {n}": x.to_dense() for n, x in named if x is not None}

    def judge(self, found: Results) -> Results:
        """A gradient that autograd does not give counts as zero."""
        found = {name: x.detach() for name, x in found.items()}
        expected = self.case.expect(self.tensors, found, self.tensors.get(UPSTREAM))
        wanted = [] if self.declined else [f"gradient of {name}" for name in self.leaves]
        for name, each in expected.items():
            if name in found:
                if over := excess(found[name], each):
                    detail = f"In the {name}, {over.words}."
                    raise Failure("values", name, detail, {}, found, expected, over)
            elif name in wanted and excess(torch.zeros_like(each.value), each):
                raise Failure("detached", name, f"Autograd gives no {name}.", found=found)
        return found

    @contextmanager
    def _running(self, phase: str) -> Iterator[None]:
        try:
            with _filling_new_memory():
                yield
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
        except NotImplementedError as error:
            self.declined, reason = True, str(error).strip().partition("\n")[0]
            raise Declined(f"In {phase}: {reason or 'NotImplementedError'}") from None
        except (Exception, SystemExit) as error:
            if "donated buffers" in str(error):  # torch.compile's own rule for a kept graph.
                self.declined = True
                raise Declined("A compiled backward runs only once.") from None
            words = "".join(traceback.format_exception_only(error)).strip()
            raise Failure("exception", f"{type(error).__name__} in {phase}", words) from error
        for name, x in self.lent.items():
            memory, *form = self.before[name]
            if form != [x.shape, x.stride()] or not memory_of(x).equal(memory):
                raise Failure("changed", name, f"In {phase} it writes to {name}, or next to it.")


@contextmanager
def _filling_new_memory() -> Iterator[None]:
    """In deterministic mode `torch.empty` gives NaN or the largest integer, within C++ too."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*[dD]eterministic")
            yield
    finally:
        torch.set_deterministic_debug_mode(before)
