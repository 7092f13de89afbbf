"""Compile what the real wrappers would launch on a GPU, without one, and read the machine code."""

import re
import struct
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from tempfile import NamedTemporaryFile
from typing import Any
from unittest.mock import patch

import triton
from triton.backends.compiler import GPUTarget

from dsv3_kernels.inner_loops import Loop, read_loops
from dsv3_kernels.target import INTERPRETED, Choice, Gpu, Target, pinned

# A kernel that needs more shared memory compiles without complaint, and fails when it is launched.
SHARED_LIMITS = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
TENSOR_CORE = ("HMMA", "QMMA", "HGMMA", "QGMMA", "UTCHMMA", "UTCQMMA")
COPY = ("LDGSTS", "UTMALDG", "UTMASTG", "UTMAREDG")
SHF_EXECINSTR = 4
NARROW_DOT = re.compile(r"tt\.dot .*: tensor<[\dx]+(b?f16|f8)")


@dataclass(frozen=True)
class Report:
    """One compiled kernel."""

    name: str
    target: str
    tile: str
    warps: int
    buffers: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    tensor_core: list[str]
    copy: list[str]
    loops: list[Loop]
    faults: list[str] = field(default_factory=list)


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
        builds = self.kernels.values()
        listings = _disassemble(self.arch, [_code(kernel) for kernel, _ in builds])
        return [_report(self.arch, *b, text) for b, text in zip(builds, listings, strict=True)]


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


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _code(kernel: Any) -> bytes:
    """The executable sections of a kernel's cubin, which is a 64-bit ELF file."""
    elf = kernel.asm["cubin"]
    table, entry, count = struct.unpack_from("<40xQ10xHH", elf)  # e_shoff, e_shentsize, e_shnum
    sections = [struct.unpack_from("<8xQ8xQQ", elf, table + i * entry) for i in range(count)]
    return b"".join(elf[at : at + size] for flags, at, size in sections if flags & SHF_EXECINSTR)


def _disassemble(arch: int, codes: list[bytes]) -> list[str]:
    """All in one call, as the disassembler takes as long to start as a kernel takes to compile."""
    if not codes:
        return []
    with NamedTemporaryFile(buffering=0) as file:
        file.write(b"".join(codes))
        chip = f"SM{arch}a" if arch >= 90 else f"SM{arch}"
        text = _output(triton.knobs.nvidia.nvdisasm.path, "--no-dataflow", "-b", chip, file.name)
    lines = iter(re.findall(r"/\*[\da-f]{4,}\*/.*", text))  # One for each instruction of 16 bytes.
    return ["\n".join(islice(lines, len(code) // 16)) for code in codes]


def _report(arch: int, kernel: Any, options: dict[str, Any], listing: str) -> Report:
    cubin = kernel.metadata_group[f"{kernel.name}.cubin"]
    usage = _output(triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin)
    used = {name: int(amount) for name, amount in re.findall(r"(REG|STACK):(\d+)", usage)}
    opcodes = set(re.findall(r"\b[A-Z]{4,}\b", listing))
    report = Report(
        name=kernel.name.removesuffix("_kernel"),
        target=f"sm_{arch}",
        tile="×".join(str(options[side]) for side in ("BM", "BN", "BK") if side in options),
        warps=kernel.metadata.num_warps,
        buffers=_buffers(kernel.asm["ttgir"]),
        registers=used["REG"],
        spill_bytes=used["STACK"],  # No kernel has any other use for a stack.
        shared_bytes=kernel.metadata.shared,
        tensor_core=[opcode for opcode in TENSOR_CORE if opcode in opcodes],
        copy=[opcode for opcode in COPY if opcode in opcodes],
        loops=read_loops(listing, kernel.asm["ttir"], kernel.metadata.num_warps),
    )
    if report.spill_bytes:
        report.faults.append("spills registers")
    if report.shared_bytes > SHARED_LIMITS[arch]:
        report.faults.append(f"needs over {SHARED_LIMITS[arch]} bytes of shared memory")
    if NARROW_DOT.search(kernel.asm["ttir"]):
        report.faults.extend(_gemm_faults(report, listing, options.get("BM", 0)))
    return report


def _buffers(ttgir: str) -> int:
    """The fewest steps for which any operand of a loop has room in shared memory."""
    rings = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x\w*f\d", ttgir)
    depths = [depth for depth in map(int, rings) if depth > 1]  # Stores pass through single ones.
    return min(depths) if len(depths) > 1 else 0


def _gemm_faults(report: Report, listing: str, rows: int) -> Iterator[str]:
    if not report.tensor_core:
        yield "uses no tensor cores"
    if report.buffers < 2 or not {"LDGSTS", "UTMALDG"} & set(report.copy):
        yield "its loads are not pipelined"
    if report.target == "sm_90" and rows >= 64:
        products = re.findall(r"[HQ]GMMA.*", listing)
        if not products:
            yield "uses no warpgroup MMA"
        elif report.name.startswith("fp8") and not all("E4M3" in p for p in products):
            yield "its warpgroup MMA is not FP8"
        elif len(products) > 1 and all("gsb0" in product for product in products):
            yield "waits after each warpgroup MMA"
