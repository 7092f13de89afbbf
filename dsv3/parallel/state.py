"""What `parallelize` leaves on a model, for the code that trains, saves or runs it."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from dsv3.errors import UsageError
from dsv3.model.roles import Role
from dsv3.parallel.layout import Layout
from dsv3.parallel.mesh import Axis, Mesh
from dsv3.stages import Stage
from dsv3.torch_private import uncompiled

EMBEDDING = "model.embed_tokens.weight"


@dataclass(frozen=True)
class Parallel:
    layout: Layout  # With `dp` and `etp` filled in.
    mesh: Mesh
    stages: list[Stage]  # Of all ranks, in the model's order.
    dtype: torch.dtype | None = None  # Under ZeRO-3, what the float32 shards are gathered as.
    embedding_copied: bool = False  # The last stage has its own, for a tied head or prediction.
    roles: dict[str, Role] = field(default_factory=dict)  # Of the whole model, before it was cut.
    loss_names: tuple[str, ...] = ()  # Of its auxiliary losses, on any stage.
    # The plans fill in these: users' wrappers that each `tp` rank runs whole for a part of the
    # result, modules under torch's own styles, and the weights whose `tp` copies' gradients add up.
    in_wrappers: set[nn.Module] = field(default_factory=set)
    on_dtensors: set[nn.Module] = field(default_factory=set)
    summed_over_tp: set[str] = field(default_factory=set)  # For routed experts, over `etp`.
    # An adapter's factors that stay whole beside a split weight, and get a part of their gradient.
    beside_shards: set[tuple[nn.Module, str]] = field(default_factory=set)

    @property
    def distributed(self) -> bool:
        return self.mesh.distributed

    @property
    def own_stages(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.rank == self.mesh["pp"].index]

    @property
    def sequence_axis(self) -> Axis:
        """The ranks that split a sequence between the attention and the MLP."""
        return self.mesh["tp"] if self.layout.sp else self.mesh.alone

    def gradient_axis(self, name: str, weight: Tensor) -> Axis:
        """The ranks that hold the same shard and saw other tokens, so that their gradients add up.

        Under ZeRO-3, `fully_shard` sums over the data-parallel ones, and this is what remains.
        """
        over_tp = name in self.summed_over_tp
        data, tensor = ("edp", "etp") if self.roles.get(name, Role()).expert else ("dp_cp", "tp")
        if self.layout.zero == 3:
            return self.mesh[tensor] if over_tp else self.mesh.alone
        return self.mesh[f"{data}_{tensor}" if over_tp else data]

    def repeated(self, name: str, weight: Tensor) -> bool:
        """Whether several `tp` ranks each work out this weight's whole gradient and update."""
        return self.layout.tp > 1 and name not in self.summed_over_tp and _whole_over_tp(weight)

    def copy_axis(self, name: str) -> Axis:
        """The pipeline ranks that hold this weight."""
        return self.mesh["ends"] if self.embedding_copied and name == EMBEDDING else self.mesh.alone

    def owns(self, name: str, tensor: Tensor, sliced: bool = False) -> bool:
        """Whether this rank is the first of those that hold the same values of `tensor`.

        `sliced` asks about its master weights under ZeRO-1, which the gradient axis divides.
        """
        if not isinstance(tensor, DTensor):
            return self.mesh["dp_cp_tp"].index == 0
        copies = [self.copy_axis(name)]
        if not sliced:
            copies.append(self.gradient_axis(name, tensor))
        if self.repeated(name, tensor):
            copies.append(self.mesh["tp"])
        return not any(axis.index for axis in copies)


def _whole_over_tp(weight: Tensor) -> bool:
    return isinstance(weight, DTensor) and weight.placements[-1].is_replicate()


def parallel_of(model: Any) -> Parallel:
    """A model that was never parallelized is one rank with one stage."""
    if hasattr(model, "parallel"):
        return model.parallel
    layout = Layout(dp=1, etp=1)
    return Parallel(layout, Mesh(layout, "cpu"), [Stage.whole(model.config)])


def require_known_weights(model: nn.Module) -> None:
    """Refuse weights that `parallelize` didn't place, since nothing would sum their gradients."""
    model = uncompiled(model)
    parallel = parallel_of(model)
    for name, p in model.named_parameters():
        if isinstance(p, DTensor) and not parallel.distributed:
            raise UsageError(
                f"{name} was sharded by torch's own fully_shard or parallelize_module. Use "
                "dsv3.parallelize instead: Layout(zero=3) is FSDP, and plan= takes torch's styles."
            )
        if parallel.distributed and not (name in parallel.roles and isinstance(p, DTensor)):
            raise UsageError(
                f"{name} was added or renamed after parallelize, so the ranks would not keep it "
                "equal. Add your modules before parallelize."
            )
    if parallel.dtype is None and any(isinstance(m, FSDPModule) for m in model.modules()):
        raise UsageError("fully_shard can't follow parallelize. Use Layout(zero=3), which is FSDP.")


def compute_dtype(model: nn.Module) -> torch.dtype:
    return parallel_of(model).dtype or next(model.parameters()).dtype
