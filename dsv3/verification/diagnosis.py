"""How far a rank's part of a tensor is from the reference's, and what kind of fault that is."""

from typing import NamedTuple

import torch
from torch import Tensor

from dsv3.parallel.state import Parallel


class Finding(NamedTuple):
    error: float  # The largest difference, over the largest value of the whole reference.
    fault: str = ""


def examine(
    name: str, got: Tensor, expected: Tensor, whole: Tensor, tolerance: float, parallel: Parallel
) -> Finding:
    """`expected` is the part of `whole` that `got` should equal."""
    if not got.numel():
        return Finding(0.0)
    got, largest = got.float(), max(whole.abs().max().item(), 1e-30)

    def distance(a: Tensor, b: Tensor) -> float:
        return (a - b).abs().max().item() / largest

    error = distance(got, expected)
    if error <= tolerance:
        return Finding(error)
    if not got.isfinite().all():
        return Finding(error, "not finite")
    if not got.any():
        return Finding(error, "all zero: nothing reached it")
    ratio = ((got * expected).sum() / expected.square().sum()).item()
    if ratio and distance(got / ratio, expected) <= tolerance:
        return Finding(error, _scaled(name, ratio, tolerance, parallel))
    if got.ndim == 3 and got.shape[1:] == whole.shape[1:]:
        wrong = max(range(len(got)), key=lambda e: distance(got[e], expected[e]))
        twin = min(range(len(whole)), key=lambda e: distance(got[wrong], whole[e]))
        if got[wrong].any() and distance(got[wrong], whole[twin]) <= tolerance:
            return Finding(error, f"swapped experts: another's place holds expert {twin}'s values")
    return Finding(error, "wrong values: a shard in the wrong place, or a wrong computation")


def _scaled(name: str, ratio: float, tolerance: float, parallel: Parallel) -> str:
    factor = round(max(abs(ratio), 1 / abs(ratio)))
    exact = torch.tensor(max(ratio, 1 / ratio)).isclose(torch.tensor(float(factor)), 2 * tolerance)
    if factor == 1 or not exact:
        return f"{ratio:.4g} times the reference: a wrong scale"
    expert = name in parallel.roles and parallel.roles[name].expert
    dims = ("ep", "etp", "edp", "dp") if expert else ("tp", "dp", "cp", "dp_cp", "pp")
    over = next((f" over {dim}" for dim in dims if parallel.mesh[dim].size == factor), "")
    if ratio > 1:
        return f"exactly {factor}× too large: a missing average{over}, or a sum taken twice"
    return f"exactly {factor}× too small: an average{over} where a sum belongs"
