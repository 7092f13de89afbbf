"""Read a compiled kernel's inner loops: those that multiply, and hold no other that does."""

import re
from collections import deque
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
    """What each inner loop runs on every step: the shortest ways from its MMAs back to themselves.

    That leaves out what only some steps run, as a mask or a flattened loop's epilogue.
    """
    code = {int(at, 16): text for at, text in re.findall(r"/\*([\da-f]{4,})\*/\s*(.*?);", listing)}
    loops: dict[int, set[int]] = {}  # By their first address.
    for at, text in code.items():
        new = MMA.search(text) and not any(at in loop for loop in loops.values())
        if new and (cycle := _shortest_cycle(code, at)):
            loops.setdefault(min(cycle), set()).update(cycle)
    # An MMA that was moved ahead of its loop comes round only with an outer one.
    inner = [
        first for first in sorted(loops) if not any(first < n < max(loops[first]) for n in loops)
    ]
    return ["\n".join(code[at] for at in sorted(loops[first])) for first in inner]


def _shortest_cycle(code: dict[int, str], start: int) -> list[int]:
    came_from: dict[int, int] = {}
    queue = deque([start])
    while queue and start not in came_from:
        text = code[at := queue.popleft()]
        following = [] if re.match(r"EXIT|BRA 0x", text) else [at + 16]
        following += [int(target, 16) for target in re.findall(r"\bBRA\b.*0x([\da-f]+)", text)]
        for later in following:
            if later in code and later not in came_from:
                came_from[later] = at
                queue.append(later)
    cycle = [start] if start in came_from else []
    while cycle and came_from[cycle[-1]] != start:
        cycle.append(came_from[cycle[-1]])
    return cycle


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
