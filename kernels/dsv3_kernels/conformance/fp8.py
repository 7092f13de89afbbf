"""The cases of `quantize_fp8` and `grouped_mm_fp8`, and their definitions."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv3_kernels.conformance.case import Arguments, Case, Draw, Forms, Results, Size, rounded_up
from dsv3_kernels.conformance.grouped import GroupedMm, products, spans, summed
from dsv3_kernels.conformance.tolerance import FLOAT32, Expected, exactly, precision_of
from dsv3_kernels.fp8.formats import BLOCKS, COLUMNS, E4M3, LARGEST, LEAST_SCALE, ROWS, TILE, tiles

# A GPU's tensor cores keep about 14 bits of an FP8 sum within a step, and cut off the rest.
TENSOR_CORES = 2.0**-9
_TILINGS = {ROWS: "rows", COLUMNS: "columns", BLOCKS: "blocks"}


def spread(scales: Tensor, tile: tuple[int, int], like: Tensor) -> Tensor:
    """Each element's scale."""
    each = scales.double().repeat_interleave(tile[0], -2).repeat_interleave(tile[1], -1)
    return each[..., : like.shape[-2], : like.shape[-1]]


def _cast(x: Tensor) -> Tensor:
    return x.clamp(-LARGEST, LARGEST).float().to(E4M3).double()


@dataclass(frozen=True, kw_only=True)
class QuantizeFp8(Case):
    rows: int = 128
    columns: int = 256
    stack: int = 0  # A leading dimension, or 0 for none.
    tile: tuple[int, int] = ROWS
    power_of_two: bool = False
    groups: tuple[int, ...] = ()  # For tiles of columns. Rows past them hold NaN.
    values: str = "normal"

    POSITIONAL = 2
    OPTIONAL = ("power_of_two", "offsets")
    SIZES = {
        "columns": Size("columns"),
        "groups": Size("rows in a group", 0),
        "rows": Size("rows"),
        "stack": Size("matrices", 0, tiled=False),
    }
    CAUSES = {
        "groups": "Groups are misplaced: each starts a tile of its own, and gaps hold zeros.",
        "stack": "Leading dimensions are mishandled.",
        ("tile", COLUMNS): "Tiles of 128×1 are mishandled.",
        ("tile", BLOCKS): "Tiles of 128×128 are mishandled.",
        "power_of_two": "With power_of_two, a scale is the least power of two that holds its tile.",
        ("values", "zeros"): "A tile of zeros is divided by a scale of zero.",
        ("values", "wide"): "Outliers or tiny values overflow, underflow or are clamped.",
        ("values", "ties"): "Values halfway between two codes must round to the even one.",
        ("values", "nan"): "A NaN is hidden, or leaves its tile.",
        ("values", "inf"): "An infinity is hidden, or leaves its tile.",
    }

    def valid(self) -> bool:
        fits = not self.stack if self.tile == COLUMNS else not self.groups
        return fits and sum(self.groups) <= self.rows and super().valid()

    def at_model_widths(self) -> Iterator[Self]:
        yield self.but(columns=rounded_up(TILE, self.columns))

    def arguments(self, draw: Draw) -> Arguments:
        shape = (self.stack,) * bool(self.stack) + (self.rows, self.columns)
        x, kind = draw.normal(*shape) * draw.normal(*shape[:-1], 1).exp(), torch.finfo(self.dtype)
        if self.values == "zeros":
            x[..., :TILE, :TILE] = 0
        elif self.values == "wide":
            x = draw.normal(*shape) * (3 * draw.normal(*shape)).exp().clamp(max=1e3)
            x[..., :TILE, TILE : 2 * TILE] *= 2.0**-24
            x[..., TILE:, :TILE] = kind.tiny * x[..., TILE:, :TILE].clamp(-1, 1) / 8
            x[..., :1, :1] = kind.max / 2
        elif self.values == "ties":  # Every scale is 1, and every code and midpoint appears.
            codes = torch.arange(127, dtype=torch.uint8).view(E4M3).float()
            points = torch.cat([codes, (codes[1:] + codes[:-1]) / 2])
            x = points[draw.integers(0, len(points), *shape)] * x.sign()
            x[..., ::TILE] = x[..., ::TILE, :] = LARGEST
        elif self.values in ("nan", "inf"):
            x[..., :1, -1:] = torch.nan if self.values == "nan" else -torch.inf
        offsets = None
        if self.groups:
            offsets, x[sum(self.groups) :] = torch.tensor(self.groups).cumsum(0).int(), torch.nan
        options = {"power_of_two": self.power_of_two, "offsets": offsets}
        return {"x": x.to(self.dtype), "tile": self.tile} | options

    def _spaced(self, given: Arguments) -> Tensor:
        """x in the places that its values take."""
        x = given["x"].double()
        if self.tile != COLUMNS:
            return x
        if not self.groups:
            return F.pad(x, (0, 0, 0, -len(x) % TILE))
        out = x.new_zeros((len(x) // TILE + len(self.groups)) * TILE, x.shape[1])
        for e, rows in enumerate(spans(given["offsets"])):
            out[(rows.start // TILE + e) * TILE :][: rows.stop - rows.start] = x[rows]
        return out

    def outputs(self, given: Arguments) -> Forms:
        *outer, rows, columns = shape = tuple(self._spaced(given).shape)
        grid = *outer, -(-rows // self.tile[0]), -(-columns // self.tile[1])
        return {"values": (shape, E4M3), "scales": (grid, torch.float32)}

    def expect(
        self, given: Arguments, found: Results, upstream: Tensor | None
    ) -> dict[str, Expected]:
        """A division may be a product with a reciprocal, so near a midpoint either code passes."""
        x, (down, across), own = self._spaced(given), self.tile, found["scales"].double()
        padded = F.pad(x.abs(), (0, -x.shape[-1] % across, 0, -x.shape[-2] % down))
        grid = padded.view(*own.shape[:-1], down, own.shape[-1], across)
        least, slack = grid.amax((-3, -1)) / LARGEST, 4 * FLOAT32
        scales, precision = least.clamp(min=LEAST_SCALE), 3 * FLOAT32
        if self.power_of_two:  # A float32 logarithm may round down onto a whole number.
            lower, scales = ((scales * f).log2().ceil().exp2() for f in (1 - 64 * slack, 1))
            scales, precision = lower.where(own == lower, scales), 0.0
        scales = own.where((least == 0) & (own >= 0) & own.isfinite(), scales)
        unit = (scales * precision).where(least.isfinite(), torch.inf)

        each, codes = spread(own, self.tile, x), found["values"].double()
        exact, ratio = each.frexp().mantissa == 0.5, (x / each).where(x != 0, 0)
        low, high = (_cast(ratio.where(exact, ratio * f)) for f in (1 - slack, 1 + slack))
        values = exactly(low.where(codes == low, high))
        # A tile with a NaN or an infinity is free, so long as that element is not hidden.
        hidden = ~x.isfinite() & (codes * each).isfinite()
        values.unit[spread(least, self.tile, x).isfinite().logical_not() & ~hidden] = torch.inf
        values.value[hidden] = torch.nan
        return {"scales": Expected(scales, unit, precision), "values": values}

    def explain(self, given: Arguments, result: str, found: Tensor, wrong: Tensor) -> str:
        if result == "values" and self.values == "normal" and self.layout == "contiguous":
            return "The values are not x over its tile's scale, rounded to the nearest e4m3."
        return ""

    @classmethod
    def hazards(cls) -> Iterator[Self]:
        yield cls()
        yield cls(name="default arguments", defaults=True)
        for tile, word in _TILINGS.items():
            case = cls(tile=tile, rows=131, columns=260)
            yield case.but(name=f"{word}: odd sizes")
            yield case.but(name=f"{word}: one element", rows=1, columns=1)
            yield case.but(name=f"{word}: no rows", rows=0)
            for power_of_two in False, True:
                case, more = case.but(power_of_two=power_of_two), ", powers of two" * power_of_two
                yield case.but(name=f"{word}: tiles of zeros{more}", values="zeros")
                yield case.but(name=f"{word}: outliers and tiny values{more}", values="wide")
                yield case.but(name=f"{word}: NaN{more}", values="nan", columns=130)
                yield case.but(name=f"{word}: infinity{more}", values="inf", columns=130)
            yield case.but(name=f"{word}: ties", values="ties")
            if tile != ROWS:
                yield case.but(name=f"{word}: strides", layout="transposed")
            if tile != COLUMNS:
                yield case.but(name=f"{word}: leading dimensions", stack=3, columns=130)
        groups = 0, 130, 0, 3, 128
        yield cls(name="columns: groups", tile=COLUMNS, groups=groups, rows=270, columns=20)
        yield cls(name="long rows", rows=3, columns=4200)
        yield from cls(rows=5, stack=2).variations({"x": "far"})

    @classmethod
    def random(cls, random: Random) -> Self:
        rows, columns, tile = (
            random.randint(1, 300),
            random.randint(1, 300),
            random.choice([*_TILINGS]),
        )
        return cls(rows=rows, columns=columns, tile=tile, power_of_two=random.random() < 0.5)

    @classmethod
    def real(cls) -> Iterator[Self]:
        for tile, word in _TILINGS.items():
            yield cls(name=f"V3's {word}", rows=4096, columns=7168, tile=tile)


@dataclass(frozen=True, kw_only=True)
class GroupedMmFp8(GroupedMm):
    """`dtype` is the output's."""

    n: int = 128
    k: int = 128
    dense: bool = False  # One matrix, and no offsets.

    POSITIONAL = 5
    OPTIONAL = ("out_dtype",)
    DIFFERENTIABLE = ()
    CAUSES = GroupedMm.CAUSES | {"dense": "One matrix without offsets is mishandled."}

    def valid(self) -> bool:
        fits = not self.dense or (len(self.groups) == 1 and not self.spare)
        return fits and (not self.defaults or self.dtype == torch.bfloat16) and super().valid()

    def arguments(self, draw: Draw) -> Arguments:
        rows, experts = sum(self.groups) + self.spare, len(self.groups)
        x, w = 64 * draw.normal(rows, self.k), 64 * draw.normal(experts, self.n, self.k)
        x_scales = (draw.normal(rows, tiles(self.k)) / 2).exp() / 200
        w_scales = (draw.normal(experts, tiles(self.n), tiles(self.k)) / 2).exp() / 200
        if self.values == "positive":
            x, w = x.abs(), w.abs()
        elif self.values == "extreme":
            x, w = (4 * x).clamp(-LARGEST, LARGEST), w / 2**12  # The largest codes; subnormal ones.
            x_scales, w_scales = x_scales * 2.0**50, w_scales / 2.0**40
        elif self.values == "zeros":
            x[::2] = w[::2] = 0
        return {
            "x": self._with_nan(x).to(E4M3),
            "x_scales": self._with_nan(x_scales * self._magnitude()),
            "w": (w[0] if self.dense else w).to(E4M3),
            "w_scales": w_scales[0] if self.dense else w_scales,
            "offsets": None if self.dense else self.offsets(),
            "out_dtype": self.dtype,
        }

    def positional(self, given: Arguments) -> list[Any]:
        x, x_scales, w, w_scales, offsets = super().positional(given)
        return [(x, x_scales), (w, w_scales), offsets]

    def _numbers(self, given: Arguments, **scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        given, x, w = given | scales, given["x"].double(), given["w"].double()
        x, w = x * spread(given["x_scales"], ROWS, x), w * spread(given["w_scales"], BLOCKS, w)
        if self.dense:
            return x, w[None], torch.tensor([len(x)], device=x.device)
        return x, w, given["offsets"]

    def expect(
        self, given: Arguments, found: Results, upstream: Tensor | None
    ) -> dict[str, Expected]:
        x, w, offsets = self._numbers(given)
        precision = precision_of(self.dtype, self.k) + TENSOR_CORES * x.is_cuda
        value, squares = products(x, w, offsets), products(x**2, w**2, offsets)
        return {"output": summed(value, squares, self.dtype, precision)}

    def mistakes(self, given: Arguments, found: Results) -> Iterator[tuple[str, Results]]:
        for name in "x_scales", "w_scales":
            scales, of = given[name], name.removesuffix("_scales")
            for words, wrong in (
                (f"The scales of {of} are ignored.", torch.ones_like(scales)),
                (f"The first scale of {of} along K is used for all.", scales[..., :1]),
                (f"The first row of the scales of {of} is used for all.", scales[..., :1, :]),
                (f"The first expert's or row's scales of {of} are used for all.", scales[:1]),
            ):
                numbers = self._numbers(given, **{name: wrong.expand_as(scales)})
                yield words, {"output": products(*numbers)}
        x, w, offsets = self._numbers(given)
        yield from super().mistakes({"x": x, "w": w, "offsets": offsets}, found)

    def explain(self, given: Arguments, result: str, found: Tensor, wrong: Tensor) -> str:
        return "" if self.dense else super().explain(given, result, found, wrong)

    @classmethod
    def hazards(cls) -> Iterator[Self]:
        yield cls()
        yield cls(name="several scales", groups=(20, 13), n=256, k=384)
        yield cls(name="default arguments", defaults=True)
        yield cls(name="one matrix of 576 rows", groups=(131,), n=576, k=144, dense=True)
        yield cls(name="one matrix of odd sizes", groups=(1,), n=3, k=1025, dense=True)
        yield cls(name="one matrix and no rows", groups=(0,), dense=True)
        for case in super().hazards():
            if case.name not in ("plain", "square weights") and "over N" not in case.name:
                wide = case.layout != "contiguous" or case.calls in ("interleaved", "refilled")
                yield case.but(n=144, k=160) if wide else case

    @classmethod
    def real(cls) -> Iterator[Self]:
        yield from super().real()
        yield cls(name="V3's kv_a_proj_with_mqa", groups=(4096,), n=576, k=7168, dense=True)
