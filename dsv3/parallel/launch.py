"""Joining the ranks that torchrun started."""

import math
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar
from uuid import uuid4

import torch
import torch.distributed as dist

from dsv3.errors import UsageError

T = TypeVar("T")
POLL_SECONDS = 0.1


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE", "1"))


def gpus_per_node(device: torch.device) -> int | None:
    """The ranks that torchrun started on each node, or None if it is one node. All ranks call this.

    Where nodes differ, it is the most ranks in a row that never span two.
    """
    if not dist.is_initialized() or dist.get_backend() == "fake":
        return None
    sizes = torch.zeros(world_size(), dtype=torch.int64, device=device)
    sizes[dist.get_rank()] = int(os.getenv("LOCAL_WORLD_SIZE", world_size()))
    dist.all_reduce(sizes)
    common = math.gcd(*sizes.tolist())
    return common if common < world_size() else None


def local_device(device: torch.device | str) -> torch.device:
    """`device`, with a bare "cuda" standing for this rank's own GPU."""
    device = torch.device(device)
    if device.type != "cuda":
        return device
    gpus, ranks = torch.cuda.device_count(), int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    if (device.index is None and ranks > gpus) or not gpus:
        fewer = f"start at most {gpus} (--nproc-per-node), or " if gpus else ""
        raise UsageError(
            f"{ranks} rank(s) on this machine need a GPU each, but it has {gpus}; "
            f"{fewer}use --device cpu."
        )
    if device.index is None:
        own = os.getenv("LOCAL_RANK")
        return torch.device("cuda", int(own) if own else torch.cuda.current_device())
    return device


def join(device: torch.device | str, timeout: timedelta | None = None) -> torch.device:
    """Bind this rank to its device, then meet the others, unless that has been done."""
    device = local_device(device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if world_size() > 1 and not dist.is_initialized():
        one_machine = os.getenv("LOCAL_WORLD_SIZE") == os.getenv("WORLD_SIZE")
        if one_machine and sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # One machine needs no network.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        meeting: dict[str, Any] = {}
        if os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True":
            wait = timeout or dist.default_pg_timeout
            store, rank, size = next(dist.rendezvous("env://", timeout=wait))
            store = dist.PrefixStore(this_attempt(store, rank, size, wait), store)
            meeting = {"store": store, "rank": rank, "world_size": size}
        dist.init_process_group(backend, timeout=timeout, **meeting)
    return device


def this_attempt(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """A name that the living ranks share, and that no earlier attempt has used.

    torchrun's store outlives a restart, with the dead ranks' addresses in it, and each machine
    counts restarts in its own way. So rank 0 calls a roll, and closes it once all have answered.
    """
    if rank == 0:
        store.set("dsv3/roll", name := f"dsv3/{uuid4()}")
        store.wait([f"{name}/{other}" for other in range(1, size)])
        store.set(f"{name}/closed", "")
        return name
    deadline, answered = time.monotonic() + timeout.total_seconds(), None
    while time.monotonic() < deadline:
        name = store.get("dsv3/roll").decode()
        if not store.check([f"{name}/closed"]):
            store.set(f"{name}/{rank}", "")
            answered = name
        elif name == answered:
            return name
        time.sleep(POLL_SECONDS)
    raise dist.DistStoreError(f"Timed out after {timeout}, waiting for all {size} ranks to start.")


def on_rank_zero(function: Callable[[], T]) -> T:
    """Run `function` on rank 0 alone. All ranks get its result, or its `UsageError`."""
    outcome: list[Any] = [None]
    if not dist.is_initialized() or dist.get_rank() == 0:
        try:
            outcome = [function()]
        except UsageError as error:
            outcome = [error]
    if dist.is_initialized():
        dist.broadcast_object_list(outcome, 0)
    if isinstance(outcome[0], UsageError):
        raise outcome[0]
    return outcome[0]
