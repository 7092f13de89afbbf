"""The cases of `sparse_attention`, and its definition."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv3_kernels.conformance.attention import SCORE_CAUSES, shape_scores
from dsv3_kernels.conformance.case import Arguments, Case, Draw, Forms, Results, Size
from dsv3_kernels.conformance.softmax import Estimate, attend, probabilities, without_rescaling
from dsv3_kernels.conformance.tolerance import Expected


def _chosen(indices: Tensor, keys: int) -> Tensor:
    """[B, S, T]."""
    seen = indices.new_zeros(*indices.shape[:2], keys + 1, dtype=torch.bool)
    return seen.scatter(2, indices.long() + 1, True)[..., 1:]


@dataclass(frozen=True, kw_only=True)
class SparseAttention(Case):
    batch: int = 1
    heads: int = 1
    queries: int = 8
    keys: int = 32
    slots: int = 16
    value: int = 32
    rotary: int = 16
    scale: float | None = None  # None stands for the usual one, which is then passed as a number.
    shuffled: bool = False
    unused: str = "none"
    unchosen_nan: bool = False
    scores: str = "normal"

    POSITIONAL = 4
    OPTIONAL = ("scale",)
    DIFFERENTIABLE = ("q", "latents")
    SIZES = {
        "batch": Size("sequences", tiled=False),
        "queries": Size("queries"),
        "heads": Size("heads"),
        "slots": Size("slots"),
        "keys": Size("latents", tiled=False),
        "value": Size("columns of values"),
        "rotary": Size("rotary columns"),
    }
    CAUSES = SCORE_CAUSES | {
        "unchosen_nan": "Latents that no query chose are read, and 0 × NaN is NaN.",
        ("unused", "last"): "Unused slots, which hold -1, are not masked.",
        ("unused", "anywhere"): "Unused slots, which hold -1, may come before used ones.",
        ("unused", "all"): "A query that has no key must give zeros, and no gradient.",
        "shuffled": "The indices are taken to be sorted.",
        "heads": "With several heads, one is misaddressed, or their sum is wrong.",
        "batch": "With several sequences, one is misaddressed.",
    }

    def valid(self) -> bool:
        precise = self.scores != "lowest" or self.dtype == torch.float32
        return precise and self.slots <= self.keys and super().valid()

    def at_model_widths(self) -> Iterator[Self]:
        yield self.but(value=512, rotary=64)

    def without(self, name: str) -> Self:
        if name == "unused" and self.unused in ("all", "anywhere"):
            return self.but(unused="anywhere" if self.unused == "all" else "last")
        if name == "scores" and self.scores == "lowest":
            return self.but(scores="low")
        return super().without(name)

    def arguments(self, draw: Draw) -> Arguments:
        rows, width = (self.batch, self.queries), self.value + self.rotary
        q, latents = draw.normal(*rows, self.heads, width), draw.normal(rows[0], self.keys, width)
        scale = width**-0.5 if self.scale is None else self.scale
        shape_scores(self.scores, q, [latents], scale, self.dtype)
        if self.scores == "flat":
            latents = latents.abs()
        ranks = draw.uniform(*rows, self.keys)
        if self.unchosen_nan:  # Kernels like to read the first latent, or the last, for -1.
            ranks[..., 0] = ranks[..., -1] = 2
        indices = ranks.argsort()[..., : self.slots].int()
        indices = indices if self.shuffled else indices.sort().values
        if self.unused != "none":
            used = torch.arange(self.slots) <= draw.uniform(*rows, 1) * self.slots
            if self.unused != "last":
                used = used.gather(2, draw.uniform(*used.shape).argsort())
                used[:, -1:] = torch.arange(self.slots) == self.slots - 1
            indices = indices.where(used, -1)
        if self.unused == "all":
            indices[:, :1] = -1
        if self.unchosen_nan:
            latents[~_chosen(indices, self.keys).any(1)] = torch.nan
        tensors = {"q": q.to(self.dtype), "latents": latents.to(self.dtype), "indices": indices}
        return tensors | {"value_width": self.value, "scale": scale}

    def outputs(self, given: Arguments) -> Forms:
        return {"output": ((self.batch, self.queries, self.heads, self.value), self.dtype)}

    def _operands(self, given: Arguments) -> tuple[Tensor, Tensor, Tensor]:
        """q, the latents and the mask, with each head as a query of its own."""
        seen = _chosen(given["indices"], self.keys)
        latents = given["latents"].double().where(seen.any(1)[..., None], 0)
        return given["q"].double().flatten(1, 2), latents, seen.repeat_interleave(self.heads, 1)

    def expect(
        self, given: Arguments, found: Results, upstream: Tensor | None
    ) -> dict[str, Expected]:
        (q, k, seen), rows = self._operands(given), (self.queries, self.heads)
        g = None if upstream is None else upstream.double().flatten(1, 2)
        out, *rest = attend(q, k, k[..., : self.value], seen, given["scale"], g, self.dtype)
        results = {"output": Estimate(*(x.unflatten(1, rows) for x in out))}
        if rest:
            d_q, d_k, d_v = rest
            both = (a + F.pad(b, (0, self.rotary)) for a, b in zip(d_k, d_v, strict=True))
            results["gradient of q"] = Estimate(*(x.unflatten(1, rows) for x in d_q))
            results["gradient of latents"] = Estimate(*both)
        length = max(self.slots, self.queries * self.heads)
        return {name: each.expected(self.dtype, length) for name, each in results.items()}

    def mistakes(self, given: Arguments, found: Results) -> Iterator[tuple[str, Results]]:
        (q, k, seen), scale = self._operands(given), given["scale"]
        dots, values = q @ k.mT, k[..., : self.value]
        for words, scores, v in (
            ("The scale argument is ignored, for 1/√(C+R).", dots * q.shape[2] ** -0.5, values),
            ("The scale leaves out the rotary width.", dots / self.value**0.5, values),
            ("The rotary columns are left out of the scores.",
             scale * q[..., : self.value] @ values.mT, values),
            ("The values are a latent's last columns, not its first.",
             scale * dots, k[..., self.rotary :]),
        ):  # fmt: skip
            out = probabilities(scores, seen) @ v
            yield words, {"output": out.unflatten(1, (self.queries, self.heads))}
        slots = given["indices"].long().repeat_interleave(self.heads, 1)
        for p in without_rescaling(scale * dots.gather(2, slots.relu()), slots >= 0):
            out = torch.zeros_like(dots).scatter_add(2, slots.relu(), p) @ values
            yield self.CAUSES["scores", "rising"], {"output": out.unflatten(1, (self.queries, -1))}

    @classmethod
    def hazards(cls) -> Iterator[Self]:
        yield cls()
        yield cls(name="default arguments", defaults=True)
        yield cls(name="a scale", scale=0.31)
        yield cls(name="several heads", heads=3, calls="twice")
        yield cls(name="several sequences", batch=2)
        yield cls(name="indices in no order", shuffled=True)
        yield cls(name="unused slots at the end", unused="last")
        yield cls(name="unused slots anywhere", unused="anywhere", queries=3, keys=150, slots=135)
        yield cls(name="a query with no key", unused="all")
        yield cls(name="NaN in latents that no query chose", unused="last", unchosen_nan=True)
        yield cls(name="V3.2's widths", queries=2, heads=4, value=512, rotary=64)
        yield cls(name="no rotary columns", rotary=0)
        yield cls(name="odd sizes", queries=7, heads=5, keys=19, slots=6, value=7, rotary=70)
        yield cls(name="odd and wide", queries=2, heads=2, keys=5, slots=3, value=530, rotary=3)
        yield cls(name="single columns", queries=2, keys=5, slots=3, value=1, rotary=0)
        yield cls(name="one slot", slots=1)
        yield cls(name="no queries", queries=0)
        yield cls(name="tile edges of the slots", queries=2, keys=300, slots=257)
        yield cls(name="tile edges of the heads", queries=2, heads=130)
        yield cls(
            name="many queries for each latent",
            queries=260,
            keys=8,
            slots=6,
            scores="flat",
            calls="twice",
        )
        yield cls(name="huge scores", scores="huge", heads=4)
        yield cls(name="scores far below zero", scores="low", unused="last")
        yield cls(name="scores below any finite mask", scores="lowest", unused="last")
        yield cls(name="a rising maximum", queries=2, keys=300, slots=290, scores="rising")
        long = cls(queries=2, heads=8, keys=2100, slots=2048, scores="flat")
        yield long.but(name="long sums over slots")
        yield from cls(batch=2, heads=2, queries=3, keys=9, slots=4).variations(
            {"latents": "far rows"}
        )

    @classmethod
    def random(cls, random: Random) -> Self:
        keys = random.randint(1, 150)
        return cls(
            batch=random.randint(1, 2),
            heads=random.randint(1, 20),
            queries=random.randint(1, 12),
            keys=keys,
            slots=random.randint(1, keys),
            value=random.choice([16, 24, 64]),
            rotary=random.choice([0, 8, 16]),
            shuffled=random.random() < 0.5,
            unused=random.choice(["none", "last", "anywhere", "all"]),
        )

    @classmethod
    def real(cls) -> Iterator[Self]:
        case = cls(batch=2, keys=5000, slots=2048, value=512, rotary=64, unused="all")
        yield case.but(name="V3.2", heads=128, queries=16)
        yield case.but(name="V3.2 under tp=8", heads=16, queries=150)
        yield case.but(name="V3.2 in decoding", heads=128, queries=1, unused="none")
