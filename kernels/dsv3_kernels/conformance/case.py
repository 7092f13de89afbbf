"""A case is a few sizes and options, from which a seed draws one call's arguments."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from random import Random
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from dsv3_kernels.conformance.strides import FAR, LAYOUTS
from dsv3_kernels.conformance.tolerance import Expected

Arguments = dict[str, Any]
Results = dict[str, Tensor]  # The outputs by name, then each "gradient of NAME".
Forms = dict[str, tuple[tuple[int, ...], torch.dtype]]
RANDOM_CASES = 4


class Size(NamedTuple):
    noun: str  # As in "65 rows in a group".
    least: int = 1
    tiled: bool = True  # Whether kernels usually cut this dimension into tiles.


def rounded_up(tile: int, size: int) -> int:
    return -(-size // tile) * tile


class Draw:
    """Random tensors on the CPU. A function that uses torch's own generator is not disturbed."""

    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed % 2**63)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, dtype=torch.int32)


@dataclass(frozen=True, kw_only=True)
class Case:
    """Each operation has a subclass. With every field at its default, it is the plain case."""

    name: str = field(default="plain", compare=False)
    dtype: torch.dtype = torch.float32
    seed: int = 0
    layout: str = "contiguous"  # Of the tensor that `strided` names, or else of all.
    strided: str = ""
    upstream: str = "contiguous"  # The layout of the output's gradient.
    gradients: str = "all"  # Or "none", or one tensor's name.
    calls: str = "once"  # See `checking.py`.
    defaults: bool = False  # Whether the optional arguments are left out.
    deterministic: bool = True  # Whether calls on the same inputs must give the same bits.

    POSITIONAL: ClassVar[int]  # The other arguments go by keyword.
    OPTIONAL: ClassVar[tuple[str, ...]] = ()
    DIFFERENTIABLE: ClassVar[tuple[str, ...]] = ()
    SIZES: ClassVar[dict[str, Size]]  # The fields that shrink, in that order.
    # The likely cause of a failure that goes away when a field, or one value of it, is made plain.
    CAUSES: ClassVar[dict[str | tuple[str, Any], str]]

    def arguments(self, draw: Draw) -> Arguments:
        raise NotImplementedError

    def outputs(self, given: Arguments) -> Forms:
        """Each output's shape and dtype. Only the first may have a gradient."""
        raise NotImplementedError

    def expect(
        self, given: Arguments, found: Results, upstream: Tensor | None
    ) -> dict[str, Expected]:
        """The definition in float64. `found` settles the choices that rounding leaves open."""
        raise NotImplementedError

    def spoil(self, upstream: Tensor) -> Tensor:
        """The output's random gradient, with NaN wherever that must do no harm."""
        return upstream

    def mistakes(self, given: Arguments, found: Results) -> Iterator[tuple[str, Results]]:
        """Common mistakes, each with the outputs that it would give."""
        return iter(())

    def explain(self, given: Arguments, result: str, found: Tensor, wrong: Tensor) -> str:
        """A cause that shows in which elements are wrong, if there is one."""
        return ""

    @classmethod
    def hazards(cls) -> Iterator[Self]:
        raise NotImplementedError

    @classmethod
    def random(cls, random: Random) -> Self:
        raise NotImplementedError

    @classmethod
    def real(cls) -> Iterator[Self]:
        """The published models' shapes, for a GPU."""
        raise NotImplementedError

    def valid(self) -> bool:
        """Whether the operation takes these sizes, and the case makes sense in its dtype."""
        return self.layout not in FAR or self.dtype.itemsize == 2

    def at_model_widths(self) -> Iterator[Self]:
        """The same hazard for a kernel of fixed widths, to be tried in turn if it declines this."""
        return iter(())

    def without(self, name: str) -> Self:
        """With one field made plain."""
        return self.but(**{name: getattr(type(self), name)})

    def positional(self, given: Arguments) -> list[Any]:
        return list(given.values())[: self.POSITIONAL]

    def keywords(self, given: Arguments) -> Arguments:
        rest = list(given.items())[self.POSITIONAL :]
        return {name: x for name, x in rest if not (self.defaults and name in self.OPTIONAL)}

    def call(self, function: Callable[..., Any], given: Arguments) -> Any:
        return function(*self.positional(given), **self.keywords(given))

    def but(self, **changes: Any) -> Self:
        return replace(self, **changes)

    def differentiated(self) -> tuple[str, ...]:
        return tuple(name for name in self.DIFFERENTIABLE if self.gradients in ("all", name))

    def is_about_backward(self) -> bool:
        """Whether, without gradients, it would only repeat another case."""
        one = self.gradients in self.DIFFERENTIABLE
        return one or self.upstream == "constant" or self.calls == "backward twice"

    def settings(self) -> dict[str, Any]:
        """The sizes, and whatever else differs from the plain case."""
        names = [f.name for f in fields(self) if f.name not in ("name", "dtype")]
        shown = [n for n in names if n in self.SIZES or getattr(self, n) != getattr(type(self), n)]
        return {n: getattr(self, n) for n in sorted(shown, key=lambda n: n not in self.SIZES)}

    def variations(self, far: dict[str, str], **for_strides: dict) -> Iterator[Self]:
        """The hazards that all operations share, on this case.

        `far` gives tensors' far layouts, and `for_strides` the sizes that a layout needs to show.
        """
        for layout in LAYOUTS:
            upstream = layout if self.DIFFERENTIABLE else "contiguous"
            more = for_strides.get(layout, {})
            yield self.but(name=f"strides: {layout}", layout=layout, upstream=upstream, **more)
        if self.DIFFERENTIABLE:
            yield self.but(name="zero-stride gradient of a sum", upstream="constant")
            yield self.but(name="no gradients", gradients="none")
            yield self.but(name="backward twice", calls="backward twice")
        for name in self.DIFFERENTIABLE if len(self.DIFFERENTIABLE) > 1 else ():
            yield self.but(name=f"only the gradient of {name}", gradients=name)
        yield self.but(name="many calls", calls="often")
        yield self.but(name="two calls in flight", calls="interleaved")
        yield self.but(name="new values in the same tensors", calls="refilled")
        for name, layout in far.items():
            yield self.but(name=f"{name} past 2^31 elements", layout=layout, strided=name)

    @classmethod
    def all(cls, dtype: torch.dtype, real: bool = False) -> list[Self]:
        """The hazards, the random cases, and if `real` the models' shapes."""
        found = list(cls.hazards())
        for number in range(1, RANDOM_CASES + 1):
            random = Random(f"{number} {dtype}")
            layout = random.choice(["contiguous"] * len(LAYOUTS) + list(LAYOUTS))
            found.append(
                cls.random(random).but(name=f"random {number}", seed=number, layout=layout)
            )
        typed = (case.but(dtype=dtype) for case in [*found, *(cls.real() if real else ())])
        return [case for case in typed if case.valid()]
