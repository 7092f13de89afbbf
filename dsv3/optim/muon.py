"""Muon as Moonlight and Kimi K2 were trained with it, and AdamW for what is not a matrix.

    M = μ M + G
    W = W - lr (0.2 √max(rows, columns) orthogonalize(μ M + G) + weight_decay W)

The factor gives the update the root mean square of AdamW's, so the two share one learning rate.
All but the orthogonalisation is elementwise, and is done on a rank's own shard or slice.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from dsv3.model.roles import roles_of
from dsv3.optim.adamw import BETAS, MOMENTS, can_fuse, decay_groups
from dsv3.optim.assignment import Job, assign
from dsv3.optim.exchange import Exchange
from dsv3.optim.master import Master
from dsv3.optim.masters import Masters
from dsv3.torch_private import uncompiled

MOMENTUM = "momentum_buffer"
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.7750, 2.0315), 5


def orthogonalize(x: Tensor) -> Tensor:
    """Brings the singular values of each matrix of [n, rows, columns] near 1, or leaves them 0."""
    a, b, c = NEWTON_SCHULZ
    tall = x.shape[1] > x.shape[2]
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = x.mT @ x if tall else x @ x.mT  # Of the shorter side.
        gram = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, gram, beta=a) if tall else torch.baddbmm(x, gram, x, beta=a)
    return x


def flops_of(shape: Sequence[int]) -> int:
    """Of `orthogonalize` on matrices of this shape."""
    short, long = sorted(shape[-2:])
    return 2 * ITERATIONS * math.prod(shape) * short * (2 * long + short) // long


class Muon(Optimizer):
    """Its first parameter group is the matrices, and the others are AdamW's.

    It orthogonalises in bfloat16, as Moonlight does, unless the model computes in float32.
    """

    def __init__(
        self, model: nn.Module, masters: Masters, dtype: torch.dtype, lr: float, weight_decay: float
    ) -> None:
        self._matrices = dict.fromkeys(_matrices(model, masters.all))
        rest = decay_groups(model, [m for m in masters.all if m not in self._matrices])
        first = {"params": [m.parameter for m in self._matrices], "momentum": 0.95}
        defaults = {"lr": lr, "weight_decay": weight_decay, "betas": BETAS, "eps": 1e-8}
        super().__init__([first, *rest], defaults | {"fused": can_fuse(model)})
        self._rounds = assign(list(self._matrices), masters)
        dtype = torch.float32 if dtype == torch.float32 else torch.bfloat16
        self._exchange = Exchange(orthogonalize, dtype, next(model.parameters()).device)

    def moments(self, master: Master) -> tuple[str, ...]:
        """The keys of its state that have a value for each element."""
        return (MOMENTUM,) if master in self._matrices else MOMENTS

    def blank_state(self, master: Master) -> dict[str, Tensor]:
        state = {key: master.wrap(torch.zeros_like(master.values)) for key in self.moments(master)}
        return state if MOMENTUM in state else {"step": master.values.new_zeros(()), **state}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Every rank must call this, while it is pointed at the masters' local values."""
        self._step_matrices(self.param_groups[0])
        for group in self.param_groups[1:]:
            self._step_adamw(group)

    def _step_matrices(self, group: dict[str, Any]) -> None:
        lr, momentum = float(group["lr"]), group["momentum"]
        for weight in group["params"]:
            if weight.grad is not None:
                if not (state := self.state[weight]):
                    state[MOMENTUM] = torch.zeros_like(weight)
                torch.add(weight.grad, state[MOMENTUM], alpha=momentum, out=state[MOMENTUM])
                weight.mul_(1 - lr * group["weight_decay"])
        self.add_updates(lambda master: self.state[master.values][MOMENTUM], lr, momentum)

    def add_updates(self, buffers: Callable[[Master], Tensor], lr: float, momentum: float) -> None:
        """The part of a step that takes whole matrices, and so other ranks and scratch memory."""

        def nesterov(job: Job) -> Tensor:
            gradient = job.master.gradient[job.own]
            out = gradient.new_empty(gradient.shape, dtype=self._exchange.dtype)
            if job.size:
                torch.add(gradient, buffers(job.master)[job.own], alpha=momentum, out=out)
            return out.view(-1)

        for work in self._rounds:
            jobs = [job for job in work.jobs if job.master.values.grad is not None]
            for job, update in self._exchange.run(work._replace(jobs=jobs), nesterov):
                weight, scale = job.master.values[job.own], 0.2 * math.sqrt(max(job.shape[1:]))
                weight.add_(update.view_as(weight), alpha=-lr * scale)

    def _step_adamw(self, group: dict[str, Any]) -> None:
        weights = [weight for weight in group["params"] if weight.grad is not None]
        for weight in weights:
            if not (state := self.state[weight]):
                state["step"] = weight.new_zeros(())
                state.update({key: torch.zeros_like(weight) for key in MOMENTS})
        first, second, steps = ([self.state[w][key] for w in weights] for key in (*MOMENTS, "step"))
        adamw(
            weights, [weight.grad for weight in weights], first, second, [], steps,
            fused=group["fused"], amsgrad=False, beta1=group["betas"][0], beta2=group["betas"][1],
            lr=group["lr"], weight_decay=group["weight_decay"], eps=group["eps"], maximize=False,
        )  # fmt: skip


def _matrices(model: nn.Module, masters: list[Master]) -> list[Master]:
    """Every matrix and stack of experts' matrices, but for embeddings and the head."""
    roles, named = roles_of(model), uncompiled(model).named_modules()
    tables = [m for name, m in named if isinstance(m, nn.Embedding) or name == "lm_head"]
    left_out = {id(p) for module in tables for p in module.parameters()}
    return [
        m
        for m in masters
        if m.parameter.ndim == 2 + roles[m.name].expert
        and m.parameter.numel()
        and roles[m.name].decayed
        and id(m.parameter) not in left_out
    ]
