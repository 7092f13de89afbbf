"""Check your own implementation of a kernel against float64: its output and every gradient."""

import argparse
import os
import shlex
import sys
import traceback
from collections import Counter
from contextlib import redirect_stdout
from hashlib import sha256
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dsv3_kernels
from dsv3.cli import flags
from dsv3.cli.output import print_json, say
from dsv3.errors import UsageError
from dsv3.files import printable
from dsv3.importing import imported

if TYPE_CHECKING:
    from dsv3_kernels.conformance.case import Case
    from dsv3_kernels.conformance.checking import Function
    from dsv3_kernels.conformance.suite import Diagnosis, Outcome

_DTYPES = ("float32", "bfloat16", "float16")
_RESIZED = "Checked at the models' widths, since the case's own were declined."
_SCRIPT = '''"""Repeats a failure that `dsv3 conform` found. The exit status is 1 while it fails."""

# {cause}
# {detail}

import sys

from dsv3_tools.conform import repeat

sys.path[:0] = {folders!r}
sys.exit(repeat({operation!r}, {function!r}, {device!r}, {settings!r}))
'''


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, known = parser.add_argument, dsv3_kernels.__all__
    add("operation", choices=known, metavar="OPERATION", help=f"one of {', '.join(known)}")
    add("function", metavar="MODULE:FUNCTION", help="yours, from the current folder or the path")
    add(
        "--dtype",
        action="append",
        default=[],
        choices=_DTYPES,
        help="may be repeated (default: all three)",
    )
    add("--device", choices=("cpu", "cuda"), help="default: cuda where there is a GPU")
    add("--forward-only", action="store_true", help="it has no backward, so check no gradient")
    add(
        "--allow-nondeterminism",
        action="store_true",
        help="right results may differ from call to call, as with atomics",
    )
    add("--seed", type=flags.at_least(0), default=0, help="fixes the inputs (default: 0)")
    add(
        "--out",
        type=Path,
        default=Path("runs/conform"),
        help="the folder for failures' scripts and tensors (default: %(default)s)",
    )
    add("--config", type=Path, metavar="TOML", help="read options from this file")
    flags.add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    with redirect_stdout(sys.stderr if args.json else sys.stdout):  # The function may print.
        args.device, function = _load(args.function, args.device)
        found = _check(function, _cases(function, args), args.device)
        diagnoses = dict.fromkeys(outcome.diagnosis for outcome in found if outcome.diagnosis)
        scripts = {diagnosis: _save(diagnosis, args) for diagnosis in diagnoses}
        passed = _summarise(found, scripts)
    if args.json:
        document = {name: getattr(args, name) for name in ("operation", "function", "device")}
        print_json(document | {"passed": passed, "cases": [_row(each, scripts) for each in found]})
    return int(not passed)


def repeat(operation: str, spec: str, device: str, settings: dict[str, Any]) -> int:
    """Checks one case. Saved scripts call this."""
    function = _load(spec, device)[1]
    import torch

    from dsv3_kernels.conformance import OPERATIONS
    from dsv3_kernels.conformance.checking import Declined, Failure, check

    case = OPERATIONS[operation](**settings | {"dtype": getattr(torch, settings["dtype"])})
    try:
        check(function, case, device)
    except Declined as reason:
        say(f"Declined. {reason}")
        return 1
    except Failure as failure:
        if failure.__cause__:
            traceback.print_exception(failure.__cause__)
        say(f"FAILED. {failure}")
        return 1
    say("It passes.")
    return 0


def _load(spec: str, device: str | None) -> tuple[str, "Function"]:
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        raise UsageError("torch sees no CUDA GPU here. Use --device cpu.")
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cpu" and "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.
    function = imported(spec)
    if not callable(function):
        raise UsageError(f"{spec} is a {type(function).__name__}, not a function.")
    if device == "cpu" and find_spec("triton"):
        import_module("dsv3_kernels.target")  # The stock interpreter gives garbage in bfloat16.
    return device, function


def _cases(function: "Function", args: argparse.Namespace) -> list["Case"]:
    """Each hazard in every dtype, and then the next."""
    import torch

    from dsv3_kernels import twins
    from dsv3_kernels.conformance import OPERATIONS
    from dsv3_kernels.conformance.checking import arguments_of, takes

    kind = OPERATIONS[args.operation]
    if reason := takes(function, kind(), arguments_of(kind(), "cpu")):
        names = signature(getattr(twins, args.operation)).parameters
        raise UsageError(
            f"{args.function} can't be called as {args.operation}({', '.join(names)}): {reason}. "
            "Wrap it in a function that can, and raise NotImplementedError for what it lacks."
        )
    cases = [
        case.but(seed=case.seed + 100 * args.seed, deterministic=not args.allow_nondeterminism)
        for dtype in dict.fromkeys(args.dtype or _DTYPES)
        for case in kind.all(getattr(torch, dtype), real=args.device == "cuda")
    ]
    if args.forward_only:
        cases = [case.but(gradients="none") for case in cases if not case.is_about_backward()]
    order = list(dict.fromkeys(case.name for case in cases))
    return sorted(cases, key=lambda case: order.index(case.name))


def _check(function: "Function", cases: list["Case"], device: str) -> list["Outcome"]:
    """A line begins before its cases run, so that it names the one that crashes or hangs."""
    from dsv3_kernels.conformance.suite import outcomes

    found, running = [], outcomes(function, cases, device)
    width = max(len(case.name) for case in cases)
    for name, group in groupby(cases, lambda case: case.name):
        print(name.ljust(width), end="", flush=True)
        for _, outcome in zip(group, running, strict=False):
            status = outcome.status.replace("failed", "FAILED") + "*" * bool(outcome.resized)
            print(f"  {_dtype(outcome.case)} {status:8}", end="", flush=True)
            found.append(outcome)
        print()
    return found


def _summarise(found: list["Outcome"], scripts: dict) -> bool:
    """Prints what was declined and each cause, and says whether the function passes."""
    declined: dict[str, dict[str, None]] = {}
    for each in sorted(found, key=lambda each: not each.resized):
        if each.resized or each.status == "declined":
            words = f"* {_RESIZED} {each.resized}" if each.resized else f"Declined. {each.detail}"
            declined.setdefault(words, {})[each.case.name] = None
    for words, names in declined.items():
        print()
        say(words)
        say(f"  Cases: {'; '.join(names)}")
    for diagnosis, script in scripts.items():
        names = dict.fromkeys(each.case.name for each in found if each.diagnosis is diagnosis)
        more = f"; and {len(names) - 5} more" * (len(names) > 5)
        shrunk = ", ".join(f"{k}={_abbreviated(v)}" for k, v in _settings(diagnosis.case).items())
        print()
        say(f"FAILED. {diagnosis.cause}")
        say(f"  Cases: {'; '.join([*names][:5])}{more}")
        say(f"  Shrunk to: {shrunk}")
        say(f"  {diagnosis.failure.detail.splitlines()[0]}")
        if script:
            say(f"  Repeat it: python {shlex.quote(str(script))}")
    counts, checked = Counter(each.status for each in found), [n for o in found for n in o.checked]
    print()
    say(f"{counts['ok']} ok, {counts['failed']} failed, {counts['declined']} declined.")
    if resized := sum(bool(each.resized) for each in found):
        say(f"{resized} of the cases were checked only at the models' widths (*).")
    if checked and 2 * counts["declined"] > len(found):
        say("Most cases were declined, so most hazards were not checked.")
    if scripts:
        return False
    if not checked:
        say("Nothing was checked, so it does not pass.")
        return False
    if found[0].case.differentiated() and not any(n.startswith("gradient") for n in checked):
        say("No gradient was checked, so it does not pass. Without a backward, use --forward-only.")
        return False
    return True


def _abbreviated(value: Any) -> str:
    """A tuple's long runs are written as in `(0,) * 256 + (1,)`."""
    if not isinstance(value, tuple):
        return str(value)
    runs, parts = (tuple(run) for _, run in groupby(value)), []
    for long, group in groupby(runs, lambda run: len(run) > 4):
        some = list(group)
        parts += [f"{run[:1]} * {len(run)}" for run in some] if long else [str(sum(some, ()))]
    return " + ".join(parts) or "()"


def _row(outcome: "Outcome", scripts: dict) -> dict[str, Any]:
    case, diagnosis = outcome.case, outcome.diagnosis
    script, note = scripts.get(diagnosis), outcome.resized and f"{_RESIZED} {outcome.resized}"
    return {
        "name": f"{case.name} ({_dtype(case)})",
        "status": outcome.status,
        "dtype": _dtype(case),
        "detail": outcome.detail or note or None,
        "cause": diagnosis and diagnosis.cause,
        "shrunk": diagnosis and _settings(diagnosis.case),
        "script": script and str(script),
    }


def _save(diagnosis: "Diagnosis", args: argparse.Namespace) -> Path | None:
    """The script, and beside it the shrunk case's inputs and results."""
    from safetensors.torch import save
    from torch import Tensor, contiguous_format

    failure, settings = diagnosis.failure, _settings(diagnosis.case)
    call = {name: getattr(args, name) for name in ("operation", "function", "device")}
    mark = sha256(repr([call, settings]).encode()).hexdigest()[:8]
    script = args.out / f"{args.operation}_{mark}.py"
    words = {"cause": diagnosis.cause, "detail": failure.detail.splitlines()[0]}
    words = {name: printable(text) for name, text in words.items()}
    named = failure.given | {f"found {name}": x for name, x in failure.found.items()}
    named |= {f"expected {name}": each.value for name, each in failure.expected.items()}
    tensors = {
        name: x.detach().to("cpu", copy=True, memory_format=contiguous_format)
        for name, x in named.items()
        if isinstance(x, Tensor)
    }
    options = {name: repr(x) for name, x in named.items() if name not in tensors}
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        text = _SCRIPT.format(folders=_folders(args.function), settings=settings, **call, **words)
        script.write_text(text, "utf-8")
        script.with_suffix(".safetensors").write_bytes(save(tensors, options or None))
    except OSError as error:  # The report is worth more than the files.
        say(f"warning: a failure was not saved; choose another --out. ({error})", aside=True)
        return None
    return script


def _folders(spec: str) -> list[str]:
    """The current folder, and the one on the path that the function's module came from."""
    name = spec.partition(":")[0]
    file = Path(getattr(sys.modules[name], "__file__", None) or "").absolute()
    roots = (
        file.parents[name.count(".") + (file.stem == "__init__") :][:1] if file.is_file() else ()
    )
    return [*dict.fromkeys(map(str, [Path.cwd(), *roots]))]


def _settings(case: "Case") -> dict[str, Any]:
    return {"dtype": _dtype(case)} | case.settings()


def _dtype(case: "Case") -> str:
    return str(case.dtype).removeprefix("torch.")
