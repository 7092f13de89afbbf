"""Show one rank's linears, collectives and weights, at full size and without a GPU."""

import os
import warnings
from argparse import ArgumentParser, Namespace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from dsv3.cli import flags
from dsv3.cli.output import print_json, say
from dsv3.errors import UsageError
from dsv3_tools import jobs

if TYPE_CHECKING:
    from dsv3.planning.dry_run import Job
    from dsv3.planning.report import Report

MANY_EXPERTS = 2000  # Tracing more than these one by one is a long wait.


def add_arguments(parser: ArgumentParser) -> None:
    jobs.add_job_flags(parser)
    flags.add_rank_flags(parser)
    add = parser.add_argument_group("report").add_argument
    add("--rank", type=flags.at_least(0), default=0, help="the rank to show (default: %(default)s)")
    about = "the layers to show, as in 3 or 0,3 or 3-5 (default: all that the rank holds)"
    add("--layers", type=flags.layer_indices, help=about)
    phases = "forward", "backward", "inference"
    add(
        "--phase",
        choices=phases,
        default="backward",
        help="what to trace (default: backward, which is a whole training step)",
    )
    add("--filter", metavar="NAME", help="only names that contain this; * matches anything")
    formats = "table", "lines", "csv", "parameters"
    add("--format", choices=formats, default="table", help="default: %(default)s")
    add("--live", action="store_true", help="run with real weights; implied under torchrun")
    add("--real-routing", action="store_true", help="in a live run, let the routers choose")


def run(args: Namespace) -> int:
    live = args.live or "WORLD_SIZE" in os.environ
    if args.real_routing and (not live or args.expert_counts):
        raise UsageError("--real-routing needs --live, and no --expert-counts.")
    job, report = _live(args) if live else _dry(args)
    if args.filter:
        report = report.only(lambda name: fnmatchcase(name, f"*{args.filter}*"))
        if not (report.linears or report.collectives or report.parameters):
            raise UsageError(f"No name on rank {args.rank} contains {args.filter!r}.")
    if args.json:
        print_json(report.to_dict() | jobs.describe(job))
        return 0
    views = {"lines": report.lines, "csv": report.csv, "parameters": report.parameter_table}
    text = views.get(args.format, report.__str__)()
    say(f"{args.model}: {jobs.headline(job, args.phase == 'inference')}", aside=True)
    say(text.rstrip("\n") if isinstance(text, str) else "\n".join(text))
    return 0


def _job(args: Namespace) -> "Job":
    job = jobs.job_from(args, training=args.phase == "backward")
    if args.rank >= job.world_size:
        raise UsageError(
            f"There is no rank {args.rank} in a world of {job.world_size}: ranks go from 0 to "
            f"{job.world_size - 1}. Give a lower --rank, or a larger --world-size."
        )
    layers = job.config.num_hidden_layers + job.config.num_nextn_predict_layers
    if args.layers and max(args.layers) >= layers:
        raise UsageError(
            f"There is no layer {max(args.layers)}: --layers takes indices from 0 to {layers - 1}."
        )
    return job


def _dry(args: Namespace) -> tuple["Job", "Report"]:
    job = _job(args)
    layers = len(args.layers) if args.layers else job.config.num_hidden_layers // job.layout.pp
    experts = layers * job.config.n_routed_experts // job.layout.ep
    if job.backend == "eager" and experts > MANY_EXPERTS:
        warnings.warn(
            f"The eager backend runs up to {experts:,} experts one by one, which can take minutes. "
            "Like layers have like linears: choose one with --layers.",
            stacklevel=1,
        )
    from dsv3.planning.tracing import trace

    with jobs.without_data(job.backend):
        return job, trace(job, args.rank, args.phase, args.layers)


def _live(args: Namespace) -> tuple["Job", "Report"]:
    from dsv3.cli.setup import set_up

    started = int(os.getenv("WORLD_SIZE", "1"))
    if args.world_size not in (None, started):
        raise UsageError(f"--world-size is {args.world_size}, but {started} rank(s) are running.")
    setup = set_up(args)
    args.world_size, args.device = started, setup.device.type
    job = _job(args)
    import torch.distributed as dist

    from dsv3.parallel.state import parallel_of
    from dsv3.planning.tracing import check_layers, observe

    check_layers(job, args.rank, args.phase, args.layers)
    model = setup.model(training=args.phase == "backward")
    reports = [observe(model, job, args.phase, args.layers, steer=not args.real_routing)]
    if started > 1:
        dist.broadcast_object_list(reports, args.rank, parallel_of(model).mesh.cpu_group)
    return job, reports[0]
