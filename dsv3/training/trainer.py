"""One training step, the same under every layout."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dsv3.errors import NotFiniteError, UsageError
from dsv3.fp8.linears import Copies
from dsv3.model.transformer import DeepseekV3
from dsv3.optim.adamw import default_adamw
from dsv3.optim.clipping import clip_gradients, gradient_norm
from dsv3.optim.masters import make_masters
from dsv3.optim.probing import is_elementwise
from dsv3.optim.state_dict import load_state_dict, state_dict
from dsv3.optim.stepping import MasterOptimizer
from dsv3.parallel.forward import empty_hidden
from dsv3.parallel.pipeline.schedules import Pipeline, relay
from dsv3.parallel.state import compute_dtype, parallel_of, require_known_weights
from dsv3.training.frozen import resting, warn_if_routers_cannot_learn, warn_if_unfrozen
from dsv3.training.objective import Objective


class Trainer:
    """DeepSeek-V3's recipe, for a plain or a parallelized model.

    The optimizer updates float32 master weights. One of your own, built on `model.parameters()`,
    is pointed at them and gives one rank's update under every layout. `dtype` casts the model once
    the masters have been taken from it.
    With `fp8`, the model's projections compute in block-scaled FP8 from then on.
    A router that doesn't train keeps its routing bias, unless `update_frozen_bias` is set.
    """

    def __init__(
        self,
        model: DeepseekV3,
        optimizer: Optimizer | None = None,
        *,
        lr: float = 2.2e-4,
        weight_decay: float = 0.1,
        clip: float | None = 1.0,
        bias_update_rate: float = 1e-3,
        mtp_weight: float = 0.3,
        micro_batch_size: int | None = None,
        dtype: torch.dtype | None = None,
        fp8: bool = False,
        update_frozen_bias: bool = False,
    ) -> None:
        require_known_weights(model)
        warn_if_routers_cannot_learn(model)
        self.model, self.clip, self.bias_update_rate = model, clip, bias_update_rate
        self.mtp_weight, self.micro_batch_size = mtp_weight, micro_batch_size
        self.update_frozen_bias = update_frozen_bias
        self._parallel, self._device = parallel_of(model), next(model.parameters()).device
        elementwise = not optimizer or is_elementwise(optimizer, self._parallel)
        self._fp8, self._copies = fp8, Copies(model, fp8)
        dtype = dtype or compute_dtype(model)
        self._masters = make_masters(model, self._parallel, dtype, zero1=elementwise)
        optimizer = optimizer or default_adamw(model, self._masters.all, lr, weight_decay)
        self._optim = MasterOptimizer(optimizer, self._masters, elementwise)
        self._passes: list[Objective] = []
        self._pipeline: tuple[object, Pipeline] | None = None
        self._range: Callable[[str], AbstractContextManager] = nullcontext  # A profiler sets it.

    @property
    def optimizer(self) -> Optimizer:
        return self._optim.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        elementwise = is_elementwise(optimizer, self._parallel)
        self._optim = MasterOptimizer(optimizer, self._masters, elementwise)

    @property
    def fp8(self) -> bool:
        return self._fp8

    @property
    def data_rank(self) -> int:
        """Which share of the global batch this rank takes. Ranks with the same one must agree."""
        return self._parallel.mesh["dp"].index

    @property
    def data_ranks(self) -> int:
        return self._parallel.mesh["dp"].size

    def forward_backward(
        self,
        tokens: Tensor,
        scored: Tensor | None = None,
        *,
        num_tokens: int | Tensor | None = None,
        num_sequences: int | Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Add the gradient of the mean loss over the global batch, and return that loss's terms.

        `tokens` is this rank's share of the batch, int64 [B, S+1]. Where `scored` (bool, of the
        same shape) is False, predicting that token is no part of the loss.

        Each call of a step weighs the same. To weigh them as one batch, give each the step's
        counts over all calls and ranks: the scored tokens, and the sequences that have any. The
        terms returned are then this call's shares, which add up to the step's.
        """
        tokens, scored = self._checked(tokens, scored)
        counts = _count("num_tokens", num_tokens), _count("num_sequences", num_sequences)
        warn_if_unfrozen(self.model, self._masters.all)
        size = self._parallel.layout.micro_batch_size(len(tokens), self.micro_batch_size)
        if not self._masters.pending:
            self._passes.clear()
        more = bool(self._passes)
        with torch.enable_grad(), self._fp8_weights(not more), self._masters.collecting(more):
            options = size, self.mtp_weight, self._layer_finished, *counts
            run = Objective(self.model, self._parallel, tokens, scored, *options)
            self._run_micro_batches(run)
        run.finish()
        self._passes.append(run)
        return dict(zip(run.names, run.losses, strict=True))

    @torch.no_grad()
    def evaluate(self, tokens: Tensor, scored: Tensor | None = None) -> dict[str, Tensor]:
        """The next-token `loss` over all ranks' `tokens`, and their number. It changes nothing."""
        tokens, scored = self._checked(tokens, scored)
        size = math.gcd(len(tokens), self.micro_batch_size or len(tokens))
        run = Objective(self.model, self._parallel, tokens, scored, size)
        hidden = self._hidden(run)
        anew = not (self._passes and self._masters.pending)
        with self._range("evaluate"), self._fp8_weights(anew):
            for number in range(run.count):
                relay(self._parallel, partial(_call, run, number), hidden)
        run.finish()
        return {"loss": run.losses[0], "tokens": run.targets}

    @torch.no_grad()
    def step(self) -> dict[str, Any]:
        """Clip, then update the weights and the routing bias.

        Returns `grad_norm` (before clipping), `lr`, and `expert_load`: how many tokens chose each
        expert, int64 [layers with experts, E].
        """
        if not (self._passes and self._masters.pending):
            raise UsageError("There are no gradients to step on: call forward_backward first.")
        with self._range("update"):
            return self._update()

    def _update(self) -> dict[str, Any]:
        predicted = any(len(run.depths) > 1 for run in self._passes)
        for master in resting(self.model, self._masters.all, predicted):
            master.clear_gradient()
        norm = gradient_norm(self._masters, self._device)
        losses = sum(run.losses.sum() for run in self._passes)
        # The step's one wait on the host. Both numbers are the same on every rank.
        size, total = (math.nan, 0) if norm.is_meta else torch.stack([norm, norm + losses]).tolist()
        if not math.isfinite(total):
            message = self._what_is_not_finite()
            self._passes.clear()
            raise NotFiniteError(f"{message} The weights were not updated.")
        clip_gradients(self._masters, size, self.clip)
        self._copies.drop()
        trained = {id(m.parameter) for m, _ in self._optim.held() if m.values.grad is not None}
        self._step_optimizer()
        self._masters.clear()
        load = torch.stack([run.load for run in self._passes]).sum(0)
        self._passes.clear()
        for layer, router in self.model.routers().items():
            if self.update_frozen_bias or any(id(p) in trained for p in router.parameters()):
                router.update_bias(load[layer], self.bias_update_rate)
        lr = float(self.optimizer.param_groups[0]["lr"])
        load = load[self.model.config.first_k_dense_replace :]
        return {"grad_norm": size, "lr": lr, "expert_load": load}

    def state_dict(self) -> dict[str, Any]:
        """The weights, routing bias, masters, optimizer state and step. Every rank must call this.

        `torch.distributed.checkpoint` saves it, and loads it into that of a Trainer of any layout.
        """
        return state_dict(self.model, self._optim)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`, and drop any gradients. Every rank must call this."""
        load_state_dict(self.model, self._optim, state)
        self._masters.clear()

    def _fp8_weights(self, anew: bool) -> AbstractContextManager:
        return self._copies.in_use(anew)

    def _layer_finished(self, layer: int) -> None:
        with self._range(f"model.layers.{layer} reduction"):
            self._masters.layer_finished(layer)

    def _run_micro_batches(self, run: Objective) -> None:
        if len(self._parallel.stages) > 1:
            self._pipeline_for(run).run(run)
        else:
            for number in range(run.count):
                run(self._parallel.stages[0], number, None).backward()

    def _step_optimizer(self) -> None:
        self._optim.step()

    def _what_is_not_finite(self) -> str:
        layers = torch.stack([run.health for run in self._passes]).sum(0).isnan().nonzero()
        if len(layers):
            return f"The output of model.layers.{int(layers[0])} is the first that is not finite."
        losses = torch.stack([run.losses for run in self._passes]).sum(0)
        for name, loss in zip(self._passes[0].names, losses.tolist(), strict=True):
            if not math.isfinite(loss):
                return f"The layers' outputs are finite, but the {name} is {loss}."
        own = [m.name for m in self._masters.learning if not m.gradient.isfinite().all()]
        found = self._parallel.mesh.from_all(own)
        names = list(dict.fromkeys(name for names in found for name in names))
        if not names:
            return "The gradients are finite, but their norm overflows."
        more = f" and {len(names) - 1} other parameters" if len(names) > 1 else ""
        return f"The loss is finite, but not the gradient of {names[-1]}{more}."

    def _checked(self, tokens: Tensor, scored: Tensor | None) -> tuple[Tensor, Tensor]:
        if tokens.ndim != 2 or tokens.shape[1] < 2 or not len(tokens) or tokens.is_floating_point():
            raise UsageError(
                f"tokens must be integers of shape [sequences, length + 1], with a length of at "
                f"least 1, not {tokens.dtype} {list(tokens.shape)}."
            )
        if scored is not None and scored.shape != tokens.shape:
            raise UsageError(f"scored is {list(scored.shape)}, but tokens {list(tokens.shape)}.")
        vocabulary = self.model.config.vocab_size
        if tokens.is_cpu and not 0 <= tokens.min() <= tokens.max() < vocabulary:
            raise UsageError(
                f"Token ids must lie from 0 to {vocabulary - 1}, the vocabulary's end."
            )
        tokens = tokens.to(self._device, torch.int64)
        scored = torch.ones_like(tokens) if scored is None else scored
        return tokens, scored.to(self._device, torch.bool)

    def _hidden(self, run: Objective) -> Tensor:
        return empty_hidden(run.depths[0].inputs[: run.size], self.model, self._parallel)

    def _pipeline_for(self, run: Objective) -> Pipeline:
        key = run.size, run.depths[0].inputs.shape
        if not self._pipeline or self._pipeline[0] != key:
            self._pipeline = (
                key,
                Pipeline(self._parallel, run.count, self._hidden(run), self._device),
            )
        return self._pipeline[1]


def _count(name: str, value: int | Tensor | None) -> Tensor | None:
    if value is None:
        return None
    count = torch.as_tensor(value, device=getattr(value, "device", "cpu")).detach()
    if count.numel() != 1 or (count.is_cpu and not 0 <= count < math.inf):
        raise UsageError(f"{name} is a count: one number of at least 0, not {value}.")
    return count.reshape(())  # On the CPU it still divides a GPU's tensor, without a copy.


def _call(run: Objective, number: int, stage: Any, h: Tensor | None) -> Tensor:
    return run(stage, number, h)
