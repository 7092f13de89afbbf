"""The cases of `route`, and its definition."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, nan
from random import Random
from typing import Any, Self

import torch
from torch import Tensor

from dsv3_kernels.conformance.case import Arguments, Case, Draw, Forms, Results, Size
from dsv3_kernels.conformance.tolerance import FLOAT32, Expected, exactly, precision_of, rounded

EPSILON = 1e-20  # Added to the sum that the weights are divided by.
V3: dict[str, Any] = {"members": 32, "n_group": 8, "topk_group": 4, "top_k": 8, "scale": 2.5}
V2: dict[str, Any] = {"members": 20, "n_group": 8, "topk_group": 3, "top_k": 6, "scale": 16.0}
V2 |= {"scoring": "softmax", "group_score": "max", "normalize": False}


def _bias(given: Arguments) -> Tensor:
    return (given["logits"].new_zeros(()) if given["bias"] is None else given["bias"]).double()


def _ranked(merit: Tensor, higher_first: bool = False) -> Tensor:
    """Best first, with ties to the lower index."""
    if higher_first:
        return merit.shape[-1] - 1 - _ranked(merit.flip(-1))
    return merit.argsort(dim=-1, descending=True, stable=True)


@dataclass(frozen=True, kw_only=True)
class Route(Case):
    tokens: int = 32
    members: int = 16  # The experts in each group.
    n_group: int = 1
    topk_group: int = 1
    top_k: int = 4
    scoring: str = "sigmoid"
    normalize: bool = True
    scale: float = 1.0
    group_score: str = "top2"
    bias: str = "none"
    logits: str = "normal"

    POSITIONAL = 2
    OPTIONAL = ("n_group", "topk_group", "scoring", "normalize", "scale", "group_score")
    DIFFERENTIABLE = ("logits",)
    SIZES = {
        "tokens": Size("tokens"),
        "top_k": Size("chosen experts", tiled=False),
        "topk_group": Size("kept groups", tiled=False),
        "n_group": Size("groups", tiled=False),
        "members": Size("experts in a group"),
    }
    CAUSES = {
        ("logits", "ties"): "Ties must go to the lower index, among groups and among experts.",
        ("logits", "huge"): "Huge logits overflow or are clamped: subtract a softmax's maximum.",
        ("logits", "tiny"): "Tiny scores are lost, under the bias or under a large epsilon.",
        ("logits", "vanishing"): "Scores that underflow give 0/0: add 1e-20 to their sum.",
        ("logits", "low"): "Logits far below zero underflow: subtract a softmax's maximum.",
        ("logits", "nan"): "With NaN or infinite logits, ids must stay valid and a NaN must show.",
        ("logits", "close"): "Lost precision: close scores are compared in too few bits.",
        ("bias", "negative"): "Negative biased scores lose to the mask: mask with -inf, not 0.",
        ("bias", "large"): "A large bias is rounded to 16 bits, or swamps the scores.",
        "bias": "The bias is mishandled: it steers the choice, and stays out of the weights.",
        "group_score": 'With group_score="max", a group scores its best expert.',
        "n_group": "The limit to the best groups is mishandled.",
        "scoring": "Softmax scoring is mishandled.",
        "normalize": "normalize=False is mishandled.",
        "scale": "The scale is mishandled: it multiplies the weights after they are normalised.",
    }

    def valid(self) -> bool:
        fits = self.topk_group <= self.n_group and self.top_k <= self.topk_group * self.members
        return fits and super().valid()

    def at_model_widths(self) -> Iterator[Self]:
        """V3's sizes, and then those of its options that leave the hazard as it is."""
        if self.defaults:  # They mean a single group.
            return
        yield (case := self.but(**V3 | {"scale": self.scale}))
        shared = (self.layout, self.gradients, self.calls) != ("contiguous", "all", "once")
        bias = "zero" if self.bias == "none" else self.bias
        yield case.but(bias=bias, normalize=self.normalize or shared, **V3)

    def without(self, name: str) -> Self:
        if name == "n_group":
            return self.but(n_group=1, topk_group=1, members=self.members * self.n_group)
        if name == "bias" and self.bias in ("negative", "large"):
            return self.but(bias="random")
        return super().without(name)

    def arguments(self, draw: Draw) -> Arguments:
        experts = self.members * self.n_group
        shape = self.tokens, experts
        logits = draw.normal(*shape)
        if self.logits == "ties":  # Only at 0, since a vector's lanes may round a sigmoid apart.
            distinct = (draw.uniform(*shape).argsort() + 1) / 64 * logits.sign()
            logits = distinct.where(draw.uniform(*shape) < draw.uniform(self.tokens, 1) / 8, 0)
        elif self.logits == "nan":
            logits[0::6], logits[1::6, -1], logits[2::6], logits[3::6] = nan, nan, inf, -inf
            logits[4::6, ::2] = -inf
        else:
            changes = {
                "huge": (60, 0),
                "tiny": (1, -22),
                "vanishing": (1, -200),
                "low": (1, -200),
                "close": (1e-3, 0),
            }
            factor, shift = changes.get(self.logits, (1, 0))
            logits = logits * factor + shift
        noise = draw.normal(experts)
        biases = {"random": noise / 4, "negative": noise / 20 - 2, "large": noise / 50 + 7}
        if self.logits == "ties":
            biases = dict.fromkeys(biases, (noise > 0) / 4)
        biases["zero"] = torch.zeros_like(noise)
        options = {name: getattr(self, name) for name in ("top_k", *self.OPTIONAL)}
        return {"logits": logits.to(self.dtype), "bias": biases.get(self.bias)} | options

    def outputs(self, given: Arguments) -> Forms:
        shape = self.tokens, self.top_k
        return {"weights": (shape, torch.float32), "experts": (shape, torch.int64)}

    def _scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.scoring == "sigmoid" else logits.softmax(-1)

    def _group_scores(self, merit: Tensor, best: int = 0) -> Tensor:
        best = best or min(1 if self.group_score == "max" else 2, self.members)
        return merit.unflatten(1, (self.n_group, -1)).topk(best).values.sum(-1)

    def _limited(self, merit: Tensor, groups: Tensor, mask: float = -inf) -> Tensor:
        kept = _ranked(groups).argsort() < self.topk_group
        return merit.where(kept.repeat_interleave(self.members, 1), mask)

    def _choice(self, merit: Tensor) -> Tensor:
        return _ranked(self._limited(merit, self._group_scores(merit)))[:, : self.top_k]

    def _weights(self, scores: Tensor, experts: Tensor) -> Tensor:
        chosen = scores.gather(1, experts)
        return self.scale * chosen / (chosen.sum(1, True) + EPSILON if self.normalize else 1)

    def _experts(self, merit: Tensor, slack: Tensor, found: Tensor) -> Tensor:
        """The right choice, or the function's own where float32 can't tell the two apart."""
        groups = self._group_scores(merit)
        limited, right = self._limited(merit, groups), self._choice(merit)
        own = found.clamp(0, merit.shape[1] - 1)
        gaps = (limited.gather(1, own) - limited.gather(1, right)).abs()
        close = gaps <= slack.gather(1, own) + slack.gather(1, right)
        open_ = merit.isnan().any(1)
        if self.topk_group < self.n_group:
            margin = -groups.topk(self.topk_group + 1).values.diff()[:, -1]
            open_ |= (margin <= 4 * slack.amax(1)) & ((margin > 0) | (self.logits != "ties"))
        if self.logits == "ties":
            close &= (gaps > 0) | (own == right)
        distinct = (own == found).all(1) & (own.sort().values.diff() > 0).all(1)
        return found.where((distinct & (open_ | close.all(1)))[:, None], right)

    def expect(
        self, given: Arguments, found: Results, upstream: Tensor | None
    ) -> dict[str, Expected]:
        logits = given["logits"].double().requires_grad_()
        bias = _bias(given)
        with torch.enable_grad():
            live = self._scores(logits)
        scores, precision = live.detach(), precision_of(torch.float32, logits.shape[1])
        # An exponential's relative error grows with its argument.
        error = precision - 2 * FLOAT32 * scores.log().clamp(min=-200)
        slack = scores * error + 4 * FLOAT32 * bias.abs() + 2.0**-126
        experts = self._experts(scores + bias, slack, found["experts"])
        with torch.enable_grad():
            weights = self._weights(live, experts)
        value, error = weights.detach(), error.gather(1, experts).amax(1, True)
        total = scores.gather(1, experts).sum(1, True) + EPSILON if self.normalize else 1
        least = 2.0**-126 * abs(self.scale) / total  # What a score that underflows would add.
        expected = {"experts": exactly(experts)}
        expected["weights"] = rounded(value, value.abs() * error + least, torch.float32, precision)
        # Beside a score of NaN the weights are free, so long as a NaN logit shows in one of them.
        hidden = logits.isnan().any(1) & ~found["weights"].isnan().any(1)
        expected["weights"].unit[scores.isnan().any(1) & ~hidden] = inf
        value[hidden] = nan
        if upstream is not None:
            (gradient,) = torch.autograd.grad(weights, logits, upstream.double())
            terms = upstream.double().abs() * abs(self.scale)
            if self.normalize:
                terms = (terms + (terms * scores.gather(1, experts)).sum(1, True) / total) / total
            terms = torch.zeros_like(scores).scatter(1, experts, terms)
            if self.scoring == "softmax":
                terms = terms + (terms * scores).sum(1, True)
            precision = precision_of(self.dtype, 0)
            unit = precision * gradient.abs() + terms * (scores * error + 2.0**-126)
            expected["gradient of logits"] = rounded(gradient, unit, self.dtype, precision)
        return expected

    def mistakes(self, given: Arguments, found: Results) -> Iterator[tuple[str, Results]]:
        logits, bias = given["logits"].double(), _bias(given)
        scores = self._scores(logits)
        merit = scores + bias
        right, groups = self._choice(merit), self._group_scores(merit)
        other = self.but(group_score="top2" if self.group_score == "max" else "max")
        rankings = {
            "The bias is left out of the choice.": self._choice(scores),
            "The bias is added to the logits, not to the scores.":
                self._choice(self._scores(logits + bias)),
            "The bias is rounded to 16 bits, where it must stay float32.":
                self._choice(scores + bias.bfloat16()),
            "The limit to the best groups is ignored.": _ranked(merit),
            "Dropped groups are masked with 0, where it must be -inf.":
                _ranked(self._limited(merit, groups, 0)),
            f"Groups are scored by {other.group_score}, not by {self.group_score}.":
                other._choice(merit),
            "Groups are scored by the sum of all their experts.":
                _ranked(self._limited(merit, self._group_scores(merit, self.members))),
            "The bias is left out of the groups' scores.":
                _ranked(self._limited(merit, self._group_scores(scores))),
            "Ties go to the higher index, where they must go to the lower.":
                _ranked(self._limited(merit, groups), higher_first=True),
        }  # fmt: skip
        for words, ranking in rankings.items():
            yield words, {"experts": ranking[:, : self.top_k]}
        scoring = self.but(scoring="softmax" if self.scoring == "sigmoid" else "sigmoid")
        for words, weights in {
            "The bias leaks into the weights. It must only steer the choice.":
                self._weights(merit, right),
            "The scale is left out, or applied before the weights are normalised.":
                self.but(scale=1.0)._weights(scores, right),
            f"The weights are {'not ' * self.normalize}normalised, despite `normalize`.":
                self.but(normalize=not self.normalize)._weights(scores, right),
            "The weights are normalised over all experts, not over the chosen ones.":
                self.scale * (scores / scores.sum(1, True)).gather(1, right),
            f"The scores are a {scoring.scoring}, not a {self.scoring}.":
                self._weights(scoring._scores(logits), right),
        }.items():  # fmt: skip
            yield words, {"weights": weights}

    def explain(self, given: Arguments, result: str, found: Tensor, wrong: Tensor) -> str:
        if result != "experts" or self.logits != "normal":
            return ""
        scores, ids = self._scores(given["logits"].double()), found.sort().values
        if ids.min() < 0 or ids.max() >= scores.shape[1]:
            return "Experts' ids are out of range, or unwritten."
        if (ids.diff() == 0).any():
            return "A token gets the same expert twice."
        merit = scores + _bias(given)
        right = self._choice(merit)
        if self._experts(merit, scores / 128, found).equal(found):
            return "Lost precision: close scores are confused, as if they were rounded to 16 bits."
        if (ids == right.sort().values).all() and wrong.any(1).double().mean() > 0.3:
            return "The right experts come in the wrong order: the best must be first."
        return ""

    @classmethod
    def hazards(cls) -> Iterator[Self]:
        grouped = cls(members=8, n_group=4, topk_group=2)
        yield cls()
        yield cls(name="default arguments", defaults=True)
        yield cls(name="a scale", scale=2.5)
        yield cls(name="not normalised", normalize=False, scale=2.5)
        yield cls(name="softmax", scoring="softmax")
        yield cls(name="softmax, not normalised", scoring="softmax", normalize=False)
        yield cls(name="a biased choice", bias="random")
        yield cls(name="a biased softmax", bias="random", scoring="softmax")
        yield grouped.but(name="groups")
        yield grouped.but(name="groups by their best", group_score="max")
        yield grouped.but(name="biased groups", bias="random")
        yield grouped.but(name="all groups kept", topk_group=4)
        yield grouped.but(name="every expert of the kept groups", members=3, top_k=6)
        yield grouped.but(name="groups of one", members=1, top_k=2)
        yield cls(name="negative biased scores", bias="negative")
        yield grouped.but(name="negative biased scores in groups", bias="negative")
        yield cls(name="V3's router", bias="random", **V3)
        yield cls(name="V2's router, with groups of 20", **V2)
        yield cls(name="Kimi K2's router, with 384 experts", members=384, top_k=8, bias="random")
        yield cls(name="odd sizes", tokens=11, members=5, n_group=3, topk_group=2, top_k=5)
        yield cls(name="one token and one choice", tokens=1, top_k=1, normalize=False)
        yield cls(name="one choice, normalised", top_k=1)
        yield cls(name="many choices", members=40, top_k=17)
        yield cls(name="many tokens", tokens=1030, calls="twice", members=8, top_k=2)
        yield cls(name="no tokens", tokens=0, **V3)
        yield cls(name="a bias near 7", bias="large", logits="close")
        yield cls(name="close scores", logits="close")
        yield cls(name="tiny scores", logits="tiny")
        yield cls(name="tiny scores under a large bias", logits="tiny", bias="large")
        for scoring in "sigmoid", "softmax":
            case = grouped.but(scoring=scoring)
            yield cls(
                name=f"ties, {scoring}", logits="ties", members=64, calls="twice", scoring=scoring
            )
            yield case.but(name=f"ties among groups, {scoring}", logits="ties", top_k=10)
            yield cls(name=f"huge logits, {scoring}", logits="huge", scoring=scoring)
        yield cls(name="scores that underflow", logits="vanishing", gradients="none")
        for scoring in "sigmoid", "softmax":
            case = grouped.but(scoring=scoring, logits="nan", gradients="none")
            yield case.but(name=f"NaN and infinity, {scoring}")
        yield cls(name="ties under a bias", logits="ties", bias="random", **V3)
        yield cls(name="softmax far below zero", logits="low", scoring="softmax", members=20)
        yield from grouped.but(bias="random", normalize=False).variations({})

    @classmethod
    def random(cls, random: Random) -> Self:
        kept, members = random.randint(1, 4), random.randint(2, 24)
        return cls(
            tokens=random.randint(1, 150),
            members=members,
            n_group=kept + random.randint(0, 4),
            topk_group=kept,
            top_k=random.randint(1, min(kept * members, 9)),
            scoring=random.choice(["sigmoid", "softmax"]),
            normalize=random.random() < 0.5,
            scale=random.choice([1.0, 2.446]),
            group_score=random.choice(["top2", "max"]),
            bias=random.choice(["none", "random", "negative"]),
        )

    @classmethod
    def real(cls) -> Iterator[Self]:
        yield cls(name="V3's batch", tokens=37_450, bias="random", **V3)
        yield cls(name="V2's batch", tokens=8192, **V2)
        yield cls(name="Kimi K2's batch", tokens=8192, members=384, top_k=8, bias="random")
