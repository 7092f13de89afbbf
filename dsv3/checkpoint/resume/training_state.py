"""The tensors that training goes on from, as boxes of whole tensors that no layout shows in."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dsv3.checkpoint.resume.chunks import Reader
from dsv3.checkpoint.resume.step_folder import StepFolder
from dsv3.files import file_error
from dsv3.lora.attach import lora_of
from dsv3.model.transformer import DeepseekV3
from dsv3.optim.adamw import MOMENTS
from dsv3.optim.master import Master
from dsv3.optim.muon import MOMENTUM, Muon
from dsv3.optim.stepping import MasterOptimizer
from dsv3.parallel.shards import LocalShard, local_shards, offset_of
from dsv3.torch_private import local

CHUNK_ELEMENTS = 2**23  # A chunk is read whole, however little of it a rank needs.


@dataclass(frozen=True)
class TrainingState:
    model: DeepseekV3
    optim: MasterOptimizer  # AdamW or Muon.

    def own_chunks(self) -> list[LocalShard]:
        """Views of what this rank is to write. Over all ranks, they hold each value once."""
        return [chunk for chunk in self._chunks() if chunk.owner] + self._random()

    def require_optimizer(self, saved: StepFolder) -> None:
        """Refuse a checkpoint of the other optimizer, whose state this one cannot go on from."""
        for master in self.optim.masters.all:
            for key in {MOMENTUM, *MOMENTS} - {*self._moments(master)}:
                if f"{key}.{master.name}" in saved.reader.tensors:
                    other = "muon" if key == MOMENTUM else "adamw"
                    raise file_error(
                        saved.path,
                        f"it holds the state of another optimizer. Resume with --optimizer {other}"
                        ", or give it as --model to a new run, which takes its weights alone.",
                    )

    def restore(self, reader: Reader) -> None:
        """Needs no other rank. Once all have succeeded, each must call `masters.publish()`."""
        random = [chunk for chunk in self._random() if chunk.name in reader.tensors]
        reader.fill([*self._chunks(reader.tensors), *random])
        for master in self.optim.masters.all:
            if not any(f"{key}.{master.name}" in reader.tensors for key in self._moments(master)):
                self.optim.optimizer.state.pop(master.tensor, None)  # It was never updated.
        for name, state, *_ in random:  # A rank that the saved run lacked keeps its own.
            if name.endswith("cpu"):
                torch.set_rng_state(state)
            else:
                torch.cuda.set_rng_state(state)

    def make_moments(self, step: int) -> None:
        """An optimizer makes its state in its first step, too late to be filled."""
        self.optim.steps = step
        for m in (m for m in self.optim.masters.all if m.values.numel()):
            state, keys = self.optim.optimizer.state[m.tensor], self._moments(m)
            state.update({n: m.wrap(torch.zeros_like(m.values)) for n in keys if n not in state})
            if keys == MOMENTS:
                state["step"] = m.values.new_tensor(step)

    def _moments(self, master: Master) -> tuple[str, ...]:
        optimizer = self.optim.optimizer
        return optimizer.moments(master) if isinstance(optimizer, Muon) else MOMENTS

    def _chunks(self, saved: Container[str] | None = None) -> Iterator[LocalShard]:
        """A weight that was never updated has no moments, here or among those `saved`."""
        masters = self.optim.masters.all
        for master in masters:
            if master.values.numel():
                yield from _cut(master.name, master.values, master)
                state = self.optim.optimizer.state.get(master.tensor)
                names = {key: f"{key}.{master.name}" for key in self._moments(master)}
                if state and (saved is None or any(name in saved for name in names.values())):
                    for key, name in names.items():
                        yield from _cut(name, local(state[key]), master)
        if lora_of(self.model):  # All else is the base model's.
            return
        # The persistent buffers, such as the routing bias, and the frozen parameters.
        rest = self.model.state_dict().keys() - {master.name for master in masters}
        yield from (s for s in local_shards(self.model) if s.name in rest and s.tensor.numel())

    def _random(self) -> list[LocalShard]:
        rank, states = self.optim.masters.parallel.mesh.rank, {"cpu": torch.get_rng_state()}
        if next(self.model.parameters()).is_cuda:
            states["cuda"] = torch.cuda.get_rng_state()
        return [
            LocalShard(f"random.{rank}.{kind}", s, s.shape, (0,), True)
            for kind, s in states.items()
        ]


def _cut(name: str, values: Tensor, master: Master) -> Iterator[LocalShard]:
    """`values` lie as the master's do: a run of the flattened shard, or all of it."""
    whole, values = master.parameter, values.detach()
    corner, shard = offset_of(whole), tuple(local(whole).shape)
    if not shard or not values.is_contiguous():  # A user's scalar, or transposed matrix.
        yield LocalShard(name, values.view(shard), whole.shape, corner, master.owner)
        return
    rest = values.view(-1)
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
