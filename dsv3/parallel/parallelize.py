"""From a model for one device to this rank's part of it."""

from collections.abc import Container
from dataclasses import replace

import torch
import torch.distributed as dist

from dsv3.auxiliary_loss import loss_names
from dsv3.errors import UsageError
from dsv3.fp8.linears import holds_fp8
from dsv3.fp8.weights import note_corners
from dsv3.lora.attach import first_std, lora_of
from dsv3.lora.modules import Adapted, is_factor
from dsv3.model.init import init_weights
from dsv3.model.roles import roles_of
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel import launch
from dsv3.parallel.compiled import compile_blocks
from dsv3.parallel.context import shard_context
from dsv3.parallel.expert import advance_in_attention, shard_experts
from dsv3.parallel.forward import use_sharded_context
from dsv3.parallel.fsdp import shard_everything
from dsv3.parallel.layout import Layout, overlaps
from dsv3.parallel.local_weights import compute_on_shards
from dsv3.parallel.mesh import Mesh
from dsv3.parallel.pipeline.stages import keep_stages, plan_stages
from dsv3.parallel.recompute import recompute_blocks, recompute_steps
from dsv3.parallel.shards import local_shards
from dsv3.parallel.state import Parallel, parallel_of
from dsv3.parallel.tensor.plan import Plan, expanded, shard_dense
from dsv3.parallel.user_modules import check_places, give_values, share_random_state
from dsv3.torch_private import apply_to_tensors


def parallelize(
    model: DeepseekV3,
    layout: Layout,
    *,
    device: torch.device | str | None = None,
    plan: Plan | None = None,
) -> DeepseekV3:
    """Shard `model` in place, and return it. Every rank must call this.

    A model with weights takes rank 0's. One built on the meta device is sharded first, and then
    gets its fresh weights on `device` (by default a GPU, if there is one). `plan` gives torch's
    `ParallelStyle`s for your own modules, on the `tp` mesh; others of yours are replicated.
    """
    if hasattr(model, "parallel"):
        raise UsageError("This model is already parallelized; build or load it again.")
    layout = layout.resolve(launch.world_size(), model.config)
    styles = expanded(plan or {}, model)
    check_places(model, layout)
    weight = next(model.model.parameters())
    fresh, default = weight.is_meta, "cuda" if torch.cuda.is_available() else "cpu"
    # Among several ranks, `model.cuda()` on each is taken to mean the rank's own GPU.
    held = weight.device.type if launch.world_size() > 1 else weight.device
    device = launch.join(device or (default if fresh else held))
    if device.type != "meta" and not holds_fp8(model):
        give_values(model)
    apply_to_tensors(model, lambda t: t if t.is_meta else t.to(device))
    if launch.world_size() > 1 and device.type != "meta":
        _take_rank_zeros(model, device)
    shard(model, layout, device, styles)
    if device.type != "meta" and not layout.sp:
        share_random_state(model, parallel_of(model).mesh["tp"], device)
    if blank := {own.name for own in local_shards(model) if own.tensor.is_meta}:
        allocate(model, device)
        fill_fresh(model, blank)
    return model


def shard(
    model: DeepseekV3, layout: Layout, device: torch.device, plan: Plan | None = None
) -> None:
    """Apply a resolved layout. Each step wraps or cuts what the last one left."""
    if not layout.gpus_per_node and device.type != "meta":
        layout = replace(layout, gpus_per_node=launch.gpus_per_node(device))
    config, mesh = model.config, Mesh(layout, "cpu" if device.type == "meta" else device.type)
    stages = plan_stages(model, layout)
    shared = config.tie_word_embeddings or config.num_nextn_predict_layers > 0
    zero3 = layout.zero == 3 and mesh.distributed
    adapted = lora_of(model) is not None
    if holds_fp8(model) and not adapted and (zero3 or layout.compile):
        raise UsageError("zero=3 and compile are for training; weights held in FP8 go without.")
    dtype = next(model.parameters()).dtype if zero3 else None
    copied, losses = shared and stages[-1].rank != 0, tuple(loss_names(model))
    parallel = Parallel(layout, mesh, stages, dtype, copied, roles_of(model), losses)
    vars(model)["parallel"] = parallel

    keep_stages(model, parallel.own_stages, parallel.embedding_copied)
    if zero3 and adapted:  # The shards are the masters, which a frozen base doesn't need.
        apply_to_tensors(model, lambda t: t.float() if t.requires_grad else t)
    elif zero3:
        model.float()
    if layout.tp > 1:
        shard_dense(model, parallel, plan or {})
    if layout.cp > 1:
        shard_context(model, mesh["cp"])
    if mesh.distributed:
        shard_experts(model, parallel)
        compute_on_shards(model, parallel)
        use_sharded_context(model, parallel)
    _tie(model)
    note_corners(model)
    if layout.recompute == "selective":
        recompute_steps(model, layout.compile)
    if layout.compile:
        compile_blocks(model, parallel, device)
    if overlaps(layout):  # After compiling, so that these hooks stay out of the graphs.
        advance_in_attention(model, mesh)
    if layout.recompute == "full":
        recompute_blocks(model)
    if zero3:
        shard_everything(model, parallel)


def allocate(model: DeepseekV3, device: torch.device) -> None:
    if device.type != "meta":
        apply_to_tensors(model, lambda t: torch.empty_like(t, device=device) if t.is_meta else t)
        _tie(model)


def fill_fresh(model: DeepseekV3, only: Container[str] | None = None) -> None:
    roles = roles_of(model)
    for name, tensor, shape, offset, _ in local_shards(model):
        if only is None or name in only:
            path, _, own = name.rpartition(".")
            module = model.get_submodule(path)
            key = f"{getattr(module, 'first_name', path)}.{own}"
            factor = isinstance(module, Adapted) and is_factor(name)
            std = first_std(shape) if factor else model.config.initial_std(key)
            init_weights(key, tensor, model.seed, std, shape, offset, roles[name].init)


def _tie(model: DeepseekV3) -> None:
    if model.config.tie_word_embeddings and hasattr(model, "lm_head"):
        model.lm_head.weight = model.model.embed_tokens.weight


def _take_rank_zeros(model: DeepseekV3, device: torch.device) -> None:
    """Replicas must start equal, even if the ranks were seeded differently."""
    seed = torch.tensor(model.seed, device=device)
    for tensor in seed, *(t for t in model.state_dict().values() if not t.is_meta):
        dist.broadcast(tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor, 0)
    model.seed = int(seed)
