"""Which box of each weight a rank holds. Filling, loading and saving all go by these."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from dsv3.parallel.state import parallel_of
from dsv3.torch_private import local

SCALE = "_scale_inv"  # Appended to the name of an FP8 weight.


class LocalShard(NamedTuple):
    name: str
    tensor: Tensor  # Plain, local and writable.
    shape: tuple[int, ...]  # Of the whole.
    offset: tuple[int, ...]
    owner: bool  # True on exactly one of the ranks that hold this same box.

    @property
    def box(self) -> tuple[slice, ...]:
        """Where `tensor` lies in the whole."""
        pairs = zip(self.offset, self.tensor.shape, strict=True)
        return tuple(slice(start, start + size) for start, size in pairs)


def local_shards(model: nn.Module) -> list[LocalShard]:
    """This rank's part of each parameter, routing bias and FP8 weight's scales."""
    parallel, found = parallel_of(model), dict[str, LocalShard]()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        shape, offset, owner = tuple(tensor.shape), offset_of(tensor), parallel.owns(name, tensor)
        if name.endswith(SCALE):  # All the scales of each matrix that this rank has any of.
            weight = found[name.removesuffix(SCALE)]
            first = [parallel.mesh["ep"].index * experts for experts in shape[:-2]]
            shape, offset = (*weight.shape[:-2], *shape[-2:]), (*first, 0, 0)
            owner = weight.owner and weight.offset == offset
        found[name] = LocalShard(name, local(tensor).detach(), shape, offset, owner)
    return list(found.values())


def offset_of(tensor: Tensor) -> tuple[int, ...]:
    if not isinstance(tensor, DTensor):
        return (0,) * tensor.ndim
    return tuple(s.start for s in own_box(tensor.shape, tensor.device_mesh, tensor.placements))


def own_box(shape: torch.Size, mesh: DeviceMesh, placements: tuple[Placement, ...]) -> list[slice]:
    """As `torch.chunk` cuts: the last shards may be short or empty."""
    spans = [slice(0, size) for size in shape]
    # From the innermost dimension out, because ZeRO-3 cuts what `tp` and `ep` have left.
    for mesh_dim, placement in reversed(list(enumerate(placements))):
        if (dim := getattr(placement, "dim", None)) is not None:
            start, stop = spans[dim].start, spans[dim].stop
            step = -((start - stop) // mesh.size(mesh_dim))
            start += step * mesh.get_local_rank(mesh_dim)
            spans[dim] = slice(min(start, stop), min(start + step, stop))
    return spans


def distribute(weight: Tensor, mesh: DeviceMesh, *placements: Placement) -> nn.Parameter:
    """Keep this rank's box of a weight that all ranks hold; with no placements, all of it."""
    placements = placements or (Replicate(),) * mesh.ndim
    part = weight.detach()[tuple(own_box(weight.shape, mesh, placements))]
    part = part.clone(memory_format=torch.contiguous_format)
    stride = torch.empty_like(weight, device="meta", memory_format=torch.contiguous_format).stride()
    sharded = DTensor.from_local(part, mesh, placements, shape=weight.shape, stride=stride)
    return nn.Parameter(sharded, weight.requires_grad)
