"""The cases of `grouped_mm`, and its definition."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from typing import ClassVar, Self

import torch
from torch import Tensor

from dsv3_kernels.conformance.case import Arguments, Case, Draw, Forms, Results, Size, rounded_up
from dsv3_kernels.conformance.tolerance import Expected, precision_of, rounded

# Tokens an expert in a real layer of 256, of which 19 were used; the zeros at the end are left out.
SKEWED = (0, 872, 0, 874, 0, 876, 0, 903, 0, 906, 0, 883, 0, 887, 0, 799, 0, 888, 0, 827, 0, 803,
          2048, 480, 0, 174, 0, 52, 0, 14, 0, 2, 0, 0, 2048, 0, 0, 0, 0, 0, 2048)  # fmt: skip


def spans(offsets: Tensor) -> list[slice]:
    return [slice(*pair) for pair in pairwise([0, *offsets.tolist()])]


def products(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    out = x.new_zeros(len(x), w.shape[1])
    for weight, rows in zip(w, spans(offsets), strict=True):
        out[rows] = x[rows] @ weight.T
    return out


def summed(value: Tensor, squares: Tensor, dtype: torch.dtype, precision: float) -> Expected:
    """A partial sum is about as large as the whole, or as the root of its terms' `squares`."""
    unit = precision * squares.sqrt().maximum(value.abs())
    return rounded(value, unit, dtype, precision)._replace(unbiased=True)


@dataclass(frozen=True, kw_only=True)
class GroupedMm(Case):
    groups: tuple[int, ...] = (16, 48, 32)  # Each expert's rows.
    n: int = 48
    k: int = 32
    spare: int = 0  # Rows past the last offset.
    spare_nan: bool = False
    values: str = "normal"

    POSITIONAL = 3
    DIFFERENTIABLE: ClassVar[tuple[str, ...]] = ("x", "w")
    SIZES = {
        "k": Size("columns of x (K)"),
        "n": Size("columns of the output (N)"),
        "groups": Size("rows in a group", 0),
        "spare": Size("rows past the last offset", 0, tiled=False),
    }
    CAUSES = {
        "spare": "Rows past the last offset are mishandled: they must give zeros.",
        "spare_nan": "NaN past the last offset spreads: mask those rows, as 0 × NaN is NaN.",
        ("values", "positive"): "Lost precision: a long sum is accumulated in too few bits.",
        ("values", "extreme"): "Large or tiny values overflow, underflow or are clamped.",
        ("values", "huge"): "Huge results overflow or are clamped.",
        ("values", "tiny"): "Tiny results are flushed to zero, or lost beside a constant.",
        ("values", "nan"): "A NaN in one row is hidden, or spreads to another expert.",
        ("values", "zeros"): "Rows or weights that are all zero are mishandled.",
    }

    def at_model_widths(self) -> Iterator[Self]:
        yield self.but(n=rounded_up(128, self.n), k=rounded_up(128, self.k))

    def offsets(self) -> Tensor:
        """An odd seed turns the groups around, so that two calls' offsets differ."""
        return torch.tensor(self.groups[:: -1 if self.seed % 2 else 1]).cumsum(0).int()

    def arguments(self, draw: Draw) -> Arguments:
        x = draw.normal(sum(self.groups) + self.spare, self.k)
        w = draw.normal(len(self.groups), self.n, self.k)
        if self.values == "positive":
            x, w = x.abs() / 4, w.abs() / 4
        elif self.values == "extreme":
            factor = 2.0 ** (8 if self.dtype == torch.float16 else 40)
            x, w = x * factor, w / factor
        elif self.values == "zeros":
            x[::2] = w[::2] = 0
        x = self._with_nan(x * self._magnitude())
        return {"x": x.to(self.dtype), "w": w.to(self.dtype), "offsets": self.offsets()}

    def spoil(self, upstream: Tensor) -> Tensor:
        return self._with_nan(upstream.abs() if self.values == "positive" else upstream)

    def _magnitude(self) -> float:
        power = {"huge": 1, "tiny": -1}.get(self.values, 0)
        return 2.0 ** (power * (9 if self.dtype == torch.float16 else 50))

    def _with_nan(self, rows: Tensor) -> Tensor:
        if self.spare_nan:
            rows[sum(self.groups) :] = torch.nan
        if self.values == "nan" and len(rows):
            rows[len(rows) // 2] = torch.nan
        return rows

    def outputs(self, given: Arguments) -> Forms:
        return {"output": ((sum(self.groups) + self.spare, self.n), self.dtype)}

    def expect(
        self, given: Arguments, found: Results, upstream: Tensor | None
    ) -> dict[str, Expected]:
        x, w, offsets = given["x"].double(), given["w"].double(), given["offsets"]
        sums = {"output": (products(x, w, offsets), products(x**2, w**2, offsets), self.k)}
        if upstream is not None:
            g = upstream.double()
            d_x, squares = products(g, w.mT, offsets), products(g**2, w.mT**2, offsets)
            sums["gradient of x"] = d_x, squares, self.n
            d_w, squares = (
                torch.stack([a[rows].T @ b[rows] for rows in spans(offsets)])
                for a, b in ((g, x), (g**2, x**2))
            )
            sums["gradient of w"] = d_w, squares, max(self.groups)
        return {
            name: summed(value, squares, self.dtype, precision_of(self.dtype, length))
            for name, (value, squares, length) in sums.items()
        }

    def mistakes(self, given: Arguments, found: Results) -> Iterator[tuple[str, Results]]:
        x, w, ends = given["x"].double(), given["w"].double(), given["offsets"]
        inner, used = ends < ends[-1], ends.diff(prepend=ends[:1] * 0) > 0
        for words, weights, offsets in (
            ("A group's end is off by one row.", w, ends + inner),
            ("A group's end is off by one row.", w, (ends - inner.int()).clamp(min=0)),
            ("Empty experts are skipped, so later rows get the wrong expert's weight.",
             w[: int(used.sum())], ends[used]),
            ("Every row gets the first expert's weight.", w[:1], ends[-1:]),
            ("Rows get a neighbouring expert's weight.", w.roll(1, 0), ends),
            ("Rows get a neighbouring expert's weight.", w.roll(-1, 0), ends),
            ("The weight is read transposed, as [K, N].", w.reshape(w.mT.shape).mT, ends),
        ):  # fmt: skip
            yield words, {"output": products(x, weights, offsets)}

    def explain(self, given: Arguments, result: str, found: Tensor, wrong: Tensor) -> str:
        groups, places = spans(given["offsets"]), wrong.flatten(1).any(1).nonzero()[:, 0].tolist()
        if result == "gradient of w":
            if all(groups[e].start == groups[e].stop for e in places):
                return "An empty expert's weight gradient is not zeroed: it is stale or unwritten."
        elif places[0] >= groups[-1].stop and not self.spare_nan:
            return "Rows past the last offset are not zeroed: they are unwritten, or computed."
        return ""

    @classmethod
    def hazards(cls) -> Iterator[Self]:
        yield cls(calls="twice")
        yield cls(name="one expert", groups=(40,))
        yield cls(name="square weights", n=32)
        yield cls(name="empty experts", groups=(0, 5, 0, 3))
        yield cls(name="empty experts at the end", groups=(7, 9, 0, 0))
        yield cls(name="all rows on one expert", groups=(0, 0, 70))
        yield cls(name="no rows", groups=(0, 0))
        yield cls(name="rows past the last offset", spare=19)
        yield cls(name="NaN past the last offset", groups=(5, 7), spare=8, spare_nan=True)
        yield cls(name="all rows past the last offset", groups=(0, 0), spare=5)
        yield cls(name="tile edges of small groups", groups=(15, 16, 17, 1, 31, 32, 33, 2))
        yield cls(name="tile edges of large groups", groups=(63, 64, 65, 127, 128, 129, 257, 256))
        yield cls(name="tile edges of the columns", groups=(20, 13), n=272, k=272)
        yield cls(name="8 columns past a tile", groups=(9,), n=136, k=136)
        yield cls(name="odd sizes", groups=(1,), n=24, k=1025)
        yield cls(name="odd sizes in several groups", groups=(3, 66, 10), n=131, k=67)
        yield cls(name="single columns", groups=(1, 0, 0, 2, 1), n=1, k=1)
        for experts in 160, 600:
            groups = tuple(2 * (e % 131 == 0 or e >= experts - 2) for e in range(experts))
            yield cls(name=f"{experts} experts", groups=groups, n=16, k=16)
        skewed = tuple(-(-rows // 16) for rows in SKEWED)
        yield cls(name="skewed routing", groups=skewed, n=16, k=16)
        yield cls(name="long sums over K", groups=(24,), n=32, k=4096)
        positive = cls(groups=(24,), n=32, values="positive", calls="twice")
        yield positive.but(name="long sums of one sign over K", k=2064)
        yield positive.but(name="long sums of one sign over N", n=2064)
        yield positive.but(name="long sums of one sign over rows", groups=(2100,))
        yield cls(name="large and tiny values", values="extreme")
        yield cls(name="huge results", groups=(16, 9), values="huge")
        yield cls(name="tiny results", groups=(16, 9), values="tiny")
        yield cls(name="zero rows and weights", values="zeros")
        yield cls(name="NaN in one row", groups=(5, 7, 6), values="nan")
        yield from cls(groups=(17, 30, 9)).variations({"x": "far", "w": "far"})

    @classmethod
    def random(cls, random: Random) -> Self:
        groups = [random.choice([0, random.randint(1, 20), random.randint(1, 300)]) for _ in "1234"]
        n, k = (random.choice([16 * random.randint(1, 9), random.randint(1, 150)]) for _ in "nk")
        return cls(
            groups=(*groups, random.randint(1, 99)), n=n, k=k, spare=random.choice([0, 0, 3])
        )

    @classmethod
    def real(cls) -> Iterator[Self]:
        yield cls(name="V3's up-projection", groups=(1500, 0, 77, 2519), n=2048, k=7168)
        yield cls(name="V3's down-projection", groups=(1500, 0, 77, 2519), n=7168, k=2048)
        yield cls(name="V3 in prefill", groups=(40, 70, 0, 9), n=2048, k=7168)
        yield cls(name="V3 in decoding", groups=(3, 0, 1, 9), n=2048, k=7168)
        lite = cls(name="V2-Lite, skewed", groups=SKEWED[22:], n=1408, k=2048)
        yield lite.but(spare=77, spare_nan=True)
