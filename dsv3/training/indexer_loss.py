"""The indexer's loss: equations (3) and (4) of DeepSeek-V3.2's report, arXiv:2512.02556.

For each query it is KL(p ‖ softmax I), where p is attention summed over all heads and scaled to sum
to 1, and I is the indexer's scores. It runs over the chosen keys or, where attention is dense, over
all earlier ones. An indexer that several layers share learns from the attention of each.
"""

from functools import partial

import torch
from torch import Tensor

from dsv3.backends import Backend
from dsv3.inputs.selection import Selection
from dsv3.model.indexer import Index
from dsv3.parallel.collectives import AllReduce, ReduceScatter, Split
from dsv3.parallel.state import Parallel
from dsv3.training.seeds import AlsoFrom

PAIRS_AT_ONCE, FEW_QUERIES = 2**24, 64


class IndexerLoss:
    """Of one micro-batch. It goes by chunks of queries, and takes each one's gradient at once."""

    def __init__(
        self,
        backend: Backend,
        parallel: Parallel,
        weight: float,
        seeds: list[tuple[Tensor, Tensor]],
    ) -> None:
        """From what this adds to `seeds`, backward gives the gradient of `weight` × loss."""
        self.backend, self.weight, self.seeds = backend, weight, seeds
        self.sp, tp = parallel.sequence_axis, parallel.mesh["tp"]
        self.over_heads = ReduceScatter(tp) if self.sp.size > 1 else AllReduce(tp)
        self.gradients: Index | None = None  # Of `index`, the latest, unless that is frozen.

    def add(self, core: Selection, chosen: Tensor | None, shares: Tensor) -> Tensor:
        """This rank's part of one layer's loss, in which each query has its `shares` [B, S]."""
        assert core.attended and core.last_keys is not None
        q, latents, scale, index = core.attended
        if index is not None:
            self._begin(index)
        rows, own = self.index.q.shape[:2]
        keys = latents.shape[1] if chosen is None else chosen.shape[2]
        size = max(
            min(PAIRS_AT_ONCE // (rows * keys * self.sp.size), max(own // 8, FEW_QUERIES)), 1
        )
        total, shares = shares.new_zeros(()), Split(self.sp)(shares)
        for start in range(0, own, size):
            of_all = partial(self._of_all_ranks, queries := slice(start, start + size))
            if chosen is None:
                # Without `cp`, the queries are the positions in order, and see no later key.
                reach = min(keys - own + queries.stop, keys) if keys == q.shape[1] else keys
                places = torch.arange(reach, dtype=torch.int32, device=q.device)
                first = 0 if core.first_keys is None else of_all(core.first_keys)[..., None]
                seen = (places >= first) & (places <= of_all(core.last_keys)[..., None])
                indices = places.where(seen, -1)
            else:
                indices = of_all(chosen)
            mass = self.over_heads(self.backend.attention_mass(of_all(q), latents, indices, scale))
            total += self._divergence(mass, Split(self.sp)(indices), queries, shares[:, queries])
        return total

    def _begin(self, index: Index) -> None:
        self.index, self.gradients = Index(*(x.detach() for x in index)), None
        if any(x.requires_grad for x in index):
            q, k, weights = self.index
            self.gradients = Index(*map(torch.zeros_like, (q, k.float(), weights)))
            # A scalar stands for the results, so that they are freed. The gradients still grow.
            scalar = weights.new_zeros(())
            for result, gradient in zip(index, self.gradients, strict=True):
                scalar = AlsoFrom.apply(scalar, result, gradient.data)
            self.seeds.append((scalar, torch.zeros_like(scalar)))

    def _of_all_ranks(self, queries: slice, x: Tensor) -> Tensor:
        """Those `queries` of each `sp` rank, one rank after the other."""
        return x.unflatten(1, (self.sp.size, -1))[:, :, queries].flatten(1, 2)

    def _divergence(self, mass: Tensor, indices: Tensor, queries: slice, shares: Tensor) -> Tensor:
        parts, unused = (queries, slice(None), queries), indices < 0
        learns = self.gradients is not None
        leaves = [x[:, at].requires_grad_(learns) for x, at in zip(self.index, parts, strict=True)]
        q, k, weights = leaves
        scores = self.backend.index_scores(q, k, weights, indices)
        log_q = scores.masked_fill(unused, -torch.inf).log_softmax(-1).masked_fill(unused, 0)
        p = mass / mass.sum(-1, keepdim=True)
        loss = ((p.xlogy(p) - p * log_q).sum(-1) * shares).sum()
        if self.gradients is not None:
            found = torch.autograd.grad(self.weight * loss, leaves)
            for total, at, gradient in zip(self.gradients, parts, found, strict=True):
                total[:, at] += gradient
        return loss.detach()
