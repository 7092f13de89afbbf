"""`dsv3.compare`: the first module in which two implementations differ."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from dsv3.comparison import saved
from dsv3.comparison.activations import WHOLE, Activations, as_ours, our_name, trace
from dsv3.comparison.judging import Judge, whole_error
from dsv3.comparison.report import Comparison
from dsv3.errors import UsageError
from dsv3.files import file_error, user_path
from dsv3.fp8.backend import Fp8Backend
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.state import parallel_of
from dsv3.torch_private import uncompiled

# Two runs that were fed the same inputs, the errors where they were not, and what was fed.
Runs = tuple[Activations, Activations, dict[str, float], Activations]


@torch.inference_mode(False)
def compare(
    reference: DeepseekV3,
    other: nn.Module | str | Path,
    tokens: Tensor | None = None,
    *,
    backward: bool = True,
    tolerance: float | None = None,
) -> Comparison:
    """Run both on `tokens` [B, S], and check what each module makes, in forward and in backward.

        report = dsv3.compare(reference, other, tokens)
        print(report)  # Or: report.first, report.first_backward, report.to_dict()

    `other` is a model of ours, one of transformers, or a file of activations, which may hold the
    tokens. A module is off where its own error, given the same inputs, is more than rounding
    explains, or more than `tolerance`. Neither model is changed.
    """
    reference = uncompiled(reference)
    if not isinstance(reference, DeepseekV3):
        raise UsageError("The reference must be a dsv3.DeepseekV3. Give the other model second.")
    if not isinstance(other, nn.Module | str | Path):
        raise UsageError(f"Compare with a model or a file, not with {type(other).__name__}.")
    models = [reference, uncompiled(other)] if isinstance(other, nn.Module) else [reference]
    if any(isinstance(m, DeepseekV3) and parallel_of(m).distributed for m in models):
        raise UsageError("compare takes whole models. `dsv3 verify` checks a layout.")
    if isinstance(other, nn.Module):
        tokens = _checked(tokens, reference)
        upstream = random_upstream(reference, tokens) if backward else None
        ours, theirs, inherited, fed = _with_model(reference, other, tokens, upstream)
    else:
        path = user_path(other)
        held = saved.read(path)
        tokens = _checked(_tokens_of(held, tokens, path), reference)
        found = saved.by_our_names(held, reference)
        found = {name: x for name, x in found.items() if backward or ".grad" not in name}
        upstream = _saved_upstream(found, reference, tokens, path)
        ours, theirs, inherited, fed = _with_file(reference, found, tokens, upstream, path)
    dtype = max(map(_precision, (ours, theirs)), key=lambda kind: torch.finfo(kind).eps)
    rounded = _rounded(reference, tokens, upstream, fed, dtype)
    weights = as_ours(models[1].state_dict(), reference) if models[1:] else {}
    in_fp8 = {
        our_name(name, reference)
        for model in models
        for name, module in model.named_modules()
        if isinstance(vars(module).get("backend"), Fp8Backend)
    }
    judge = Judge(reference, ours, theirs, inherited, rounded, dtype, weights, in_fp8, tolerance)
    name = str(dtype).removeprefix("torch.") + " and FP8" * bool(in_fp8)
    return Comparison(judge.checks(), name, _notes(ours, theirs, weights))


def random_upstream(reference: DeepseekV3, tokens: Tensor) -> Tensor:
    """A gradient of the logits."""
    shape = *tokens.shape, reference.config.vocab_size
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")


def _with_model(
    reference: DeepseekV3, other: nn.Module, tokens: Tensor, upstream: Tensor | None
) -> Runs:
    """The other model is fed the reference's activations."""
    ours = _finite(trace(reference, reference, tokens, upstream))
    inherited = _errors(trace(other, reference, tokens, upstream), ours)
    theirs = trace(other, reference, tokens, upstream, fed=ours)
    # A gradient that the other never makes is a zero, and no reason to skip the check.
    learning = as_ours({n: p for n, p in other.named_parameters() if p.requires_grad}, reference)
    for name in ours.keys() - theirs.keys():
        ran = ".grad_" in name and name.replace(".grad_", ".") in theirs
        if ran or (name.endswith(".grad") and name.removesuffix(".grad") in learning):
            theirs[name] = torch.zeros_like(ours[name])
    inherited = dict.fromkeys(theirs, torch.nan) | inherited
    return ours, theirs, inherited, {name: ours[name] for name in ours if name in theirs}


def _with_file(
    reference: DeepseekV3, found: Activations, tokens: Tensor, upstream: Tensor | None, path: Path
) -> Runs:
    """A file can't run again, so the reference is fed the file's activations."""
    alone = _finite(trace(reference, reference, tokens, upstream))
    theirs = saved.like(found, alone, tokens.shape[1], path)
    ours = trace(reference, reference, tokens, upstream, fed=theirs)
    choices = {name: x for name, x in ours.items() if not x.is_floating_point()}
    return ours, theirs, _errors(theirs, alone), choices | theirs


def _errors(theirs: Activations, ours: Activations) -> dict[str, float]:
    return {name: whole_error(x, ours[name]) for name, x in theirs.items() if name in ours}


def _rounded(
    reference: DeepseekV3,
    tokens: Tensor,
    upstream: Tensor | None,
    fed: Activations,
    dtype: torch.dtype,
) -> Activations:
    """The reference again, with other rounding. How far each tensor moves sets its limit."""
    if dtype.itemsize > 2:
        generator, eps = torch.Generator().manual_seed(0), torch.finfo(torch.float32).eps
        moved = {
            name: x * (1 + eps * torch.randn(x.shape, generator=generator, device="cpu"))
            for name, x in fed.items()
            if x.is_floating_point() and not name.endswith(".grad")
        }
        return trace(reference, reference, tokens, upstream, fed | moved)
    own = reference.model.embed_tokens.weight.dtype
    with _weights_in(reference, torch.float32 if own == dtype else dtype):
        return trace(reference, reference, tokens, upstream, fed)


@contextmanager
def _weights_in(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Inside, the modules have copies of their parameters, but for those held in FP8."""
    held = [(m, n, p) for m in model.modules() for n, p in m.named_parameters(recurse=False)]
    copies = {p: p.detach().to(dtype) for *_, p in held if p.itemsize > 1}
    copies = {p: nn.Parameter(x, p.requires_grad) for p, x in copies.items()}
    try:
        for module, name, p in held:
            setattr(module, name, copies.get(p, p))
        yield
    finally:
        for module, name, p in held:
            setattr(module, name, p)


def _precision(activations: Activations) -> torch.dtype:
    """The coarsest type. numpy has no bfloat16, so float32 that holds only such values counts."""
    floats = [x for x in activations.values() if x.is_floating_point()]
    coarsest = max((x.dtype for x in floats), key=lambda t: torch.finfo(t).eps, default=torch.float)
    if coarsest.itemsize > 2 and 2 * sum(x.bfloat16().equal(x) for x in floats) > len(floats):
        return torch.bfloat16
    return coarsest


def _finite(ours: Activations) -> Activations:
    for name, x in ours.items():
        if not x.isfinite().all():
            raise UsageError(f"The reference's own {name} holds NaN or inf. Check its weights.")
    return ours


def _checked(tokens: Tensor | None, reference: DeepseekV3) -> Tensor:
    vocabulary = reference.config.vocab_size
    fits = isinstance(tokens, Tensor) and tokens.ndim == 2 and not tokens.is_floating_point()
    if tokens is None or not (fits and tokens.numel()):
        raise UsageError("tokens must be a tensor of integers, [sequences, length].")
    if not 0 <= (tokens := tokens.to(torch.int64, copy=True)).min() <= tokens.max() < vocabulary:
        raise UsageError(f"tokens must be from 0 to {vocabulary - 1}, the model's vocabulary.")
    return tokens


def _tokens_of(held: Mapping[str, Tensor], given: Tensor | None, path: Path) -> Tensor:
    if saved.TOKENS not in held:
        if given is None:
            raise file_error(path, "it has no `tokens`. Save them too, as [sequences, length].")
        return given
    tokens = torch.atleast_2d(held[saved.TOKENS])
    if given is not None and not given.cpu().long().equal(tokens.long()):
        raise file_error(path, "it was made from other tokens than those given. Leave them out.")
    return tokens


def _saved_upstream(
    found: Activations, reference: DeepseekV3, tokens: Tensor, path: Path
) -> Tensor | None:
    if not any(".grad" in name for name in found):
        return None
    grad = found.get(f"{WHOLE}.grad_output", found.get("lm_head.grad_output"))
    shape = *tokens.shape, reference.config.vocab_size
    if grad is None or grad.numel() != torch.Size(shape).numel():
        cause = f"its gradients need that of the logits, as lm_head.grad_output {list(shape)}."
        raise file_error(path, cause)
    return grad.reshape(shape)


def _notes(ours: Activations, theirs: Activations, weights: Mapping[str, Tensor]) -> list[str]:
    notes = []
    if any(name.endswith(".experts") and name not in theirs for name in ours):
        notes.append(
            "The other's choices of experts were not seen, so in forward, tokens at a near tie "
            "are left out of their layer's checks."
        )
    if any(n.endswith("correction_bias") and w.itemsize < 4 for n, w in weights.items()):
        notes.append("The other's routing bias has 16 bits. What that changes counts as near ties.")
    if not any(name.startswith("model.layers.") for name in theirs):
        notes.append("The other has no module under model.layers, so a fault can't be placed.")
    return notes
