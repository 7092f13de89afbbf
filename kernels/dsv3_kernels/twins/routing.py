"""Choose each token's experts."""

from math import inf

import torch
from torch import Tensor

from dsv3_kernels.contracts import check_route
from dsv3_kernels.registration import recording
from dsv3_kernels.twins.pointwise import widen


def route(
    logits: Tensor,
    bias: Tensor | None,
    *,
    top_k: int,
    n_group: int = 1,
    topk_group: int = 1,
    scoring: str = "sigmoid",
    normalize: bool = True,
    scale: float = 1.0,
    group_score: str = "top2",
) -> tuple[Tensor, Tensor]:
    """logits [T, E] -> float32 weights [T, K] and int64 experts [T, K], best first."""
    check_route(logits, bias, top_k, n_group, topk_group, scoring, normalize, scale, group_score)
    scores = widen(logits).sigmoid() if scoring == "sigmoid" else widen(logits).softmax(-1)
    # The bias steers the choice and stays out of the weights.
    merit = scores.detach() if bias is None else scores.detach() + bias.detach()
    if topk_group < n_group:
        groups = merit.unflatten(1, (n_group, -1))
        best = 1 if group_score == "max" else min(2, groups.shape[2])
        kept = _best(groups.topk(best).values.sum(-1), topk_group)
        dropped = (kept[..., None] != torch.arange(n_group, device=kept.device)).all(1)
        merit = groups.masked_fill(dropped[..., None], -inf).flatten(1)
    experts = _best(merit, top_k)
    weights = scores.gather(1, experts)
    if normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * scale, experts


def _best(merit: Tensor, count: int) -> Tensor:
    """Unlike topk, gives a tie to the lower index. NaN comes first, so that it shows."""
    merit = merit.nan_to_num(inf, inf, -inf)
    if merit.dtype == torch.float32 and not recording() and merit.numel() > 1024:
        # Faster than sorting: a float's bits as an ordered integer, with the index below them.
        bits = (merit + 0).view(torch.int32).long()  # Adding 0 turns -0 into 0.
        index = torch.arange(merit.shape[1], device=merit.device)
        return ((bits ^ (bits >> 31 & 0x7FFFFFFF)) * 2**32 - index).topk(count).indices
    return merit.argsort(dim=-1, descending=True, stable=True)[:, :count].contiguous()
