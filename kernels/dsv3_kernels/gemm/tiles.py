"""The tiles that each architecture tries, for few or many rows an expert."""

from collections.abc import Container, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from dsv3_kernels.target import Target, dot_precision, power_of_two

GATED_SLICE = 32  # SwiGLU and its gradient hold several values for each output.
FEW_ROWS, SOME_ROWS = 12, 96  # The most rows an expert for the tiles FEW, and for SOME.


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
        registers = 2**16 // (32 * self.warps * self.residents) // 8 * 8  # A thread's share.
        return {
            "BM": self.m,
            "BN": self.n,
            "BK": self.k,
            "BS": self.slice,
            "PRECISION": "ieee" if self.tma else dot_precision(),  # No TMA tile takes float32.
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


def candidates(
    target: Target,
    operands: Sequence[Tensor],
    rows_each: float,
    *,
    sums_rows: bool = False,
    may_flatten: bool = False,
) -> tuple[Tile, ...]:
    """The tiles worth timing. Row counts fall in three ranges, and compile once for each.

    Only a loop with one product may be flattened: with two, ptxas waits after every MMA.
    """
    if not target.arch:  # The interpreter pays for each step and for each element.
        rows = min(max(power_of_two(int(2 * rows_each)), 32), 256)
        m, k = (512, rows) if sums_rows else (rows, 512)
        return (Tile(m, 512, k, 4, 1, slice=512),)
    if operands[0].itemsize != 2 or not all(map(is_aligned, operands)):
        return tuple(GENERAL)
    family = family_of(target, MANY)
    if rows_each > SOME_ROWS:
        tiles = MANY[family]
    elif sums_rows:
        tiles = SHORT
    else:
        tiles = SOME if rows_each > FEW_ROWS else FEW
    return _offered(tuple(tiles), family >= 90, may_flatten)


@lru_cache(64)
def _offered(tiles: tuple[Tile, ...], tma: bool, may_flatten: bool) -> tuple[Tile, ...]:
    return tuple(tile._replace(tma=tma) for tile in tiles if may_flatten or not tile.flatten)


def family_of(target: Target, listed: Container[int]) -> int:
    """Whose tiles to use. GPUs that aren't listed, as sm_120, have sm_89's small shared memory."""
    if target.arch // 10 == 10:
        return 100
    return target.arch if target.arch in listed else 89


def is_aligned(x: Tensor) -> bool:
    """Whether TMA, and Triton's 16-byte copies, can move blocks of rows [M, K] or weights."""
    shape, strides = x.shape, x.stride()
    if len(strides) == 2:
        width, inner, outer, middle = shape[1], strides[1], strides[0], strides[0]
    elif strides[1] == 1:  # Transposed weights.
        width, (outer, inner, middle) = shape[1], strides
    else:
        width, (outer, middle, inner) = shape[2], strides
    whole = (width | outer | middle | x.data_ptr()) % 16 == 0
    return whole and inner == 1 and outer > 0 and middle > 0 and 0 not in shape
