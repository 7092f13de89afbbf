"""From the activations of two runs to a check of each tensor, and the cause where one is off."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from dsv3.comparison import ties
from dsv3.comparison.activations import WHOLE, Activations
from dsv3.comparison.report import Check
from dsv3.model.transformer import DeepseekV3

FLOAT32_LIMIT = 1e-4
FP8_LIMIT = 0.2  # An FP8 product is off by about 0.04, and an MLP has three.
MARGIN = 4  # A right implementation may round this many times worse than the reference does.
# Plain attention in 16 bits rounds its scores and their gradients, which the reference's SDPA does
# not. So the results of attention's core get this much more room.
ATTENTION_MARGINS = {
    "self_attn.o_proj.input": 2,
    "self_attn.q_proj.grad_output": 4,
    "self_attn.q_b_proj.grad_output": 4,
    "self_attn.kv_b_proj.grad_output": 3,
    "self_attn.kv_a_proj_with_mqa.grad_output": 3,
}


@dataclass
class Judge:
    reference: DeepseekV3
    ours: Activations  # `ours` and `theirs` are from the same inputs, module by module.
    theirs: Activations
    inherited: Mapping[str, float]  # Each tensor's error where both ran on their own.
    rounded: Activations  # `ours`, as rounding alone changes it.
    dtype: torch.dtype
    weights: Mapping[str, Tensor]  # The other model's, where there is one.
    in_fp8: set[str]  # The modules that round to FP8 in either.
    tolerance: float | None

    def checks(self) -> list[Check]:
        self.unsure: Tensor | None = None  # Tokens that may have gone to other experts, unseen.
        self.least = max(FLOAT32_LIMIT, torch.finfo(self.dtype).eps)
        found = []
        for name in self.ours:
            module, _, role = name.rpartition(".")
            if role in ("experts", "keys") and name in self.theirs:
                found.append(self._choice(module, role))
            elif role == "experts":
                near = ties.near_tie(*self._bounds(module), self.ours[name], self.reference.config)
                self.unsure = near if self.unsure is None else near | self.unsure
            elif name in self.theirs and not role.startswith("index_"):
                found.append(self._values(name))
                if name.startswith("model.layers.") and name.split(".")[3:] == ["output"]:
                    self.unsure = None  # The next layer is fed the same hidden state.
        # A weight's gradient goes right after the last gradient of its module's output.
        places = {c.tensor.rpartition(".grad_")[0]: n for n, c in reversed(list(enumerate(found)))}
        order = {c.tensor: (n, 0) for n, c in enumerate(found)}
        for check in found:
            if check.tensor.endswith(".grad") and check.module in places:
                order[check.tensor] = places[check.module], 1
        return sorted(found, key=lambda check: order[check.tensor])

    def _values(self, name: str) -> Check:
        module, phase = maker(name), "backward" if ".grad" in name else "forward"
        ours, theirs, rounded = (x[name] for x in (self.ours, self.theirs, self.rounded))
        limit = max(self.least, MARGIN * float(row_errors(rounded, ours).nan_to_num(0, 0).max()))
        if self.dtype.itemsize == 2:
            limit *= ATTENTION_MARGINS.get(name.split(".", 3)[-1], 1)
        limit = max(limit, FP8_LIMIT) if module in self.in_fp8 else limit
        limit = limit if self.tolerance is None else self.tolerance
        check = Check(name, module, phase, self.inherited[name], None, limit)
        if ours.numel() != theirs.numel():
            check.own_error = math.inf
            check.cause = f"{name} is {list(theirs.shape)}, and should be {list(ours.shape)}."
        if check.cause or not ours.isfinite().all():
            return check
        errors = row_errors(theirs, ours)
        if self.unsure is not None and phase == "forward":
            check.near_ties = int((self.unsure & (errors > limit)).sum())
            errors = errors.where(~self.unsure | errors.isinf(), 0)
        check.own_error = float(errors.max())
        if check.own_error > limit:
            check.cause = self._cause(check, ours, theirs, errors)
        return check

    def _cause(self, check: Check, ours: Tensor, theirs: Tensor, errors: Tensor) -> str:
        wrong = errors > check.limit
        where = f"{int(wrong.sum())} of {len(wrong)} rows, from row {int(wrong.nonzero()[0])}"
        words = [f"{check.tensor} is off by up to {check.own_error:.1e} in {where}."]
        a, b = theirs.double().flatten(), ours.double().flatten()
        factor = float(a @ b / (b @ b))
        if not a.isfinite().all():
            words = [f"{check.tensor} holds NaN or inf, in {where}."]
        elif not a.any():
            words = [f"{check.tensor} is absent or all zero."]
        elif (a - factor * b).norm() < (a - b).norm() / MARGIN:
            words.append(f"It is {factor:.4g} times the reference's.")
        for name, own in self.reference.state_dict().items():
            other = self.weights.get(name) if name.rpartition(".")[0] == check.module else None
            if other is not None and other.itemsize > 1 and not _same(own, other, self.dtype):
                words.append(f"The two models have different values of {name}.")
        module, _, role = check.tensor.rpartition(".")
        if role == "output" and f"{module}.input" in self.ours.keys() - self.theirs.keys():
            words.append("Its input was not saved, so the fault may be in what comes before it.")
        return " ".join(words)

    def _choice(self, module: str, role: str) -> Check:
        name = f"{module}.{role}"
        ours, theirs = self.ours[name], self.theirs[name]
        check = Check(name, module, "forward", self.inherited[name], 1.0, 0.0)
        if ours.shape != theirs.shape:
            check.cause = f"It chooses {theirs.shape[1]} {role}, and should {ours.shape[1]}."
            return check
        if role == "experts":
            explained = ties.explains(*self._bounds(module), theirs, self.reference.config)
        else:
            q, k, weights = (self.ours[f"{module}.index_{part}"] for part in ("q", "k", "weights"))
            explained = ties.explains_keys(q, k, weights, theirs, self._noise(module))
        differs = (ours != theirs).any(1)
        wrong = differs & ~explained
        check.near_ties, check.own_error = int((differs & explained).sum()), _share(wrong)
        if wrong.any():
            first = int(wrong.nonzero()[0])
            check.cause = (
                f"{int(wrong.sum())} of {len(wrong)} tokens choose other {role}, with no near tie "
                f"to explain it. Token {first} has {_only(theirs[first], ours[first])} in place "
                f"of {_only(ours[first], theirs[first])}."
            )
        return check

    def _noise(self, module: str) -> float:
        """The relative error that rounding may leave in the scores of a choice."""
        seen = f"{module}.input" in self.theirs
        return (FP8_LIMIT if self.in_fp8 and not seen else 2 * self.least) * (1 if seen else 2)

    def _bounds(self, router: str) -> tuple[Tensor, Tensor]:
        name = f"{router}.e_score_correction_bias"
        bias, other = self.reference.state_dict().get(name), self.weights.get(name)
        error: Tensor | float = 0.0
        if bias is not None and other is not None and _same(bias, other, other.dtype):
            error = (bias.cpu() - other.cpu()).abs()  # `.to(bfloat16)` rounds transformers'.
        logits = self.ours[f"{router}.logits"]
        return ties.merit_bounds(logits, bias, self.reference.config, self._noise(router), error)


def maker(name: str) -> str:
    """The module whose own arithmetic gives this tensor, once its parts are taken as right."""
    module, _, role = name.rpartition(".")
    around = module.rpartition(".")[0]
    if role == "grad_weights":
        return f"{around}.experts"
    if role in ("input", "grad_output", "grad"):
        return WHOLE if around in ("", "model.layers") else around
    return module


def row_errors(found: Tensor, wanted: Tensor) -> Tensor:
    """Each row's error, relative to its own norm or, if that is smaller, to the median row's."""
    if found.numel() != wanted.numel() or not wanted.numel():
        return torch.zeros(1)
    found, wanted = (x.reshape(-1, wanted.shape[-1]).float() for x in (found, wanted))
    sizes = wanted.norm(dim=1)
    usual = sizes[sizes > 0].median() if (sizes > 0).any() else 1.0
    return ((found - wanted).norm(dim=1) / sizes.clamp(min=usual)).nan_to_num(math.inf, math.inf)


def whole_error(found: Tensor, wanted: Tensor) -> float:
    if found.shape != wanted.shape:
        return math.inf
    if not wanted.is_floating_point():
        return _share((found != wanted).any(1))
    return float((found.float() - wanted.float()).norm() / (wanted.float().norm() or 1))


def _share(marks: Tensor) -> float:
    return float(marks.float().mean())


def _only(these: Tensor, others: Tensor) -> list[int]:
    return sorted(set(these.tolist()) - set(others.tolist()))[:8]


def _same(a: Tensor, b: Tensor, dtype: torch.dtype) -> bool:
    return a.to("cpu", dtype).equal(b.to("cpu", dtype))
