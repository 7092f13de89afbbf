"""Every private name of torch that the package uses. Look here first when torch is upgraded."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

# The functional collectives return at once, are waited for by tensor, and can be compiled.
functional_collectives = torch.ops._c10d_functional
foreach_copy = torch._foreach_copy_
foreach_mul = torch._foreach_mul_
foreach_norm = torch._foreach_norm


def default_timeout() -> timedelta | None:
    """The timeout given to `init_process_group`, which new groups don't inherit."""
    world = dist.group.WORLD
    assert world is not None
    backend = world._get_backend(world._device_types[0])
    return getattr(getattr(backend, "options", None), "_timeout", None)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own shard, not a view of it, outside autograd; any other tensor as it is."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor
