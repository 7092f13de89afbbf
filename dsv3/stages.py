"""What a pipeline asks of the model: that a rank can hold and run some of the layers."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from dsv3.config import Config


class Stage(NamedTuple):
    """The layers that run together on one rank of a pipeline. Without one, that is all of them."""

    number: int
    rank: int  # Along `pp`.
    layers: range
    first: bool  # It has the embedding.
    last: bool  # It has the final norm, the head and the prediction modules.

    @classmethod
    def whole(cls, config: Config) -> "Stage":
        return cls(0, 0, range(config.num_hidden_layers), first=True, last=True)


RunStage = Callable[[Stage, Tensor | None], Tensor]  # None stands for the tokens' embedding.


def call(layer: nn.Module, *args: Any) -> Any:
    """`operator.call`, which torch's compiler can't trace."""
    return layer(*args)


class Layers(nn.ModuleDict):
    """The layers by index, as a string or an integer. A pipeline stage holds only its own.

    As with any dict, iterating gives the keys, and `values()` the layers.
    """

    def __getitem__(self, index: str | int | slice) -> Any:
        if isinstance(index, slice):
            chosen = range(self._end())[index]
            return nn.ModuleList(self[i] for i in chosen if i in self)
        if not isinstance(index, str) and index not in self:
            raise IndexError(f"There is no layer {index} here, only {', '.join(self)}.")
        return super().__getitem__(self._key(index))

    def __setitem__(self, index: str | int, layer: nn.Module) -> None:
        super().__setitem__(self._key(index), layer)

    def __delitem__(self, index: str | int) -> None:
        super().__delitem__(self._key(index))

    def __contains__(self, index: str | int) -> bool:
        return super().__contains__(self._key(index))

    def _key(self, index: str | int) -> str:
        if isinstance(index, str):
            return index
        return str(operator.index(index) + (self._end() if index < 0 else 0))

    def _end(self) -> int:
        return max(map(int, self), default=-1) + 1
