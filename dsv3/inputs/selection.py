"""Sparse attention: the keys that an indexer chooses, and latent attention over only those."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from dsv3.backends.cheap import cheap
from dsv3.errors import UsageError
from dsv3.inputs.mask import Mask

if TYPE_CHECKING:
    from dsv3.model.attention import Attention
    from dsv3.model.indexer import Index


class Attended(NamedTuple):
    """What the indexer's loss needs of a layer. Only `indexed` has a gradient."""

    q: Tensor  # [B, S, H, C+R]: absorbed.
    latents: Tensor  # [B, T, C+R]
    scale: float
    indexed: "Index | None"  # With the keys of all T positions. None in a layer that shares.


class Selection(Mask):
    """The core of one call of one layer. Layouts and the KV cache say where the keys come from.

    With `dense`, every query attends to all its keys, and the indexer's choice is not made.
    """

    last_keys: Tensor | None = None  # int32 [B, S]. By default the queries are the last positions.

    def __init__(
        self, first_keys: Tensor | None = None, shared: Tensor | None = None, dense: bool = False
    ) -> None:
        super().__init__(first_keys)
        self.shared, self.dense = shared, dense  # `shared` is an earlier layer's `chosen`.
        self.chosen: Tensor | None = None  # int32 [B, S, K]
        self.teaches = False  # Whether to leave `attended`.
        self.attended: Attended | None = None

    def __call__(
        self,
        attention: "Attention",
        q: Tensor,
        latent: Tensor,
        k_rope: Tensor,
        index: "Index | None" = None,
    ) -> Tensor:
        self.served = type(attention)
        if self.dense and not self.teaches:
            return super().__call__(attention, q, latent, k_rope)
        linear = attention.kv_b_proj.forward, attention.up_project
        if not all(getattr(x, "func", x).__module__.startswith("dsv3.") for x in linear):
            raise UsageError(
                "Sparse attention folds kv_b_proj into the queries, which it can't do with a "
                "module or an up_project of your own. Use dsv3.add_lora for an adapter."
            )
        if index is not None:
            index = index._replace(k=self.all_keys(index.k))
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.dense):
            latents = self.all_latents(latent, k_rope)
            to_keys, to_values = self.up_projections(attention, latent)
            absorbed = cheap(_absorbed, q, to_keys, latents.dtype)
        if self.teaches:
            self.attended = Attended(absorbed.detach(), latents.detach(), attention.scale, index)
        if self.dense:
            return super().__call__(attention, q, latent, k_rope)
        self.chosen = self.shared if index is None else self.choose(attention, index)
        assert self.chosen is not None
        width, scale = latent.shape[-1], attention.scale
        mixed = attention.backend.sparse_attention(absorbed, latents, self.chosen, width, scale)
        # Σ p (W^UV c) = W^UV (Σ p c)
        return cheap(lambda *both: by_head(*both).contiguous(), mixed, to_values.mT)

    def choose(self, attention: "Attention", index: "Index") -> Tensor:
        assert attention.indexer is not None and attention.config.index_topk
        q, k, weights = (x.detach() for x in index)
        top_k, visible = attention.config.index_topk, self.visible()
        found = attention.backend.index_topk(q.type_as(k), k, weights, top_k, *visible)
        return attention.indexer.chosen(found)

    def visible(self) -> tuple[Tensor | None, Tensor | None]:
        """The first and the last key of each of the indexer's queries."""
        return self.first_keys, self.last_keys

    def all_keys(self, k: Tensor) -> Tensor:
        return k

    def all_latents(self, latent: Tensor, k_rope: Tensor) -> Tensor:
        return torch.cat([latent, k_rope], -1)

    def up_projections(self, attention: "Attention", latent: Tensor) -> tuple[Tensor, Tensor]:
        """W^UK [H, N, C] and W^UV [H, value, C]: what `kv_b_proj` makes of the unit vectors.

        That holds with an adapter, in FP8 and for any shard, and costs as much as C more tokens.
        """
        units = torch.eye(latent.shape[-1], dtype=latent.dtype, device=latent.device)[None]
        keys, values = attention.up_project(units, None)
        return keys[0].permute(1, 2, 0), values[0].permute(1, 2, 0)


def _absorbed(q: Tensor, to_keys: Tensor, dtype: torch.dtype) -> Tensor:
    """q · (W^UK c) = (W^UKᵀ q) · c, so all heads read the same latents c."""
    plain, rotary = q.tensor_split([to_keys.shape[1]], -1)
    return torch.cat([by_head(plain, to_keys), rotary], -1).to(dtype)


def by_head(x: Tensor, weights: Tensor) -> Tensor:
    """[B, S, H, in] by [H, in, out] -> [B, S, H, out]."""
    out = torch.bmm(x.flatten(0, 1).transpose(0, 1), weights)
    return out.transpose(0, 1).view(*x.shape[:3], weights.shape[-1])
