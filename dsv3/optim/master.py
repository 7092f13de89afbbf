"""The float32 master weight of one parameter."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dsv3.torch_private import local


@dataclass(eq=False)
class Master:
    name: str
    parameter: nn.Parameter
    values: Tensor  # The local shard or, if `sliced`, a flat and perhaps empty slice of it.
    tensor: Tensor  # What the optimizer holds: a float32 parameter itself, or `wrap(values)`.
    owner: bool  # True on exactly one of the ranks that hold these same values.
    sliced: bool = False  # As under ZeRO-1.
    start: int = 0  # Where the slice starts in the flattened shard.
    edges: tuple[int, ...] = ()  # Where each rank's slice starts, and where the last one ends.

    @property
    def gradient(self) -> Tensor:
        assert self.values.grad is not None
        return self.values.grad

    def set_gradient(self, shard: Tensor) -> None:
        self.values.grad = self.own(shard)
        if not self.sliced:  # Under ZeRO-1 no rank has a parameter's whole gradient to show.
            if self.parameter.dtype != shard.dtype:
                self.parameter.grad_dtype = None
            self.parameter.grad = self.tensor.grad = self.wrap(shard)

    def clear_gradient(self) -> None:
        self.values.grad = self.tensor.grad = self.parameter.grad = None

    def own(self, shard: Tensor) -> Tensor:
        """The part that `values` stands for, of a tensor that is laid out as the parameter."""
        if not self.sliced:
            return local(shard)
        return local(shard).view(-1)[self.start : self.start + len(self.values)]

    def wrap(self, values: Tensor) -> Tensor:
        """A tensor like `values` as a DTensor like the parameter, where it can be one."""
        p = self.parameter
        if self.sliced or not isinstance(p, DTensor):
            return values
        mesh, shape, stride = p.device_mesh, p.shape, p.stride()
        return DTensor.from_local(values, mesh, p.placements, shape=shape, stride=stride)

    def adopted(self, key: str, value: Any, dtype: torch.dtype | None = None) -> Any:
        """A copy for this master of an entry in the optimizer's state for the parameter."""
        if not per_element(key, value, self.parameter):
            return copy.deepcopy(value)
        if self.sliced:
            value = self.own(value)
        return value.detach().to(dtype if value.is_floating_point() else None, copy=True)


def tags_of(parameter: Tensor) -> dict[str, Any]:
    """The attributes that a user has set on it for an optimizer to read, such as `lr_scale`."""
    return {name: value for name, value in vars(parameter).items() if not name.startswith("_")}


def per_element(key: str, value: object, weight: Tensor) -> bool:
    """Whether this entry of an optimizer's state has a value for each element of `weight`."""
    return isinstance(value, Tensor) and value.shape == weight.shape and key != "step"
