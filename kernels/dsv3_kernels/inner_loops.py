"""Read a compiled kernel's inner loops: those that multiply, and hold no other that does."""

import re
from dataclasses import dataclass
from math import prod

MMA = re.compile(r"\b(?:[HQ]G?MMA|UTC[HQ]MMA)\b")
# Rows, columns and depth, of a warpgroup's MMA and of a warp's.
SHAPE = re.compile(r"GMMA\.(\d+)x(\d+)x(\d+)|[HQ]MMA\.(16)(8)(\d+)")
DOT = re.compile(r"tt\.dot .*: tensor<(\d+)x(\d+)x\w+> \* tensor<\d+x(\d+)x")


@dataclass(frozen=True)
class Loop:
    """One step of an inner loop, as one warp runs it."""

    mmas: int  # Tensor-core instructions.
    needed: int | None  # If no two warps did the same work. None where the code has no shapes.
    drains: int  # Waits that leave no warpgroup MMA in flight.
    loads: int  # Plain loads from global memory, as opposed to asynchronous copies.


def read_loops(listing: str, ttir: str, warps: int) -> list[Loop]:
    """From the machine code, and from the dots that the source asked for, in the same order."""
    bodies, asked = _bodies(listing), _multiplications(ttir)
    if len(asked) != len(bodies):  # The compiler has split or unrolled one.
        asked = [0] * len(bodies)
    loops = []
    for body, wanted in zip(bodies, asked, strict=True):
        mmas = len(MMA.findall(body))
        shapes = [prod(int(side) for side in shape if side) for shape in SHAPE.findall(body)]
        done = sum(shapes) * (warps // 4 if "GMMA" in body else warps)
        loops.append(
            Loop(
                mmas=mmas,
                needed=round(mmas * wanted / done) if wanted and done else None,
                drains=len(re.findall(r"DEPBAR\.LE gsb0, 0x0\b", body)),
                loads=len(re.findall(r"\bLDG\b", body)),
            )
        )
    return loops


def _bodies(listing: str) -> list[str]:
    """A loop runs from the target of a backward branch to that branch."""
    code = {int(at, 16): text for at, text in re.findall(r"/\*([\da-f]{4,})\*/(.*?);", listing)}
    ends: dict[int, int] = {}
    for at, text in code.items():
        # A failed wait on a barrier also branches back, but always, and from past the kernel's end.
        if (branch := re.search(r"\bBRA\b.*0x([\da-f]+)", text)) and int(branch[1], 16) < at:
            ends.setdefault(int(branch[1], 16), at)
    bodies = {
        (first, last): "\n".join(code[at] for at in range(first, last + 1, 16))
        for first, last in sorted(ends.items())
    }
    bodies = {
        span: body
        for span, body in bodies.items()
        if MMA.search(body) and not re.search(r"^\s*EXIT", body, re.MULTILINE)
    }
    return [
        body
        for (first, last), body in bodies.items()
        if not any(first <= a and b <= last and (a, b) != (first, last) for a, b in bodies)
    ]


def _multiplications(ttir: str) -> list[int]:
    """In one step of each inner loop. A loop ends at the next line that is indented as it is."""
    lines = ttir.splitlines()
    found: list[tuple[int, int]] = []  # Each loop's last line, and its multiplications.
    for number, line in enumerate(lines):
        if " scf.for " in line:
            end = line[: len(line) - len(line.lstrip())] + "}"
            last = next(n for n in range(number, len(lines)) if lines[n].startswith(end))
            if dots := DOT.findall("\n".join(lines[number:last])):
                if found and found[-1][0] > last:
                    found.pop()
                found.append((last, sum(prod(map(int, dot)) for dot in dots)))
    return [count for _, count in found]
