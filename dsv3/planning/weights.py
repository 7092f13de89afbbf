"""Which weight a tensor is a view or a copy of, and what that says of a linear's other operands."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from dsv3.lora.modules import is_factor
from dsv3.parallel.shards import offset_of
from dsv3.torch_private import local

EXPERTS, OUTPUTS, INPUTS = -3, -2, -1  # The dimensions of a weight [E, N, K].
WIDTH = {"input": INPUTS, "grad_input": INPUTS, "output": OUTPUTS, "grad_output": OUTPUTS}


class Split(NamedTuple):
    """A mesh dimension, and what its ranks divide among them."""

    name: str
    ranks: int
    dim: int | None = None  # Of the weight, from its end.
    whole: int = 0  # The weight's size there.
    tokens: str | None = None  # Or the "sequences" or their "positions"; "others" are unrelated.


@dataclass(frozen=True)
class Weight:
    name: str
    splits: tuple[Split, ...]
    first_expert: int = 0
    start: int = 0  # In its storage, in elements.
    stop: int = 0
    expert_stride: int = 0  # 0 unless it is a stack of experts.

    def placed(self, role: str, size: list[int]) -> dict[str, Any]:
        """The global size and the placements of the operand that plays `role` beside it."""
        whole, placements = list(size), {}
        for split in self.splits:
            if placement := _placement(split, role, len(size)):
                placements[split.name] = repr(placement)
            if isinstance(placement, Shard):
                even = whole[placement.dim] * split.ranks
                whole[placement.dim] = split.whole or even
        return {"global_size": whole, "placements": placements}


def _placement(split: Split, role: str, ndim: int) -> Placement | None:
    """None where the ranks' tensors are not parts of one: each has the tokens that came to it."""
    if role not in WIDTH:
        if split.dim:
            return Shard(ndim + split.dim) if ndim + split.dim >= 0 else None
        return Partial() if split.tokens and role == "grad_weight" else Replicate()
    if split.dim == EXPERTS:
        return None if split.whole else Shard(0)
    if split.tokens:
        dim = {"sequences": 0, "positions": max(ndim - 2, 0)}.get(split.tokens)
        return None if dim is None else Shard(dim)
    if split.dim == WIDTH[role]:
        return Shard(ndim - 1)
    return Partial() if split.dim and role in ("output", "grad_input") else Replicate()


class Weights:
    """Knows a weight by its place in memory: under ZeRO, many lie in one buffer."""

    def __init__(self, model: nn.Module) -> None:
        self.parallel = getattr(model, "parallel", None)
        self.by_storage: WeakKeyDictionary[Any, dict[int, Weight]] = WeakKeyDictionary()
        self.buffers: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()

    def add(self, prefix: str, module: nn.Module) -> None:
        """Call again as the module runs: ZeRO-3 gathers its weights then."""
        copies = iter(getattr(vars(module).get("backend"), "copies", ()))  # In FP8.
        expert = any(role.expert for role in getattr(module, "roles", {}).values())
        for name, p in module.named_parameters(prefix, recurse=False):
            used = getattr(module, name.rpartition(".")[2])
            shard, gradient = local(p), used.grad if used.is_leaf else p.grad
            for tensor in (shard,) if gradient is None else (shard, local(gradient)):
                self.buffers.setdefault(tensor.untyped_storage(), set()).add(name)
            if p.ndim > 1:
                first = offset_of(p)[0] if p.ndim == 3 else 0
                weight = Weight(name.removesuffix(".weight"), self._splits(name, p, expert), first)
                for tensor in shard, *next(copies, ())[::2]:
                    self.alias(tensor, weight)

    def alias(self, tensor: Tensor, weight: Weight) -> None:
        start, stride = int(tensor.storage_offset()), tensor.stride(0) if tensor.ndim == 3 else 0
        weight = replace(weight, start=start, stop=start + tensor.numel(), expert_stride=stride)
        self.by_storage.setdefault(tensor.untyped_storage(), {})[start] = weight

    def find(self, tensor: Tensor) -> Weight | None:
        at = int(tensor.storage_offset())
        for weight in reversed(self.by_storage.get(tensor.untyped_storage(), {}).values()):
            if weight.start <= at < weight.stop or (at == weight.start and not tensor.numel()):
                if not weight.expert_stride or tensor.ndim == 3:
                    return weight
                expert = weight.first_expert + (at - weight.start) // weight.expert_stride
                module, _, projection = weight.name.rpartition(".")
                return replace(weight, name=f"{module}.{expert}.{projection}".lstrip("."))
        return None

    def held_in(self, tensor: Tensor) -> set[str]:
        """The parameters whose values or gradients lie in the same buffer."""
        return self.buffers.get(tensor.untyped_storage(), set())

    def _splits(self, name: str, p: Tensor, expert: bool) -> tuple[Split, ...]:
        splits, sp = [], self.parallel is not None and self.parallel.layout.sp
        if self.parallel and expert:
            splits.append(Split("edp", self.parallel.mesh["edp"].size, tokens="others"))
        elif self.parallel:
            # Under `cp`, each rank makes the keys of as much of the sequence as it attends to.
            part = "others" if name.endswith("kv_b_proj.weight") else "positions"
            splits.append(Split("dp", self.parallel.mesh["dp"].size, tokens="sequences"))
            splits.append(Split("cp", self.parallel.mesh["cp"].size, tokens=part))
        if isinstance(p, DTensor):
            mesh = p.device_mesh
            for position, placement in enumerate(p.placements):
                axis = mesh.mesh_dim_names[position] if mesh.mesh_dim_names else str(position)
                if (dim := getattr(placement, "dim", None)) is not None:
                    splits.append(Split(axis, mesh.size(position), dim - p.ndim, p.shape[dim]))
                elif self.parallel and is_factor(name) and name in self.parallel.summed_over_tp:
                    # It stays whole beside a split weight, and each rank gives it other operands.
                    splits.append(Split(axis, mesh.size(position), tokens="others"))
                else:
                    splits.append(Split(axis, mesh.size(position), tokens="positions" * sp or None))
        return tuple(split for split in splits if split.ranks > 1)
