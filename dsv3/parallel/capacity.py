"""Refusing work that can't fit in memory, before the system kills the process without a word.

Each need is a lower bound and each room an upper one, so nothing that would fit is refused.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.parallel.layout import Layout

GIB = 2**30
SHRINK = "--set a smaller num_hidden_layers, n_routed_experts, vocab_size or hidden_size"
PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def require_room(
    needed: int, device: torch.device, what: str, fix: str, culprit: str = "model"
) -> None:
    """`needed` is a lower bound on each rank's bytes."""
    if device.type == "cuda":
        room, limit = torch.cuda.get_device_properties(device).total_memory, "its GPU"
    elif device.type == "cpu" and os.name == "posix":
        room, limit = min(_host_limits())
    else:
        return
    if needed > room:
        raise UsageError(
            f"The {culprit} is too large: {what} needs at least {needed / GIB:,.1f} GiB on one "
            f"rank, which has {room / GIB:,.1f} GiB of memory (the limit of {limit}). {fix}"
        )


def activation_bytes(config: Config, layout: Layout, tokens: int, itemsize: int) -> int:
    """The least that the fullest rank keeps for backward of a micro-batch of `tokens`.

    It counts only what every backend keeps: the inputs of a layer's two norms, attention's
    operands and result, and the two inputs of each SwiGLU.
    """
    c, layers = config, -(-config.num_hidden_layers // layout.pp)
    head = c.v_head_dim
    if layout.recompute != "selective":
        head += 2 * c.qk_nope_head_dim + c.qk_rope_head_dim + c.v_head_dim
    experts = (c.num_experts_per_tok + c.n_shared_experts) * c.moe_intermediate_size
    dense = sum(not c.has_experts(layer) for layer in range(c.num_hidden_layers))
    columns = dense * c.intermediate_size + (c.num_hidden_layers - dense) * experts
    layer = 2 * c.hidden_size + c.num_attention_heads * head + 2 * columns // c.num_hidden_layers
    kept = max(layers * c.hidden_size, layer)
    if layout.recompute != "full":
        kept = c.num_hidden_layers * layer // layout.pp
    return tokens * kept * itemsize // (layout.cp * layout.tp)


def _host_limits() -> Iterator[tuple[int, str]]:
    """Each limit on this rank's bytes, with its name. The ranks of a machine share its memory."""
    import resource

    ranks, swap = int(os.getenv("LOCAL_WORLD_SIZE", "1")), 0
    if found := re.search(r"SwapTotal: *(\d+) kB", _text(PROC / "meminfo")):
        swap = int(found[1]) * 1024
    yield (os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") + swap) // ranks, "the machine"
    for kind, name in (resource.RLIMIT_AS, "ulimit -v"), (resource.RLIMIT_DATA, "ulimit -d"):
        if (soft := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield soft, f"the process, from `{name}`"
    for size in _cgroup_limits(swap):
        yield size // ranks, "the container's cgroup"


def _cgroup_limits(swap: int) -> Iterator[int]:
    """Of this process's cgroup and of those above it, in v2 and in v1, with the swap they allow."""
    for controllers, own in re.findall(r"(?m)^\d+:(.*?):/(.*)", _text(PROC / "self/cgroup")):
        for group in Path(own), *Path(own).parents:
            if not controllers:
                for size in _number(CGROUPS / group / "memory.max"):
                    yield size + min([swap, *_number(CGROUPS / group / "memory.swap.max")])
            elif "memory" in controllers.split(","):
                folder = CGROUPS / "memory" / group
                yield from (size + swap for size in _number(folder / "memory.limit_in_bytes"))
                yield from _number(folder / "memory.memsw.limit_in_bytes")


def _number(path: Path) -> list[int]:
    """Empty where the file is missing, or says "max"."""
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _text(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
