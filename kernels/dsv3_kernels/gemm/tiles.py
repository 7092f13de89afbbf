"""The tiles that each architecture tries, for few or many rows an expert."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsv3_kernels.target import Target, power_of_two

GATED_SLICE = 32  # SwiGLU and its gradient hold several values for each output.


class Tile(NamedTuple):
    """One program computes m × n outputs at a time, summing over k in each step."""

    m: int
    n: int
    k: int
    warps: int
    stages: int  # Steps whose operands are in shared memory or on their way.
    residents: int = 1  # Programs on each processor; one's epilogue hides behind another's loop.
    slice: int = 64  # The columns that the epilogue takes at a time, to fit the registers.
    flatten: bool = False  # Load the next tile's operands during this tile's epilogue.
    tma: bool = False

    def fitted(self, n: int, k: int) -> "Tile":
        """No larger than a small problem needs."""
        n, k = min(self.n, max(power_of_two(n), 16)), min(self.k, max(power_of_two(k), 32))
        return self._replace(n=n, k=k, slice=min(self.slice, n))

    def programs(self, target: Target, tiles: int) -> int:
        return min(tiles, target.processors * self.residents)

    def options(self) -> dict[str, Any]:
        tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
        registers = 2**16 // (32 * self.warps * self.residents) // 8 * 8  # A thread's share.
        return {
            "BM": self.m,
            "BN": self.n,
            "BK": self.k,
            "BS": self.slice,
            "PRECISION": "tf32" if tf32 else "ieee",
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": registers if registers < 255 else None,
        }


# The first tile of a list is the one used where timing is not allowed.
MANY = {
    80: [Tile(128, 256, 32, 8, 4), Tile(128, 128, 64, 8, 4)],
    89: [Tile(128, 128, 64, 8, 3), Tile(128, 128, 32, 8, 4)],
    90: [
        Tile(128, 256, 64, 8, 4),
        Tile(128, 128, 64, 8, 3, residents=2),
        Tile(128, 256, 64, 8, 4, slice=128, flatten=True),
        Tile(128, 256, 64, 8, 3, slice=256, flatten=True),
    ],
    100: [
        Tile(128, 256, 64, 8, 4),
        Tile(128, 128, 64, 8, 3, residents=2),
        Tile(128, 256, 64, 8, 4, flatten=True),
    ],
}
# With few rows the weights' bytes bound the time, so narrow tiles keep every processor loading.
SOME = [Tile(64, 128, 64, 4, 3, residents=2)]
FEW = [Tile(16, 64, 128, 4, 3, residents=2)]
SHORT = [Tile(64, 128, 32, 4, 3, residents=3)]  # For a weight gradient, which sums over the rows.
GENERAL = [Tile(64, 64, 32, 8, 2)]  # For float32, and for odd sizes and strides.
INTERPRETED = [Tile(256, 256, 128, 4, 1)]


def candidates(
    target: Target,
    operands: Sequence[Tensor],
    rows_each: float,
    *,
    sums_rows: bool = False,
    may_flatten: bool = False,
) -> list[Tile]:
    """The tiles worth timing. Row counts fall in three ranges, and compile once for each.

    Only a loop with one product may be flattened: with two, ptxas waits after every MMA.
    """
    if not target.arch:
        return INTERPRETED
    if operands[0].itemsize != 2 or not all(map(is_aligned, operands)):
        return GENERAL
    # GPUs that aren't listed, as sm_86 and sm_120, have sm_89's small shared memory.
    family = 100 if target.arch // 10 == 10 else target.arch if target.arch in MANY else 89
    if rows_each > 96:
        tiles = MANY[family]
    else:
        tiles = SHORT if sums_rows else SOME if rows_each > 12 else FEW
    return [tile._replace(tma=family >= 90) for tile in tiles if may_flatten or not tile.flatten]


def is_aligned(x: Tensor) -> bool:
    """Whether TMA, and Triton's 16-byte copies, can move blocks of rows [M, K] or weights."""
    if x.ndim == 3 and x.stride(1) == 1:
        x = x.mT
    *outer, inner = x.stride()
    whole = all(n > 0 and n % 16 == 0 for n in (*outer, x.shape[-1]))
    return whole and inner == 1 and x.numel() > 0 and x.data_ptr() % 16 == 0
