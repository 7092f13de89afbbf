"""The parts of a mixture of experts: choosing, moving tokens, and the experts themselves."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dsv3.backends import Backend
from dsv3.backends.products import torch_grouped_mm
from dsv3_tools.benchmarks import peers
from dsv3_tools.benchmarks.cases import (
    CEILING,
    Case,
    Setting,
    differentiable,
    with_gradients,
    without_gradients,
)
from dsv3_tools.benchmarks.models import one_layer


def routing(setting: Setting) -> Iterator[Case]:
    c = setting.config
    experts, grouped = c.n_routed_experts, c.topk_method != "greedy"
    logits = torch.randn(setting.tokens, experts, device=setting.device, requires_grad=True)
    grad = torch.randn(setting.tokens, c.num_experts_per_tok, device=setting.device)
    bias = torch.randn(experts, device=setting.device) / 10
    biased = c.topk_method == "noaux_tc"

    def run(route: Callable[..., tuple[Tensor, Tensor]]) -> Sequence[Tensor]:
        weights, _ = route(
            logits,
            bias if biased and c.router_bias else None,
            top_k=c.num_experts_per_tok,
            n_group=c.n_group if grouped else 1,
            topk_group=c.topk_group if grouped else 1,
            group_score="top2" if biased else "max",
            scoring=c.scoring_func,
            normalize=c.norm_topk_prob,
            scale=c.routed_scaling_factor,
        )
        return weights.detach(), *torch.autograd.grad(differentiable(weights), logits, grad)

    runs: Any = {name: partial(run, route) for name, route in setting.functions("route").items()}
    name = f"forward and backward, {setting.tokens} tokens, {experts} experts"
    yield Case(name, runs, torch.float32, bytes=3 * logits.nbytes + 4 * grad.nbytes, routed=True)


def sort_and_combine(setting: Setting) -> Iterator[Case]:
    c, backends = setting.config, setting.backends()
    experts, x = c.n_routed_experts, setting.random(setting.tokens, c.hidden_size)
    rows = setting.random(setting.tokens * c.num_experts_per_tok, c.hidden_size)
    for routing in setting.routings:
        ids = setting.choices(routing, experts)
        order, weights = Backend.sort(ids, experts), torch.rand(ids.shape, device=ids.device)
        steps: dict[str, tuple[tuple, int]] = {
            "sort": ((ids, experts), 2 * ids.nbytes),
            "gather": ((x, order), x.nbytes + rows.nbytes),
            "combine": ((rows, order, weights), x.nbytes + rows.nbytes),
        }
        for step, (arguments, moved) in steps.items():
            runs: Any = {
                n: partial(_results, getattr(b, step), arguments) for n, b in backends.items()
            }
            yield Case(f"{step}, {routing}, {setting.tokens} tokens", runs, x.dtype, bytes=moved)


def _results(step: Callable[..., Any], arguments: tuple) -> Sequence[Tensor]:
    out = step(*arguments)
    return out if isinstance(out, tuple) else [out]


def expert_layer(setting: Setting) -> Iterator[Case]:
    model, notes = one_layer(setting), list[str]()
    c, stacks = model.config, list(model.get_submodule("model.layers.0.mlp.experts").parameters())
    x, grad = (setting.random(setting.tokens, c.hidden_size) for _ in range(2))
    weights = torch.rand(len(x), c.num_experts_per_tok, device=x.device)
    inputs = [x.requires_grad_(), weights.requires_grad_()]
    ways: dict[str, tuple[Callable[..., Tensor], list[Tensor]]] = {
        name: (function, [*stacks]) for name, function in setting.functions("experts").items()
    }
    ways["F.grouped_mm"] = _by_grouped_mm, [*stacks]
    for name, theirs in peers.transformers_models(model, [("sdpa", "grouped_mm")], notes).items():
        module = theirs.model.layers[0].mlp.experts
        ways[name] = partial(_by_transformers, module), list(module.parameters())
    if peers.has_liger(x.device, notes):
        fused = torch.cat((stacks[0], stacks[1]), 1).detach().requires_grad_()
        ways["Liger"] = peers.liger_experts, [fused, stacks[2]]
    flops = 6 * weights.numel() * c.hidden_size * c.moe_intermediate_size
    for routing in setting.routings:
        ids = setting.choices(routing, c.n_routed_experts)
        label = f"{routing}, {len(x)} tokens, {c.n_routed_experts} experts"
        calls = {name: partial(way, x, weights, ids, *own) for name, (way, own) in ways.items()}
        forward = {name: without_gradients(call) for name, call in calls.items()}
        both = {n: _as_ours(with_gradients(calls[n], inputs + ways[n][1], grad)) for n in calls}
        if each := ids.numel() // c.n_routed_experts:
            rows = setting.random(c.n_routed_experts, each, c.hidden_size).requires_grad_()
            even = partial(_by_bmm, rows, *stacks)
            forward[CEILING] = without_gradients(even)
            both[CEILING] = with_gradients(even, [rows, *stacks], rows.detach())
        yield Case(f"forward, {label}", forward, x.dtype, flops, notes=notes)
        yield Case(f"forward and backward, {label}", both, x.dtype, 3 * flops)


def _as_ours(run: Callable[[], Sequence[Tensor]]) -> Callable[[], Sequence[Tensor]]:
    """Where one weight is both the gate and the up projection, split its gradient."""

    def split() -> Sequence[Tensor]:
        found = run()
        return found if len(found) == 6 else [*found[:3], *found[3].chunk(2, 1), found[4]]

    return split


def _by_transformers(module: Any, x: Tensor, weights: Tensor, ids: Tensor, *_: Tensor) -> Tensor:
    return module(x, ids, weights)


def _by_grouped_mm(x: Tensor, weights: Tensor, ids: Tensor, *stacks: Tensor) -> Tensor:
    """The usual way to write the layer, with autograd's own backward."""
    order = Backend.sort(ids, len(stacks[0]))
    gate, up, down = (partial(torch_grouped_mm, b=w.mT, offsets=order.offsets) for w in stacks)
    rows = x[order.pairs // ids.shape[1]]
    results = down(F.silu(gate(rows)) * up(rows))[order.rows]
    return (weights.type_as(x)[:, None] @ results).squeeze(1)


def _by_bmm(rows: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Tokens that are already sorted, in equal groups, and are never combined."""
    return (F.silu(rows @ gate.mT) * (rows @ up.mT)) @ down.mT
