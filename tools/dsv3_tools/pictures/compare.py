"""A comparison's error by depth: all that has built up, and each layer's own beside its limit."""

import math
from typing import Any

from matplotlib.figure import Figure

from dsv3.files import printable

FLOOR = 1e-9  # Where an exact match is drawn, on the logarithmic scale.


def draw(figure: Figure, report: dict[str, Any]) -> None:
    phases = list(dict.fromkeys(row["phase"] for row in report["by_depth"]))
    panels = figure.subplots(1, len(phases), sharey=True, squeeze=False)[0]
    for axes, phase in zip(panels, phases, strict=True):
        rows = [row for row in report["by_depth"] if row["phase"] == phase]
        total, own, limit = ([_shown(r[k]) for r in rows] for k in ("error", "own_error", "limit"))
        axes.semilogy(total, marker=".", label="error, with all that it inherits")
        axes.plot(own, "o", color="C2", markersize=4, label="own error, given the same inputs")
        axes.plot(limit, "_", color="gray", markersize=9, label="limit of the own error")
        if off := [n for n, row in enumerate(rows) if row["off"]]:
            axes.plot(off, [own[n] for n in off], "X", color="C3", markersize=9, label="off")
        names = [printable(row["depth"].rpartition(".")[2]) for row in rows]
        ticks = range(0, len(rows), -(-len(rows) // 16))
        axes.set_xticks(ticks, [names[n] for n in ticks], rotation=90 * (len(rows) > 4))
        first = report[f"first_{phase}"]
        axes.set_title(f"{phase}\n{printable(first or 'nothing')} is off", size=9)
        axes.set_xlabel("layer, in the order of the pass")
        axes.grid(axis="y")
    panels[0].yaxis.set_major_formatter("{x:.0e}")
    panels[0].yaxis.set_minor_formatter("")
    panels[0].set_ylabel("relative error")
    lines = {line.get_label(): line for axes in panels for line in axes.lines}
    figure.legend(handles=list(lines.values()), loc="outside lower center", ncols=2)


def _shown(error: float | None) -> float:
    """NaN and inf in the model are drawn at 10."""
    return math.nan if error is None else max(error, FLOOR) if math.isfinite(error) else 10
