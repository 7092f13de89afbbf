"""Launch a kernel again with little work on the host. It leans on Triton's private names.

The first launch of each specialisation goes through Triton, which compiles and loads it. Later
ones ask Triton's own binder for the specialisation, find the loaded kernel by it, and call its
launcher with TMA descriptors that are encoded once for each address, shape and strides. Nothing
here keeps a tensor.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from inspect import getclosurevars
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.nvidia.driver import make_tensordesc_arg
from triton.tools.tensor_descriptor import TensorDescriptor

KNOWN_TRITON = triton.__version__.startswith(("3.6.", "3.7."))  # Others launch in their own way.
MOST_KERNELS, MOST_DESCRIPTORS = 2**12, 2**14
_runtime, _driver = triton.knobs.runtime, triton.runtime.driver


@dataclass(eq=False)
class _Parameter:
    """A compiled kernel's descriptor parameter."""

    place: int
    layout: dict[str, Any]  # The box, the swizzle and the element type, as compiled.
    flags: dict[str, Any]  # The descriptor's other fields, such as its padding.


class _Loaded(NamedTuple):
    compiled: Any  # It holds the source kernel, whose id is thus not given to another.
    run: Callable[..., None]  # Takes encoded descriptors.
    descriptors: list[_Parameter]  # The last first.


_loaded: dict[tuple, _Loaded | None] = {}


def launch(kernel: Any, device: int, programs: int, args: tuple, options: dict[str, Any]) -> None:
    """kernel[(programs,)](*args, **options), for `device` the current one."""
    enter, leave = _runtime.launch_enter_hook, _runtime.launch_exit_hook
    watched = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)  # As by Proton.
    if watched or _runtime.debug or kernel.pre_run_hooks or not KNOWN_TRITON:
        _through_triton(kernel, programs, args, options)
        return

    # The binder is slow on descriptors, so they are hidden from it and enter the key directly.
    places = [i for i, arg in enumerate(args) if type(arg) is TensorDescriptor]
    others, kinds = list(args), []
    for i in places:
        others[i], arg = None, args[i]
        rounds = getattr(arg, "round_f32_to_tf32", False)
        kinds.append((i, arg.base.dtype, arg.padding, rounds, *arg.block_shape))
    bound, specialization, rest = kernel.device_caches[device][-1](*others, **options)
    key = id(kernel), device, *kinds, *specialization, *rest.items()

    if (loaded := _loaded.get(key)) is None:
        compiled = _through_triton(kernel, programs, args, options)
        if len(_loaded) >= MOST_KERNELS:
            _loaded.clear()
        _loaded[key] = _take_apart(compiled, args, places)
        return

    compiled, run, descriptors = loaded
    values = list(bound.values())
    for parameter in descriptors:
        i = parameter.place
        arg = args[i]
        values[i : i + 1] = _encoded(parameter, arg.base.data_ptr(), *arg.shape, *arg.strides)
    stream = _driver.active.get_current_stream(device)
    function, metadata = compiled.function, compiled.packed_metadata
    run(programs, 1, 1, stream, function, metadata, None, None, None, *values)


def _through_triton(kernel: Any, programs: int, args: tuple, options: dict[str, Any]) -> Any:
    _ensure_context()
    return kernel[(programs,)](*args, **options)


def _ensure_context() -> None:
    """Encoding a descriptor needs a CUDA context. Autograd's thread gets one with any query."""
    torch.cuda.is_current_stream_capturing()


def _take_apart(compiled: Any, args: tuple, places: list[int]) -> _Loaded | None:
    """None if Triton must go on launching it: a descriptor is no TMA one, or came by keyword."""
    types = enumerate(compiled.src.signature.values())
    if places != [i for i, name in types if str(name).startswith("tensordesc")]:
        return None
    if not places:
        return _Loaded(compiled, compiled.run, [])
    layouts = compiled.metadata.tensordesc_meta
    if not layouts or not all(layouts):
        return None
    run = copy(compiled.run)
    run.launch = getclosurevars(run.launch).nonlocals["launcher"]  # Beneath the one that encodes.
    descriptors = []
    for i, layout in zip(places, layouts, strict=True):
        flags = {k: v for k, v in vars(args[i]).items() if k not in ("base", "shape", "strides")}
        descriptors.append(_Parameter(i, layout, flags))
    return _Loaded(compiled, run, descriptors[::-1])


@lru_cache(MOST_DESCRIPTORS)
def _encoded(parameter: _Parameter, address: int, *shape_and_strides: int) -> list:
    """The launcher's arguments for one descriptor: the CUtensorMap, its shape and its strides."""
    _ensure_context()
    rank = len(shape_and_strides) // 2
    descriptor = SimpleNamespace(
        base=SimpleNamespace(data_ptr=lambda: address),
        shape=shape_and_strides[:rank],
        strides=shape_and_strides[rank:],
        **parameter.flags,
    )
    return make_tensordesc_arg(descriptor, parameter.layout)
