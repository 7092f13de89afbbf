"""Sparse attention under a layout.

The indexer is whole on every `tp` rank, and under `sp` each chooses for its own queries. The
indexer's keys and the latents of all positions travel to every rank of a sequence.
"""

import torch
from torch import Tensor

from dsv3.inputs.selection import Selection
from dsv3.model.attention import Attention
from dsv3.model.indexer import Index
from dsv3.parallel.collectives import AllGather, ReduceScatter, Split, exchange
from dsv3.parallel.context import all_latents, all_positions, own_positions
from dsv3.parallel.mesh import Axis


class ShardedSelection(Selection):
    def __init__(self, plain: Selection, own: Tensor, cp: Axis, sp: Axis) -> None:
        """For this `cp` rank's tokens `own` [B, S/cp]."""
        super().__init__(plain.first_keys, plain.shared, plain.dense)
        self.cp, self.sp = cp, sp
        places = torch.arange(own.shape[1] * cp.size, dtype=torch.int32, device=own.device)
        self.last_keys = own_positions(places[None], cp).expand_as(own)

    def choose(self, attention: Attention, index: Index) -> Tensor:
        return AllGather(self.sp)(super().choose(attention, index))

    def visible(self) -> tuple[Tensor | None, Tensor | None]:
        first, last = (None if x is None else Split(self.sp)(x) for x in super().visible())
        return first, last

    def all_keys(self, k: Tensor) -> Tensor:
        own = exchange(k, AllGather(self.sp), ReduceScatter(self.sp))
        return all_positions(own, ReduceScatter(self.cp))

    def all_latents(self, latent: Tensor, k_rope: Tensor) -> Tensor:
        return all_latents(self.cp, latent, k_rope)
