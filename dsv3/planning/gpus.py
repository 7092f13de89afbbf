"""What a GPU holds, computes and sends."""

from dataclasses import dataclass, replace

GIB = 2**30
RESERVE = 0.08  # Of the memory: for the CUDA context, NCCL's buffers and fragmentation.
BEST_MATMUL = 0.8  # Of the data sheet's FLOP/s, where it has not been measured.


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: float  # GiB
    peak: float  # The data sheet's dense bfloat16 TFLOP/s
    tflops: float  # Those that the best matmul keeps up
    bandwidth: float  # GB/s to its own memory
    link: float  # GB/s each way, to the others in its node
    network: float  # GB/s each way, to other nodes
    sms: int  # Streaming multiprocessors, each of which works on one tile of a matmul
    per_node: int = 8  # Those that `link` joins
    per_host: int | None = None  # Those that one torchrun starts, if a node has several hosts
    reserve: float | None = None  # GiB
    fp8: bool = True
    triton: bool = True  # Whether our kernels run on it

    @property
    def reserve_bytes(self) -> int:
        return int(GIB * (RESERVE * self.memory if self.reserve is None else self.reserve))

    @property
    def usable_bytes(self) -> int:
        return int(GIB * self.memory) - self.reserve_bytes

    def filled(self, world_size: int) -> "Gpu":
        """With nodes that `world_size` ranks fill alike, as torchrun does."""
        per_node = _largest_divisor(world_size, self.per_node)
        per_host = _largest_divisor(per_node, self.per_host or per_node)
        return replace(self, per_node=per_node, per_host=per_host)


def _largest_divisor(number: int, limit: int) -> int:
    return max(n for n in range(1, min(number, limit) + 1) if number % n == 0)


# Up to Hopper the best matmuls reach 0.8 of the data sheet's FLOP/s. The others keep up less: those
# are the sustained figures of stas00/ml-engineering, with the B200's share for the GB200.
# Copies reach 0.9 of the data sheet's bandwidth.
# Links are the data sheet's, with the network port that the maker's own systems give each GPU.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("a100", 80, 312, 250, 1800, 300, 25, 108, fp8=False),
        Gpu("h100", 80, 989, 800, 3000, 450, 50, 132),
        Gpu("h800", 80, 989, 800, 3000, 200, 50, 132),
        Gpu("h200", 140, 989, 800, 4300, 450, 50, 132),
        Gpu("h20", 96, 148, 120, 3600, 450, 50, 78),
        Gpu("b200", 179, 2250, 1440, 7200, 900, 50, 148),
        Gpu("gb200", 185, 2500, 1600, 7200, 900, 50, 152, per_node=72, per_host=4),
        Gpu("b300", 268, 2250, 1520, 7200, 900, 100, 148),
        Gpu("mi300x", 192, 1307, 620, 4800, 448, 50, 304, triton=False),
    )
}
