"""Make Triton's CPU interpreter a fair witness of what a GPU computes.

numpy has no bfloat16 or FP8, so the interpreter keeps their bits in unsigned integers, then adds
and multiplies those integers, and truncates when it casts. It also reads and writes any address,
and runs a launch's programs in order, which hides their races.
This is the only file that touches its private names.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from dsv3_kernels.races import Access, AccessLog

AS_BITS = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}


def decode(x: Any) -> Any:
    """`x` in float32 if it is kept as bits, else as it is."""
    if x.dtype.scalar.name not in AS_BITS:
        return x
    real, _ = AS_BITS[x.dtype.scalar.name]
    return TensorHandle(torch.from_numpy(x.data.copy()).view(real).float().numpy(), tl.float32)


def encode(values: np.ndarray, dtype: Any) -> Any:
    """Round to nearest even, and in FP8 saturate, as a GPU does."""
    if dtype.name not in AS_BITS:
        return TensorHandle(values, dtype)
    real, bits = AS_BITS[dtype.name]
    wide = torch.from_numpy(values.astype(np.float32))
    if dtype.is_fp8():
        wide = wide.clamp(torch.finfo(real).min, torch.finfo(real).max)
    return TensorHandle(wide.to(real).view(bits).numpy(), dtype)


class Builder(InterpreterBuilder):
    shuffler: np.random.Generator | None = None  # Set by `shuffled`.
    writers: dict[str, int] | None = None  # Set by `refusing_races`.
    # The rest describes the launch that is running.
    extents: list[tuple[str, int, int]]  # Each tensor's argument, and its first and last address.
    order: np.ndarray
    program: int
    log: AccessLog | None

    def set_grid_dim(self, *grid: int) -> None:
        super().set_grid_dim(*grid)
        self.order = np.arange(math.prod(grid))
        while self.shuffler and len(self.order) > 1 and (np.diff(self.order) > 0).all():
            self.shuffler.shuffle(self.order)

    def set_grid_idx(self, *place: int) -> None:
        self.program = int(self.order[np.ravel_multi_index(place, self.grid_dim)])
        super().set_grid_idx(*map(int, np.unravel_index(self.program, self.grid_dim)))

    def get_bf16(self, value: float) -> Any:
        return encode(np.array([value]), tl.bfloat16)

    def cast_impl(self, src: Any, dst_type: Any) -> Any:
        if dst_type.scalar.name in AS_BITS:
            return encode(decode(src).data, dst_type.scalar)
        return super().cast_impl(decode(src), dst_type)

    def create_fp_to_fp(self, src: Any, dst_type: Any, rounding_mode: Any) -> Any:
        if rounding_mode == stock._ir.ROUNDING_MODE.RTZ:
            return super().create_fp_to_fp(src, dst_type, rounding_mode)
        return self.cast_impl(src, dst_type)

    def binary_op(self, lhs: Any, rhs: Any, op: Any) -> Any:
        result = super().binary_op(decode(lhs), decode(rhs), op).data
        return encode(result, tl.int1 if result.dtype == bool else lhs.dtype.scalar)

    def create_fma(self, x: Any, y: Any, z: Any) -> Any:
        return encode(super().create_fma(decode(x), decode(y), decode(z)).data, z.dtype.scalar)

    def create_dot(self, a: Any, b: Any, *rest: Any) -> Any:
        return super().create_dot(decode(a), decode(b), *rest)

    def create_masked_load(self, ptrs: Any, mask: Any, *rest: Any, **named: Any) -> Any:
        mask = self.checked(ptrs, mask, writes=False)
        return super().create_masked_load(ptrs, mask, *rest, **named)

    def create_masked_store(self, ptrs: Any, value: Any, mask: Any, *rest: Any) -> Any:
        return super().create_masked_store(ptrs, value, self.checked(ptrs, mask), *rest)

    def create_atomic_rmw(self, op: Any, ptrs: Any, value: Any, mask: Any, *rest: Any) -> Any:
        return super().create_atomic_rmw(op, ptrs, value, self.checked(ptrs, mask), *rest)

    def create_atomic_cas(self, ptrs: Any, *rest: Any) -> Any:
        self.checked(ptrs, np.array(True))
        return super().create_atomic_cas(ptrs, *rest)

    def create_descriptor_reduce(self, kind: Any, desc: Any, value: Any, indices: Any) -> None:
        if kind != stock._ir.DESCRIPTOR_REDUCE_KIND.ADD:
            raise NotImplementedError(f"the interpreter has no descriptor reduction {kind}")
        total = self.create_fadd(self.create_descriptor_load(desc, indices, None, None), value)
        self.create_descriptor_store(desc, total, indices)

    def checked(self, ptrs: Any, mask: Any, writes: bool = True) -> Any:
        """The mask, if every address that it lets through lies in one tensor."""
        mask = mask if isinstance(mask, TensorHandle) else TensorHandle(mask, tl.int1)
        used = ptrs.data[np.broadcast_to(mask.data, ptrs.data.shape)]
        if used.size:
            low, high = int(used.min()), int(used.max())
            names = [name for name, first, last in self.extents if first <= low and high <= last]
            if not names:
                raise IndexError("out of bounds: the access is not within one tensor argument")
            if self.log:
                width = max(ptrs.get_element_ty().primitive_bitwidth // 8, 1)
                access = Access(self.program, " or ".join(dict.fromkeys(names)), used, width)
                (self.log.writes if writes else self.log.reads).append(access)
        return mask


class Executor(GridExecutor):
    def _init_args_hst(self, *arguments: Any) -> Any:
        args, kwargs = super()._init_args_hst(*arguments)
        named = dict(zip(self.arg_names, args, strict=False)) | kwargs
        extents = [(name, *extent) for name, value in named.items() for extent in _extents(value)]
        stock.interpreter_builder.extents = extents
        return args, kwargs

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        builder, name = stock.interpreter_builder, self.fn.__name__
        builder.log = log = None if builder.writers is None else AccessLog(name)
        with np.errstate(all="ignore"):  # A GPU overflows to inf without a word.
            super().__call__(*args, **kwargs)
        if log:
            log.check()
            writers = len({write.program for write in log.writes})
            builder.writers[name] = max(builder.writers.get(name, 0), writers)


@contextmanager
def shuffled(seed: int | None) -> Iterator[None]:
    """Run each launch's programs in a random order, never the usual one; with None, in order."""
    with _setting("shuffler", None if seed is None else np.random.default_rng(seed)):
        yield


@contextmanager
def refusing_races() -> Iterator[dict[str, int]]:
    """Raise a `RaceError` after any launch whose programs race.

    It gives a table of each kernel launched, with the most programs that wrote in one launch.
    """
    writers: dict[str, int] = {}
    with _setting("writers", writers):
        yield writers


@contextmanager
def _setting(name: str, value: object) -> Iterator[None]:
    repair()
    before = getattr(stock.interpreter_builder, name)
    setattr(stock.interpreter_builder, name, value)
    try:
        yield
    finally:
        setattr(stock.interpreter_builder, name, before)


def _extents(argument: Any) -> Iterator[tuple[int, int]]:
    if isinstance(argument, tuple):
        for item in argument:
            yield from _extents(item)
    elif hasattr(argument, "base"):  # A descriptor, or a reinterpreted tensor.
        yield from _extents(argument.base)
    elif isinstance(argument, torch.Tensor) and argument.numel():
        steps = zip(argument.shape, argument.stride(), strict=True)
        last = sum((size - 1) * stride for size, stride in steps)
        yield argument.data_ptr(), argument.data_ptr() + last * argument.itemsize


def repair() -> None:
    """Install all of the above, for every kernel of this process."""
    builder = stock.interpreter_builder
    if isinstance(builder, Builder):
        return
    builder.__class__ = Builder
    # These checks double the work, and report nothing outside debug mode.
    builder.options = replace(builder.options, sanitize_overflow=False)
    stock.GridExecutor = Executor
    plain_sum, patch_language, patched = stock.ReduceOps.sum, stock._patch_lang, set()

    def total(self: Any, x: Any) -> Any:
        if x.dtype.name not in AS_BITS:
            return plain_sum(self, x)
        return plain_sum(self, x.to(tl.float32)).to(x.dtype)

    def patch_once(function: Any) -> Any:
        """The stock one walks all of triton.language on each call of a device function."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
            # Triton 3.6 calls int() on an array of one element, which numpy 2.4 refuses.
            tl.tensor.__index__ = lambda self: int(self.handle.data.item())
        return stock._LangPatchScope()

    def numpy_type(kind: Any) -> Any:
        """The stock one builds its table on each call."""
        return np.dtype(np.uint64) if kind.scalar.is_ptr() else scalar_type(kind.scalar)

    scalar_type = cache(stock._get_np_dtype)
    stock.ReduceOps.sum, stock._patch_lang, stock._get_np_dtype = total, patch_once, numpy_type
