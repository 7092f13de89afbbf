"""Where a kernel is launched: on a GPU, in the interpreter, or nowhere for a tensor without data.

Every op has one form, which makes it its own fake:

    @custom_op("name")
    def name(x):
        out = x.new_empty(...)
        if target := target_of(x):
            target.launch(kernel, programs, x, out)
        return out
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
import triton
from torch import Tensor

from dsv3_kernels import interpreter, launcher, tuning
from dsv3_kernels.contracts import FLOATS
from dsv3_kernels.registration import Op

Choice = TypeVar("Choice")
INTERPRETED = triton.knobs.runtime.interpret
TRITON_VERSION = tuple(map(int, re.findall(r"\d+", triton.__version__)[:3]))
if INTERPRETED:
    interpreter.repair()


@dataclass(frozen=True)
class Target:
    """The interpreter, and the base of the others. It pays by the program, so takes big blocks."""

    arch: int = 0  # 90 for sm_90
    processors: int = 3
    block: int = 2**16  # The elements that one program of a memory-bound kernel takes.

    def launch(self, kernel: Any, programs: int, *args: Any, **options: Any) -> None:
        """Grids have one axis, as CUDA stops the other two at 65,535."""
        if programs:
            kernel[(programs,)](*args, **options)

    def choose(
        self, key: tuple, choices: Sequence[Choice], trial: Callable[[Choice], None]
    ) -> Choice:
        """The fastest choice for the problem that `key` names. `trial` must be safe to repeat."""
        return choices[0]

    def rectangle(self, width: int) -> tuple[int, int]:
        """The rows and columns of a block, for a memory-bound kernel over rows of `width`."""
        columns = min(power_of_two(width), self.block // 4)
        return self.block // columns, columns


@dataclass(frozen=True)
class Gpu(Target):
    block: int = 2**12
    index: int = 0
    name: str = ""

    def launch(self, kernel: Any, programs: int, *args: Any, **options: Any) -> None:
        if torch.cuda.current_device() != self.index:
            with torch.cuda.device(self.index):  # Triton uses the current GPU, not the tensors'.
                self.launch(kernel, programs, *args, **options)
        elif programs:
            launcher.launch(kernel, self.index, programs, args, options)

    def choose(
        self, key: tuple, choices: Sequence[Choice], trial: Callable[[Choice], None]
    ) -> Choice:
        key = self.name, *key
        if (index := tuning.settled(key, choices)) is not None:
            return choices[index]
        with torch.cuda.device(self.index):
            capturing = torch.cuda.is_current_stream_capturing()
            return tuning.fastest(key, choices, trial, may_time=not capturing)


_pinned: ContextVar[Target | None] = ContextVar("pinned", default=None)


@contextmanager
def pinned(target: Target) -> Iterator[None]:
    """Send this thread's launches to `target`: to compile for a GPU, or interpret its tiles."""
    token = _pinned.set(target)
    try:
        yield
    finally:
        _pinned.reset(token)


def target_of(x: Tensor) -> Target | None:
    """Where to launch for `x`; None if it is a meta or a fake tensor."""
    if target := _pinned.get():
        return target
    if x.untyped_storage().device.type == "meta":
        return None
    if INTERPRETED:
        return Target()
    device = x.device
    if reason := _refusal(device.type, device.index):
        raise ValueError(reason)
    return _gpu(device.index)


def supports(device: torch.device | str) -> bool:
    """Whether the compiled kernels run on `device`."""
    return refusal(torch.device(device)) is None


def refusal(device: torch.device) -> str | None:
    """Why the compiled kernels don't run on `device`, and what to do; None if they do."""
    return _refusal(device.type, device.index)


@torch.compiler.assume_constant_result
def _refusal(kind: str, index: int | None) -> str | None:
    if kind != "cuda":
        return (
            f"The Triton kernels need a CUDA GPU of sm_80 or later, and this tensor is on {kind}. "
            f"Move it, or set TRITON_INTERPRET=1 before Triton is first imported to run them "
            f"slowly on the CPU."
        )
    if torch.version.hip or not (torch.cuda.is_initialized() or torch.cuda.is_available()):
        return "The Triton kernels need an NVIDIA GPU, and there is none. Use the torch backend."
    gpu = _gpu(torch.cuda.current_device() if index is None else index)
    if gpu.arch < 80:
        return (
            f"The Triton kernels need a GPU of sm_80 or later, and the {gpu.name} is "
            f"sm_{gpu.arch}. Use the torch backend."
        )
    if gpu.arch >= 100 and TRITON_VERSION < (3, 7, 1):
        return (
            f"Triton {'.'.join(map(str, TRITON_VERSION))} leaves out a memory fence before the "
            f"tensor cores read, which has given wrong results on Blackwell GPUs, and the "
            f"{gpu.name} (sm_{gpu.arch}) is one. Upgrade Triton to 3.7.1 or later, or use the "
            f"torch backend."
        )
    return None


@cache
def _gpu(index: int) -> Gpu:
    gpu = torch.cuda.get_device_properties(index)
    return Gpu(10 * gpu.major + gpu.minor, gpu.multi_processor_count, index=index, name=gpu.name)


def custom_op(name: str, mutates: tuple[str, ...] = ()) -> Callable[[Callable], Op]:
    """Register a function as torch.ops.dsv3.<name>, and as that op's fake."""
    return lambda function: Op(name, function, mutates)


def check_floats(*tensors: Tensor) -> None:
    for x in tensors:
        if x.dtype not in FLOATS:
            raise ValueError(f"This kernel takes float32, float16 or bfloat16, not {x.dtype}")


def dot_precision() -> str:
    """How `tl.dot` treats float32. Triton's default is TF32; this follows torch's setting."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def strided(x: Tensor) -> tuple:
    """A kernel argument: the pointer, then each stride."""
    return (x, *x.stride())


def cdiv(a: int, b: int) -> int:
    """triton.cdiv, for symbolic sizes too."""
    return (a + b - 1) // b


def power_of_two(n: int) -> int:
    """The least one that holds `n`. For 0 that is 1, where triton.next_power_of_2 gives 0."""
    return 1 << max(n - 1, 0).bit_length()
