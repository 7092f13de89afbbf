"""Show what training holds on each pipeline stage, and whether that fits a GPU."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from dsv3.cli.output import print_json, print_table, say
from dsv3.errors import UsageError
from dsv3_tools import jobs
from dsv3_tools.jobs import gib

if TYPE_CHECKING:
    from dsv3.planning.dry_run import Job

GROUPS = "parameters", "gradients", "master_weights", "optimizer_state", "activations"
BATCH_FLAGS = {"batch_size": "--batch-size", "seq_len": "--seq-len"}


def add_arguments(parser: ArgumentParser) -> None:
    jobs.add_job_flags(parser)
    jobs.add_skew_flag(parser)
    jobs.add_gpu_flags(parser, ("memory", "reserve"), None)


def run(args: Namespace) -> int:
    job, report = estimate(args)
    if args.json:
        print_json(report)
    else:
        say(f"{args.model} on {job.world_size} rank(s): {jobs.headline(job)}")
        for note in jobs.backend_note(args, job):
            say(note)
        _print(report)
    return 0


def estimate(args: Namespace, advise: bool = True) -> tuple["Job", dict[str, Any]]:
    if args.skew > 1 and args.expert_counts:
        raise UsageError("--skew and --expert-counts both say how tokens are routed; give one.")
    gpu, job = jobs.gpu_from(args), jobs.job_from(args)
    from dsv3.planning import memory, search

    with jobs.without_data(job.backend):
        stages = list(memory.estimate(job.skewed(args.skew)))
    fullest = _fullest(stages)
    report: dict[str, Any] = memory.count_parameters(memory.meta_model(job.config))
    report |= {"world_size": job.world_size, **jobs.describe(job), "stages": stages}
    report |= {"peak_bytes": fullest["peak_bytes"]}
    report |= {"generation_cache_bytes": memory.cache_bytes(job)}
    report["defaults"] = [name for name in BATCH_FLAGS if getattr(args, name) is None]
    if gpu:
        report |= {"gpu": gpu.name, "reserve_bytes": gpu.reserve_bytes}
        report |= {"usable_bytes": gpu.usable_bytes}
        report["fits"] = fullest["peak_bytes"] <= gpu.usable_bytes
        remedies = search.remedies(job, fullest, args.skew, args.etp)
        found = sorted(remedies, key=lambda r: r[1]) if advise and not report["fits"] else []
        report["changes"] = [{"flags": text.split(), "peak_bytes": peak} for text, peak in found]
    return job, report


def _fullest(stages: list[dict[str, Any]]) -> dict[str, Any]:
    return max(stages, key=lambda row: row["peak_bytes"])


def _print(report: dict[str, Any]) -> None:
    from dsv3.planning.report import ranges

    say("{total_parameters:,} parameters, {active_parameters:,} active\n".format(**report))
    fullest = _fullest(report["stages"])
    sizes = "static", "activation", "temporary", "pipeline_buffer", "peak"
    titles = "static", "activations", "temporary", "pipeline", "peak"
    rows = [
        [s["stage"], ranges(s["layers"]) or "none", s["in_flight"]]
        + [gib(s[f"{x}_bytes"]) for x in sizes]
        for s in report["stages"]
    ]
    print_table(["stage", "layers", "in flight", *titles], rows, right=2)
    say("")
    rows = [[x.replace("_", " "), *map(gib, fullest[x].values())] for x in GROUPS]
    print_table([f"stage {fullest['stage']}, the fullest", "dense", "experts"], rows)
    temporary = (f"{x.replace('_', ' ')} {gib(size)}" for x, size in fullest["temporary"].items())
    say(f"Temporary: {', '.join(temporary)}. These are maxima, reached at different times.\n")
    cache = gib(report["generation_cache_bytes"])
    say(f"Generating for this batch instead would keep a cache of {cache} on each rank.")
    batch = "{batch_size} × {seq_len} tokens a step".format(**report)
    missing = " and ".join(BATCH_FLAGS[name] for name in report["defaults"])
    advice = f"That says little about a real run: give your own {missing}."
    if "fits" not in report:
        if missing:
            say(f"This is for a toy default of {batch}. {advice}")
        return
    verb = "fits" if report["fits"] else "does not fit"
    verdict = f"It {verb} {report['gpu']} at {batch}"
    if missing:
        verdict = f"A toy default of {batch} {verb} {report['gpu']}"
    say(
        f"{verdict}: "
        f"the peak is {gib(report['peak_bytes'])}, and {gib(report['usable_bytes'])} are available "
        f"once {gib(report['reserve_bytes'])} are set aside for CUDA and NCCL."
    )
    if missing and report["fits"]:
        say(f"  {advice}")
    for change in report["changes"]:
        peak = gib(change["peak_bytes"])
        say(f"  With {' '.join(change['flags'])}, stage {fullest['stage']} would peak at {peak}.")
    if not report["fits"]:
        say("  `dsv3 plan` searches all layouts, and if none fits says how many GPUs would do.")
