"""The tensors that training goes on from, as boxes of whole tensors that no layout shows in."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from dsv3.checkpoint.resume.chunks import Reader
from dsv3.model.transformer import DeepseekV3
from dsv3.optim.buckets import Master
from dsv3.optim.masters import Masters
from dsv3.parallel.shards import LocalShard, offset_of
from dsv3.torch_private import local

MOMENTS = ("exp_avg", "exp_avg_sq")
CHUNK_ELEMENTS = 2**23  # A chunk is read whole, however little of it a rank needs.


@dataclass(frozen=True)
class TrainingState:
    model: DeepseekV3
    masters: Masters
    optimizer: Optimizer  # AdamW, over the masters.

    def own_chunks(self) -> list[LocalShard]:
        """Views of what this rank is to write. Over all ranks, they hold each value once."""
        return [chunk for chunk in self._chunks() if chunk.owner] + self._random()

    def restore(self, reader: Reader) -> None:
        """Needs no other rank. Once all have succeeded, each must call `masters.publish()`."""
        random = [chunk for chunk in self._random() if chunk.name in reader.tensors]
        reader.fill([*self._chunks(), *random])
        for name, state, *_ in random:  # A rank that the saved run lacked keeps its own.
            if name.endswith("cpu"):
                torch.set_rng_state(state)
            else:
                torch.cuda.set_rng_state(state)

    def make_moments(self, step: int) -> None:
        """AdamW makes its state in its first step, too late to be filled."""
        for values in (m.values for m in self.masters.all if m.values.numel()):
            state = self.optimizer.state[values]
            state.update({name: torch.zeros_like(values) for name in MOMENTS if name not in state})
            state["step"] = values.new_tensor(step)

    def _chunks(self) -> Iterator[LocalShard]:
        for master in self.masters.all:
            if master.values.numel():
                yield from _cut(master.name, master.values, master)
                for name in MOMENTS:
                    moment = self.optimizer.state[master.values][name]
                    yield from _cut(f"{name}.{master.name}", moment, master)
        for name, bias in self.model.named_buffers():
            yield LocalShard(name, bias, bias.shape, (0,), self.masters.parallel.owns(name, bias))

    def _random(self) -> list[LocalShard]:
        rank, states = self.masters.parallel.mesh.rank, {"cpu": torch.get_rng_state()}
        if self.masters.all[0].values.is_cuda:
            states["cuda"] = torch.cuda.get_rng_state()
        return [
            LocalShard(f"random.{rank}.{kind}", s, s.shape, (0,), True)
            for kind, s in states.items()
        ]


def _cut(name: str, values: Tensor, master: Master) -> Iterator[LocalShard]:
    """`values` lie as the master's do: a run of the flattened shard, or all of it."""
    whole, rest = master.parameter, values.detach().view(-1)
    corner, shard = offset_of(whole), tuple(local(whole).shape)
    for offset, shape in boxes(shard, master.start, master.start + len(rest)):
        view, rest = rest[: math.prod(shape)].view(shape), rest[math.prod(shape) :]
        offset = tuple(a + b for a, b in zip(corner, offset, strict=True))
        yield LocalShard(name, view, whole.shape, offset, master.owner)


def boxes(
    shape: tuple[int, ...], start: int, stop: int
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The offset and shape of each box that makes up `tensor.flatten()[start:stop]`, in order."""
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if within or stop - start < row:  # A part of one row.
            end = min(stop - index * row, row)
            for inner_offset, inner_shape in boxes(shape[1:], within, end):
                yield (index, *inner_offset), (1, *inner_shape)
            start = index * row + end
        else:
            rows = min((stop - start) // row, max(CHUNK_ELEMENTS // row, 1))
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
