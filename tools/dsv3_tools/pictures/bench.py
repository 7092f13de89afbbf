"""Each case's contenders side by side, from one or several saved runs."""

from argparse import Namespace
from collections import defaultdict

from matplotlib.figure import Figure

from dsv3.errors import UsageError
from dsv3.files import file_error, printable
from dsv3_tools.benchmarks.report import read_saved

MOST_LINES = 1200
LINE_INCHES = 0.19


def draw(figure: Figure, args: Namespace) -> None:
    cases: dict[tuple, list[tuple[str, str, float]]] = defaultdict(list)
    hardware = []
    for path in args.files:
        machine, times = read_saved(path)
        if not times:
            raise file_error(path, "no case in it was timed.")
        source = f", {path}" if len(args.files) > 1 else ""
        hardware.append(printable(machine + source))
        for key, ms in times.items():
            cases[key[:-1]].append((str(key[-1]), source, ms))
    lines = sum(len(bars) + 1.5 for bars in cases.values())
    if lines > MOST_LINES:
        raise UsageError(f"{len(cases)} cases are too many for one picture; save fewer suites.")

    figure.set_size_inches(9, 0.9 + LINE_INCHES * (lines + len(hardware)))
    axes, ticks, y = figure.subplots(), {}, 0.0
    for case, bars in cases.items():
        heading = "{}: {}, {}, {}".format(*map(printable, case))
        axes.text(0, y, heading, va="center", weight="bold", size=8, in_layout=False)
        fastest = min(ms for *_, ms in bars)
        for contender, source, ms in sorted(bars, key=lambda bar: bar[0] != "ours"):
            ticks[y := y + 1] = printable(contender + source)
            axes.barh(y, fastest / ms, 0.8, color="C0" if contender == "ours" else "silver")
            time = f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}"
            axes.text(fastest / ms + 0.01, y, f"{time} ms", va="center", size=8)
        y += 1.5
    axes.set_yticks(list(ticks), list(ticks.values()), size=8)
    axes.set(xlim=(0, 1.15), ylim=(y - 0.7, -0.7), xticks=[0, 0.25, 0.5, 0.75, 1])
    axes.set_xlabel("speed, as a share of the case's fastest (longer is faster)")
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)
    figure.suptitle("Measured on " + "\nand on ".join(hardware), size=10)
