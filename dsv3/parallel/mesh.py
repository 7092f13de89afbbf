"""The ranks as two grids over the same processes, innermost dimension last:

    dense weights:   pp × dp  × cp × tp
    routed experts:  pp × edp × ep × etp

Neighbouring ranks share a node, so the dimensions with the most traffic are the innermost.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import TypeVar

import torch
import torch.distributed as dist
from einops import rearrange
from torch.distributed.device_mesh import DeviceMesh

from dsv3.parallel.layout import Layout, ranks_together
from dsv3.parallel.overlap import Overlap
from dsv3.parallel.transfers import Transfers
from dsv3.parallel.weight_grad_store import WeightGradStore
from dsv3.torch_private import default_timeout, single_threaded_gloo

T = TypeVar("T")

DENSE, EXPERT = ("pp", "dp", "cp", "tp"), ("pp", "edp", "ep", "etp")
# Joint dimensions: the copies of a dense weight, a whole stage, the ranks that swap tokens, and
# those that hold any part of the same experts.
JOINT = ("dp_cp", "dp_cp_tp", "ep_etp", "edp_etp")
HOPS = "between_nodes", "in_node"  # The two parts of ep_etp, where that spans nodes.


@dataclass(frozen=True, eq=False)
class Axis:
    """This rank's line through a grid: who is on it, and where this rank stands."""

    name: str
    ranks: tuple[int, ...]
    index: int
    group: dist.ProcessGroup | None = field(repr=False)  # None without torch.distributed
    weight_grads: WeightGradStore = field(repr=False)  # Runs while a gradient travels.

    @property
    def size(self) -> int:
        return len(self.ranks)


class Mesh:
    """`mesh["tp"]` is an `Axis`; `dense` and `expert` are the DeviceMeshes of the weights."""

    def __init__(self, layout: Layout, device_type: str) -> None:
        self.distributed = layout.least_world_size > 1
        self.rank = dist.get_rank() if self.distributed else 0
        self.weight_grads = WeightGradStore()
        self.transfers, self.overlap = Transfers(self.weight_grads), Overlap()
        self.axes = {name: self._axis(name, lines) for name, lines in all_lines(layout).items()}
        self.alone = Axis("alone", (self.rank,), 0, None, self.weight_grads)
        if self.distributed:
            dense, expert = _grids(layout)
            self.dense = self._device_mesh(device_type, dense.flatten(1, 2), ("pp", "dp_cp", "tp"))
            self.expert = self._device_mesh(device_type, expert, EXPERT)
            self.cpu_group = self.host_group("host")

    def __getitem__(self, name: str) -> Axis:
        return self.axes[name]

    def expert_hops(self) -> tuple[Axis, Axis]:
        """The ranks that swap tokens: one from each of their nodes, and those of this node."""
        return self.axes.get(HOPS[0], self.alone), self.axes.get(HOPS[1], self["ep_etp"])

    def host_group(self, purpose: str) -> dist.ProcessGroup:
        """All ranks, over Gloo. A thread that talks beside the training needs its own group."""
        backend = "fake" if dist.get_backend() == "fake" else "gloo"
        return _group(dist.group.WORLD, purpose, (self["world"].ranks,), backend)

    def from_all(self, own: T, group: dist.ProcessGroup | None = None) -> list[T]:
        """Every rank's `own`, by rank. `group` is a `host_group`, by default `cpu_group`."""
        found = [own] * self["world"].size
        if self.distributed:
            dist.all_gather_object(found, own, group or self.cpu_group)
        return found

    def _axis(self, name: str, lines: list[list[int]]) -> Axis:
        own = next(line for line in lines if self.rank in line)
        group = None
        if self.distributed:
            label = name if len(lines[0]) > 1 else "alone"
            group = _group(dist.group.WORLD, label, tuple(sorted(map(tuple, lines))), None)
        return Axis(name, tuple(own), own.index(self.rank), group, self.weight_grads)

    def _device_mesh(self, kind: str, grid: torch.Tensor, names: tuple[str, ...]) -> DeviceMesh:
        groups = [group for name in names if (group := self[name].group)]
        with torch.device("cpu"):
            return DeviceMesh.from_group(groups, kind, grid, mesh_dim_names=names)


def all_lines(layout: Layout) -> dict[str, list[list[int]]]:
    """The groups of ranks along each dimension, "world", and "ends": the first and last of `pp`."""
    dense, expert = _grids(layout)
    lines = {"world": [dense.flatten().tolist()]}
    for name in (*DENSE, *EXPERT[1:], *JOINT):
        along = name.split("_")
        grid, dims = (dense, DENSE) if along[0] in DENSE else (expert, EXPERT)
        across = " ".join(dim for dim in dims if dim not in along)
        pattern = f"{' '.join(dims)} -> ({across}) ({' '.join(along)})"
        lines[name] = rearrange(grid, pattern).tolist()
    lines["ends"] = [sorted({line[0], line[-1]}) for line in lines["pp"]]
    lines["ends"] += [[rank] for line in lines["pp"] for rank in line[1:-1]]
    if (near := ranks_together(layout)) < layout.ep * layout.expert_tp:
        by_node = expert.view(-1, layout.ep * layout.expert_tp // near, near)
        for name, grid in zip(HOPS, (by_node.mT, by_node), strict=True):
            lines[name] = grid.flatten(0, 1).tolist()
    return lines


def _grids(layout: Layout) -> tuple[torch.Tensor, torch.Tensor]:
    world = torch.arange(layout.least_world_size, device="cpu")
    dense = world.view(layout.pp, -1, layout.cp, layout.tp)
    return dense, world.view(layout.pp, -1, layout.ep, layout.expert_tp)


@lru_cache(maxsize=1024)
def _group(
    world: object, name: str, lines: tuple[tuple[int, ...], ...], backend: str | None
) -> dist.ProcessGroup:
    """Made once for each `world`, by all its ranks together: NCCL never frees a communicator."""
    members, timeout = [list(line) for line in lines], default_timeout()
    with single_threaded_gloo():
        own, _ = dist.new_subgroups_by_enumeration(members, timeout, backend, group_desc=name)
    return own
