"""A trace of the collectives and the matmuls that a rank issues, in order."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Event(NamedTuple):
    op: str
    shape: tuple
    dtype: str
    dim: str = ""
    ranks: tuple = ()


class Spy(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events, self.names, self.largest = [], set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        out, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        tensors = [t for t in tree_leaves((out, args)) if isinstance(t, torch.Tensor)]
        if any(isinstance(t, FakeTensor) for t in tensors):  # DTensor working out shapes.
            return out
        self.names.add(name)
        self.largest = max([self.largest, *(t.numel() for t in tensors if not t.is_meta)])
        if "c10d" in func.namespace or name in ("mm", "addmm_", "_grouped_mm"):
            group = None
            if func.namespace == "c10d":
                boxed = next(a for a in args if isinstance(a, torch.ScriptObject))
                group = dist.ProcessGroup.unbox(boxed)
            elif "c10d" in func.namespace and isinstance(args[-1], str):
                group = _resolve_process_group(args[-1])
            where = (group.group_desc, tuple(dist.get_process_group_ranks(group))) if group else ()
            self.events.append(Event(name, tuple(tensors[0].shape), str(tensors[0].dtype), *where))
        return out

    def count(self, op, dim=None):
        return sum(e.op == op and dim in (None, e.dim) for e in self.events)
