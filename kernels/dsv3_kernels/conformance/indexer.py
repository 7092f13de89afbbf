"""The cases of `index_topk`, and its definition."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from random import Random
from typing import Self

import torch
from torch import Tensor

from dsv3_kernels.conformance.case import Arguments, Case, Draw, Forms, Results, Size
from dsv3_kernels.conformance.tolerance import Expected, exactly, precision_of

EXACT = "ties", "neighbours"  # Values whose scores are exact in float32, in any order of summing.


@dataclass(frozen=True, kw_only=True)
class IndexTopk(Case):
    batch: int = 1
    heads: int = 4
    queries: int = 16
    prefix: int = 16  # The keys before the first query's own.
    width: int = 16
    top_k: int = 8
    first: bool = False  # Whether first_keys is given.
    last: bool = False
    values: str = "normal"

    POSITIONAL = 4
    OPTIONAL = ("first_keys", "last_keys")
    SIZES = {
        "batch": Size("sequences", tiled=False),
        "queries": Size("queries"),
        "top_k": Size("chosen keys"),
        "prefix": Size("keys before the first query", 0),
        "heads": Size("heads"),
        "width": Size("columns"),
    }
    CAUSES = {
        ("values", "ties"): "Ties must go to the lower index, and -0.0 equals 0.0.",
        ("values", "neighbours"): "Scores that differ in their last bit are taken for a tie.",
        ("values", "close"): "Lost precision: scores are summed or compared in too few bits.",
        ("values", "negative"): "Negative scores lose to the mask: mask with -inf, not 0.",
        ("values", "huge"): "Huge scores overflow, or lose to a finite mask.",
        ("values", "nan"): "A NaN score must win, so that it shows.",
        ("values", "hidden nan"): "Keys that no query sees are read, and their NaN wins.",
        "first": "first_keys is mishandled.",
        "last": "last_keys is mishandled.",
        "batch": "With several sequences, one is misaddressed.",
    }

    def at_model_widths(self) -> Iterator[Self]:
        yield self.but(width=128)
        yield self.but(width=128, heads=64)

    def arguments(self, draw: Draw) -> Arguments:
        rows, keys = (self.batch, self.queries), self.prefix + self.queries
        shapes = (
            (*rows, self.heads, self.width),
            (self.batch, keys, self.width),
            (*rows, self.heads),
        )
        q, k, weights = (draw.normal(*shape) for shape in shapes)
        if self.values == "ties":
            q, k, weights = (draw.integers(-2, 3, *shape).float() for shape in shapes)
            k[:, 3 : max(keys - 10, 0)] = k[:, :1]
        elif self.values == "neighbours":  # One head's score is 1 + n·2⁻²³, or its negative.
            q, k, steps = q * 0, k * 0, draw.integers(0, 8, self.batch, keys)
            q[:, :, 0, 0], k[..., 0], weights = 1, 1, weights.sign()
            q[:, :, 0, -1], k[..., -1] = 2.0**-12, steps * 2.0**-11
        elif self.values == "close":
            k = k[:, :1] + k / 64
        elif self.values in ("negative", "huge"):
            factor = 1 if self.values == "negative" else 300
            q, k, weights = q * factor, k * factor, -weights.abs() * factor**2
        elif self.values == "nan":
            k[:, 1::7] = torch.nan
        own = torch.arange(self.prefix, keys).expand(rows)
        last = (draw.uniform(*rows) * keys).int() if self.last else None
        first = (draw.uniform(*rows) * (own + 1)).int() if self.first else None
        given: Arguments = {"q": q.to(self.dtype), "k": k.to(self.dtype), "weights": weights}
        given = given | {"top_k": self.top_k, "first_keys": first, "last_keys": last}
        if self.values == "hidden nan":
            given["k"][~self._seen(given).any(1)] = torch.nan
        return given

    def outputs(self, given: Arguments) -> Forms:
        slots = min(self.top_k, self.prefix + self.queries)
        return {"indices": ((self.batch, self.queries, slots), torch.int32)}

    def _seen(self, given: Arguments, ahead: int = 0, behind: int = 0) -> Tensor:
        keys = torch.arange(self.prefix + self.queries, device=given["q"].device)
        first, last = given["first_keys"], given["last_keys"]
        last = keys[self.prefix :].expand(self.batch, -1) if last is None else last
        return (keys <= last[..., None] + ahead) & (
            keys + behind >= (0 if first is None else first[..., None])
        )

    def _dots(self, given: Arguments) -> Tensor:
        return torch.einsum("bshd,btd->bsht", given["q"].double(), given["k"].double())

    def _best(self, scores: Tensor, seen: Tensor) -> Tensor:
        scores, keys = scores.nan_to_num(inf, inf).where(seen, -inf), seen.shape[2]
        best = scores.argsort(dim=-1, descending=True, stable=True)[..., : self.top_k]
        best = best.where(seen.gather(2, best), keys).sort().values
        return best.where(best < keys, -1)

    def expect(
        self, given: Arguments, found: Results, upstream: Tensor | None
    ) -> dict[str, Expected]:
        precision = precision_of(torch.float32, self.width + self.heads)
        return {"indices": exactly(self._choice(given, found["indices"].long(), precision))}

    def _choice(self, given: Arguments, own: Tensor, precision: float) -> Tensor:
        """The right one, or the function's own where `precision` can't tell the two apart."""
        weights, seen = given["weights"].double(), self._seen(given)
        scores = torch.einsum("bsh,bsht->bst", weights, self._dots(given).relu())
        right = self._best(scores, seen)
        if self.values in EXACT or not right.numel():
            return right
        sizes = self._dots({name: given[name].abs() for name in "qk"})
        slack = torch.einsum("bsh,bsht->bst", weights.abs(), sizes).nan_to_num(0)
        # If any scores within the slack make its choice the best, then these do.
        places = own.where((own >= 0) & (own < seen.shape[2]), -1) + 1
        taken = seen.new_zeros(*seen.shape[:2], seen.shape[2] + 1).scatter(2, places, True)[..., 1:]
        slack = slack * precision + 2.0**-126
        nearest = self._best(scores + slack.where(taken, -slack), seen)
        return nearest.where((nearest == own).all(2, True), right)

    def mistakes(self, given: Arguments, found: Results) -> Iterator[tuple[str, Results]]:
        dots, weights, seen = self._dots(given), given["weights"][..., None], self._seen(given)
        scores = (weights * dots.relu()).sum(2)
        for words, wrong, mask in (
            ("The ReLU is left out.", (weights * dots).sum(2), seen),
            ("The ReLU comes after the weights, not before.", (weights * dots).relu().sum(2), seen),
            ("The heads' weights are left out.", dots.relu().sum(2), seen),
            ("The last key is off by one: a query sees one more.", scores, self._seen(given, 1)),
            ("The last key is off by one: a query misses it.", scores, self._seen(given, -1)),
            ("The first key is off by one.", scores, self._seen(given, behind=1)),
            ("The first key is off by one.", scores, self._seen(given, behind=-1)),
            ("The causal mask starts at the top left, but the queries are the last positions.",
             scores, self._seen(given, -self.prefix)),
        ):  # fmt: skip
            yield words, {"indices": self._best(wrong, mask)}

    def explain(self, given: Arguments, result: str, found: Tensor, wrong: Tensor) -> str:
        keys, seen = self.prefix + self.queries, self._seen(given).sum(2, True)
        if not (wrong & (torch.arange(found.shape[2], device=found.device) < seen)).any():
            return "Where a query sees too few keys, its last slots must hold -1."
        if found.max() < keys and (found.where(found >= 0, keys).diff() < 0).any():
            return "The keys must come in rising order, with any -1 at the end."
        if self.values == "normal" and self._choice(given, found.long(), 2.0**-9).equal(
            found.long()
        ):
            return self.CAUSES["values", "close"]
        return ""

    @classmethod
    def hazards(cls) -> Iterator[Self]:
        yield cls()
        yield cls(name="default arguments", defaults=True)
        yield cls(name="several sequences", batch=2)
        yield cls(name="queries that see too few keys", prefix=0)
        yield cls(name="more slots than keys", top_k=100)
        yield cls(name="one slot", top_k=1)
        yield cls(name="first keys", first=True, batch=2)
        yield cls(name="last keys", last=True, batch=2)
        yield cls(name="ranges, some empty", first=True, last=True, queries=40, prefix=30)
        yield cls(name="ties", values="ties", heads=2, width=4, calls="twice")
        yield cls(name="ties across tiles", values="ties", queries=3, prefix=2097, top_k=1100)
        yield cls(name="neighbouring floats", values="neighbours")
        yield cls(name="close scores", values="close", prefix=200, top_k=64)
        yield cls(name="negative scores", values="negative", heads=16)
        yield cls(name="huge scores", values="huge", heads=16)
        yield cls(name="NaN scores", values="nan")
        yield cls(name="NaN in hidden keys", values="hidden nan", queries=2, first=True, last=True)
        yield cls(name="V3.2's widths", queries=4, prefix=60, heads=64, width=128)
        yield cls(name="odd sizes", queries=7, prefix=12, heads=5, width=77, top_k=6)
        yield cls(name="single columns", heads=1, width=1)
        yield cls(name="no queries", queries=0)
        yield cls(name="tile edges", queries=130, prefix=127, top_k=65)
        yield cls(name="many keys", queries=2, prefix=4200, top_k=2048)
        yield from cls(batch=2, queries=5, top_k=3, first=True).variations({"k": "far rows"})

    @classmethod
    def random(cls, random: Random) -> Self:
        return cls(
            batch=random.randint(1, 2),
            heads=random.randint(1, 20),
            queries=random.randint(1, 40),
            prefix=random.randint(0, 150),
            width=random.choice([8, 16, 24, 64]),
            top_k=random.randint(1, 50),
            first=random.random() < 0.5,
            last=random.random() < 0.5,
        )

    @classmethod
    def real(cls) -> Iterator[Self]:
        case = cls(batch=2, heads=64, width=128, top_k=2048)
        yield case.but(name="V3.2", queries=100, prefix=4900)
        yield case.but(name="V3.2, with ties", queries=100, prefix=4900, values="ties")
        yield case.but(name="V3.2 in decoding", queries=1, prefix=65_535)
