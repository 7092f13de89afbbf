"""The pictures of `dsv3 plot`. Each is a module with a function `draw(figure, args)`."""

from collections.abc import Callable
from io import BytesIO
from typing import Any

import matplotlib
from matplotlib.figure import Figure

STYLE: Any = {
    "text.parse_math": False,  # Names are users' text: `$` is a dollar sign.
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "grid.alpha": 0.3,
    "legend.frameon": False,
}


def render(draw: Callable[[Figure], None], kind: str) -> bytes:
    """In memory, so that a failure leaves an earlier picture whole. It needs no display."""
    with matplotlib.rc_context(STYLE):
        draw(figure := Figure(figsize=(8, 4.5), dpi=130, layout="constrained"))
        figure.savefig(file := BytesIO(), format=kind)
    return file.getvalue()
