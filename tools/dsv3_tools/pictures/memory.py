"""What each pipeline rank holds, beside what a GPU has."""

from argparse import Namespace

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dsv3.files import printable
from dsv3.planning.gpus import GIB
from dsv3_tools import jobs
from dsv3_tools.memory import estimate

STATIC = {
    "parameters": "#08519c",
    "gradients": "#3182bd",
    "master_weights": "#6baed6",
    "optimizer_state": "#bdd7e7",
}
PASSING = {
    "pipeline_buffer_bytes": ("pipeline buffers", "#9e9ac8"),
    "activation_bytes": ("activations", "#fd8d3c"),
    "temporary_bytes": ("temporary", "#fdd0a2"),
}


def draw(figure: Figure, args: Namespace) -> None:
    job, report = estimate(args, advise=False)
    rows, axes = report["stages"], figure.subplots()
    unit, size = ("GiB", GIB) if report["peak_bytes"] >= GIB else ("MiB", 2**20)
    bars = [
        (name.replace("_", " "), colour, [sum(row[name].values()) for row in rows])
        for name, colour in STATIC.items()
    ]
    bars += [
        (label, colour, [row[key] for row in rows]) for key, (label, colour) in PASSING.items()
    ]
    stages, level, keys = np.arange(len(rows)), np.zeros(len(rows)), list[object]()
    for label, colour, sizes in bars:
        if any(sizes):
            heights = np.array(sizes) / size
            keys.append(axes.bar(stages, heights, bottom=level, color=colour, label=label))
            level = level + heights
    peaks = [row["peak_bytes"] / size for row in rows]
    keys.append(axes.hlines(peaks, stages - 0.4, stages + 0.4, "black", label="peak at one time"))
    if "gpu" in report and report["usable_bytes"] < 10 * report["peak_bytes"]:
        label = f"usable on {report['gpu']}"
        keys.append(axes.axhline(report["usable_bytes"] / size, c="red", ls="--", label=label))
    axes.legend(handles=keys[::-1], loc="upper left", bbox_to_anchor=(1, 1))
    axes.set(
        xlabel="pipeline rank", ylabel=f"{unit} on its fullest GPU", xlim=(-0.8, len(rows) - 0.2)
    )
    axes.xaxis.set_major_locator(MaxNLocator(16, integer=True, min_n_ticks=1))
    axes.grid(axis="y")
    layout = " ".join(jobs.layout_flags(job.layout))
    title = f"Estimated memory of {printable(args.model)} on {job.world_size} rank(s)"
    figure.suptitle("\n".join(filter(None, [title, layout, jobs.headline(job)])), size=10)
