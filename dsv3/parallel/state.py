"""What `parallelize` leaves on a model, for the code that trains, saves or runs it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dsv3.parallel.layout import Layout
from dsv3.parallel.mesh import Axis, Mesh
from dsv3.parallel.pipeline.stages import Stage

EMBEDDING = "model.embed_tokens.weight"


@dataclass(frozen=True)
class Parallel:
    layout: Layout  # With `dp` and `etp` filled in.
    mesh: Mesh
    stages: list[Stage]  # Of all ranks, in the model's order.
    dtype: torch.dtype | None = None  # Under ZeRO-3, what the float32 shards are gathered as.
    embedding_copied: bool = False  # The last stage has its own, for a tied head or prediction.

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
        split_tokens = self.layout.sp and _whole_over_tp(weight)
        if self.layout.zero == 3:
            return self.mesh["tp"] if split_tokens else self.mesh.alone
        return self.mesh["edp" if ".experts." in name else "dp_cp_tp" if split_tokens else "dp_cp"]

    def repeated(self, weight: Tensor) -> bool:
        """Whether several `tp` ranks each work out this weight's whole gradient and update."""
        return self.layout.tp > 1 and not self.layout.sp and _whole_over_tp(weight)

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
        if self.repeated(tensor):
            copies.append(self.mesh["tp"])
        return not any(axis.index for axis in copies)


def _whole_over_tp(weight: Tensor) -> bool:
    return isinstance(weight, DTensor) and weight.placements[-1].is_replicate()


def parallel_of(model: Any) -> Parallel:
    """A model that was never parallelized is one rank with one stage."""
    if hasattr(model, "parallel"):
        return model.parallel
    layout = Layout(dp=1, etp=1)
    stage = Stage(0, 0, range(model.config.num_hidden_layers), first=True, last=True)
    return Parallel(layout, Mesh(layout, "cpu"), [stage])


def compute_dtype(model: nn.Module) -> torch.dtype:
    return parallel_of(model).dtype or next(model.parameters()).dtype
