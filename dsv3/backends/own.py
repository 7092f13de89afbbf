"""A user's subclass of a backend: what it may override, and where it is refused."""

import inspect
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

import torch

import dsv3_kernels
from dsv3.backends.eager import OPERATIONS, Backend
from dsv3.errors import UsageError
from dsv3.torch_private import tracing_errors


def checked(backend: Backend) -> Backend:
    """Refuses an override that the model would not call, or could not."""
    kind, base = type(backend), backend.built_in
    own = [vars(backend), *(vars(c) for c in kind.__mro__ if c not in base.__mro__)]
    for name in dict.fromkeys(name for names in own for name in names):
        if name in OPERATIONS:
            _require_signature(backend, name)
        elif name != "name" and not name.startswith("__"):
            reserved = hasattr(base, name) or name in dsv3_kernels.__all__
            near = get_close_matches(name, OPERATIONS, 1, 0.8) if name[0] != "_" else []
            if reserved or (near and not overridden(backend)):
                hint = f"Did you mean {near[0]}?" if near else "If it is a helper, rename it."
                raise UsageError(
                    f"{kind.__name__}.{name} is not an operation that a backend can override. "
                    f"Those are {', '.join(OPERATIONS)}. {hint}"
                )
    return backend


def _require_signature(backend: Backend, name: str) -> None:
    function, wanted = getattr(backend, name), inspect.signature(getattr(Backend(), name))
    parameters = wanted.parameters.values()
    args = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
    keywords = {p.name: None for p in parameters if p.kind is p.KEYWORD_ONLY}
    try:
        inspect.signature(function).bind(*args, **keywords)
    except ValueError:  # A function written in C++ need not have a signature.
        pass
    except TypeError as error:
        call = ", ".join([*args, *(f"{keyword}=..." for keyword in keywords)])
        raise UsageError(
            f"{type(backend).__name__}.{name} can't be called as {name}({call}): {error}. "
            f"For a function that takes no self, write {name} = staticmethod(function)."
        ) from None


def overridden(backend: Backend) -> list[str]:
    return [name for name in OPERATIONS if backend.overrides(name)]


def label(backend: Backend) -> str:
    """For commands to print, as in "Mine (torch, with its own grouped_mm)"."""
    if not overridden(backend):
        return backend.built_in.name
    own = ", ".join(overridden(backend))
    return f"{type(backend).__name__} ({backend.built_in.name}, with its own {own})"


def compiled(function: Callable[..., Any], backend: Backend, **options: Any) -> Callable[..., Any]:
    """`torch.compile`. Where it fails on a user's backend, the error says what that must do."""
    graph = torch.compile(function, **options)

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return graph(*args, **kwargs)
        except tracing_errors() as error:
            cause = str(error).strip().partition("\n")[0]
            raise UsageError(
                f"compile can't trace {label(backend)} as one graph. Register your kernel with "
                f"torch.library.custom_op and a fake, or go without compile. ({cause})"
            ) from error

    return run if overridden(backend) else graph


def refuse(backend: Backend, operations: tuple[str, ...], feature: str, fix: str) -> None:
    """For a feature that does these operations in its own way."""
    for name in operations:
        if backend.overrides(name):
            raise UsageError(f"{feature} would not call {type(backend).__name__}.{name}. {fix}")
