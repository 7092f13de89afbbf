"""Stepping an optimizer that looks at whole tensors, as Muon does, on DTensors.

DTensor alone would add up partial results that are each rounded, which Muon does in bfloat16. It
also has no rule for many operations, such as the decompositions of `torch.linalg`.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dsv3.parallel.shards import own_box
from dsv3.torch_private import dispatch_mode, local, op_name, op_writes, tree_leaves, tree_map_only


class GatherOperands(dispatch_mode()):  # type: ignore[misc]
    """Elementwise operations stay sharded. Any other gets whole operands, as on one rank."""

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        targets = tree_leaves(kwargs.get("out", args[0])) if op_writes(op) else []
        if _is_elementwise(op) and all(map(_can_stay_sharded, targets)):
            return op(*args, **kwargs)
        sharded = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, DTensor)}
        # torch 2.11 can't gather a DTensor that requires a gradient here.
        whole = {key: cast(DTensor, x.detach()).full_tensor() for key, x in sharded.items()}
        args, kwargs = tree_map_only(DTensor, lambda x: whole[id(x)], (args, kwargs))
        result = op(*args, **kwargs)
        for x in targets:
            if isinstance(x, DTensor):
                local(x).copy_(whole[id(x)][tuple(own_box(x.shape, x.device_mesh, x.placements))])
        return targets[0] if targets and isinstance(result, Tensor) else result


def _is_elementwise(op: Any) -> bool:
    """Views and copies count too."""
    name = op_name(op).removeprefix("aten::")
    if name.startswith("_foreach_"):
        return name not in ("_foreach_norm", "_foreach_max", "_foreach_powsum")
    copies = name.endswith("_like") or name in ("_to_copy", "copy_", "zero_", "fill_")
    return (
        copies or op.is_view or torch.Tag.pointwise in op.tags or torch.Tag.inplace_view in op.tags
    )


def _can_stay_sharded(target: Tensor) -> bool:
    """DTensor takes a sharded dimension of size 1 for one to broadcast, and won't write to it."""
    if not isinstance(target, DTensor):
        return False
    return all(target.shape[p.dim] > 1 for p in target.placements if hasattr(p, "dim"))
