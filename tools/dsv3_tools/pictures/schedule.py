"""What each pipeline rank does when, in the order of torch's schedule."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.patches import Patch

from dsv3.cli import flags
from dsv3.errors import UsageError
from dsv3.files import printable
from dsv3.parallel.pipeline.stages import plan_stages
from dsv3.planning.cost import Cost
from dsv3.planning.dry_run import Job
from dsv3.planning.memory import meta_model
from dsv3.planning.profiles import Profile
from dsv3.planning.schedules import Slot, Turn, timeline
from dsv3.planning.streams import elapsed
from dsv3_tools import jobs

MOST_SLOTS = 100_000
NARROWEST_LABELLED = 1 / 130  # Of the picture's width.
# A rank's first stage, and its later ones.
COLOURS = {
    "forward": ("#9ecae1", "#4292c6"),
    "backward": ("#a1d99b", "#41ab5d"),
    "inputs": ("#dadaeb", "#9e9ac8"),
    "weights": ("#fdd0a2", "#fd8d3c"),
}
NAMES = {"inputs": "input gradients", "weights": "weight gradients"}


class Timing(NamedTuple):
    job: Job
    seconds: Callable[[Turn], float]
    delays: list[float]
    unit: str


class Box(NamedTuple):
    part: str
    stage: int
    label: str
    start: float
    width: float
    top: float
    height: float


def draw(figure: Figure, args: Namespace) -> None:
    job, seconds, delays, unit = _estimated(args) if args.model else _equal(args)
    layout, count = job.layout, job.micro_batches
    if 3 * count * layout.stages > MOST_SLOTS:
        raise UsageError(
            f"{count:,} micro-batches through {layout.stages} stages are too many to draw. "
            "Give a smaller --batch-size: more of them only repeat the middle."
        )
    played = timeline(layout, count // job.together or 1, seconds, delays)
    slots = [slot for slot in played if slot.end > slot.start]
    boxes = [box for slot in slots for box in _boxes(slot, job.together)]
    end = max(slot.end for slot in slots)
    figure.set_size_inches(12, 1.7 + 0.33 * min(layout.pp, 32))
    axes = figure.subplots()
    rows: dict[tuple[float, float, str], list[Box]] = defaultdict(list)
    for box in boxes:
        rows[box.top, box.height, COLOURS[box.part][box.stage >= layout.pp]].append(box)
    labelled = min(box.width for box in boxes) > end * NARROWEST_LABELLED * job.together
    for (top, height, colour), row in rows.items():
        spans = [(box.start, box.width) for box in row]
        line = 0.5 if labelled else 0.3 * (count * layout.stages // layout.pp <= 64)
        axes.broken_barh(spans, (top, height), facecolors=colour, ec="white", lw=line)
    for box in boxes * labelled:
        middle = box.start + box.width / 2, box.top + box.height / 2
        axes.text(*middle, box.label, ha="center", va="center", size=7)

    parts = [part for part in COLOURS if any(box.part == part for box in boxes)]
    keys = [Patch(color=COLOURS[part][0], label=NAMES.get(part, part)) for part in parts]
    if layout.stages > layout.pp:
        keys.append(Patch(color="grey", label="darker: the rank's later stages"))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    idle = 1 - sum(slot.end - slot.start for slot in slots) / (end * layout.pp)
    title = f"{layout.schedule}, {layout.stages} stage(s), {count} micro-batch(es): {idle:.0%} idle"
    axes.set(title=title, xlabel=unit, ylabel="pipeline rank", xlim=(0, end))
    axes.set(ylim=(layout.pp - 0.5, -0.5), yticks=range(0, layout.pp, -(-layout.pp // 32)))


def _boxes(slot: Slot, together: int) -> Iterator[Box]:
    """A forward pass that overlaps a backward pass is drawn above it."""
    height = 0.84 / len(slot.turn)
    for n, ((part, stage), unit) in enumerate(zip(slot.turn, slot.micro_batches, strict=True)):
        label = ",".join(str(unit * together + i) for i in range(together))
        top = slot.rank - 0.42 + n * height
        yield Box(part, stage, label, slot.start, slot.end - slot.start, top, height)


def _equal(args: Namespace) -> Timing:
    """The textbook's picture: forward, and each half of backward, take one unit in every stage."""
    layout = flags.layout_from(args)
    if args.set or layout.tp * layout.cp * layout.ep * layout.expert_tp > 1:
        raise UsageError("--set, --tp, --cp, --ep and --etp describe a model: give --model too.")
    layers = sum(layout.split) if layout.split else layout.stages
    job = jobs.job_from(
        Namespace(**vars(args) | {"model": "tiny", "set": [f"num_hidden_layers={layers}"]})
    )
    unit = "time, in forward passes of a stage"
    return Timing(job, lambda turn: sum(1 + (part == "backward") for part, _ in turn), [], unit)


def _estimated(args: Namespace) -> Timing:
    gpu, job = jobs.gpu_from(args), jobs.job_from(args)
    assert gpu
    cost, stages = Cost(Profile(job, gpu)), plan_stages(meta_model(job.config), job.layout)
    times = cost.turns(job, stages)
    unit = f"seconds, estimated for {printable(args.model)} on {gpu.name}"
    delays = cost.delays(job, stages).sum(1).tolist()
    return Timing(job, lambda turn: elapsed(times(turn)), delays, unit)
