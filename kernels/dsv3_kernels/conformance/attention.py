"""The cases of `attention`, and its definition."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any, Self

import torch
from torch import Tensor

from dsv3_kernels.conformance.case import Arguments, Case, Draw, Forms, Results, Size
from dsv3_kernels.conformance.softmax import Estimate, attend, probabilities, without_rescaling
from dsv3_kernels.conformance.tolerance import Expected

V3: dict[str, Any] = {"plain": 128, "rotary": 64, "value": 128}
GLM: dict[str, Any] = {"plain": 192, "rotary": 64, "value": 256}
SCORE_CAUSES: dict[Any, str] = {
    ("scores", "huge"): "Huge scores overflow or are clamped: subtract each row's maximum.",
    ("scores", "low"): "Scores far below zero underflow: the maximum must start at -inf, not 0.",
    ("scores", "lowest"): "Hidden keys are masked with a finite number, where it must be -inf.",
    ("scores", "rising"): "Earlier sums are not rescaled when the running maximum rises.",
    ("scores", "flat"): "Lost precision: a long sum is accumulated in too few bits.",
    ("scores", "extreme"): "Large or tiny values overflow, underflow or are clamped.",
    "scale": "The scale argument is ignored or misapplied.",
}


def shape_scores(
    kind: str, q: Tensor, keys: list[Tensor], scale: float, dtype: torch.dtype
) -> None:
    """Changes q [B, S, H, W] and the pieces of the keys [B, T, ..., width] in place."""
    last = [piece for piece in keys if piece.shape[-1]][-1]
    if kind == "huge":  # They reach ±150.
        q *= 36 / (abs(scale) * q.shape[-1] ** 0.5)
    elif kind in ("low", "lowest"):
        q[..., -1], last[..., -1] = 32, (-150 if kind == "low" else -60_000) / 32 / scale
    elif kind == "rising":
        steps = torch.linspace(0, 12 / scale, last.shape[1])
        q[..., -1], last[..., -1] = 1, steps.view(-1, *[1] * (last.ndim - 3))
    elif kind == "flat":
        q /= 4
    elif kind == "extreme":
        factor = 2.0 ** (4 if dtype == torch.float16 else 24)
        q /= factor
        for piece in keys:
            piece *= factor


@dataclass(frozen=True, kw_only=True)
class Attention(Case):
    batch: int = 1
    heads: int = 1
    queries: int = 32
    prefix: int = 0  # The keys before the first query's own.
    plain: int = 32
    rotary: int = 16
    value: int = 32
    scale: float | None = None  # None stands for the usual one, which is then passed as a number.
    mask: str = "causal"
    starts: tuple[int, ...] = ()  # Of the documents, or the end of the padding, or a window's size.
    scores: str = "normal"

    POSITIONAL = 4
    OPTIONAL = ("scale", "first_keys")
    DIFFERENTIABLE = ("q", "k", "k_rope", "v")
    SIZES = {
        "batch": Size("sequences", tiled=False),
        "heads": Size("heads", tiled=False),
        "prefix": Size("keys before the first query", 0),
        "starts": Size("keys before an edge", tiled=False),
        "queries": Size("queries"),
        "plain": Size("columns of k"),
        "rotary": Size("columns of k_rope"),
        "value": Size("columns of v"),
    }
    CAUSES = SCORE_CAUSES | {
        ("mask", "documents"): "first_keys is mishandled at a document's edge.",
        ("mask", "padding"): "A query that sees no key must give zeros, and no gradient.",
        ("mask", "single"): "first_keys is mishandled where a query sees only its own key.",
        "mask": "first_keys is mishandled where each query has its own.",
        "prefix": "With fewer queries than keys, the queries must be the last positions.",
        "heads": "With several heads, one is misaddressed, or their sum for k_rope is wrong.",
        "batch": "With several sequences, one is misaddressed.",
    }

    def valid(self) -> bool:
        precise = self.scores != "lowest" or self.dtype == torch.float32
        return precise and (bool(self.starts) or self.mask != "window") and super().valid()

    def at_model_widths(self) -> Iterator[Self]:
        yield self.but(**V3)

    def without(self, name: str) -> Self:
        if name == "prefix" and self.prefix < 600:
            return self.but(prefix=0, queries=self.queries + self.prefix)
        if name == "mask":
            return self.but(mask="causal", starts=())
        if name == "scores" and self.scores == "lowest":
            return self.but(scores="low")
        return super().without(name)

    def first_keys(self, draw: Draw) -> Tensor | None:
        """Each sequence's edges, and each seed's, come one key after those of the one before."""
        own = torch.arange(self.prefix, self.prefix + self.queries).expand(self.batch, -1)
        later = torch.arange(self.batch)[:, None] + self.seed % 2
        if self.mask == "causal":
            return None
        if self.mask == "random":
            return (draw.uniform(*own.shape) * (own + 1)).int()
        first = own if self.mask == "single" else torch.zeros_like(own)
        for start in sorted(self.starts):
            edge = (start + later).clamp(max=self.prefix + self.queries - 1).expand_as(own)
            if self.mask == "window":
                first = (own - start + 1).clamp(min=0)
            else:
                first = edge if self.mask == "padding" else edge.where(own >= edge, first)
        return first.int()

    def arguments(self, draw: Draw) -> Arguments:
        batch, keys, width = self.batch, self.prefix + self.queries, self.plain + self.rotary
        q, k_rope = (
            draw.normal(batch, self.queries, self.heads, width),
            draw.normal(batch, keys, self.rotary),
        )
        k, v = (draw.normal(batch, keys, self.heads, n) for n in (self.plain, self.value))
        scale = width**-0.5 if self.scale is None else self.scale
        shape_scores(self.scores, q, [k, k_rope], scale, self.dtype)
        if self.scores == "extreme":
            v *= 2.0 ** (-4 if self.dtype == torch.float16 else -30)
        tensors = {"q": q, "k": k, "k_rope": k_rope, "v": v.abs() if self.scores == "flat" else v}
        typed: Arguments = {name: x.to(self.dtype) for name, x in tensors.items()}
        return typed | {"scale": scale, "first_keys": self.first_keys(draw)}

    def outputs(self, given: Arguments) -> Forms:
        return {"output": ((self.batch, self.queries, self.heads, self.value), self.dtype)}

    def _operands(self, given: Arguments) -> list[Tensor]:
        """The queries, the whole keys and the values, as [B, H, rows, width]."""
        rotary = given["k_rope"][:, :, None].expand(-1, -1, self.heads, -1)
        keys = torch.cat([given["k"], rotary], -1)
        return [x.double().transpose(1, 2) for x in (given["q"], keys, given["v"])]

    def _seen(self, given: Arguments, ahead: int = 0, behind: int = 0) -> Tensor:
        keys = torch.arange(self.prefix + self.queries, device=given["q"].device)
        seen, first = keys <= keys[self.prefix :, None] + ahead, given["first_keys"]
        return seen if first is None else seen & (keys + behind >= first[:, None, :, None])

    def expect(
        self, given: Arguments, found: Results, upstream: Tensor | None
    ) -> dict[str, Expected]:
        (q, k, v), seen = self._operands(given), self._seen(given)
        g = None if upstream is None else upstream.double().transpose(1, 2)
        out, *rest = (
            Estimate(*(x.transpose(1, 2) for x in each))
            for each in attend(q, k, v, seen, given["scale"], g, self.dtype)
        )
        results = {"output": out}
        if rest:
            d_q, d_keys, d_v = rest
            results |= {
                "gradient of q": d_q,
                "gradient of k": Estimate(*(x[..., : self.plain] for x in d_keys)),
                "gradient of k_rope": Estimate(*(x[..., self.plain :].sum(2) for x in d_keys)),
                "gradient of v": d_v,
            }
        length = self.prefix + self.queries
        return {name: each.expected(self.dtype, length) for name, each in results.items()}

    def mistakes(self, given: Arguments, found: Results) -> Iterator[tuple[str, Results]]:
        (q, k, v), seen, scale = self._operands(given), self._seen(given), given["scale"]
        dots, first = q @ k.mT, given["first_keys"]
        masks = [
            ("The causal edge is off by one: a query sees the next key.", self._seen(given, 1)),
            ("The causal edge is off by one: a query misses its own key.", self._seen(given, -1)),
            ("The causal mask is missing.", self._seen(given, k.shape[2])),
            ("The causal mask starts at the top left, but the queries are the last positions.",
             self._seen(given, -self.prefix)),
            ("first_keys is ignored, so documents mix.", self._seen(given | {"first_keys": None})),
            ("A document's edge is off by one: a query sees the key before first_keys.",
             self._seen(given, behind=1)),
            ("A document's edge is off by one: a query misses the key at first_keys.",
             self._seen(given, behind=-1)),
            ("Every sequence gets the first one's first_keys.",
             seen if first is None else seen[:1]),
        ]  # fmt: skip
        shares = [(words, probabilities(scale * dots, mask)) for words, mask in masks]
        shares += [(words, probabilities(scores, seen)) for words, scores in (
            ("The scale argument is ignored, for 1/√(N+R).", dots * q.shape[3] ** -0.5),
            ("The scale leaves out the rotary width.", dots / max(self.plain, 1) ** 0.5),
            ("The scores are not scaled.", dots),
            ("The rotary key is left out of the scores.",
             scale * q[..., : self.plain] @ k[..., : self.plain].mT),
        )]  # fmt: skip
        zeroed = (scale * dots * seen).softmax(-1)
        words = "Hidden scores are masked with 0 or another finite number, where it must be -inf."
        after = "The mask is applied after the softmax, so hidden keys count in its sum."
        shares += [
            (words, zeroed),
            (words, zeroed * seen),
            (after, (scale * dots).softmax(-1) * seen),
        ]
        shares += [
            (self.CAUSES["scores", "rising"], p) for p in without_rescaling(scale * dots, seen)
        ]
        for words, p in shares:
            yield words, {"output": (p @ v).transpose(1, 2)}

    @classmethod
    def hazards(cls) -> Iterator[Self]:
        thin = cls(plain=16, value=16)
        documents = thin.but(mask="documents")
        yield cls()
        yield cls(name="a scale", scale=0.31)
        yield cls(name="several heads", heads=5, calls="twice")
        yield thin.but(name="17 heads", heads=17, queries=2)
        yield cls(name="several sequences", batch=3)
        yield cls(name="fewer queries than keys", queries=16, prefix=32)
        yield cls(name="documents", mask="documents", starts=(5, 16, 17), batch=2)
        yield cls(name="default arguments", defaults=True, queries=9, **V3)
        yield cls(name="V3's widths", queries=37, scale=0.135234, **V3)
        yield cls(name="GLM's widths", queries=21, **GLM)
        yield cls(name="no rotary key", plain=48, rotary=0, value=16, queries=9, prefix=2)
        yield cls(name="wide values", plain=16, value=272, queries=9, prefix=2)
        yield cls(name="odd sizes", queries=13, prefix=6, plain=70, rotary=6, value=67)
        yield cls(name="single columns", queries=7, plain=1, rotary=1, value=1)
        yield cls(name="one token", queries=1)
        yield cls(name="no queries", queries=0, prefix=4)
        yield thin.but(name="one query, as in decoding", queries=1, prefix=200)
        yield thin.but(name="tile edges: 65 keys", queries=3, prefix=62)
        yield thin.but(name="tile edges: 129 keys", queries=3, prefix=126)
        yield thin.but(name="tile edges: 256 queries", queries=256)
        yield thin.but(
            name="tile edges: 259 queries after a prefix", queries=259, prefix=42, calls="twice"
        )
        yield documents.but(name="documents at tile edges", queries=300, starts=(64, 127, 193, 256))
        yield documents.but(name="documents of 1 and 299", queries=300, starts=(1,))
        yield documents.but(name="documents after a prefix", prefix=150, starts=(131, 160, 161))
        yield thin.but(name="one-token documents", mask="single", queries=70)
        yield thin.but(name="left padding", mask="padding", queries=150, starts=(140,))
        yield thin.but(name="a sliding window", mask="window", queries=150, starts=(20,))
        yield thin.but(name="first keys in no order", mask="random", queries=150, prefix=50)
        yield cls(name="huge scores", queries=70, scores="huge")
        yield cls(name="scores far below zero", queries=70, scores="low")
        yield cls(name="scores below any finite mask", scores="lowest")
        yield thin.but(name="a rising maximum", queries=8, prefix=292, scores="rising")
        yield cls(name="large and tiny values", scores="extreme")
        yield cls(name="long sums over keys", queries=16, prefix=4084, scores="flat")
        yield thin.but(name="long sums over queries", queries=1030, scores="flat")
        shared = cls(queries=7, prefix=4, mask="documents", starts=(3, 6))
        heads, batch = {"heads": 2}, {"batch": 2}
        yield from shared.variations(
            {"k": "far rows"},
            transposed=heads | batch, permuted=heads, sliced=heads | batch, expanded=batch,
            broadcast=heads,
        )  # fmt: skip

    @classmethod
    def random(cls, random: Random) -> Self:
        queries, prefix = random.randint(1, 140), random.choice([0, random.randint(1, 140)])
        starts = tuple(random.randint(1, queries + prefix) for _ in range(random.choice([0, 1, 4])))
        return cls(
            batch=random.randint(1, 2),
            heads=random.randint(1, 2),
            queries=queries,
            prefix=prefix,
            plain=random.choice([16, 24, 64, 96]),
            rotary=random.choice([8, 16, 32]),
            value=random.choice([16, 40, 64]),
            scale=round(random.uniform(0.05, 0.3), 3),
            mask="documents" if starts else "causal",
            starts=starts,
        )

    @classmethod
    def real(cls) -> Iterator[Self]:
        long = cls(batch=2, heads=2, queries=1999, prefix=54, layout="sliced", **V3)
        packed = long.but(mask="documents", starts=(1, 701, 702, 703, 2003))
        yield cls(name="V3's heads", heads=128, queries=256, scale=0.135234, **V3)
        yield cls(name="V3's row of 4096", heads=2, queries=4096, scale=0.135234, **V3)
        yield long.but(name="V3 after a prefix")
        yield packed.but(name="V3, packed")
        yield packed.but(name="GLM, packed", **GLM)
        yield long.but(name="V3, padded", mask="padding", starts=(700,))
        yield long.but(
            name="V3, a hidden prefix", mask="padding", queries=300, prefix=1753, starts=(1500,)
        )
        yield long.but(name="V3, first keys in no order", mask="random")
        yield long.but(name="V3, huge scores", scores="huge")
