"""What `plan` says in words: why a layout wins, what is assumed, and why nothing fits."""

from argparse import Namespace
from dataclasses import fields, replace
from typing import TYPE_CHECKING

from dsv3.parallel.layout import RECOMPUTE, Layout
from dsv3_tools import jobs
from dsv3_tools.jobs import gib

if TYPE_CHECKING:
    from dsv3.planning.dry_run import Job
    from dsv3.planning.search import Found, Search

PARTS = {
    "matmuls": "matmuls",
    "attention": "attention",
    "other_kernels": "other kernels",
    "host": "launches and host waits",
    "traffic_in_node": "traffic in nodes",
    "traffic_between_nodes": "traffic between nodes",
    "bubble": "the pipeline's bubble",
}
SPEEDS = "tflops", "bandwidth", "link", "network"
SOME_SKEW = 1.5  # Where routing is taken to be even, the best layout is tried with this too.


def name(job: "Job") -> str:
    words = jobs.layout_flags(replace(job.layout, gpus_per_node=None))
    return " ".join([*words, "--micro-batch-size", str(job.micro_batch_size)])


def why_it_wins(finder: "Search", found: list["Found"]) -> list[str]:
    best, own = found[0], found[0].step.parts
    shares = sorted(own.items(), key=lambda part: -part[1])
    listed = (f"{PARTS[x]} {t / best.step.seconds:.0%}" for x, t in shares)
    lines = [f"Its step goes to {', '.join(x for x in listed if not x.endswith(' 0%'))}."]
    if hidden := best.step.hidden_traffic:
        lines[0] += f" Another {hidden:.3g} s of traffic hide behind that."
    if len(found) == 1:
        lines.insert(0, "The first layout wins because it is the only one that fits the flags.")
    else:
        lines.insert(0, _against(best, found[1]))
    layout = best.job.layout
    for less in RECOMPUTE[: RECOMPUTE.index(layout.recompute)][-1:]:
        if (replace(layout, recompute=less), best.job.micro_batch_size) in finder.too_large:
            lines.append(f"With --recompute {less} it would not fit.")
    return lines


def _against(best: "Found", second: "Found") -> str:
    own, other = best.step.parts, second.step.parts
    worst, *_, most = sorted(own, key=lambda part: other[part] - own[part])
    gain = second.step.seconds / best.step.seconds - 1
    if gain < 0.0005:
        return f"The first layout wins by next to nothing over {name(second.job)}."

    def compared(part: str) -> str:
        return f"{PARTS[part]} ({own[part]:.3g} s against {other[part]:.3g})"

    despite = own[worst] - other[worst] > 0.005 * best.step.seconds
    return (
        f"The first layout wins by {gain:.1%} over {name(second.job)}, because it spends less on "
        f"{compared(most)}{f', though more on {compared(worst)}' * despite}."
    )


def assumptions(args: Namespace, finder: "Search", best: "Found") -> list[str]:
    gpu, base = finder.gpu, args.gpu.upper()
    lines = [_routing(args, finder, best)]
    lines.append(
        f"Each GPU has {gib(gpu.usable_bytes)} for tensors, {gpu.tflops:,g} TFLOP/s in its best "
        f"matmul, {gpu.link:g} GB/s in its node of {gpu.per_node} and {gpu.network:g} GB/s to "
        f"others. MFU is of {gpu.peak:,g} TFLOP/s, the peak in bfloat16."
    )
    kept = [jobs.FIGURES[x][0] for x in SPEEDS if getattr(args, f"gpu_{x}") is None]
    if gpu.name != args.gpu and kept:
        which = "The speeds" if len(kept) == len(SPEEDS) else "The other speeds"
        whose = f"{'a' if base[0] in 'BG' else 'an'} {base}'s"
        lines.append(f"{which} are {whose}. Give yours with {', '.join(kept)}.")
    lines.append("Rows are whole sequences. Data, checkpoints and failures take no time.")
    return lines + jobs.backend_note(args, best.job)


def _routing(args: Namespace, finder: "Search", best: "Found") -> str:
    from dsv3.planning.memory import estimate
    from dsv3.planning.search import skewed

    if args.skew > 1:
        return (
            f"In every layer one ep rank gets {args.skew:g} times its share of the tokens, or as "
            "many as its experts can, and the others wait for it."
        )
    even = "Routing is even, which real data doesn't give"
    if best.job.layout.ep == 1:
        return f"{even}. The first layout has no ep, so --skew would change nothing in it."
    rows = estimate(skewed(best.job, SOME_SKEW), finder.stages(best.job), detail=False)
    peak = max(row["peak_bytes"] for row in rows)
    outcome = "and no longer fit" if peak > finder.gpu.usable_bytes else "which still fits"
    return (
        f"{even}. With --skew {SOME_SKEW}, the first layout's fullest stage would peak at "
        f"{gib(peak)}, {outcome}."
    )


def nothing_fits(
    args: Namespace, finder: "Search", candidates: list["Job"], larger: "Job | None"
) -> str:
    from dsv3.planning.sizing import SIZES

    gpu, state = finder.gpu, min(map(finder.mean_static, candidates))
    start = f"None of {len(candidates):,} layouts fits {args.world_size} × {gpu.name}"
    room = f"the {gib(gpu.usable_bytes)} that a GPU has for tensors"
    held = "weights" if candidates[0].lora else "weights, gradients and optimizer state"
    if state > gpu.usable_bytes:
        why = (
            f"the {held} alone need {gib(state)} or more of {room}, whatever the batch. That "
            "takes more or larger GPUs"
        )
        why += "" if candidates[0].lora else ", or --lora-rank"
    else:
        possible = (job for job in candidates if finder.mean_static(job) <= gpu.usable_bytes)
        peak, job = min(
            ((finder.too_large[job.layout, job.micro_batch_size], job) for job in possible),
            key=lambda pair: pair[0],
        )
        why = f"one of the nearest, {name(job)}, needs {gib(peak)} or more of {room}. "
        if (state := finder.most_static(job)) > gpu.usable_bytes:
            why += (
                f"That is the fullest stage's {held} alone, whatever the batch. It takes another "
                "--split, or more or larger GPUs"
            )
        else:
            why += (
                f"Of that, {gib(state)} are the fullest stage's {held}, and the rest is mostly "
                f"{'gathered weights and ' * (job.layout.zero == 3)}activations, which a shorter "
                "--seq-len lowers"
            )
    if larger:
        fix = f"{larger.world_size:,} GPUs would do: --world-size {larger.world_size} fits with "
        fix += name(larger)
    else:
        fix = f"Nor do the next {SIZES} usual numbers of GPUs that could hold the {held}"
    given = [f.name for f in fields(Layout) if getattr(args, f.name, None) is not None]
    pinned = [f"--{'no-' * (getattr(args, x) is False)}{x}" for x in given if x != "gpus_per_node"]
    free = f" Without {', '.join(pinned)}, more layouts would be searched." * bool(pinned)
    return f"{start}: {why}. {fix}.{free}"
