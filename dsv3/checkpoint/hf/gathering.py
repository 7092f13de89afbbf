"""Brings each tensor's boxes to the one rank that writes it, a tensor at a time."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dsv3.checkpoint.hf.names import EMBEDDING, Stored, local_parts, split_experts
from dsv3.checkpoint.hf.tensor_files import Box, Spec
from dsv3.checkpoint.hf.writing import stored_dtype
from dsv3.checkpoint.ranks import Ranks
from dsv3.errors import UsageError
from dsv3.parallel.shards import local_shards


class Part(NamedTuple):
    rank: int
    box: Box


class Gathering:
    """Who writes each tensor of `table`, and the traffic that this takes."""

    def __init__(
        self,
        model: nn.Module,
        table: dict[str, Stored],
        dtype: torch.dtype | None,
        ranks: Ranks,
        fixed: dict[str, torch.dtype],
    ) -> None:
        """The tensors that `fixed` names are saved in its types."""
        self.ranks = ranks
        owned = [piece for piece in local_shards(model) if piece.owner and piece.tensor.numel()]
        self.local = {name: view for piece in owned for name, _, view in local_parts(piece)}
        self.parts: dict[str, list[Part]] = defaultdict(list)
        held = ranks.gather([(piece.name, piece.box, piece.tensor.dtype) for piece in owned])
        for rank, spans in enumerate(held):
            for source, whole, _ in spans:
                for name, box in split_experts(source, whole).items():
                    self.parts[name].append(Part(rank, box))
        self.sources = {name: s.source if s.optional else name for name, s in table.items()}
        self._check(table)
        dtypes = {source: dtype or own for spans in held for source, _, own in spans}
        self.specs = {}
        for name, stored in table.items():
            usual = stored_dtype(name, dtypes.get(stored.source, dtypes[EMBEDDING]))
            self.specs[name] = Spec(fixed.get(self.sources[name], usual), stored.shape)
        # Tensors that must travel go first, so that no rank waits while another writes its own.
        order = sorted(table, key=lambda name: len(self.parts[self.sources[name]]) < 2)
        self.writers, load = {}, [0] * ranks.size
        for name in order:
            holders = [part.rank for part in self.parts[self.sources[name]]]
            self.writers[name] = writer = min(holders or [0], key=load.__getitem__)
            load[writer] += self.specs[name].nbytes

    def shares(self) -> list[dict[str, Spec]]:
        shares: list[dict[str, Spec]] = [{} for _ in range(self.ranks.size)]
        for name, writer in self.writers.items():
            shares[writer][name] = self.specs[name]
        return shares

    def tensors(self) -> Iterator[Tensor]:
        """This rank's share, whole and in order. Every rank must run it to its end."""
        rank, group = self.ranks.rank, self.ranks.group
        for name, writer in self.writers.items():
            source, (dtype, shape) = self.sources[name], self.specs[name]
            if writer != rank:
                if source in self.local:
                    dist.send(self.local[source].to("cpu", dtype).contiguous(), writer, group)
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

    def _check(self, table: dict[str, Stored]) -> None:
        """A model that was altered after it was built must not be saved with holes."""
        fix = "Only a model that still matches its config can be saved."
        if name := min(self.parts.keys() - table.keys(), default=""):
            raise UsageError(f"The model has {name}, for which its config has no place. {fix}")
        for name, stored in table.items():
            boxes = [part.box for part in self.parts[self.sources[name]]]
            held = sum(math.prod(s.stop - s.start for s in box) for box in boxes)
            inside = all(
                s.stop <= n for box in boxes for s, n in zip(box, stored.shape, strict=False)
            )
            if held != math.prod(stored.shape) or not inside:
                raise UsageError(f"The model's {name} is absent or not {list(stored.shape)}. {fix}")
