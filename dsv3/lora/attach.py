"""Giving a model its adapters, before it is sharded."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from dsv3.config import Config
from dsv3.config.lora import ATTENTION, Lora, Size, ends_with, with_sizes
from dsv3.errors import UsageError, suggestion
from dsv3.files import brief
from dsv3.lora.modules import ADAPTED, PLAIN, STACKED, Adapted, is_factor
from dsv3.model.init import init_weights
from dsv3.model.moe import Experts
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.shards import local_shards
from dsv3.torch_private import uncompiled


class Matrix(NamedTuple):
    """A matrix that can be adapted, or a stack with one for each routed expert."""

    module: str
    factors: tuple[str, ...]  # The module's names for A, and for the B of each part of the rows.
    shape: tuple[int, ...]  # Of one such part.

    def shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
        """Of each factor, by the model's name for it."""
        (*stack, rows, columns), (a, *bs) = self.shape, self.factors
        shapes = {a: (*stack, rank, columns)} | dict.fromkeys(bs, (*stack, rows, rank))
        return {f"{self.module}.{name}": shape for name, shape in shapes.items()}


def add_lora(
    model: DeepseekV3, rank: int, alpha: float | None = None, targets: Iterable[str] | None = None
) -> DeepseekV3:
    """Freeze `model`, give its targets fresh adapters, and return it. Call it before `parallelize`.

    The arguments are those of `Lora`. The adapters' first values depend on the model's seed alone.
    """
    if hasattr(model, "parallel"):
        raise UsageError(
            "This model is parallelized already. Call add_lora before parallelize, or load it "
            "with load_pretrained(folder, layout=layout, lora=dsv3.Lora(rank))."
        )
    attach(model, Lora(rank, alpha, targets))  # type: ignore[arg-type]
    return model


def attach(model: DeepseekV3, lora: Lora) -> None:
    if lora_of(model):
        raise UsageError("This model has an adapter already. Merge that one first.")
    matrices = matrices_of(model)
    vars(model)["lora"] = lora = sized(lora, matrices)
    model.requires_grad_(False)
    for name, (rank, _) in lora._sizes.items():
        matrix = matrices[name]
        module: Any = model.get_submodule(matrix.module)
        if not isinstance(module, Adapted):
            module.__class__, vars(module)["lora_scales"] = ADAPTED[type(module)], {}
        module.lora_scales[matrix.factors[0]] = lora._sizes[name].scale
        device = next(module.parameters()).device
        for own, shape in zip(matrix.factors, matrix.shapes(rank).values(), strict=True):
            factor = nn.Parameter(torch.empty(shape, dtype=torch.float32, device=device))
            key, init = f"{module.first_name}.{own}", module.roles[own].init
            init_weights(key, factor, model.seed, first_std(shape), init=init)
            module.register_parameter(own, factor)


def lora_of(model: nn.Module) -> Lora | None:
    found = vars(uncompiled(model)).get("lora")
    return found if isinstance(found, Lora) else None  # A user's subclass may use the name too.


@torch.no_grad()
def excite(model: DeepseekV3) -> None:
    """Give every B random values, the same under any layout. With B at zero, A has no gradient."""
    for name, tensor, shape, offset, _ in local_shards(model):
        if is_factor(name) and ".lora_B" in name:
            init_weights(name, tensor, model.seed, model.config.initializer_range, shape, offset)


def first_std(shape: tuple[int, ...]) -> float:
    """Of a fresh A: that of a fresh `nn.Linear`, as in PEFT."""
    return (3 * shape[-1]) ** -0.5


def matrices_of(model: nn.Module | Config) -> dict[str, Matrix]:
    """Of a whole model without adapters, by the names that transformers gives them."""
    if isinstance(model, Config):
        with torch.device("meta"):
            model = DeepseekV3(model, "eager", seed=0)
    found = {}
    for path, module in model.named_modules():
        if type(module) not in ADAPTED:
            continue
        if isinstance(module, Experts):
            for name, stack in zip(STACKED, (module.up_proj, module.down_proj), strict=True):
                found[f"{path}.{name}"] = Matrix(path, STACKED[name], tuple(stack.shape))
        else:
            found[path] = Matrix(path, PLAIN, tuple(module.get_parameter("weight").shape))
    return found


def sized(lora: Lora, matrices: Mapping[str, Matrix]) -> Lora:
    """`lora` with the size of each of these matrices that it adapts."""
    if lora._sizes:
        return with_sizes(lora, {n: lora._sizes[n] for n in matrices if n in lora._sizes})

    def matches(name: str, target: str) -> bool:
        """`down_proj` alone is the linears of that name. `experts.down_proj` is the stacks."""
        module = matrices[name].module
        return ends_with(module, target) or ("." in target and ends_with(name, target))

    for target in lora.targets or ():
        if not any(matches(name, target) for name in matrices):
            known = list(dict.fromkeys(m.module.rpartition(".")[2] for m in matrices.values()))
            raise UsageError(
                f"LoRA's target {brief(target)} names no linear of this model."
                f"{suggestion(target, known)} Choose among {', '.join(known)}."
            )
    size, targets = Size(lora.rank, lora.alpha or lora.rank), lora.targets or ATTENTION
    chosen = (name for name in matrices if any(matches(name, target) for target in targets))
    return with_sizes(lora, dict.fromkeys(chosen, size))
