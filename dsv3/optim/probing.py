"""What an optimizer needs of its tensors, found by stepping copies of it on small ones."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer, SparseAdam

from dsv3.errors import UsageError
from dsv3.optim.master import per_element
from dsv3.parallel.state import Parallel
from dsv3.torch_private import has_step_hooks, local, optimizer_hooks, tree_leaves

# Some optimizers treat a tensor as a whole only beyond a width of 128, or beyond some norm.
WIDTH, GRADIENT_SCALES = 131, (1.0, 1e-4, 1e-2, 1e3) * 3


def is_elementwise(optimizer: Optimizer, parallel: Parallel) -> bool:
    """Whether a flat slice of a tensor gets the update that it would get as a part of the whole.

    Every rank must call this. It refuses an optimizer that can't give one rank's update.
    """
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if isinstance(optimizer, SparseAdam):
        fault = "needs sparse gradients, and these are dense. Use Adam."
    elif closure and closure.default is closure.empty:
        fault = "needs a closure that computes the loss again. Use one that doesn't, as AdamW."
    elif not parallel.distributed:
        return True  # One rank's slice is the whole.
    elif has_step_hooks(optimizer):
        return False  # They can't be tried without running them, and may look at whole tensors.
    else:
        found = parallel.mesh.from_all(_probe(optimizer, parallel.layout.pp > 1))
        if not (fault := max(fault for _, fault in found)):
            return all(elementwise for elementwise, _ in found)
    raise UsageError(f"{type(optimizer).__name__} {fault}")


def wrapped(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers inside one that combines several, such as Muon and AdamW."""
    attributes = [value for name, value in vars(optimizer).items() if name != "state"]
    return [x for x in tree_leaves(attributes) if isinstance(x, Optimizer)]


def twin_of(
    optimizer: Optimizer, stand_ins: dict[Tensor, Tensor], small: bool = False
) -> Optimizer:
    """A copy without hooks, in which each parameter is replaced by its stand-in or left out."""
    twin, state = object.__new__(type(optimizer)), defaultdict[Tensor, Any](dict)
    memo: dict[int, Any] = {id(optimizer): twin, id(optimizer.state): state}
    memo |= {id(hooks): {} for hooks in optimizer_hooks(optimizer)}
    memo |= {id(x): x for x in vars(optimizer).values() if isinstance(x, nn.Module | ProcessGroup)}
    memo |= {id(inner.state): state for inner in wrapped(optimizer)}
    for group in optimizer.param_groups:
        memo |= {id(p): stand_ins.get(p, p) for p in group["params"]}
        memo[id(group["params"])] = [stand_ins[p] for p in group["params"] if p in stand_ins]
    # A scheduler puts a `step` on the instance, which is bound to the original.
    vars(twin).update(
        copy.deepcopy({k: v for k, v in vars(optimizer).items() if k != "step"}, memo)
    )
    for p, stand_in in stand_ins.items():
        for key, value in optimizer.state.get(p, {}).items():
            resize = small and per_element(key, value, p)
            state[stand_in][key] = torch.ones_like(stand_in) if resize else copy.deepcopy(value)
    return twin


def _probe(optimizer: Optimizer, pipelined: bool) -> tuple[bool, str]:
    """Whether it is elementwise, and what is wrong with it, if anything is."""
    kinds = {
        (number, p.ndim, position % 2): p
        for number, group in enumerate(optimizer.param_groups)
        for position, p in enumerate(group["params"])
    }
    samples = list(kinds.values())
    try:
        whole, in_place = _updates(optimizer, samples, lambda x: x)
    except Exception:  # Then nothing is known, and whole tensors are the safe choice.
        return False, ""

    def same(chosen: list[Tensor], cut: Callable[[Tensor], Tensor]) -> bool:
        try:
            parts = zip(_updates(optimizer, chosen, cut)[0], map(cut, whole), strict=False)
        except Exception:
            return False
        return all(bool((a - b).norm() <= 1e-4 * b.norm()) for a, b in parts)

    coupled = not same(samples[:1], lambda x: x)
    if coupled and pipelined:
        return False, "couples its parameters, which pipeline stages keep apart. Use pp=1."
    if not coupled and same(samples, _slice):
        return True, ""
    return False, "" if in_place else "assigns to `p.data`, which DTensors ignore. Update in place."


def _slice(x: Tensor) -> Tensor:
    return x.flatten()[x.numel() // 3 : x.numel() // 2 + 1]


@torch.no_grad()
def _updates(
    optimizer: Optimizer, samples: list[Tensor], cut: Callable[[Tensor], Tensor]
) -> tuple[list[Tensor], bool]:
    """How a few steps change a `cut` of each sample's stand-in, and whether they do so in place."""

    def drawn(p: Tensor, seed: int) -> Tensor:
        shape = [min(size, WIDTH if p.ndim - dim < 3 else 2) for dim, size in enumerate(p.shape)]
        generator = torch.Generator().manual_seed(seed)
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return cut(values).to(local(p).device, copy=True)

    weights = [drawn(p, 0).requires_grad_() for p in samples]
    places = [w.data_ptr() for w in weights]
    twin = twin_of(optimizer, dict(zip(samples, weights, strict=True)), small=True)
    for group in twin.param_groups:
        group["lr"] = 0.1  # A warm-up may have it at 0.
    with torch.random.fork_rng({w.device.index for w in weights if w.is_cuda}):
        torch.default_generator.manual_seed(0)
        for step, scale in enumerate(GRADIENT_SCALES, 1):
            for number, (p, w) in enumerate(zip(samples, weights, strict=True)):
                w.grad = scale * drawn(p, step + 100 * number)
            twin.step()
    for w in weights if cut is _slice else ():
        for key, value in twin.state[w].items():
            arrays = [x for x in tree_leaves(value) if isinstance(x, Tensor) and x.ndim]
            if arrays and not per_element(key, value, w):
                raise ValueError(f"A checkpoint could not join the slices of {key}.")
    changes = [w - drawn(p, 0) for p, w in zip(samples, weights, strict=True)]
    return changes, places == [w.data_ptr() for w in weights]
