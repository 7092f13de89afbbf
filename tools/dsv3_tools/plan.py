"""Find the layouts that fit a number of GPUs, fastest first by an estimate of the step's time."""

import gc
import math
import shlex
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from dsv3.cli import flags
from dsv3.cli.output import print_json, print_table, say
from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.parallel.layout import Layout
from dsv3.planning.gpus import Gpu
from dsv3_tools import explain, jobs

if TYPE_CHECKING:
    from dsv3.planning.dry_run import Job
    from dsv3.planning.search import Found, Search

FULL_SIZE, SEQ_LEN, SEQUENCES = 1024, 4096, 8  # From that width on: tokens, and sequences a GPU.
TOKENS = 1e12
QUIET_SECONDS = 15  # Between lines of progress, where standard error is no terminal.
WAITS = "traffic_in_node", "traffic_between_nodes", "bubble"


def add_arguments(parser: ArgumentParser) -> None:
    jobs.add_job_flags(parser, counts=False)
    jobs.add_skew_flag(parser)
    jobs.add_gpu_flags(parser, tuple(jobs.FIGURES), "h100")
    add = parser.add_argument
    add("--top", type=flags.at_least(1), default=5, help="how many layouts to list (default: 5)")
    about = "to train on, as in 14.8e12: gives the days (default: 1e12), and the command's --steps"
    add("--tokens", type=flags.at_least(1, float), help=about)
    add("--data", help="goes into the printed command")
    add("--out", metavar="DIR", help="goes into the printed command")
    parser.set_defaults(world_size=8)
    parser.epilog = "A layout flag fixes that choice, and the rest are searched."
    known = parser.flags  # type: ignore[attr-defined]
    known["--world-size"].help = "GPUs (default: 8)"
    known["--batch-size"].help = f"sequences a step (default: {SEQUENCES} for each GPU)"
    known["--seq-len"].help = f"default: {SEQ_LEN}, or {flags.SEQ_LEN} for a toy model"


def run(args: Namespace) -> int:
    config, gpu, ranks = jobs.config_from(args), jobs.gpu_from(args), args.world_size
    assert gpu
    candidates = candidates_from(args, config, gpu, ranks)
    from dsv3.planning import search, sizing, streams

    like, finder = candidates[0], search.Search(config, gpu.filled(ranks), args.skew)
    flags.warn_of_length(like.seq_len, config)
    found: list[Found] = []  # Two at least, so that the best can be compared with another.
    with _progress(len(candidates)) as show, _long_lived(), jobs.without_data(like.backend):
        fastest = finder.fastest(candidates, lambda job: show(len(found), job))
        found.extend(islice(fastest, max(args.top, 2)))
        if not found:
            larger = sizing.enough(finder, ranks, partial(candidates_from, args, config, gpu))
            raise UsageError(explain.nothing_fits(args, finder, candidates, larger))
    found.sort(key=lambda one: one.step.seconds)
    report = {"gpu": gpu.name, "world_size": ranks, "usable_bytes": gpu.usable_bytes}
    report |= {"backend": like.backend, "searched": len(candidates), "skew": args.skew}
    report |= {"tokens": args.tokens or TOKENS, "error": streams.ERROR}
    report |= {"layouts": [_row(args, finder, one) for one in found[: args.top]]}
    report |= {"why": explain.why_it_wins(finder, found)}
    report |= {"assumptions": explain.assumptions(args, finder, found[0])}
    print_json(report) if args.json else _print(args, like, report)
    return 0


def candidates_from(args: Namespace, config: Config, gpu: Gpu, ranks: int) -> list["Job"]:
    from dsv3.planning import search
    from dsv3.planning.memory import require_like_layers

    usual = SEQ_LEN if config.hidden_size >= FULL_SIZE else flags.SEQ_LEN
    seq_len = args.seq_len or min(usual, config.max_position_embeddings)
    batch = flags.Batch(args.batch_size or SEQUENCES * ranks, 1, seq_len)
    fixed = {f.name: x for f in fields(Layout) if (x := getattr(args, f.name, None)) is not None}
    like = jobs.make_job(args, config, Layout(), batch)
    require_like_layers(like)
    layouts = list(search.layouts(config, ranks, seq_len, gpu.filled(ranks), fixed))
    if found := [job for x in layouts for job in search.jobs(like, x, args.micro_batch_size)]:
        return found
    first, size = layouts[0], args.micro_batch_size or 1
    unit = ranks * size * (2 if args.overlap else 1)
    if batch.size % unit == 0:  # It divides, but the schedule needs more micro-batches.
        first.micro_batch_size(batch.size // (first.dp or 1), size)
    raise UsageError(
        f"No layout of {ranks} GPUs can divide a batch of {batch.size} sequences into "
        f"micro-batches; use a multiple of {unit}."
    )


@contextmanager
def _long_lived() -> Iterator[None]:
    """Searching torch's own objects for garbage again and again takes a sixth of the time."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int, "Job"], None]]:
    """On standard error: a live line in a terminal, and otherwise a plain one now and then."""
    from rich.console import Console

    console, shown = Console(stderr=True), time.monotonic()
    live = console.status("")

    def show(found: int, job: "Job") -> None:
        nonlocal shown
        if time.monotonic() > shown + (0.1 if console.is_terminal else QUIET_SECONDS):
            line = f"Searching {total:,} layouts, {found} found: {explain.name(job)}"
            live.update(line) if console.is_terminal else say(line, aside=True)
            shown = time.monotonic()

    if not console.is_terminal:
        yield show
        return
    with live:
        yield show


def _row(args: Namespace, finder: "Search", found: "Found") -> dict[str, Any]:
    from dsv3.planning.flops import flops_per_token

    job, gpu, step, parts = found.job, finder.gpu, found.step.seconds, found.step.parts
    hosts = job.world_size // (gpu.per_host or gpu.per_node)
    layout = replace(job.layout, gpus_per_node=gpu.per_node if hosts > 1 else None)
    words = [*jobs.layout_flags(layout), *["--fp8"] * job.fp8, *jobs.recipe_flags(job)]
    words += ["--micro-batch-size", str(job.micro_batch_size)]
    words += ["--batch-size", str(job.batch_size), "--seq-len", str(job.seq_len)]
    train, per_host = _train(args, job, words), job.world_size // hosts
    waits = {name: parts.pop(name) for name in WAITS}
    rate = job.batch_size * job.seq_len / step / job.world_size
    return {
        "flags": words,
        "peak_bytes": found.peak_bytes,
        "estimated_seconds": {"step": step, "compute": sum(parts.values())} | waits,
        "estimated_compute_seconds": parts,
        "estimated_hidden_traffic_seconds": found.step.hidden_traffic,
        "estimated_tokens_per_s_per_gpu": rate,
        "estimated_mfu": rate * flops_per_token(finder.model, job) / gpu.peak / 1e12,
        "estimated_days": (args.tokens or TOKENS) / (rate * job.world_size) / 86_400,
        "command": f"{flags.launcher(job.world_size, per_host)} {train}",
        "slurm_script": _slurm(hosts, per_host, train),
    }


def _train(args: Namespace, job: "Job", words: list[str]) -> str:
    given = ["--model", args.model, *(word for x in args.set for word in ("--set", x))]
    options = {name: getattr(args, name) for name in ("backend", "device", "dtype", "data", "out")}
    options["backend"] = None if args.backend == "auto" else args.backend
    options["seed"] = args.seed or None
    options["steps"] = args.tokens and math.ceil(args.tokens / (job.batch_size * job.seq_len))
    for name, value in options.items():
        given += [] if value is None else [f"--{name}", str(value)]
    return f"train {shlex.join([*given, *words])}"


def _slurm(hosts: int, per_host: int, train: str) -> str:
    return (
        f"#!/bin/bash\n#SBATCH --nodes {hosts} --ntasks-per-node 1 --gpus-per-node {per_host} "
        '--exclusive\nfirst=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)\n'
        f"srun torchrun --nnodes {hosts} --nproc-per-node {per_host} --rdzv-backend c10d \\\n"
        '    --rdzv-endpoint "$first:29500" --rdzv-id "$SLURM_JOB_ID" \\\n'
        f"    -m dsv3.run {train}\n"
    )


def _print(args: Namespace, like: "Job", report: dict[str, Any]) -> None:
    error, best = report["error"], report["layouts"][0]
    say(
        f"{args.model} on {args.world_size} × {report['gpu']}, backend {like.backend}, "
        f"{like.batch_size} × {like.seq_len} tokens a step: the best that fit, of "
        f"{report['searched']:,} layouts.\nTimes are estimates, in seconds a step. None was "
        f"measured. Beside {error['published_runs']} published runs of other stacks, the "
        f"median error in speed is {error['median']:.0%}, and the worst {error['worst']:.0%}. "
        f"For a stack that is left out of the fit, the median is {error['median_by_source']:.0%}.\n"
    )
    header = "layout", "peak", "step", "compute", "in nodes", "between", "bubble", "tokens/s/GPU"
    days = f"days for {report['tokens']:.3g} tokens".replace("e+", "e")
    print_table([*header, "MFU", days], map(_cells, report["layouts"]))
    say("\n" + "\n".join(report["why"]))
    say("\nIt assumes:\n" + "\n".join(f"- {line}" for line in report["assumptions"]))
    where = "On each machine, with NODE its number from 0 and FIRST_NODE the address of the first"
    say(f"\nUnder Slurm, give this to sbatch:\n{best['slurm_script']}")
    if not args.data:
        say("Add your --data, here or there: without it, train reads Python's language reference.")
    say(f"{where if '$NODE' in best['command'] else 'Or run'}:\n{best['command']}")


def _cells(row: dict[str, Any]) -> list[str]:
    words = row["flags"][:-4]
    if "--gpus-per-node" in words:  # It is the same in every row.
        del words[(at := words.index("--gpus-per-node")) : at + 2]
    times = (f"{seconds:.3g}" for seconds in row["estimated_seconds"].values())
    rate, mfu = f"{row['estimated_tokens_per_s_per_gpu']:,.0f}", f"{row['estimated_mfu']:.0%}"
    days = f"{row['estimated_days']:,.{1 if row['estimated_days'] >= 1 else 3}f}"
    return [" ".join(words), jobs.gib(row["peak_bytes"]), *times, rate, mfu, days]
