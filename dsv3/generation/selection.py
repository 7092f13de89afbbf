"""Sparse attention over the KV cache, beside which each indexer keeps its keys."""

from torch import Tensor

from dsv3.fp8.weights import HeldLinear
from dsv3.generation.cache import up_projections
from dsv3.inputs.selection import Selection
from dsv3.model.attention import Attention
from dsv3.model.layers import Linear
from dsv3.parallel.forward import is_customised


class CachedSelection(Selection):
    """Adds the tokens at `positions` [B, S] to both caches, and reads them up to `reach`."""

    def __init__(
        self,
        shared: Tensor | None,
        latents: Tensor,  # [B, L, C+R]
        keys: Tensor | None,  # [B, L, the indexer's width], where the layer has an indexer
        positions: Tensor,
        reach: int | None,
    ) -> None:
        super().__init__(None, shared)
        self.latents, self.keys, self.positions, self.reach = latents, keys, positions, reach
        self.last_keys = positions.int()

    def all_keys(self, k: Tensor) -> Tensor:
        assert self.keys is not None
        return self._extended(self.keys, k)

    def all_latents(self, latent: Tensor, k_rope: Tensor) -> Tensor:
        return self._extended(self.latents, super().all_latents(latent, k_rope))

    def up_projections(self, attention: Attention, latent: Tensor) -> tuple[Tensor, Tensor]:
        changed = is_customised(attention.kv_b_proj, Linear, HeldLinear)
        if changed or attention.backend.overrides("linear"):
            return super().up_projections(attention, latent)
        return up_projections(attention)  # Views, which cost a step nothing.

    def _extended(self, cache: Tensor, entries: Tensor) -> Tensor:
        cache.scatter_(1, self.positions[..., None].expand_as(entries), entries.type_as(cache))
        return cache[:, : self.reach]
