"""Run the `gpu` tests, a training run and the benchmarks on one GPU, into one report.

A second run on the same code goes on where the first ended.
"""

import os
import signal
import sys
import time
from argparse import Namespace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from dsv3.cli import flags
from dsv3.cli.failure import report
from dsv3.cli.main import Parser
from dsv3.cli.output import say
from dsv3.errors import UsageError, suggestion
from dsv3.files import brief
from dsv3_tools.gpu_check import results, schedule
from dsv3_tools.gpu_check.plan import ROOT, Step, plan
from dsv3_tools.gpu_check.results import OK, REPORT, RESULTS, Result


def _run(args: Namespace) -> int:
    deadline = time.monotonic() + args.seconds
    title, gib, fp8 = _machine(args.rehearse)
    steps, current = plan(args.rehearse, fp8), results.fingerprint(ROOT, title)
    chosen, names = _chosen(steps, args.only), [step.name for step in steps]
    out = (args.out or Path("runs", f"gpu-check-{current}")).resolve()
    found = _earlier(out, args.resume, current)
    if passed := sum(result.status == OK for result in found.values()):
        say(f"{passed} of the {len(steps)} steps passed in an earlier run of this code.")
    out.mkdir(parents=True, exist_ok=True)
    results.write(out, title, current, names, found)

    # A background job ignores SIGINT, and so would the steps, which it is to interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    room = schedule.Room(cores, gib, Path("runs", "gpu-check-cache").resolve())
    queue = schedule.remaining(chosen, found)
    for name, result in schedule.run(queue, room, deadline, longest=args.seconds / 2):
        say(f"{name}: {result.status}, {result.seconds:.0f} s")
        if name in names:  # A warm-up's failure shows again in its benchmark.
            found[name] = result
            results.write(out, title, current, names, found)
    say(f"The report is {out / REPORT}")
    left = [step for step in chosen if step.name not in found or found[step.name].status != OK]
    if left:
        say(f"{len(left)} step(s) have not passed. To go on, repeat the command.")
    return int(bool(left))


def _machine(rehearsal: bool) -> tuple[str, float, bool]:
    """The report's title, the GiB that steps may share, and whether there is FP8."""
    import torch

    if not find_spec("safetensors"):
        raise UsageError(
            f"{sys.executable} has no safetensors, which saves the training step's model. Run "
            "`pip install safetensors`; without a network, copy its wheel here and install that."
        )
    if not (rehearsal or torch.cuda.is_available()):
        raise UsageError(
            f"torch {torch.__version__} under {sys.executable} sees no GPU. Name another Python "
            "with PYTHON=..., or try the steps on a CPU with ARGS=--rehearse."
        )
    versions = f"torch {torch.__version__}, Triton {version('triton')}"
    if rehearsal:
        return f"Rehearsal on a CPU, {versions}: nothing here ran on a GPU", 8, True
    gpu = torch.cuda.get_device_properties()
    fp8 = (gpu.major, gpu.minor) >= (8, 9)
    title = f"GPU check: {gpu.name}, {versions}" + ("" if fp8 else "; it has no FP8")
    return title, 0.9 * gpu.total_memory / 2**30, fp8


def _chosen(steps: list[Step], words: list[str] | None) -> list[Step]:
    names = [step.name for step in steps]
    for word in words or ():
        if not any(word in name for name in names):
            hint = suggestion(word, names) or f" They are {', '.join(names)}."
            raise UsageError(f"No step has {brief(word)} in its name.{hint}")
    return [step for step in steps if not words or any(word in step.name for word in words)]


def _earlier(out: Path, resume: Path | None, current: str) -> dict[str, Result]:
    """The results that still hold. Those of other code are never shown, and never overwritten."""
    own: dict[str, Result] | None = {}
    if (out / RESULTS).is_file():
        own = results.read(out, current)
    elif out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} is not an empty folder; give --out a new one.")
    if own is None:
        raise UsageError(f"{out} holds a check of other code or another GPU; give --out a new one.")
    given = results.read(resume, current) if resume else {}
    if given is None:
        say(f"{resume} is a check of other code or another GPU, so none of it is kept.")
    return (given or {}) | own


def main(argv: list[str] | None = None) -> int:
    parser = Parser(prog="python -m dsv3_tools.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="default: a folder under runs/, named for the code")
    add("--resume", type=Path, metavar="PATH", help=f"another check's folder or {RESULTS}")
    add("--only", nargs="+", metavar="WORD", help="the steps with one of these in their names")
    add("--seconds", type=flags.at_least(1), default=570, help="for all steps (default: 570)")
    add("--rehearse", action="store_true", help="on a CPU, at small sizes")
    try:
        return _run(parser.parse_args(argv))
    except (Exception, KeyboardInterrupt) as error:
        return report(error)


if __name__ == "__main__":
    sys.exit(main())
