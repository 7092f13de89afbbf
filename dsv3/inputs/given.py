"""`position_ids`, `attention_mask` and `routed_experts`: checked, and as the layers take them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv3.backends.products import has_values
from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.torch_private import assert_on_device


class Given(NamedTuple):
    """Each has an entry for every token, or is None."""

    positions: Tensor | None = None  # [B, S]
    first_keys: Tensor | None = None  # int32 [B, S]: where the token's document starts.
    experts: Tensor | None = None  # [B, S, expert layers, K]; -1 leaves the choice to the router.

    def map(self, function: Callable[[Tensor], Tensor]) -> "Given":
        return Given(*(None if x is None else function(x) for x in self))


def checked(
    tokens: Tensor,
    config: Config,
    position_ids: Tensor | None,
    attention_mask: Tensor | None,
    routed_experts: Tensor | None,
) -> Given:
    """For tokens [B, S], on their device. A value that is wrong on a GPU fails there, later."""
    positions = first_keys = experts = None
    if position_ids is not None:
        positions = _per_token("position_ids", position_ids, tokens)
        if positions.is_floating_point() or positions.dtype == torch.bool:
            raise UsageError(f"position_ids must be integers, not {positions.dtype}.")
    if position_ids is not None or attention_mask is not None:
        starts = torch.zeros_like(tokens, dtype=torch.bool) if positions is None else positions == 0
        if attention_mask is not None:
            starts = _after_padding(starts, _per_token("attention_mask", attention_mask, tokens))
        first_keys = _latest(starts).int()
    if routed_experts is not None:
        experts = _experts(routed_experts, tokens, config)
    return Given(positions, first_keys, experts)


def expert_layers(config: Config) -> list[int]:
    """The layers that have routed experts, without the prediction modules."""
    return [layer for layer in range(config.num_hidden_layers) if config.has_experts(layer)]


def _per_token(name: str, x: Tensor, tokens: Tensor) -> Tensor:
    if not isinstance(x, Tensor) or x.shape not in (tokens.shape, (1, tokens.shape[1])):
        found = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise UsageError(f"{name} must be a tensor like tokens, {list(tokens.shape)}, not {found}.")
    return x.to(tokens.device).expand_as(tokens)


def _latest(marks: Tensor) -> Tensor:
    """For each token, the index of the last mark up to it, or 0."""
    return (torch.arange(marks.shape[1], device=marks.device) * marks).cummax(1).values


def _after_padding(starts: Tensor, mask: Tensor) -> Tensor:
    """A token after padding starts a document. Padding sees itself, so its logits are finite."""
    _require((mask == 0) | (mask == 1), "attention_mask must hold only 0, for padding, and 1.")
    real = mask.bool()
    resumes = real & ~F.pad(real, (1, 0), value=True)[:, :-1]
    before = real.cumsum(1) - real.long()
    _require(
        ~resumes | (before == before.gather(1, _latest(starts))),
        "attention_mask has padding between the tokens of a document. Move it to the left or the "
        "right, or start a new document after it with a position of 0.",
    )
    return starts | resumes


def _experts(experts: Tensor, tokens: Tensor, config: Config) -> Tensor:
    """A row's last token may lack an entry, as it does after `generate`, or have one to spare."""
    (rows, length), total = tokens.shape, config.n_routed_experts
    each = len(expert_layers(config)), config.num_experts_per_tok
    shapes = [(rows, length + spare, *each) for spare in (-1, 0, 1)]
    if (
        not isinstance(experts, Tensor)
        or experts.is_floating_point()
        or experts.shape not in shapes
    ):
        kind = isinstance(experts, Tensor) and f"{experts.dtype} {list(experts.shape)}"
        raise UsageError(
            "routed_experts must be integers [rows, tokens, layers with experts, chosen], here "
            f"{[rows, length, *each]}, not {kind or type(experts).__name__}."
        )
    experts = experts.to(tokens.device, torch.int64)
    ordered = experts.sort().values
    distinct = (ordered.diff() > 0).all(-1) & (ordered[..., 0] >= 0) & (ordered[..., -1] < total)
    _require(
        distinct | (experts == -1).all(-1),
        f"routed_experts must give each token and layer {each[1]} different experts from 0 to "
        f"{total - 1}, or -1 for all of them, which leaves the choice to the router.",
    )
    return F.pad(experts, (0, 0, 0, 0, 0, length - experts.shape[1]), value=-1)


def _require(true: Tensor, message: str) -> None:
    if not has_values(true):
        assert_on_device(true.all(), message)
    elif not true.all():
        raise UsageError(message)
