"""Brings each tensor's shards to the one rank that writes it, a tensor at a time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dsv3.checkpoint.hf.names import (
    EMBEDDING,
    Table,
    is_router,
    local_parts,
    split_experts,
    stored_shards,
)
from dsv3.checkpoint.hf.tensor_files import Box, Spec
from dsv3.checkpoint.ranks import Ranks
from dsv3.errors import UsageError
from dsv3.model.transformer import DeepseekV3


class Part(NamedTuple):
    rank: int
    box: Box


class Gathering:
    """Chooses the rank that writes each tensor of `table`, and sends the shards there."""

    def __init__(
        self,
        model: DeepseekV3,
        table: Table,
        dtype: torch.dtype | None,
        ranks: Ranks,
        fixed: dict[str, torch.dtype],
        groups: Iterable[list[str]],
    ) -> None:
        """`fixed` gives the dtype of some tensors. The others are saved in `dtype`.

        The tensors of a group have one writer, and come one after another.
        """
        self.ranks, self.table = ranks, table
        owned = [shard for shard in stored_shards(model, table) if shard.owner]
        self.local = {name: view for shard in owned for name, _, view in local_parts(shard, table)}
        self.parts: dict[str, list[Part]] = defaultdict(list)
        held = ranks.gather([(shard.name, shard.box, shard.tensor.dtype) for shard in owned])
        for rank, spans in enumerate(held):
            for source, whole, _ in spans:
                for name, box in split_experts(source, whole, table).items():
                    if all(part.box != box for part in self.parts[name]):
                        self.parts[name].append(Part(rank, box))
                    elif rank == ranks.rank:  # A user's tensor may be on several pipeline stages.
                        del self.local[name]
        self.sources = {name: s.source if s.optional else name for name, s in table.items()}
        self._check(table)
        own = {source: kind for spans in held for source, _, kind in spans}
        dtypes = {source: dtype or kind for source, kind in own.items()}
        if dtype and dtype.itemsize == 2:  # Float32 routers among 16-bit weights are not rounded.
            ours = own.keys() & {stored.source for stored in table.values() if not stored.added}
            mixed = vars(model).get("float32_routers") or any(own[n].itemsize == 2 for n in ours)
            dtypes |= {
                n: t for n, t in own.items() if mixed and is_router(n) and t == torch.float32
            }
        self.specs = {}
        for name, stored in table.items():
            usual = stored.dtype or dtypes.get(stored.source, dtypes[EMBEDDING])
            self.specs[name] = Spec(fixed.get(self.sources[name], usual), stored.shape)
        # Tensors that must travel go first, so that no rank waits while another writes its own.
        order = sorted(groups, key=lambda group: len(self._holders(group)) < 2)
        self.writers, load = dict[str, int](), [0] * ranks.size
        for group in order:
            writer = min(self._holders(group) or [0], key=load.__getitem__)
            self.writers |= dict.fromkeys(group, writer)
            load[writer] += sum(self.specs[name].nbytes for name in group)

    def _holders(self, group: list[str]) -> list[int]:
        return sorted({part.rank for name in group for part in self.parts[self.sources[name]]})

    def shares(self) -> list[dict[str, Spec]]:
        shares: list[dict[str, Spec]] = [{} for _ in range(self.ranks.size)]
        for name, writer in self.writers.items():
            shares[writer][name] = self.specs[name]
        return shares

    def tensors(self) -> Iterator[Tensor]:
        """Yields the whole tensors that this rank writes. Every rank must exhaust it."""
        rank, group = self.ranks.rank, self.ranks.group
        for name, writer in self.writers.items():
            source, (dtype, shape) = self.sources[name], self.specs[name]
            if writer != rank:
                if source in self.local:
                    dist.send(self.local[source].to("cpu", dtype).contiguous(), writer, group)
                continue
            if [part.rank for part in self.parts[source]] == [rank]:
                # Copy only what may share memory with another.
                shared = self.table[name].optional or self.table[name].added
                yield self.local[source].to("cpu", dtype, copy=shared).contiguous()
                continue
            whole = torch.empty(shape, dtype=dtype, device="cpu")
            for holder, box in self.parts[source]:
                if holder == rank:
                    whole[box].copy_(self.local[source])
                else:
                    part = torch.empty(whole[box].shape, dtype=dtype, device="cpu")
                    dist.recv(part, holder, group)
                    whole[box] = part
            yield whole

    def _check(self, table: Table) -> None:
        """A model that was altered after it was built must not be saved with holes."""
        fix = "A model may gain tensors, but it must keep those that its config describes."
        for name, stored in table.items():
            boxes = [part.box for part in self.parts[self.sources[name]]]
            held = sum(math.prod(s.stop - s.start for s in box) for box in boxes)
            inside = all(
                s.stop <= n for box in boxes for s, n in zip(box, stored.shape, strict=False)
            )
            if held != math.prod(stored.shape) or not inside:
                raise UsageError(f"The model's {name} is absent or not {list(stored.shape)}. {fix}")
