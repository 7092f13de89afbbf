"""ZeRO-3, by `fully_shard`: float32 shards, gathered for one layer at a time."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from dsv3.fp8.linears import holds_fp8
from dsv3.lora.attach import lora_of
from dsv3.model.indexer import Indexer
from dsv3.model.moe import Experts
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.layout import overlaps
from dsv3.parallel.state import Parallel
from dsv3.torch_private import all_gather, fsdp_hooks_only_if, local


def shard_everything(model: DeepseekV3, parallel: Parallel) -> None:
    # Layers return their routing as views. The warning is about changing those in place.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    mesh = parallel.mesh
    # A frozen base is held in the types that it computes in, and an adapter casts its own factors.
    gathered = None if lora_of(model) else parallel.dtype
    policy = MixedPrecisionPolicy(gathered, torch.float32, cast_forward_inputs=False)

    def shard(module: nn.Module, over: DeviceMesh) -> None:
        placement = partial(_placement, over.size(), isinstance(module, Experts))
        unit: Any = fully_shard(
            module,
            mesh=over,
            mp_policy=policy,
            shard_placement_fn=placement,
            reshard_after_forward=True,
        )
        # Losses are already divided by the global token count, so gradients are plain sums.
        # An average would be over too few ranks for the experts.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        if overlaps(parallel.layout):
            # A pair of micro-batches is one call, from the first's entry to the second's exit.
            fsdp_hooks_only_if(
                module,
                entering=lambda: not mesh.overlap.thread,
                leaving=lambda: bool(mesh.overlap.thread) or not mesh.overlap.running,
            )
        if holds_fp8(module):
            unit.set_custom_all_gather(_GatherBytes())

    for block in model.model.layers.values():
        for module in block.modules():
            if isinstance(module, Experts):
                shard(module, mesh.expert["edp"])
            elif isinstance(module, Indexer):  # Backward may reach it, and not its layer.
                shard(module, mesh.dense["dp_cp"])
        shard(block, mesh.dense["dp_cp"])
    shard(model, mesh.dense["dp_cp"])  # The embedding, the final norm and the head.
    model.register_forward_pre_hook(_sum_in_float32)


class _GatherBytes:
    """An all-gather for weights that are held in FP8, a type that Gloo doesn't know."""

    def allocate(self, size: Sequence[int], **options: Any) -> Tensor:
        return torch.empty(*size, **options)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        whole, own = output_tensor.view(torch.uint8), input_tensor.view(torch.uint8)
        return all_gather(whole, own, **options)


def _sum_in_float32(model: nn.Module, _: Any) -> None:
    """The head's gradient adds up over many chunks before it is reduced.

    `fully_shard` wants one type for all the weights that it gathers together.
    """
    for name, gathered in model.named_parameters():
        if gathered.requires_grad and not name.startswith("model.layers."):
            gathered.grad_dtype = torch.float32


def _placement(ranks: int, experts: bool, weight: nn.Parameter) -> Shard:
    """The first dimension that needs no padding: a rank may hold fewer experts than `ranks`."""
    even = [dim for dim, size in enumerate(local(weight).shape) if size % ranks == 0]
    return Shard(even[0] if even and experts else 0)
