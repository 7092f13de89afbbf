"""Which one rank works on each whole matrix, and how the ranks' shards make up that matrix.

A weight lies over two axes at most: the data-parallel ranks, and `tp` or `etp`. Along each it is
either cut or copied. All ranks work out the same assignment from the shapes, without a message.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from dsv3.model.roles import Role
from dsv3.optim.master import Master
from dsv3.optim.masters import Masters
from dsv3.parallel.mesh import Axis
from dsv3.parallel.shards import own_box
from dsv3.parallel.state import Parallel

# What a rank works on in one round, unless one matrix is larger. This bounds the buffers.
ROUND_ELEMENTS = 2**26


class Cut(NamedTuple):
    """The ranks of an axis hold consecutive columns of `flat.view(rows, -1)`."""

    rows: int
    widths: tuple[int, ...]

    def size(self, index: int) -> int:
        return self.rows * self.widths[index]

    def split(self, flat: Tensor) -> tuple[Tensor, ...]:
        return flat.view(self.rows, sum(self.widths)).split(list(self.widths), 1)

    def join(self, pieces: dict[int, Tensor]) -> Tensor:
        """From the flat pieces that are not empty, by their ranks' indices."""
        return torch.cat([x.view(self.rows, self.widths[i]) for i, x in pieces.items()], 1).view(-1)

    def all_on(self, index: int) -> bool:
        return self.widths[index] == sum(self.widths)


@dataclass(eq=False)
class Job:
    """One matrix, or a few consecutive experts' matrices."""

    master: Master
    shape: tuple[int, int, int]  # Matrices, rows and columns of the whole.
    own: slice  # This rank's part, in `master.values`.
    size: int  # The elements of that part.
    cuts: dict[Axis, Cut]
    worker: dict[Axis, int]  # The index on each axis of the rank that gets it whole.

    @property
    def cost(self) -> int:
        """In proportion to the FLOPs of orthogonalising it."""
        short, long = sorted(self.shape[1:])
        return self.shape[0] * short * short * (2 * long + short)


class Round(NamedTuple):
    """Jobs that lie over the same axes in the same way, and travel together."""

    copied: tuple[Axis, ...]
    cut: tuple[Axis, ...]  # In the order in which the shards are joined.
    jobs: list[Job]


def assign(matrices: list[Master], masters: Masters) -> list[Round]:
    """The longest job goes to the rank with the least work, unless a data rank holds all of it."""
    families = defaultdict(list)
    for master in matrices:
        families[_axes(master, masters.parallel)].append(master)
    # Uneven shards shift ZeRO-1's slices, so ranks would disagree about who holds a matrix.
    even = all(_evenly_cut(master, masters.parallel) for master in masters.all)
    rounds: list[Round] = []
    for (data, split, cut), members in families.items():
        jobs = [job for master in members for job in _jobs(master, data, split, cut)]
        homes = {job: _home(job, data) if even else None for job in jobs}
        work = dict.fromkeys(product(range(data.size), range(split.size)), 0)
        queues: dict[tuple[int, int], list[list[Job]]] = defaultdict(list)
        for job in sorted(jobs, key=lambda job: (homes[job] is None, -job.cost)):
            home = homes[job]
            workers = work if home is None else [(home, i) for i in range(split.size)]
            worker = min(workers, key=work.__getitem__)
            work[worker] += job.cost
            job.worker.update(zip((data, split), worker, strict=True))
            queue = queues[worker]
            if not queue or sum(math.prod(j.shape) for j in (*queue[-1], job)) > ROUND_ELEMENTS:
                queue.append([])
            queue[-1].append(job)
        copied = tuple(axis for axis in (data, split) if axis.size > 1 and axis not in cut)
        for number in range(max(map(len, queues.values()))):
            chosen = [job for q in queues.values() for batch in q[number:][:1] for job in batch]
            rounds.append(Round(copied, cut, chosen))
    return rounds


def _axes(master: Master, parallel: Parallel) -> tuple[Axis, Axis, tuple[Axis, ...]]:
    """Its data-parallel axis, its tensor-parallel axis, and those of the two that cut it."""
    p, mesh, zero3 = master.parameter, parallel.mesh, parallel.dtype is not None
    if not isinstance(p, DTensor):
        return mesh.alone, mesh.alone, ()
    expert = parallel.roles.get(master.name, Role()).expert
    data = mesh["edp" if expert else "dp_cp"] if zero3 else parallel.gradient_axis(master.name, p)
    split = mesh["etp" if expert else "tp"]
    if set(split.ranks) <= set(data.ranks):
        split = mesh.alone
    cuts = (data, zero3 or master.sliced), (split, not p.placements[-1].is_replicate())
    return data, split, tuple(axis for axis, cut in cuts if cut and axis.size > 1)


def _jobs(master: Master, data: Axis, split: Axis, cut: tuple[Axis, ...]) -> list[Job]:
    p = master.parameter
    shard, data_dim, split_dim = [1, *p.shape][-3:], 0, 0
    if isinstance(p, DTensor):  # Dimensions count as in [matrices, rows, columns].
        places = list(p.placements)
        data_dim, split_dim = (getattr(places[i], "dim", 0) + 3 - p.ndim for i in (0, -1))
        if data in cut and not master.sliced:
            places[0] = Replicate()
        box = own_box(p.shape, p.device_mesh, tuple(places))
        shard = [1, *(side.stop - side.start for side in box)][-3:]
    count, each, jobs = shard[0], shard[1] * shard[2], []
    rows, columns = p.shape[-2:]
    most = max(min(ROUND_ELEMENTS // (rows * columns), count // (data.size * split.size)), 1)
    for first in range(0, count, most):
        n = min(most, count - first)
        own, cuts = slice(first, first + n) if p.ndim == 3 else slice(None), {}
        if data in cut and (master.sliced or not data_dim):
            # Each rank has a span of the flat shard: ZeRO-1's slice, or ZeRO-3's whole experts.
            edges = master.edges or [edge * each for edge in _edges(count, data.size)]
            within = [min(max(edge, first * each), (first + n) * each) for edge in edges]
            cuts[data] = Cut(1, tuple(b - a for a, b in pairwise(within)))
            ends = (max(edge - edges[data.index], 0) for edge in within[data.index :][:2])
            own = slice(*(end // (1 if master.sliced else max(each, 1)) for end in ends))
        elif data in cut:
            cuts[data] = _along((n, *shard[1:]), data_dim, data.size)
        if split in cut:
            cuts[split] = _along((n, rows, columns), split_dim, split.size)
        held = cuts[data].size(data.index) if data in cuts else n * each
        jobs.append(Job(master, (n, rows, columns), own, held, cuts, {}))
    return jobs


def _edges(size: int, ranks: int) -> list[int]:
    """As `torch.chunk` cuts."""
    return [min(i * -(-size // ranks), size) for i in range(ranks + 1)]


def _along(shape: tuple[int, ...], dim: int, ranks: int) -> Cut:
    inner, edges = math.prod(shape[dim + 1 :]), _edges(shape[dim], ranks)
    return Cut(math.prod(shape[:dim]), tuple((b - a) * inner for a, b in pairwise(edges)))


def _home(job: Job, data: Axis) -> int | None:
    """The data rank that holds all of it, if one does."""
    widths = job.cuts[data].widths if data in job.cuts else ()
    return widths.index(sum(widths)) if sum(widths) in widths else None


def _evenly_cut(master: Master, parallel: Parallel) -> bool:
    p = master.parameter
    dim = getattr(p.placements[-1], "dim", None) if isinstance(p, DTensor) else None
    return dim is None or p.shape[dim] % _axes(master, parallel)[1].size == 0
