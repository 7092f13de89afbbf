"""Attention that stays within each document, and that can report its largest logits."""

from typing import TYPE_CHECKING

from torch import Tensor

from dsv3.errors import UsageError

if TYPE_CHECKING:
    from dsv3.model.attention import Attention, Keys


class Mask:
    """Serves one call of one layer as its core, and hands itself to the attention's own core.

    That core gets its keys from `keys_values`, and calls `attend` for its queries in order.
    """

    def __init__(self, first_keys: Tensor | None = None, measures: bool = False) -> None:
        self.first_keys = first_keys  # int32 [B, S]: the first key that each query sees.
        self.measures = measures
        self.max_logits: list[Tensor] = []  # If it measures: float32 [B, queries, H] of each part.
        self.served: type | None = None  # The class of the attention that has used it.

    def __call__(self, attention: "Attention", q: Tensor, latent: Tensor, k_rope: Tensor) -> Tensor:
        self.served = type(attention)
        return attention.core(attention, q, latent, k_rope, self)

    def keys_values(
        self, attention: "Attention", q: Tensor, latent: Tensor, k_rope: Tensor
    ) -> "Keys":
        if self.first_keys is None or not attention.backend.masks_documents(q):
            return attention.keys_values(q, latent, k_rope)
        k, v = attention.up_project(latent, None)
        return k, k_rope, v

    def attend(self, attention: "Attention", q: Tensor, keys: "Keys", start: int = 0) -> Tensor:
        """For the queries from number `start` on."""
        backend, first = attention.backend, self.first_keys
        first = None if first is None else first[:, start : start + q.shape[1]]
        if self.measures:
            self.max_logits.append(backend.max_logits(q, keys[0], keys[1], attention.scale, first))
        if first is None:
            return attention.attend(q, *keys)
        return backend.attention(q, *keys, attention.scale, first)

    def require_served(self, index: int, plain: type["Attention"]) -> None:
        """A user's attention that ignored the mask would silently read across documents."""
        names = "attend", "keys_values"
        if any(getattr(self.served, name, None) is not getattr(plain, name) for name in names):
            raise UsageError(
                f"Layer {index} has an attention of your own, which position_ids, attention_mask, "
                "qk_clip and sparse attention can't reach. Pass the `core` argument on to our "
                "attention and keep its `attend` and `keys_values`, or go without those."
            )


CAUSAL = Mask()  # Plain causal attention. It is never a core, so nothing changes it.
