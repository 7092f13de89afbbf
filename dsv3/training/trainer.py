"""One training step, the same under every layout."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dsv3.errors import NotFiniteError, UsageError
from dsv3.fp8.linears import Copies
from dsv3.lora.attach import lora_of
from dsv3.model.transformer import DeepseekV3
from dsv3.optim.choice import build_optimizer
from dsv3.optim.clipping import clip_gradients, gradient_norm
from dsv3.optim.probing import is_elementwise
from dsv3.optim.qk_clip import check as check_qk_clip
from dsv3.optim.qk_clip import clip_heads
from dsv3.optim.state_dict import load_state_dict, state_dict
from dsv3.optim.stepping import MasterOptimizer
from dsv3.parallel.layout import micro_batches_together, overlaps
from dsv3.parallel.pipeline.schedules import Pipeline
from dsv3.parallel.state import compute_dtype, parallel_of, require_known_weights
from dsv3.stages import Stage
from dsv3.training.evaluation import log_probs, mean_loss
from dsv3.training.frozen import (
    freeze_all_but_indexers,
    resting,
    thaw_after_warmup,
    warn_if_backward_is_missing,
    warn_if_routers_cannot_learn,
    warn_if_unfrozen,
)
from dsv3.training.objective import LossFn, Objective, Terms
from dsv3.training.rows import checked_rows


class Trainer:
    """DeepSeek-V3's recipe, for a plain or a parallelized model.

    The optimizer, "adamw" (the default) or "muon", updates float32 master weights. One of your own,
    built on `model.parameters()`, is pointed at them and gives one rank's update under every
    layout. `dtype` casts the model once the masters have been taken from it.
    With `qk_clip`, each step scales down the heads whose largest attention logit was above it.
    An indexer learns from its own loss alone. `indexer_warmup` freezes all else until the next
    Trainer, and makes the attention of `forward_backward` dense.
    With `fp8`, the model's projections compute in block-scaled FP8 from then on.
    A router that doesn't train keeps its routing bias, unless `update_frozen_bias` is set.
    """

    def __init__(
        self,
        model: DeepseekV3,
        optimizer: Optimizer | str | None = None,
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
        qk_clip: float | None = None,
        indexer_weight: float = 1.0,
        indexer_warmup: bool = False,
    ) -> None:
        require_known_weights(model)
        if qk_clip is not None and model.config.index_topk:
            raise UsageError("QK-Clip doesn't measure sparse attention. Go without qk_clip.")
        if not 0 <= indexer_weight < math.inf:
            raise UsageError(f"indexer_weight must be a number from 0 up, not {indexer_weight}.")
        if indexer_warmup:
            freeze_all_but_indexers(model, indexer_weight)
        else:
            thaw_after_warmup(model)
        self.indexer_weight, self._indexer_warmup = indexer_weight, indexer_warmup
        if update_frozen_bias and lora_of(model):
            raise UsageError("An adapter can't hold a routing bias. Go without update_frozen_bias.")
        warn_if_routers_cannot_learn(model)
        self.model, self.clip, self.bias_update_rate = model, clip, bias_update_rate
        self.mtp_weight, self.micro_batch_size = mtp_weight, micro_batch_size
        self.update_frozen_bias, self.qk_clip = update_frozen_bias, qk_clip
        self._parallel, self._device = parallel_of(model), next(model.parameters()).device
        if qk_clip is not None:
            check_qk_clip(model, qk_clip)
        self._fp8, self._copies = fp8, Copies(model, fp8)
        dtype = dtype or compute_dtype(model)
        self._optim = build_optimizer(model, self._parallel, optimizer, dtype, lr, weight_decay)
        self._masters = self._optim.masters
        self.wait_for_weights = True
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
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        routed_experts: Tensor | None = None,
        loss_fn: LossFn | None = None,
        auxiliary_losses: bool | None = None,
    ) -> dict[str, Tensor]:
        """Add the gradient of the mean loss over the global batch, and return that loss's terms.

        `tokens` is this rank's share of the batch, int64 [B, S+1]. Where `scored` (bool, of the
        same shape) is False, predicting that token is no part of the loss. `position_ids` and
        `attention_mask`, of that shape too, and `routed_experts` are as in the model's own call.
        Each document is then a sequence of its own, whose first token is never scored.

        Each call of a step weighs the same. To weigh them as one batch, give each the step's
        counts over all calls and ranks: the scored tokens, and the sequences that have any. The
        terms returned are then this call's shares, which add up to the step's.

        `loss_fn(log_probs, part)` replaces the next-token loss. It gets the `log_probs` of one
        micro-batch, `tokens[part]`, and its results are summed over micro-batches and data ranks.
        All other losses are then left out, unless `auxiliary_losses` is set.
        """
        rows = checked_rows(
            self.model, tokens, scored, position_ids, attention_mask, routed_experts
        )
        counts = _count("num_tokens", num_tokens), _count("num_sequences", num_sequences)
        others = loss_fn is None if auxiliary_losses is None else auxiliary_losses
        if self._indexer_warmup and not others:
            raise UsageError("The indexer's warm-up needs its own loss. Go without loss_fn.")
        terms = Terms(others, self.mtp_weight * others, loss_fn, *counts)._replace(
            max_logits=bool(self.qk_clip),
            indexer_weight=self.indexer_weight * others,
            indexer_warmup=self._indexer_warmup,
        )
        warn_if_unfrozen(self.model, self._masters.all)
        size = self._parallel.layout.micro_batch_size(len(tokens), self.micro_batch_size)
        if not self._masters.pending:
            self._passes.clear()
        more = bool(self._passes)
        layout, mesh = self._parallel.layout, self._parallel.mesh
        mesh.transfers.moving.clear()  # What an interrupted pass left there.
        with (
            torch.enable_grad(),
            self._masters.collecting(more),
            self._fp8_weights(not more),
            mesh.overlap.allowed(self._device) if overlaps(layout) else nullcontext(),
        ):
            layers = self._layer_finished, self._layer_begins
            run = Objective(self.model, self._parallel, rows, size, terms, *layers)
            self._run_micro_batches(run)
        run.finish()
        self._passes.append(run)
        return dict(zip(run.names, run.losses, strict=True))

    def evaluate(
        self,
        tokens: Tensor,
        scored: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        routed_experts: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """The next-token `loss` over all ranks' `tokens`, and their number. It changes nothing."""
        rows = checked_rows(
            self.model, tokens, scored, position_ids, attention_mask, routed_experts
        )
        with self._evaluating():
            return mean_loss(self.model, rows, self.micro_batch_size)

    def log_probs(
        self,
        tokens: Tensor,
        scored: Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        routed_experts: Tensor | None = None,
    ) -> Tensor:
        """Of each next token of this rank's rows [B, S+1]: float32 [B, S], without a gradient.

        A token that is not scored has 0. Every rank must call this, and it changes nothing.
        """
        rows = checked_rows(
            self.model, tokens, scored, position_ids, attention_mask, routed_experts
        )
        with self._evaluating():
            return log_probs(self.model, rows, self.micro_batch_size)

    @torch.no_grad()
    def step(self) -> dict[str, Any]:
        """Clip, then update the weights and the routing bias.

        Returns `grad_norm` (before clipping), `lr`, and `expert_load`: how many tokens chose each
        expert, int64 [layers with experts, E]. With `qk_clip` it also returns `max_logits`: each
        head's largest attention logit in the step, float32 [layers, H].

        If `wait_for_weights` is set to False, ZeRO-1's new weights still travel when it returns,
        and hide behind the next `forward_backward`. Until then, only the Trainer may read them.
        """
        if not (self._passes and self._masters.pending):
            raise UsageError("There are no gradients to step on: call forward_backward first.")
        with self._range("update"):
            return self._update()

    def _update(self) -> dict[str, Any]:
        predicted = any(len(run.depths) > 1 for run in self._passes)
        indexed = any(run.terms.indexer_weight for run in self._passes)
        for master in resting(self.model, self._masters.all, predicted, indexed):
            master.clear_gradient()
        norm = gradient_norm(self._masters, self._device)
        losses = sum(run.losses.sum() for run in self._passes)
        # The step's one wait on the host. Both numbers are the same on every rank.
        size, total = (math.nan, 0) if norm.is_meta else torch.stack([norm, norm + losses]).tolist()
        if not math.isfinite(total):
            message = self._what_is_not_finite()
            self._passes.clear()
            raise NotFiniteError(f"{message} The weights were not updated.")
        if not (self._optim.steps or norm.is_meta) and (learning := self._masters.learning):
            warn_if_backward_is_missing(self.model, learning)
        clip_gradients(self._masters, size, self.clip)
        self._copies.drop()
        trained = {id(m.parameter) for m, _ in self._optim.held() if m.values.grad is not None}
        stats = {} if (largest := self._max_logits()) is None else {"max_logits": largest}
        self._step_optimizer()
        self._masters.clear()
        load = torch.stack([run.load for run in self._passes]).sum(0)
        self._passes.clear()
        adapting = lora_of(self.model)  # An adapter's format has no place for a bias.
        for layer, router in self.model.routers().items():
            learns = not adapting and any(id(p) in trained for p in router.parameters())
            if learns or self.update_frozen_bias:
                router.update_bias(load[layer], self.bias_update_rate)
        lr = float(self.optimizer.param_groups[0]["lr"])
        config = self.model.config
        rows = [row for layer, row in enumerate(load) if config.has_experts(layer)]
        load = torch.stack(rows) if rows else load[:0]
        return {"grad_norm": size, "lr": lr, "expert_load": load, **stats}

    def state_dict(self) -> dict[str, Any]:
        """The weights, routing bias, masters, optimizer state and step. Every rank must call this.

        `torch.distributed.checkpoint` saves it, and loads it into that of a Trainer of any layout.
        """
        self._masters.wait_for_weights()
        return state_dict(self.model, self._optim)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`, and drop any gradients. Every rank must call this."""
        self._masters.wait_for_weights()
        load_state_dict(self.model, self._optim, state)
        self._masters.clear()

    def _fp8_weights(self, anew: bool) -> AbstractContextManager:
        return self._copies.in_use(anew)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        anew = not (self._passes and self._masters.pending)
        self._masters.wait_for_weights()
        with self._range("evaluate"), self._fp8_weights(anew):
            self._copies.make()
            yield

    def _layer_begins(self, layer: int) -> None:
        self._masters.wait_for_weights(layer)
        self._copies.make(layer)

    def _layer_finished(self, layer: int) -> None:
        with self._range(f"model.layers.{layer} reduction"):
            self._masters.layer_finished(layer)

    def _run_micro_batches(self, run: Objective) -> None:
        each = micro_batches_together(self._parallel.layout)

        def run_stage(stage: Stage, unit: int, h: Tensor | None) -> Tensor:
            paired = each == 2 and 2 * unit + 1 < run.count
            return (run.pair if paired else run)(stage, each * unit, h)

        if len(self._parallel.stages) > 1:
            self._pipeline_for(run, each).run(run_stage)
        else:
            for unit in range(-(-run.count // each)):
                run_stage(self._parallel.stages[0], unit, None).backward()

    def _step_optimizer(self) -> None:
        self._optim.step(self._clip_heads, self.wait_for_weights)

    def _clip_heads(self) -> None:
        if self.qk_clip and (largest := self._max_logits()) is not None:
            clip_heads(self.model, self._masters, largest, self.qk_clip)

    def _max_logits(self) -> Tensor | None:
        measured = [run.max_logits for run in self._passes if run.max_logits is not None]
        return torch.stack(measured).amax(0) if measured else None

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

    def _pipeline_for(self, run: Objective, each: int) -> Pipeline:
        key = run.size, run.depths[0].inputs.shape
        if not self._pipeline or self._pipeline[0] != key:
            sizes = run.count // each, run.hidden(each)
            self._pipeline = key, Pipeline(self._parallel, *sizes, self._device)
        return self._pipeline[1]


def _count(name: str, value: int | Tensor | None) -> Tensor | None:
    if value is None:
        return None
    count = torch.as_tensor(value, device=getattr(value, "device", "cpu")).detach()
    if count.numel() != 1 or (count.is_cpu and not 0 <= count < math.inf):
        raise UsageError(f"{name} is a count: one number of at least 0, not {value}.")
    return count.reshape(())  # On the CPU it still divides a GPU's tensor, without a copy.
