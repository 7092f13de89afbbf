"""Find the races between the programs of one interpreted launch, from the addresses they touch.

A GPU runs a launch's programs in any order, and many at once. So no element may be written by two
of them, not even atomically, nor be written by one and read by another.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class RaceError(RuntimeError):
    """The result of a launch could depend on the order of its programs."""


class Access(NamedTuple):
    """One load or store, after its mask."""

    program: int
    argument: str
    addresses: np.ndarray
    width: int  # Of an element, in bytes.


@dataclass
class AccessLog:
    kernel: str
    reads: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)

    def check(self) -> None:
        if not self.writes:
            return
        starts = np.concatenate([write.addresses for write in self.writes])
        order = starts.argsort(kind="stable")
        counts = [len(write.addresses) for write in self.writes]
        starts, writes = starts[order], np.repeat(np.arange(len(counts)), counts)[order]
        programs = np.array([write.program for write in self.writes])[writes]
        widths = np.array([write.width for write in self.writes], starts.dtype)[writes]
        ends = np.maximum.accumulate(starts + widths)  # Of all the elements written up to each.

        for at in np.flatnonzero((starts[1:] < ends[:-1]) & (programs[1:] != programs[:-1]))[:1]:
            raise RaceError(
                f"In {self.kernel}, programs {programs[at]} and {programs[at + 1]} write the same "
                f"element of {self.writes[writes[at]].argument}."
            )
        for read in self.reads:
            first, last = read.addresses.min(), read.addresses.max() + read.width
            if not (before := starts.searchsorted(last)) or ends[before - 1] <= first:
                continue  # Most loads are of inputs, where nothing is written.
            nearest = starts.searchsorted(read.addresses + read.width) - 1
            hits = nearest[(nearest >= 0) & (ends[nearest] > read.addresses)]
            for at in hits[programs[hits] != read.program][:1]:
                raise RaceError(
                    f"In {self.kernel}, program {read.program} reads an element of "
                    f"{read.argument} that program {programs[at]} writes."
                )
