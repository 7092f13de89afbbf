"""Refusing a model that can't fit, before the system kills the process without a word."""

import os

import torch

from dsv3.errors import UsageError

GIB = 2**30
SHRINK = "--set a smaller num_hidden_layers, n_routed_experts, vocab_size or hidden_size"


def require_room(needed: int, device: torch.device, what: str, fix: str) -> None:
    """`needed` is a lower bound on each rank's bytes, so nothing that would fit is refused."""
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory
    elif device.type == "cpu" and hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        room = memory // int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    else:
        return
    if needed > room:
        raise UsageError(
            f"The model is too large: {what} needs at least {needed / GIB:,.1f} GiB on one rank, "
            f"which has {room / GIB:,.1f} GiB. {fix}"
        )
