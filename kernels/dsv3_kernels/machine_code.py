"""Read compiled kernels' machine code, and find what would make them fail or run slowly."""

import re
import struct
import subprocess
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice
from tempfile import NamedTemporaryFile
from typing import Any

import triton

from dsv3_kernels.inner_loops import Loop, read_loops

# A kernel that needs more shared memory compiles without complaint, and fails when it is launched.
SHARED_LIMITS = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
TENSOR_MEMORY_COLUMNS = 512  # On sm_100; needing more also fails only at launch.
TENSOR_CORE = ("HMMA", "QMMA", "HGMMA", "QGMMA", "UTCHMMA", "UTCQMMA")
COPY = ("LDGSTS", "UTMALDG", "UTMASTG", "UTMAREDG")
SHF_EXECINSTR = 4
NARROW_DOT = re.compile(r"tt\.dot .*: tensor<[\dx]+(b?f16|f8)")
# These read each step's product before the next, for a softmax, maximum or scale, so must wait.
MAY_DRAIN = "attention", "max_logits", "attend_latent", "fp8", "sparse_attention", "index_all"
ONE_STREAM = "index_all"  # It holds one operand, where the other loops load two or more.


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


def read_reports(arch: int, builds: Collection[tuple[Any, dict[str, Any]]]) -> list[Report]:
    """For each compiled kernel and the options of its launch."""
    listings = _disassemble(arch, [_code(kernel) for kernel, _ in builds])
    return [_report(arch, *build, text) for build, text in zip(builds, listings, strict=True)]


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
        buffers=_buffers(kernel.asm["ttgir"], 1 if kernel.name.startswith(ONE_STREAM) else 2),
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
    if (getattr(kernel.metadata, "tmem_size", None) or 0) > TENSOR_MEMORY_COLUMNS:
        report.faults.append(f"needs over {TENSOR_MEMORY_COLUMNS} columns of tensor memory")
    # Attention's tile for odd widths, which has a STEP, is not meant to be fast.
    if NARROW_DOT.search(kernel.asm["ttir"]) and not options.get("STEP"):
        report.faults.extend(_gemm_faults(report, listing, options.get("BM", 0)))
    return report


def _buffers(ttgir: str, streams: int) -> int:
    """The fewest steps for which any operand of a loop has room in shared memory."""
    rings = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x\d+x\d+x\w*f\d", ttgir)
    depths = [depth for depth in map(int, rings) if depth > 1]  # Stores pass through single ones.
    return min(depths) if len(depths) >= streams else 0


def _gemm_faults(report: Report, listing: str, rows: int) -> Iterator[str]:
    if not report.tensor_core:
        yield "uses no tensor cores"
    if report.buffers < 2 or not {"LDGSTS", "UTMALDG"} & set(report.copy):
        yield "its loads are not pipelined"
    if report.tensor_core and not report.loops:
        yield "its inner loop was not found"
    if report.name.startswith("fp8") and any(loop.loads for loop in report.loops):
        yield "its scales are not loaded ahead"
    if report.target == "sm_90" and rows >= 64:
        products = re.findall(r"[HQ]GMMA.*", listing)
        if not products:
            yield "uses no warpgroup MMA"
        elif report.name.startswith("fp8") and not all("E4M3" in p for p in products):
            yield "its warpgroup MMA is not FP8"
        elif len(products) > 1 and all("gsb0" in product for product in products):
            yield "waits after each warpgroup MMA"
        if not report.name.startswith(MAY_DRAIN) and any(loop.drains for loop in report.loops):
            yield "drains the tensor cores in its inner loop"
        if any(loop.mmas > (loop.needed or loop.mmas) for loop in report.loops):
            yield "its warpgroups repeat each other's MMAs"
