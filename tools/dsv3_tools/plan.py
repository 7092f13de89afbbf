"""Find the layouts that fit a number of GPUs, fastest first by an estimate of the step's time."""

import shlex
from argparse import ArgumentParser, Namespace
from dataclasses import fields, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from dsv3.cli import flags
from dsv3.cli.output import print_json, print_table, say
from dsv3.errors import UsageError
from dsv3.parallel.layout import Layout
from dsv3.planning.gpus import Gpu
from dsv3_tools import jobs

if TYPE_CHECKING:
    from dsv3.planning.search import Found

TIMES = "compute", "traffic_in_node", "traffic_between_nodes", "bubble"
FULL_SIZE, SEQ_LEN, SEQUENCES = 1024, 4096, 8  # From that width on: tokens, and sequences a GPU.


def add_arguments(parser: ArgumentParser) -> None:
    jobs.add_job_flags(parser, counts=False)
    jobs.add_gpu_flags(parser, tuple(jobs.FIGURES), "h100")
    parser.add_argument(
        "--top", type=flags.at_least(1), default=5, help="how many layouts to list (default: 5)"
    )
    parser.set_defaults(world_size=8)
    parser.epilog = "A layout flag fixes that choice, and the rest are searched."
    known = parser.flags  # type: ignore[attr-defined]
    known["--world-size"].help = "GPUs (default: 8)"
    known["--batch-size"].help = f"sequences a step (default: {SEQUENCES} for each GPU)"
    known["--seq-len"].help = f"default: {SEQ_LEN}, or {flags.SEQ_LEN} for a toy model"


def run(args: Namespace) -> int:
    config, gpu, ranks = jobs.config_from(args), jobs.gpu_from(args), args.world_size
    assert gpu
    # torchrun starts as many ranks on one node as on another.
    gpu = replace(gpu, per_node=max(n for n in range(1, gpu.per_node + 1) if ranks % n == 0))
    usual = SEQ_LEN if config.hidden_size >= FULL_SIZE else flags.SEQ_LEN
    seq_len = args.seq_len or min(usual, config.max_position_embeddings)
    batch = flags.Batch(args.batch_size or SEQUENCES * ranks, 1, seq_len)
    fixed = {f.name: x for f in fields(Layout) if (x := getattr(args, f.name, None)) is not None}
    from dsv3.planning import search
    from dsv3.planning.memory import require_like_layers

    like = jobs.make_job(args, config, Layout(), batch)
    require_like_layers(like)
    layouts = search.layouts(config, ranks, seq_len, gpu, fixed)
    candidates = [job for x in layouts for job in search.jobs(like, x, args.micro_batch_size)]
    if not candidates:
        raise UsageError(
            f"No layout of {ranks} GPUs can divide a batch of {batch.size} sequences into "
            f"micro-batches; use a multiple of {ranks * (args.micro_batch_size or 1)}."
        )
    flags.warn_of_length(seq_len, config)
    finder = search.Search(config, gpu)
    with jobs.without_data(like.backend):
        rows = [_row(args, found, gpu) for found in islice(finder.fastest(candidates), args.top)]
    if not rows:
        raise UsageError(
            f"None of {len(candidates):,} layouts fits {ranks} × {gpu.name}: each needs "
            f"{jobs.gib(finder.least_peak)} or more of the {jobs.gib(gpu.usable_bytes)} that a GPU "
            "has for tensors. Use more or larger GPUs, or a shorter --seq-len."
        )
    if args.json:
        about = {"gpu": gpu.name, "world_size": ranks, "usable_bytes": gpu.usable_bytes}
        print_json(about | {"backend": like.backend, "searched": len(candidates), "layouts": rows})
        return 0
    say(
        f"{args.model} on {ranks} × {gpu.name}, backend {like.backend}, {batch.size} × {seq_len} "
        f"tokens a step: the best that fit, of {len(candidates):,} layouts.\n"
        "Times are estimates, in seconds a step. None was measured.\n"
    )
    header = "layout", "peak", "step", "compute", "in nodes", "between", "bubble", "tokens/s/GPU"
    print_table(header, map(_cells, rows))
    say(f"\n{rows[0]['command']}")
    return 0


def _row(args: Namespace, found: "Found", gpu: Gpu) -> dict[str, Any]:
    job, step = found.job, sum(found.seconds.values())
    words = [*jobs.layout_flags(job.layout), *["--fp8"] * job.fp8, *jobs.recipe_flags(job)]
    words += ["--micro-batch-size", str(job.micro_batch_size)]
    words += ["--batch-size", str(job.batch_size), "--seq-len", str(job.seq_len)]
    given = ["--model", args.model, *(word for x in args.set for word in ("--set", x))]
    for name in "backend", "device", "dtype":
        if getattr(args, name) not in (None, "auto"):
            given += [f"--{name}", getattr(args, name)]
    launch = flags.launcher(job.world_size, gpu.per_node)
    return {
        "flags": words,
        "peak_bytes": found.peak_bytes,
        "estimated_seconds": {"step": step} | {x: found.seconds.get(x, 0.0) for x in TIMES},
        "estimated_tokens_per_s_per_gpu": job.batch_size * job.seq_len / step / job.world_size,
        "command": f"{launch} train {shlex.join([*given, *words])}",
    }


def _cells(row: dict[str, Any]) -> list[str]:
    times = (f"{seconds:.3g}" for seconds in row["estimated_seconds"].values())
    rate = f"{row['estimated_tokens_per_s_per_gpu']:,.0f}"
    return [" ".join(row["flags"][:-4]), jobs.gib(row["peak_bytes"]), *times, rate]
