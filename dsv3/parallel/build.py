"""Making a rank's part of a model without ever holding the rest."""

from collections.abc import Mapping

import torch

from dsv3.config import Config
from dsv3.fp8.backend import require_fp8
from dsv3.fp8.weights import hold_in_fp8
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel import launch
from dsv3.parallel.capacity import SHRINK, require_room
from dsv3.parallel.layout import Layout
from dsv3.parallel.parallelize import allocate, shard
from dsv3.torch_private import local


def build(
    config: Config,
    *,
    layout: Layout | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.float32,
    backend: str = "auto",
    seed: int = 0,
    training: bool = False,
    fp8: Mapping[str, torch.dtype] | None = None,
) -> DeepseekV3:
    """A model whose weights are allocated but not filled: load them, or call `fill_fresh`.

    `fp8` names the weights to be held in FP8, each with the type of its scales.
    """
    device = launch.local_device(device or "cpu")
    with torch.device("meta"):
        model = DeepseekV3(config, backend, seed=seed).to(dtype)
    if fp8:
        require_fp8(model.backend, device)
        hold_in_fp8(model, fp8)
    if layout:
        layout = layout.resolve(launch.world_size(), config)
        shard(model, layout, launch.join(device))
    held = [local(p) for p in model.parameters()]
    # Training needs 16 bytes a weight, of which ZeRO-1 spreads all but 6.
    least = 0 if not training else 6 if layout and layout.zero == 1 else 16
    require_room(
        sum(p.numel() * max(p.itemsize, least) for p in held),
        device,
        "training it" if training else "holding it",
        f"Find a layout with `dsv3 plan`, or {SHRINK}.",
    )
    allocate(model, device)
    return model
