"""Making a rank's part of a model without ever holding the rest."""

from collections.abc import Mapping

import torch
from torch import nn

from dsv3.backends import BackendChoice
from dsv3.config import Config
from dsv3.config.lora import Lora
from dsv3.fp8.backend import require_fp8
from dsv3.fp8.weights import hold_in_fp8
from dsv3.lora.attach import attach
from dsv3.model.indexer import Indexer
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel import launch
from dsv3.parallel.capacity import SHRINK, activation_bytes, require_room
from dsv3.parallel.layout import Layout
from dsv3.parallel.parallelize import allocate, shard
from dsv3.torch_private import local, uncompiled


def build(
    config: Config,
    *,
    layout: Layout | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.float32,
    backend: BackendChoice = "auto",
    seed: int = 0,
    training: bool = False,
    fp8: Mapping[str, torch.dtype] | None = None,
    lora: Lora | None = None,
    indexer_warmup: bool = False,
) -> DeepseekV3:
    """A model whose weights are allocated but not filled: load them, or call `fill_fresh`.

    `fp8` names the weights to be held in FP8, each with the type of its scales.
    With `lora` the weights are frozen in `dtype`, and the adapters are float32.
    """
    device = launch.local_device(device or "cpu")
    with torch.device("meta"):
        model = DeepseekV3(config, backend, seed=seed).to(dtype)
    if fp8:
        require_fp8(model.backend, device)
        hold_in_fp8(model, fp8)
    if lora:
        attach(model, lora)
    if indexer_warmup:
        keep_indexers_learning(model)
    if layout:
        layout = layout.resolve(launch.world_size(), config)
        shard(model, layout, launch.join(device))
    least = _training_bytes(layout) * training
    sizes = (
        local(p).numel() * max(p.itemsize, least * p.requires_grad) for p in model.parameters()
    )
    _require_weights(sum(sizes), device, training)
    allocate(model, device)
    return model


def require_step_room(
    config: Config,
    layout: Layout,
    batch: tuple[int, int, int],
    device: torch.device,
    dtype: torch.dtype,
    fp8: bool = False,
    lora: Lora | None = None,
    indexer_warmup: bool = False,
) -> None:
    """Refuses a training step that can't fit, from the config alone and without other ranks.

    `layout` is resolved. `batch` is the batch size, the micro-batch size and the sequence length.
    """
    with torch.device("meta"):
        model = DeepseekV3(config, "eager", seed=0)
    if lora:
        attach(model, lora)
    if indexer_warmup:
        keep_indexers_learning(model)
    trained, frozen = (
        sum(p.numel() for p in model.parameters() if p.requires_grad == learns)
        // layout.least_world_size
        for learns in (True, False)
    )
    frozen *= 1 if fp8 else dtype.itemsize
    _require_weights(trained * _training_bytes(layout) + frozen, device, training=True)
    size, micro_size, seq_len = batch
    needed = activation_bytes(config, layout, micro_size * seq_len, 1 if fp8 else dtype.itemsize)
    needed *= not indexer_warmup  # Then only the indexers keep anything for backward.
    needed += trained * dtype.itemsize + frozen
    needed += size // (layout.dp or 1) * seq_len * torch.int64.itemsize
    what = f"a step of {size} × {seq_len} tokens, in micro-batches of {micro_size},"
    fix = "Use a shorter --seq-len, or a smaller --batch-size or --micro-batch-size."
    require_room(needed, device, what, fix, "batch")


def indexer_ids(model: nn.Module) -> set[int]:
    return {id(p) for m in model.modules() if isinstance(m, Indexer) for p in m.parameters()}


def keep_indexers_learning(model: nn.Module) -> None:
    """Freeze every other weight, and note their names."""
    learning = indexer_ids(model)
    for name, p in uncompiled(model).named_parameters():
        if p.requires_grad and id(p) not in learning:
            vars(uncompiled(model)).setdefault("frozen_for_warmup", set()).add(name)
            p.requires_grad_(False)


def _training_bytes(layout: Layout | None) -> int:
    """Training needs 16 bytes a weight, of which ZeRO-1 spreads all but 6."""
    return 6 if layout and layout.zero == 1 else 16


def _require_weights(size: int, device: torch.device, training: bool) -> None:
    what = "training it" if training else "holding it"
    require_room(size, device, what, f"Find a layout with `dsv3 plan`, or {SHRINK}.")
