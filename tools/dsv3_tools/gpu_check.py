"""Run the `gpu` tests, a short training run and the benchmarks on one GPU, into one report.

Each step is a process of its own with a share of the time, so that none can stop the rest.
It needs no network and no install: `make gpu-check` runs it from the checkout.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from argparse import Namespace
from contextlib import redirect_stdout, suppress
from functools import partial
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

from dsv3.cli import flags
from dsv3.cli.failure import report
from dsv3.cli.main import Parser
from dsv3.cli.output import say
from dsv3.errors import UsageError
from dsv3.files import printable
from dsv3_tools.benchmarks.report import show

ROOT = Path(__file__).resolve().parents[2]
TAIL = 60  # Lines of a step's output that go into the report.
GRACE = 8  # Seconds that a step has, once interrupted, to print what it has found.


class Step(NamedTuple):
    name: str
    arguments: list[str]  # Of python.
    share: float  # Of the time. What a step leaves over goes to the later ones.


def plan(out: Path, rehearsal: bool, fp8: bool = True) -> list[Step]:
    """A rehearsal takes the same steps on a CPU, at small sizes; the `gpu` tests are skipped."""
    device = ["--device", "cpu" if rehearsal else "cuda"]
    small = ["--seq-len", "8", "--batch-size", "2"] * rehearsal

    def bench(model: str, *suites: str) -> list[str]:
        size = ["--model", "tiny" if rehearsal else model, "--repeats", "1" if rehearsal else "5"]
        return ["-m", "dsv3_tools", "bench", *suites, *size, *device, *small, "--json"]

    def train(folder: str) -> list[str]:
        return ["--steps", "2" if rehearsal else "30", "--out", str(out / folder), *device, *small]

    tests = ["-m", "gpu", "-q", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    tests += ["--tb=short"]
    if not (rehearsal or find_spec("hypothesis")):  # conftest.py imports it; no `gpu` test does.
        tests += ["--noconftest"]
    parts = "experts", "gemm", "routing", "sort"  # The first are the surest to finish.
    kimi = [] if rehearsal else ["--experts", "48"]  # One of 8 ranks. With 32 it is V3's layer.
    steps = [
        Step("tests", ["-m", "pytest", *tests, *map(str, _files_with_gpu_tests())], 5),
        Step("training", ["-m", "dsv3.run", "train", *train("run")], 2),
        Step("bench-v3-experts", bench("deepseek-v3", *parts), 4),
        Step("bench-v3-layers", bench("deepseek-v3", "attention", "block", "step"), 2),
        Step("bench-v3-decoding", bench("deepseek-v3", "decode", "generate"), 2),
        Step("training-fp8", ["-m", "dsv3.run", "train", "--fp8", *train("run-fp8")], 1.5),
        Step("bench-v3-fp8", [*bench("deepseek-v3", "fp8", "step"), "--fp8"], 2.5),
        Step("bench-v2-lite", bench("deepseek-v2-lite", "experts"), 1.5),
        Step("bench-kimi-k2", bench("kimi-k2", "routing", "experts", *kimi), 1.5),
    ]
    return [step for step in steps if fp8 or "fp8" not in step.name]


def _files_with_gpu_tests() -> list[Path]:
    """The other files may import what a GPU host lacks."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    return [path.relative_to(ROOT) for path in files if b"mark.gpu" in path.read_bytes()]


def take(step: Step, out: Path, seconds: float) -> dict[str, Any]:
    """Run a step for `seconds` at most. Its output stays in `out`, whatever happens."""
    paths = [str(ROOT / folder) for folder in (".", "kernels", "tools")]
    paths += filter(None, [os.getenv("PYTHONPATH")])
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    stdout = out / f"{step.name}.{'json' if '--json' in step.arguments else 'txt'}"
    stderr = out / f"{step.name}.log"
    command, began = [sys.executable, *step.arguments], time.time()
    with stdout.open("w") as results, stderr.open("w") as log:
        status = _within(seconds, command, stdout=results, stderr=log, cwd=ROOT, env=env)
    text, errors = (path.read_text(errors="replace") for path in (stdout, stderr))
    return {
        "name": step.name,
        "command": shlex.join(["python", *step.arguments]),
        "status": status,
        "seconds": time.time() - began,
        "output": (_tables(text) or _tail(text)) + ("" if status == "ok" else f"\n{_tail(errors)}"),
    }


def _within(seconds: float, command: list[str], **options: Any) -> str:
    """pytest and `bench` report at their end, so a late step is interrupted before it is killed."""
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job ignores it.
    with subprocess.Popen(command, preexec_fn=heed, **options) as process:
        try:
            return f"FAILED (status {process.returncode})" if process.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
            return "OUT OF TIME"
        finally:
            process.kill()


def _tables(text: str) -> str:
    """A benchmark's JSON as its tables; nothing for other text."""
    try:
        with redirect_stdout(StringIO()) as tables:
            show(json.loads(text))
    except (ValueError, KeyError, TypeError, ImportError):
        return ""
    return tables.getvalue()


def _tail(text: str) -> str:
    return "\n".join(text.splitlines()[-TAIL:])


def check(steps: list[Step], out: Path, seconds: float, title: str) -> int:
    """The report is written anew after each step, so that an interrupted check leaves one."""
    deadline, results = time.time() + seconds, []
    for number, step in enumerate(steps):
        share = step.share / sum(later.share for later in steps[number:])
        results.append(take(step, out, max(deadline - time.time(), 1) * share))
        say("{name}: {status}, {seconds:.0f} s".format(**results[-1]))
        lines = [f"# {title}", "", "| Step | Result | Seconds |", "|---|---|---|"]
        lines += ["| {name} | {status} | {seconds:.0f} |".format(**result) for result in results]
        for result in results:
            section = "\n## {name}\n\n````\n$ {command}\n{output}\n````".format(**result)
            lines += map(printable, section.splitlines())
        (out / "report.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    say(f"The report is {out / 'report.md'}")
    return int(any(result["status"] != "ok" for result in results))


def _run(args: Namespace) -> int:
    out = (args.out or Path("runs", time.strftime("gpu-check-%Y%m%d-%H%M%S"))).resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} is not an empty folder; give --out a new one.")
    title = "Rehearsal on a CPU: nothing here ran on a GPU" if args.rehearse else _gpu()
    out.mkdir(parents=True, exist_ok=True)
    fp8 = args.rehearse or _has_fp8()
    title += "" if fp8 else ", which has no FP8: those steps are left out"
    return check(plan(out, args.rehearse, fp8), out, args.seconds, title)


def _gpu() -> str:
    import torch

    if not torch.cuda.is_available():
        raise UsageError(
            f"torch {torch.__version__} under {sys.executable} sees no GPU. Name another Python "
            "with PYTHON=..., or try the steps on a CPU with ARGS=--rehearse."
        )
    return f"GPU check: {torch.cuda.get_device_name()}, torch {torch.__version__}"


def _has_fp8() -> bool:
    import torch

    return torch.cuda.get_device_capability() >= (8, 9)


def main(argv: list[str] | None = None) -> int:
    parser = Parser(prog="python -m dsv3_tools.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="default: a new folder under runs/")
    add("--seconds", type=flags.at_least(1), default=570, help="for all steps (default: 570)")
    add("--rehearse", action="store_true", help="on a CPU, at small sizes")
    try:
        return _run(parser.parse_args(argv))
    except (Exception, KeyboardInterrupt) as error:
        return report(error)


if __name__ == "__main__":
    sys.exit(main())
