"""Playing a trace on a host, a GPU's compute stream and its two links, to see who waits."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dsv3.planning.gpus import Gpu

# Times are arrays of seconds, with these places. The first six are the compute stream's, and add
# up to the time that passes. Then come how long each link works, hidden or not, and the host.
Times = np.ndarray
NAMES = "matmuls", "attention", "other_kernels", "host", "traffic_in_node", "traffic_between_nodes"
MATMULS, ATTENTION, OTHER_KERNELS, HOST = range(4)
KERNELS, WAITS, EXPOSED, BUSY = slice(0, 3), slice(3, 6), slice(4, 6), slice(6, 8)
LAUNCHES = 8

CONTENTION = 20 / 132  # Of the SMs, what traffic takes while it lasts: V3's report, section 3.2.2.
KERNEL_GAP = 2e-6  # Seconds from one kernel to the next.
LATENCY = np.array([10e-6, 30e-6])  # Seconds of an empty collective, in a node and between nodes.
TRITON_LAUNCH = 130e-6  # The host's seconds for one of our kernels: `tests.kernels.host_time`.


class Efficiency(NamedTuple):
    """The constants that `python -m tests.planning.published_runs` fits to published runs."""

    kernel: float = 0.7  # Of the best FLOP/s and bandwidth, what the kernels of a real step get.
    link: float = 0.8  # Of a link's bandwidth, what a collective gets.
    launch: float = 12e-6  # The host's seconds for one of torch's operations.

    def transfer(self, sizes: np.ndarray, gpu: Gpu) -> np.ndarray:
        """The seconds for bytes in the node and between nodes."""
        return sizes / (gpu.link, gpu.network) / (1e9 * self.link) + LATENCY * (sizes > 0)


FITTED = Efficiency()
# The error in those runs' speed, each estimated with constants that were fitted to the others.
ERROR = {"published_runs": 14, "median": 0.16, "worst": 0.93, "median_by_source": 0.28}


class Kernel(NamedTuple):
    kind: int  # MATMULS, ATTENTION or OTHER_KERNELS
    math: float  # Seconds, at best
    memory: float  # Seconds, at best
    triton: bool


class Start(NamedTuple):
    number: int
    sizes: np.ndarray  # Bytes in the node, and between nodes
    tokens: bool  # Whether it is one of the experts' all-to-alls.
    aside: bool  # On a side stream, it needn't wait for the kernels that were launched before it.


class Wait(NamedTuple):
    number: int | None  # A collective, or None for all kernels so far
    by_host: bool


Event = Kernel | Start | Wait


def no_time() -> Times:
    return np.zeros(9)


def elapsed(times: Times) -> float:
    return float(times[:6].sum())


def least(times: Times) -> float:
    """What no overlap can shorten: the work of the GPU, of either link, or of the host."""
    return float(max(times[KERNELS].sum(), *times[BUSY], times[LAUNCHES]))


def play(
    stretches: Iterable[Sequence[Event]], gpu: Gpu, efficiency: Efficiency, launching: bool = True
) -> list[Times]:
    """The times of each stretch of one trace. A kernel starts once the host has launched it."""
    host = stream = 0.0
    links, ends, found = [0.0, 0.0], dict[int | None, tuple[float, int]](), []
    for events in stretches:
        times = [0.0] * 9
        for event in events:
            launch = TRITON_LAUNCH if type(event) is Kernel and event.triton else efficiency.launch
            host += launch * launching
            times[LAUNCHES] += launch
            times[HOST] += max(host - stream, 0)
            stream = max(stream, host)
            if isinstance(event, Kernel):
                seconds = max(event.math, event.memory) / efficiency.kernel + KERNEL_GAP
                link = links[1] > links[0]
                slowed = CONTENTION * min(seconds, max(links[link] - stream, 0))
                times[event.kind] += seconds
                times[EXPOSED.start + link] += slowed
                stream += seconds + slowed
            elif isinstance(event, Start):
                begin, last = host if event.aside else stream, (0.0, 0)
                for side, seconds in enumerate(efficiency.transfer(event.sizes, gpu).tolist()):
                    if seconds:
                        links[side] = max(links[side], begin) + seconds
                        times[BUSY.start + side] += seconds
                        last = max(last, (links[side], side))
                ends[event.number] = last
            else:
                end, side = ends.get(event.number, (stream * (event.number is None), 0))
                times[EXPOSED.start + side] += max(end - stream, 0)
                host, stream = max(host, end * event.by_host), max(stream, end)
        found.append(np.array(times))
    return found
