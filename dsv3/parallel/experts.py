"""Expert parallelism: the experts' weights stay where they are, and tokens travel to them."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import Shard

from dsv3.backends import Backend
from dsv3.model.moe import Dispatch, MoE, Tokens
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.collectives import AllToAll, Exchange, exchange
from dsv3.parallel.mesh import Axis, Mesh
from dsv3.parallel.pieces import distribute
from dsv3.parallel.state import Parallel
from dsv3.parallel.tensor import experts_follow_tp

EXPERT_PLAN = {
    #             ep        etp
    "gate_proj": (Shard(0), Shard(1)),  # [E, I, D]
    "up_proj": (Shard(0), Shard(1)),  # [E, I, D]
    "down_proj": (Shard(0), Shard(2)),  # [E, D, I]
}


def shard_experts(model: DeepseekV3, parallel: Parallel) -> None:
    layout, mesh = parallel.layout, parallel.mesh
    dispatch: Callable[[Tokens], Dispatch] = Dispatch
    if not experts_follow_tp(parallel):
        if mesh["ep_etp"].size > 1:
            held = model.config.n_routed_experts // layout.ep
            dispatch = partial(Travel, mesh=mesh, held=held, backend=model.backend)
        if layout.tp > 1 and not layout.sp:
            dispatch = partial(Share, axis=mesh["tp"], dispatch=dispatch)
    for moe in model.modules():
        if isinstance(moe, MoE):
            moe.dispatch = dispatch
            for name, placements in EXPERT_PLAN.items():
                whole = moe.experts.get_parameter(name)
                setattr(moe.experts, name, distribute(whole, mesh.expert["ep", "etp"], *placements))


class Travel(Dispatch):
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
        rows = (backend.gather(t, self.order, sum(send)) for t in (tokens.x, choices))
        self.sent = [Exchange(t, self.out, self.back) for t in rows]

    def receive(self) -> Tokens:
        x, choices = (message.wait() for message in self.sent)
        self.sent.clear()
        weights, experts = choices.chunk(2, 1)
        experts = experts.detach().long() - self.first
        here = (experts >= 0) & (experts < self.held)
        return Tokens(x, weights, experts.where(here, -1), self.pairs)

    def combine(self, results: Tensor) -> Tensor:
        return self.backend.combine(exchange(results, self.back, self.out), self.order)


class Share(Dispatch):
    """The `tp` ranks hold the same tokens: each sends a share, and gives zeros for the others."""

    def __init__(self, tokens: Tokens, axis: Axis, dispatch: Callable[[Tokens], Dispatch]) -> None:
        total = len(tokens.x)
        start, stop = (total * n // axis.size for n in (axis.index, axis.index + 1))
        self.padding = (0, 0, start, total - stop)
        x, weights, experts = (t[start:stop] for t in tokens[:3])
        self.inner = dispatch(Tokens(x, weights, experts))

    def receive(self) -> Tokens:
        return self.inner.receive()

    def combine(self, results: Tensor) -> Tensor:
        return F.pad(self.inner.combine(results), self.padding)
