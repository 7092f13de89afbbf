"""The values of those meta tensors that the host reads: ids, counts and offsets."""

from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

Lazy = Callable[[], Any]


def tensors_in(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple, dict)) and value:
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found


class Values:
    """Keeps, for each storage, how to make its contents on the CPU. Few are ever asked for."""

    def __init__(self) -> None:
        self.contents: WeakKeyDictionary[Any, Lazy] = WeakKeyDictionary()

    def set(self, tensor: Tensor, make: Lazy) -> None:
        storage, view, dtype = tensor.untyped_storage(), _view(tensor), tensor.dtype
        before, size = self.contents.get(storage), storage.nbytes() // tensor.itemsize

        def contents() -> Tensor:
            flat = before().clone() if before else torch.zeros(size, dtype=dtype, device="cpu")
            flat.as_strided(*view).copy_(make().reshape(view[0]))
            return flat

        self.contents[storage] = cache(contents)

    def known(self, *values: Any) -> bool:
        return all(
            not t.is_meta or t.untyped_storage() in self.contents for t in tensors_in(values)
        )

    def get(self, value: Any) -> Lazy:
        """An operation's argument, as it would be on the CPU. Unknown tensors stand as zeros."""
        if isinstance(value, list | tuple):
            items = [self.get(item) for item in value]
            return lambda: [item() for item in items]
        if not (isinstance(value, Tensor) and value.is_meta):
            return lambda: torch.device("cpu") if isinstance(value, torch.device) else value
        contents, view, dtype = (
            self.contents.get(value.untyped_storage()),
            _view(value),
            value.dtype,
        )
        if contents is None:
            return lambda: torch.zeros((), dtype=dtype, device="cpu").expand(view[0])
        return lambda: contents().as_strided(*view).clone()

    def call(self, op: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Lazy:
        given, named = self.get(args), self.get(list(kwargs.values()))
        return cache(lambda: op(*given(), **dict(zip(kwargs, named(), strict=True))))

    def forget(self, tensor: Tensor) -> None:
        self.contents.pop(tensor.untyped_storage(), None)


def _view(tensor: Tensor) -> tuple[Any, Any, Any]:
    return tensor.size(), tensor.stride(), tensor.storage_offset()
