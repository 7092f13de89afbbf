"""Taking the reference's steps under a layout, and judging the differences."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsv3.errors import NotFiniteError
from dsv3.optim.master import Master
from dsv3.parallel.mesh import Mesh
from dsv3.parallel.shards import local_shards
from dsv3.parallel.state import compute_dtype, parallel_of
from dsv3.training.trainer import Trainer
from dsv3.verification.diagnosis import examine
from dsv3.verification.probe import Probe, worst
from dsv3.verification.reference import Reference, biases_of, numbers_of
from dsv3.verification.update import trial_update


class Limits(NamedTuple):
    number: float  # Losses and the gradient norm.
    tensor: float
    flips: float  # The share of tokens that may choose other experts.


LIMITS = {torch.float32: Limits(1e-4, 1e-4, 5e-3), torch.bfloat16: Limits(2e-2, 1e-1, 0.25)}
# One value that rounds the other way moves by up to an eighth, and tips more of them after it.
FP8_LIMITS = Limits(2e-2, 0.15, 0.25)
# In bfloat16, or on each `cp` rank's part of a gradient, many values round the other way.
COARSE_FP8_LIMITS = Limits(5e-2, 0.35, 0.5)
# An update is a small difference of weights, and beside bfloat16 Muon orthogonalises in that type.
UPDATE_LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.15}


@dataclass
class Check:
    kind: str  # weight, output, routing, number, gradient, bias, replicas or update
    name: str
    error: float
    limit: float
    fault: str = ""
    value: float | None = None
    reference: float | None = None
    ok: bool = field(init=False)

    def __post_init__(self) -> None:
        self.ok = self.error <= self.limit


def compare(trainer: Trainer, reference: Reference) -> list[Check]:
    """All ranks call this, and all get the same list."""
    model, parallel = trainer.model, parallel_of(trainer.model)
    limits = LIMITS[compute_dtype(model)]
    if trainer.fp8:
        fine = compute_dtype(model) == torch.float32 and parallel.layout.cp == 1
        limits = FP8_LIMITS if fine else COARSE_FP8_LIMITS
    checks = _masters(trainer, "weight", reference.weights, 1e-6, lambda m: m.values.detach())
    for number, step in enumerate(reference.steps, 1):
        probe, suffix = Probe(trainer, step), f" (step {number})" * (len(reference.steps) > 1)
        tokens = step.tokens.chunk(trainer.data_ranks)[trainer.data_rank]
        with probe.attached():
            losses = trainer.forward_backward(tokens)
        # Later steps start from weights that differ by rounding, which Adam magnifies.
        if number == 1:
            checks += _forward(probe, limits)
            expected, gradient = reference.gradients, attrgetter("gradient")
            checks += _masters(trainer, "gradient", expected, limits.tensor, gradient)
        numbers = {name: loss.item() for name, loss in losses.items()}
        try:
            numbers |= numbers_of(trainer.step())
        except NotFiniteError:
            numbers["grad_norm"] = torch.nan
        for name in numbers if number == 1 else ["loss"]:
            value, wanted = numbers[name], step.numbers[name]
            error = abs(value - wanted) / (abs(wanted) or 1)
            limit = limits.tensor if name == "max_logit" else limits.number  # It is no mean.
            checks.append(Check("number", name + suffix, error, limit, "", value, wanted))
        own = [(b - step.biases[name]).abs().max().item() for name, b in biases_of(model).items()]
        error = worst(parallel.mesh.from_all(worst(own)))
        checks.append(Check("bias", "routing bias" + suffix, error, 0))
    held = {(p.name, p.offset, p.tensor.shape): p.tensor for p in local_shards(model)}
    unequal = _unequal(held, parallel.mesh)
    for name in unequal or ["all weights"]:
        fault = "its copies differ after the update" if unequal else ""
        checks.append(Check("replicas", name, float(bool(unequal)), 0, fault))
    if reference.updates:
        changes, limit = (
            trial_update(trainer, reference.weights),
            UPDATE_LIMITS[compute_dtype(model)],
        )
        checks += _masters(trainer, "update", reference.updates, limit, lambda m: changes[m.name])
    return checks


def first_fault(checks: list[Check]) -> Check | None:
    """The failure nearest to its cause. Faults spread forward in outputs, backward in gradients."""
    failed = [check for check in checks if not check.ok]
    for kind in ("weight", "output", "routing", "gradient"):
        if found := [check for check in failed if check.kind == kind]:
            return found[-1 if kind == "gradient" else 0]
    return failed[0] if failed else None


def _forward(probe: Probe, limits: Limits) -> list[Check]:
    ranks = probe.parallel.mesh.from_all((probe.output_errors, probe.flips, probe.key_flips))
    checks = []
    for name in probe.step.outputs:
        error = worst([errors[name] for errors, _, _ in ranks if name in errors])
        fault = "the forward pass goes wrong here, or just before"
        checks.append(Check("output", name, error, limits.tensor, fault * (error > limits.tensor)))
    choices: dict[str, list[dict]] = {"experts": [flips for _, flips, _ in ranks]}
    if probe.step.chosen:
        choices["keys"] = [flips for _, _, flips in ranks]
    for what, by_rank in choices.items():
        counts = [count for flips in by_rank for count in flips.values()]
        flipped = sum(n for n, _ in counts) / (sum(total for _, total in counts) or 1)
        checks.append(Check("routing", f"choice of {what}", flipped, limits.flips))
    return checks


def _masters(
    trainer: Trainer,
    kind: str,
    expected: dict[str, Tensor],
    limit: float,
    read: Callable[[Master], Tensor],
) -> list[Check]:
    """Compare the master weights, their gradients or their updates."""
    parallel, boxes = parallel_of(trainer.model), {p.name: p for p in local_shards(trainer.model)}
    own, held = {}, {}
    for master in trainer._masters.all:
        name, whole = master.name, expected[master.name]
        got = read(master)
        part = whole[boxes[name].box]
        if got.shape != part.shape:
            part = part.flatten()[master.start : master.start + len(got)]
        own[name] = examine(name, got, part, whole, limit, parallel)
        held[name, boxes[name].offset, master.start, got.shape] = got
    ranks, unequal, checks = parallel.mesh.from_all(own), _unequal(held, parallel.mesh), []
    for name in expected:
        if findings := [found[name] for found in ranks if name in found]:
            error, fault = max(findings, key=lambda f: (math.isnan(f.error), f.error))
            if fault.startswith("wrong values") and kind == "gradient" and name in unequal:
                fault = "ranks that share it have only their own part: a missing reduction"
            checks.append(Check(kind, name, error, limit, fault))
    return checks


def _unequal(held: dict[Any, Tensor], mesh: Mesh) -> list[str]:
    """The names under whose key, which starts with the name, ranks hold different bits."""
    digests = defaultdict(set)
    for found in mesh.from_all({key: _digest(t) for key, t in held.items() if t.numel()}):
        for key, digest in found.items():
            digests[key].add(digest)
    return list(dict.fromkeys(key[0] for key, seen in digests.items() if len(seen) > 1))


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.flatten().view(torch.uint8).cpu().numpy().data).digest()
