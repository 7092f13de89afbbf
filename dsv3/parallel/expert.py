"""Expert parallelism: the experts' weights stay where they are, and tokens travel to them."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import Replicate, Shard

from dsv3.backends import Backend
from dsv3.fp8.backend import Fp8Backend
from dsv3.fp8.dispatch import Collect, Spread
from dsv3.lora.modules import Adapted
from dsv3.model.moe import Dispatcher, MoE, Tokens
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.collectives import AllToAll, Exchange, exchange
from dsv3.parallel.mesh import Axis, Mesh
from dsv3.parallel.shards import distribute
from dsv3.parallel.state import Parallel
from dsv3.parallel.tensor.plan import experts_follow_tp

EXPERT_PLAN = {
    #             ep        etp
    "gate_proj": (Shard(0), Shard(1)),  # [E, I, D]
    "up_proj": (Shard(0), Shard(1)),  # [E, I, D]
    "down_proj": (Shard(0), Shard(2)),  # [E, D, I]
    "lora_A_gate_up": (Shard(0), Replicate()),  # [E, rank, D]
    "lora_B_gate": (Shard(0), Shard(1)),  # [E, I, rank]
    "lora_B_up": (Shard(0), Shard(1)),  # [E, I, rank]
    "lora_A_down": (Shard(0), Shard(2)),  # [E, rank, I]
    "lora_B_down": (Shard(0), Replicate()),  # [E, D, rank]
}


def shard_experts(model: DeepseekV3, parallel: Parallel) -> None:
    layout, mesh = parallel.layout, parallel.mesh
    held, apart = model.config.n_routed_experts // layout.ep, not experts_follow_tp(parallel)

    def travel(moe: MoE, tokens: Tokens) -> Dispatcher:
        # An adapter reads the tokens unrounded, as it does on one rank.
        fp8 = isinstance(moe.experts.backend, Fp8Backend) and not isinstance(moe.experts, Adapted)
        kind = Fp8AllToAllDispatcher if fp8 else AllToAllDispatcher
        return kind(tokens, mesh, held, model.backend)

    for moe in model.modules():
        if isinstance(moe, MoE):
            if apart and mesh["ep_etp"].size > 1:
                moe.dispatch = partial(travel, moe)
            if apart and layout.tp > 1 and not layout.sp:
                moe.dispatch = partial(SplitDispatcher, axis=mesh["tp"], dispatch=moe.dispatch)
            for name, placements in EXPERT_PLAN.items():
                if (whole := getattr(moe.experts, name, None)) is None:
                    continue
                setattr(moe.experts, name, distribute(whole, mesh.expert["ep", "etp"], *placements))
                if placements[1].is_replicate():
                    parallel.beside_shards.add((moe.experts, name))
            for name, scales in moe.experts.named_buffers():  # Of weights that are held in FP8.
                setattr(moe.experts, name, scales.split(held)[mesh["ep"].index].clone())


class AllToAllDispatcher(Dispatcher):
    """A token goes once to each rank with any of its experts, and one sum comes back from each."""

    def __init__(self, tokens: Tokens, mesh: Mesh, held: int, backend: Backend) -> None:
        axis, etp = mesh["ep_etp"], mesh["etp"].size
        self.backend, self.held, self.first = backend, held, mesh["ep"].index * held
        homes = tokens.experts // held  # [T, K]: the `ep` rank of each chosen expert.
        repeated = (homes[:, :, None] == homes[:, None, :]).tril(-1).any(-1)
        ranks = homes[..., None] * etp + torch.arange(etp, device=homes.device)
        self.order = backend.sort(ranks.masked_fill(repeated[..., None], -1).flatten(1), axis.size)

        ends, flat = self.order.offsets.long(), ranks.flatten()
        pairs = torch.zeros_like(ends).scatter_add_(0, flat, torch.ones_like(flat))
        ours = torch.stack([ends.diff(prepend=ends.new_zeros(1)), pairs], 1)
        theirs = AllToAll(axis, [1] * axis.size, [1] * axis.size)(ours)
        # The layer's one wait on the host: all-to-all needs its sizes there.
        send, _, receive, arriving = torch.cat([ours, theirs], 1).T.tolist()
        self.pairs = sum(arriving)
        self.out, self.back = AllToAll(axis, send, receive), AllToAll(axis, receive, send)

        choices = torch.cat([tokens.weights, tokens.experts.float()], 1)
        self.sent = self.start(tokens.x, choices)

    def start(self, *tensors: Tensor) -> list[Exchange]:
        rows = (self.backend.gather(t, self.order, sum(self.out.send)) for t in tensors)
        return [Exchange(t, self.out, self.back) for t in rows]

    def receive(self) -> Tokens:
        x, choices = (message.wait() for message in self.sent)
        self.sent.clear()
        weights, experts = choices.chunk(2, 1)
        experts = experts.detach().long() - self.first
        here = (experts >= 0) & (experts < self.held)
        return Tokens(x, weights, experts.where(here, -1), self.pairs)

    def combine(self, results: Tensor) -> Tensor:
        return self.backend.combine(exchange(results, self.back, self.out), self.order)


class Fp8AllToAllDispatcher(AllToAllDispatcher):
    def start(self, *tensors: Tensor) -> list[Exchange]:
        return [Exchange(tensors[0], *self._steps()), *super().start(*tensors[1:])]

    def combine(self, results: Tensor) -> Tensor:
        spread, collect = self._steps()
        return exchange(results, collect, spread)

    def _steps(self) -> tuple[Spread, Collect]:
        axis, send, receive = self.out.axis, self.out.send, self.out.receive
        rest = self.order, self.backend
        return Spread(axis, send, receive, *rest), Collect(axis, receive, send, *rest)


class SplitDispatcher(Dispatcher):
    """The `tp` ranks hold the same tokens: each sends a share, and gives zeros for the others."""

    def __init__(
        self, tokens: Tokens, axis: Axis, dispatch: Callable[[Tokens], Dispatcher]
    ) -> None:
        total = len(tokens.x)
        start, stop = (total * n // axis.size for n in (axis.index, axis.index + 1))
        self.padding = (0, 0, start, total - stop)
        x, weights, experts = (t[start:stop] for t in tokens[:3])
        self.inner = dispatch(Tokens(x, weights, experts))

    def receive(self) -> Tokens:
        return self.inner.receive()

    def combine(self, results: Tensor) -> Tensor:
        return F.pad(self.inner.combine(results), self.padding)
