"""Compile what the real wrappers would launch on a GPU, without one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from dsv3_kernels.machine_code import Report, read_reports
from dsv3_kernels.target import INTERPRETED, Choice, Gpu, Target, pinned


@dataclass(frozen=True)
class Compiler(Target):
    """A target that compiles each launch, and each choice of tile, and runs nothing."""

    processors: int = 132
    block: int = Gpu.block
    kernels: dict[str, tuple[Any, dict[str, Any]]] = field(default_factory=dict)

    def launch(self, kernel: Any, programs: int, *args: Any, **options: Any) -> None:
        if not 0 <= programs < 2**31:
            raise ValueError(f"{kernel.__name__} asks for {programs} programs, which CUDA refuses")
        if programs:
            compiled = kernel.run(*args, grid=(programs,), warmup=True, **options)
            self.kernels[compiled.hash] = compiled, options

    def choose(
        self, key: tuple, choices: Sequence[Choice], trial: Callable[[Choice], None]
    ) -> Choice:
        for choice in choices:
            trial(choice)
        return choices[0]

    def compile(self, workload: Callable[[], object]) -> None:
        """Add the kernels that `workload` launches; it should work on meta tensors."""
        if INTERPRETED:
            raise RuntimeError("Kernels can't be compiled while TRITON_INTERPRET is set")
        # Triton has no public way to take a driver back where there is no GPU.
        with patch.object(triton.runtime.driver, "_active", _Driver(self.arch)), pinned(self):
            workload()

    def reports(self) -> list[Report]:
        return read_reports(self.arch, self.kernels.values())


@dataclass(frozen=True)
class _Driver:
    """All that Triton asks of a driver in order to compile."""

    arch: int

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> "_Driver":
        return self  # The key of Triton's caches, so it must differ between architectures.

    def get_current_stream(self, device: object) -> None:
        return None
