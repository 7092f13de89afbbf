"""What each pipeline rank does when, in the order of torch's schedule."""

from argparse import Namespace
from collections import defaultdict

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from dsv3.cli import flags
from dsv3.errors import UsageError
from dsv3.files import printable
from dsv3.parallel.pipeline.stages import plan_stages
from dsv3.planning.cost import Profile
from dsv3.planning.dry_run import Job
from dsv3.planning.memory import meta_model
from dsv3.planning.schedules import Slot, defers_weights, timeline
from dsv3_tools import jobs

MOST_SLOTS = 100_000
NARROWEST_LABELLED = 1 / 130  # Of the picture's width.
# A rank's first stage, and its later ones.
COLOURS = {
    "forward": ("#9ecae1", "#4292c6"),
    "backward": ("#a1d99b", "#41ab5d"),
    "weights": ("#fdd0a2", "#fd8d3c"),
}


def draw(figure: Figure, args: Namespace) -> None:
    job, seconds, unit = _estimated(args) if args.model else _equal(args)
    layout, count = job.layout, job.micro_batches
    if 3 * count * layout.stages > MOST_SLOTS:
        raise UsageError(
            f"{count:,} micro-batches through {layout.stages} stages are too many to draw. "
            "Give a smaller --batch-size: more of them only repeat the middle."
        )
    slots = [slot for slot in timeline(layout, count, seconds) if slot.end > slot.start]
    end = max(slot.end for slot in slots)
    figure.set_size_inches(12, 1.7 + 0.33 * min(layout.pp, 32))
    axes = figure.subplots()
    rows: dict[tuple[int, str], list[Slot]] = defaultdict(list)
    for slot in slots:
        rows[slot.rank, COLOURS[slot.part][slot.stage >= layout.pp]].append(slot)
    labelled = min(slot.end - slot.start for slot in slots) > end * NARROWEST_LABELLED
    for (rank, colour), row in rows.items():
        spans = [(slot.start, slot.end - slot.start) for slot in row]
        line = 0.5 if labelled else 0.3 * (count * layout.stages // layout.pp <= 64)
        axes.broken_barh(spans, (rank - 0.42, 0.84), facecolors=colour, ec="white", lw=line)
    for slot in slots * labelled:
        middle = (slot.start + slot.end) / 2
        axes.text(middle, slot.rank, str(slot.micro_batch), ha="center", va="center", size=7)

    names = {"forward": "forward", "backward": "backward"}
    if defers_weights(layout):
        names |= {"backward": "input gradients", "weights": "weight gradients"}
    keys = [Patch(color=COLOURS[part][0], label=name) for part, name in names.items()]
    if layout.stages > layout.pp:
        keys.append(Patch(color="grey", label="darker: the rank's later stages"))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    idle = 1 - sum(slot.end - slot.start for slot in slots) / (end * layout.pp)
    title = f"{layout.schedule}, {layout.stages} stage(s), {count} micro-batch(es): {idle:.0%} idle"
    axes.set(title=title, xlabel=unit, ylabel="pipeline rank", xlim=(0, end))
    axes.set(ylim=(layout.pp - 0.5, -0.5), yticks=range(0, layout.pp, -(-layout.pp // 32)))


def _equal(args: Namespace) -> tuple[Job, list[dict[str, float]], str]:
    """The textbook's picture: forward, and each half of backward, take one unit in every stage."""
    layout = flags.layout_from(args)
    if args.set or layout.tp * layout.cp * layout.ep * layout.expert_tp > 1:
        raise UsageError("--set, --tp, --cp, --ep and --etp describe a model: give --model too.")
    layers = sum(layout.split) if layout.split else layout.stages
    job = jobs.job_from(
        Namespace(**vars(args) | {"model": "tiny", "set": [f"num_hidden_layers={layers}"]})
    )
    apart = defers_weights(job.layout)
    each = {"forward": 1.0, "backward": 2.0 - apart, "weights": 1.0 * apart}
    return job, [each] * job.layout.stages, "time, in forward passes of a stage"


def _estimated(args: Namespace) -> tuple[Job, list[dict[str, float]], str]:
    gpu, job = jobs.gpu_from(args), jobs.job_from(args)
    assert gpu
    profile, stages = Profile(job, gpu), plan_stages(meta_model(job.config), job.layout)
    by_stage = (profile.stage_seconds(job, stages, stage) for stage in stages)
    seconds = [{part: kinds.total() for part, kinds in parts.items()} for parts in by_stage]
    return job, seconds, f"seconds, estimated for {printable(args.model)} on {gpu.name}"
