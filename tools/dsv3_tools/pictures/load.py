"""Each layer's busiest expert over a run, and below that, some layers expert by expert."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dsv3.files import file_error, printable
from dsv3.training.logs import EXPERT_LOAD
from dsv3_tools.pictures.runs import log_in, rows_of

PANELS, COLUMNS = 6, 3
SHARES = {-2: "≤ ¼", -1: "½", 0: "1", 1: "2", 2: "≥ 4"}  # By their logarithm.


def draw(figure: Figure, args: Namespace) -> None:
    path = log_in(args.run, EXPERT_LOAD)
    steps, layers, tokens = _read(path)
    spread = np.linspace(0, len(layers) - 1, min(PANELS, len(layers))).round().astype(int)
    shown = args.layers or [layers[i] for i in spread]
    if absent := [layer for layer in shown if layer not in layers]:
        cause = f"layers {layers[0]} to {layers[-1]} have experts, and layer {absent[0]} has none."
        raise file_error(path, cause)
    shares = tokens / tokens.mean(-1, keepdims=True).clip(1e-9)  # [steps, layers, experts]

    rows = -(-len(shown) // COLUMNS)
    heights = 2.2 + min(len(layers), 60) / 30, 2.2 * rows
    figure.set_size_inches(9, sum(heights))
    top, bottom = figure.subfigures(2, height_ratios=heights, squeeze=False).flat
    axes, busiest = top.subplots(), shares.max(-1)
    limits = {"vmin": 1, "vmax": max(2, busiest.max())}
    image = _heat(axes, steps, layers, busiest, cmap="YlOrRd", **limits)
    axes.set(title=f"Expert load in {printable(args.run)}", xlabel="step", ylabel="layer")
    top.colorbar(image, label="busiest over the mean")

    panels = bottom.subplots(rows, -(-len(shown) // rows), squeeze=False, sharey=True)
    for axes, layer in zip(panels.flat, shown, strict=False):
        doublings = np.log2(shares[:, layers.index(layer)].clip(1 / 4, 4))
        image = _heat(axes, steps, range(tokens.shape[-1]), doublings, "RdBu_r", -2, 2)
        axes.set(title=f"layer {layer}", xlabel="step")
    for axes in panels.flat[len(shown) :]:
        axes.set_visible(False)
    for axes in panels[:, 0]:
        axes.set_ylabel("expert")
    bar = bottom.colorbar(image, ax=panels, label="tokens over the mean")
    bar.set_ticks(list(SHARES), labels=list(SHARES.values()))


def _heat(
    axes: Axes, steps: Any, rows: Any, values: np.ndarray, cmap: str, vmin: float, vmax: float
) -> Any:
    """A sample stands for the steps since the one before it."""
    edges = np.append(steps[0] - 1, steps) + 0.5, np.append(rows, rows[-1] + 1) - 0.5
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    return axes.pcolormesh(*edges, values.T, cmap=cmap, vmin=vmin, vmax=vmax, rasterized=True)


def _read(path: Path) -> tuple[list[int], list[int], np.ndarray]:
    steps, layers, tokens = [], list[int](), list[np.ndarray]()
    for line, row in rows_of(path):
        try:
            layers = layers or list(map(int, row["layers"]))
            counts = np.array([row["layers"][str(layer)] for layer in layers], float)
            like = tokens[0].shape if tokens else counts.shape
            sound = counts.shape == like and counts.ndim == 2 and counts.size > 0
        except (LookupError, TypeError, ValueError, OverflowError):
            sound = False
        if not (sound and np.isfinite(counts).all()):
            raise file_error(path, "this is not a count for each expert of each layer.", line)
        steps.append(row["step"])
        tokens.append(counts)
    return steps, layers, np.stack(tokens)
