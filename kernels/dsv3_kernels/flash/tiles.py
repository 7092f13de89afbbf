"""The tiles of the attention kernels, and how a head's width is cut into pieces."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from dsv3_kernels.gemm.tiles import family_of
from dsv3_kernels.target import Target, cdiv, dot_precision, power_of_two

LONG = 2048  # Keys.
L2_BYTES = 24 * 2**20  # What one half of an H100's cache holds.


class Widths(NamedTuple):
    """A head's own key in two pieces, the rotary key, and the values. Any may be 0."""

    first: int
    second: int
    rotary: int
    value: int

    @classmethod
    def of(cls, k: Tensor, k_rope: Tensor, v: Tensor) -> "Widths":
        plain = k.shape[-1]
        first = plain and 1 << (plain.bit_length() - 1)
        return cls(first, plain - first, k_rope.shape[-1], v.shape[-1])


class Tile(NamedTuple):
    m: int  # The rows that a program holds.
    n: int  # The rows that it streams in each step.
    warps: int
    stages: int
    apart: bool = False  # Keys' and values' gradients take a launch each, to fit the registers.
    tma: bool = False
    # Where it is not 0, nothing is held: products take this many columns at a time, and a program
    # writes at most `columns` of each piece. That fits any width and type, but repeats work.
    step: int = 0
    columns: int = 0

    @lru_cache(256)  # noqa: B019
    def blocks(self, widths: Widths) -> tuple[int, ...]:
        """The columns of each piece that one program writes."""
        whole = (width and max(power_of_two(width), 16) for width in widths)
        return tuple(min(block, self.columns or block) for block in whole)

    def parts(self, widths: Sequence[int]) -> int:
        """The programs that share a block of rows, to write pieces of these widths."""
        return max(cdiv(max(widths), self.columns), 1) if self.columns else 1

    def options(self, widths: Widths) -> dict[str, Any]:
        """KW and KB are the widths and blocks of the keys' pieces; VW and VB the values'."""
        blocks = self.blocks(widths)
        return {
            "KW": widths[:3],
            "KB": blocks[:3],
            "VW": widths[3:],
            "VB": blocks[3:],
            "BM": self.m,
            "BN": self.n,
            "STEP": self.step,
            "PRECISION": dot_precision(),
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": 255,
        }


# By kernel and architecture. The first tile of a list is the one used where timing is not allowed.
# These are for keys up to 192 wide and values up to 128, as V3's.
NARROW = {
    "forward": {
        80: [Tile(128, 32, 8, 3)],
        89: [Tile(128, 32, 8, 3)],
        90: [Tile(128, 64, 8, 4), Tile(128, 128, 8, 2), Tile(64, 64, 4, 2)],
        100: [Tile(128, 64, 8, 3)],
    },
    "query_grad": {
        80: [Tile(128, 16, 8, 3)],
        89: [Tile(64, 16, 4, 3)],
        90: [Tile(128, 64, 8, 3)],
        100: [Tile(128, 64, 8, 2)],
    },
    "key_grad": {
        80: [Tile(128, 16, 8, 3, apart=True)],
        89: [Tile(64, 16, 4, 3, apart=True)],
        90: [Tile(128, 32, 8, 4), Tile(128, 64, 8, 3, apart=True)],
        100: [Tile(128, 32, 8, 3)],
    },
    "max_logits": {
        80: [Tile(128, 64, 8, 3)],
        89: [Tile(128, 32, 8, 3)],
        90: [Tile(128, 128, 8, 3)],
        100: [Tile(128, 128, 8, 3)],
    },
}
# For keys and values up to 256 wide, as GLM's.
WIDE = {
    "forward": {
        80: [Tile(128, 32, 8, 3)],
        89: [Tile(64, 16, 4, 3)],
        90: [Tile(128, 32, 8, 4), Tile(128, 64, 8, 2)],
        100: [Tile(128, 32, 8, 3)],
    },
    "query_grad": {
        80: [Tile(128, 16, 8, 3)],
        89: [Tile(64, 16, 4, 3)],
        90: [Tile(128, 32, 8, 3)],
        100: [Tile(128, 16, 8, 3)],
    },
    "key_grad": {
        80: [Tile(128, 16, 8, 3, apart=True)],
        89: [Tile(64, 16, 4, 3, apart=True)],
        90: [Tile(128, 32, 8, 3, apart=True)],
        100: [Tile(128, 16, 8, 3, apart=True)],
    },
    "max_logits": {
        80: [Tile(128, 32, 8, 3)],
        89: [Tile(64, 32, 4, 3)],
        90: [Tile(128, 64, 8, 3)],
        100: [Tile(128, 64, 8, 3)],
    },
}
GENERAL = [Tile(32, 16, 8, 1, step=16, columns=64)]  # For float32, and odd widths and strides.


def launch_fastest(
    target: Target,
    kernel: str,
    widths: Widths,
    operands: Sequence[Tensor],
    first_keys: Tensor | None,
    run: Callable[[Tile], None],
) -> None:
    """`operands` begin with q and k. Short rows are too quick to time, and take the first tile."""
    regular = operands[0].itemsize == 2 and all(map(_is_aligned, operands))
    if not target.arch:
        run(_interpreted(kernel, operands[0].shape[1], operands[1].shape[1], widths))
        return
    tiles = _offered(family_of(target, NARROW[kernel]), kernel, widths) if regular else GENERAL
    if len(tiles) == 1 or operands[1].shape[1] < LONG:
        run(tiles[0])
    else:
        key = "attention", kernel, operands[0].dtype, widths, first_keys is None
        run(target.choose(key, tiles, run))


def _interpreted(kernel: str, queries: int, keys: int, widths: Widths) -> Tile:
    """The interpreter pays for each step and for each element, so its tile fits the problem."""
    most = min(2**20 // power_of_two(max(widths)), 2048)  # Triton's limit for a block's elements.
    down = min(max(power_of_two(queries), 16), 512, most)
    across = min(max(power_of_two(keys), 16), 2**18 // down, most)
    return Tile(across, down, 4, 1) if kernel == "key_grad" else Tile(down, across, 4, 1)


@lru_cache(256)
def _offered(family: int, kernel: str, widths: Widths) -> Sequence[Tile]:
    *keys, value = Tile(0, 0, 0, 0).blocks(widths)
    if any(width % 16 for width in widths) or max(sum(keys), value) > 256:
        return GENERAL
    table = (NARROW if sum(keys) <= 192 and value <= 128 else WIDE)[kernel]
    return tuple(tile._replace(tma=family >= 90) for tile in table[family])


def _is_aligned(x: Tensor) -> bool:
    """Whether TMA, and Triton's 16-byte copies, can move its rows."""
    shape = x.shape
    return not shape[-1] or (x.data_ptr() % 16 == 0 and _has_whole_rows(shape, x.stride()))


@lru_cache(1024)
def _has_whole_rows(shape: tuple, strides: tuple) -> bool:
    outer = zip(shape[:-1], strides[:-1], strict=True)
    return strides[-1] == 1 and all(n == 1 or (step > 0 and step % 16 == 0) for n, step in outer)


def heads_in_cache(length: int, widths: Widths, itemsize: int) -> int:
    """How many heads' programs may run side by side, with all that they stream staying in L2."""
    return max(L2_BYTES // max(length * sum(widths) * itemsize, 1), 1)
