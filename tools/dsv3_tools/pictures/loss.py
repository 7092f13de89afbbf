"""A metric of one or several runs, step by step."""

from argparse import Namespace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from dsv3.errors import suggestion
from dsv3.files import brief, file_error, printable
from dsv3.training.logs import METRICS
from dsv3_tools.pictures.runs import is_number, log_in, rows_of

POINTS = 50  # A longer curve is also drawn as a moving mean, over this part of its length.
UNITS = dict.fromkeys(("loss", "eval_loss", "mtp_loss"), "nats a token")


def draw(figure: Figure, args: Namespace) -> None:
    axes, keys = figure.subplots(), {}
    held_out = False
    for number, run in enumerate(args.runs):
        series = _read(log_in(run, METRICS), args.metric)
        steps, values = series[args.metric].T
        colour, window = f"C{number}", len(steps) // POINTS
        if window > 1:
            axes.plot(steps, values, color=colour, alpha=0.25, linewidth=0.8)
            mean = np.ones(window) / window
            steps, values = (np.convolve(x, mean, "valid") for x in (steps, values))
        marker = "." if len(steps) < 20 else None
        (keys[printable(run)],) = axes.plot(steps, values, color=colour, marker=marker)
        if args.metric == "loss" and "eval_loss" in series:
            axes.plot(*series["eval_loss"].T, "o", color=colour, markeredgecolor="black", zorder=3)
            held_out = True
    if held_out:
        keys["held out"] = Line2D([], [], marker="o", linestyle="", color="black", fillstyle="none")
    axes.legend(list(keys.values()), list(keys), loc="upper right")
    unit = f", {UNITS[args.metric]}" if args.metric in UNITS else ""
    axes.set(xlabel="step", ylabel=printable(args.metric + unit))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid()


def _read(path: Path, metric: str) -> dict[str, np.ndarray]:
    """For the metric and the held-out loss, rows of a step and a value."""
    series: dict[str, list[tuple[float, float]]] = {}
    names: set[str] = set()
    for line, row in rows_of(path):
        names |= row.keys()
        for name in row.keys() & {metric, "eval_loss"}:
            if not is_number(row[name]):
                raise file_error(path, f"{name} is {brief(row[name])}, not a number.", line)
            series.setdefault(name, []).append((row["step"], row[name]))
    if metric not in series:
        hint = suggestion(metric, names) or f" It has {', '.join(sorted(names)[:20])}."
        raise file_error(path, f"there is no metric {brief(metric)}.{hint}")
    return {name: np.array(points, float) for name, points in series.items()}
