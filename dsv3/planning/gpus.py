"""What a GPU holds, computes and sends."""

from dataclasses import dataclass

GIB = 2**30
RESERVE = 0.08  # Of the memory: for the CUDA context, NCCL's buffers and fragmentation.


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: float  # GiB
    tflops: float  # Dense bfloat16
    bandwidth: float  # GB/s to its own memory
    link: float  # GB/s each way, to the others in its node
    network: float  # GB/s each way, to other nodes
    per_node: int = 8
    reserve: float | None = None  # GiB
    fp8: bool = True

    @property
    def reserve_bytes(self) -> int:
        return int(GIB * (RESERVE * self.memory if self.reserve is None else self.reserve))

    @property
    def usable_bytes(self) -> int:
        return int(GIB * self.memory) - self.reserve_bytes


# The best matmuls reach 0.8 of the data sheet's FLOP/s, and copies 0.9 of its bandwidth; these
# are those shares. Links are the data sheet's, with one InfiniBand port for each GPU.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("a100", 80, 250, 1800, 300, 25, fp8=False),
        Gpu("h100", 80, 800, 3000, 450, 50),
        Gpu("h800", 80, 800, 3000, 200, 50),
        Gpu("h200", 140, 800, 4300, 450, 50),
        Gpu("b200", 179, 1800, 7200, 900, 50),
    )
}
