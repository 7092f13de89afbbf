"""A function of whole matrices, applied to sharded ones: each matrix on one rank only.

Along an axis that cuts the matrices, one all-to-all brings each rank the shards of its jobs, and
another takes the results back. Along an axis that copies them, a rank broadcasts its results.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from dsv3.optim.assignment import Job, Round
from dsv3.parallel.mesh import Axis

Part = Callable[[Job], Tensor]  # What this rank has of a job's operand, flat.
Results = Iterator[tuple[Job, Tensor]]  # The same part of each job's result.


@dataclass(frozen=True)
class Exchange:
    function: Callable[[Tensor], Tensor]  # From and to [matrices, rows, columns].
    dtype: torch.dtype
    device: torch.device

    def run(self, work: Round, part: Part) -> Results:
        """Every rank of the round's axes must call this, and use each result before the next."""
        if work.copied:
            return self._among_copies(work, part)
        if work.cut:
            return self._among_shards(work, part)
        return ((job, self.function(part(job).view(job.shape)).flatten()) for job in work.jobs)

    def _among_copies(self, work: Round, part: Part) -> Results:
        axis = work.copied[0]
        shares = _by_worker(work.jobs, axis)
        sizes = [[job.size for job in share] for share in shares]
        own = self._empty(sum(sizes[axis.index]))
        places = dict(zip(shares[axis.index], own.split(sizes[axis.index]), strict=True))
        for job, result in self.run(Round(work.copied[1:], work.cut, shares[axis.index]), part):
            places[job].copy_(result)
        incoming = self._empty(max(map(sum, sizes)))
        for index, share in enumerate(shares):
            if total := sum(sizes[index]):
                flat = own if index == axis.index else incoming[:total]
                dist.broadcast(flat, axis.ranks[index], axis.group)
                yield from zip(share, flat.split(sizes[index]), strict=True)

    def _among_shards(self, work: Round, part: Part) -> Results:
        axis, me = work.cut[0], work.cut[0].index
        inner = Round((), work.cut[1:], [job for job in work.jobs if job.worker[axis] == me])
        moving = [job for job in work.jobs if not job.cuts[axis].all_on(job.worker[axis])]
        if not moving:
            yield from self.run(inner, part)
            return
        shares = _by_worker(moving, axis)
        # The same two buffers serve both ways: this rank's shards, and all shards of its jobs.
        held, wanted = self._buffer(axis, shares, me), self._buffer(axis, [shares[me]] * axis.size)
        for job, pieces in held.pieces.items():
            pieces[me].copy_(part(job))
        dist.all_to_all_single(wanted.flat, held.flat, wanted.sizes, held.sizes, axis.group)

        def joined(job: Job) -> Tensor:
            return job.cuts[axis].join(wanted.pieces[job]) if job in wanted.pieces else part(job)

        for job, result in self.run(inner, joined):
            if job in wanted.pieces:
                columns = job.cuts[axis].split(result)
                for index, piece in wanted.pieces[job].items():
                    piece.view_as(columns[index]).copy_(columns[index])
            else:
                yield job, result
        dist.all_to_all_single(held.flat, wanted.flat, held.sizes, wanted.sizes, axis.group)
        yield from ((job, pieces[me]) for job, pieces in held.pieces.items())

    def _buffer(self, axis: Axis, jobs: list[list[Job]], holder: int | None = None) -> "_Buffer":
        """For each rank, a shard of each of its `jobs`: the `holder`'s, or else that rank's own."""
        holders = range(axis.size) if holder is None else [holder] * axis.size
        entries = [
            [(job, index, size) for job in share if (size := job.cuts[axis].size(index))]
            for index, share in zip(holders, jobs, strict=True)
        ]
        sizes = [sum(size for _, _, size in message) for message in entries]
        buffer, start = _Buffer(self._empty(sum(sizes)), sizes, {}), 0
        for job, index, size in (entry for message in entries for entry in message):
            buffer.pieces.setdefault(job, {})[index] = buffer.flat[start : start + size]
            start += size
        return buffer

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=self.dtype, device=self.device)


@dataclass(frozen=True)
class _Buffer:
    flat: Tensor
    sizes: list[int]  # Of the message to or from each rank.
    pieces: dict[Job, dict[int, Tensor]]  # Views of the shards that are not empty, by holder.


def _by_worker(jobs: list[Job], axis: Axis) -> list[list[Job]]:
    shares: list[list[Job]] = [[] for _ in range(axis.size)]
    for job in jobs:
        shares[job.worker[axis]].append(job)
    return shares
