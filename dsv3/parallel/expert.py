"""Expert parallelism: the experts' weights stay where they are, and tokens travel to them."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard

from dsv3.fp8.backend import Fp8Backend
from dsv3.lora.modules import Adapted
from dsv3.model.attention import Attention
from dsv3.model.moe import Dispatcher, MoE, Tokens
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.dispatch import AllToAllDispatcher, Route, SplitDispatcher
from dsv3.parallel.layout import tokens_travel
from dsv3.parallel.mesh import Mesh
from dsv3.parallel.shards import distribute
from dsv3.parallel.state import Parallel
from dsv3.parallel.tensor.plan import experts_follow_tp
from dsv3.parallel.transfers import Wait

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
        return AllToAllDispatcher(tokens, Route(mesh, held, model.backend, fp8))

    for moe in model.modules():
        if isinstance(moe, MoE):
            if tokens_travel(layout):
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


def advance_in_attention(model: DeepseekV3, mesh: Mesh) -> None:
    """While one micro-batch attends, the other's tokens start their next hops."""

    def reached(forward: Wait, backward: Wait, x: Tensor) -> None:
        if mesh.overlap.running:
            mesh.transfers.advance(forward)
        if x.requires_grad:
            x.register_hook(lambda _: mesh.transfers.advance(backward))

    def projected(_: nn.Module, args: Any, out: Tensor) -> None:
        reached(Wait.SHORT, Wait.LONG, out)

    def attended(_: nn.Module, args: Any) -> None:
        reached(Wait.LONG, Wait.SHORT, args[0])

    for module in model.modules():
        if isinstance(module, Attention):
            module.kv_b_proj.register_forward_hook(projected)
            module.o_proj.register_forward_pre_hook(attended)
