"""The loop around the `Trainer`: batches, the learning rate, held-out loss and metrics."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from dsv3.config import Config
from dsv3.data.batches import Sequences
from dsv3.errors import NotFiniteError
from dsv3.model.transformer import DeepseekV3
from dsv3.optim.clipping import gradient_norm
from dsv3.parallel.layout import micro_batches_together
from dsv3.parallel.state import parallel_of
from dsv3.training.trainer import Trainer

INDEXER_WARMUP_LR = 1e-3  # As in DeepSeek-V3.2's report.


@dataclass(frozen=True)
class Recipe:
    steps: int
    batch_size: int
    micro_batch_size: int
    seq_len: int
    seed: int
    lr: float
    warmup_steps: int | None
    weight_decay: float
    clip: float
    bias_update_rate: float
    mtp_weight: float
    eval_every: int | None
    eval_batches: int | None
    fp8: bool = False
    pack: bool = False
    optimizer: str = "adamw"
    qk_clip: float | None = None
    indexer_weight: float = 1.0
    indexer_warmup: bool = False

    def trainer(self, model: DeepseekV3, dtype: torch.dtype) -> Trainer:
        names = "lr", "weight_decay", "clip", "bias_update_rate", "mtp_weight", "micro_batch_size"
        more = "optimizer", "fp8", "qk_clip", "indexer_weight", "indexer_warmup"
        return Trainer(model, dtype=dtype, **{name: getattr(self, name) for name in names + more})

    def lr_at(self, step: int) -> float:
        """As V3 was trained: up in a line, level for two thirds, then a cosine down to a tenth."""
        warmup = min(self.steps // 10, 2000) if self.warmup_steps is None else self.warmup_steps
        if step <= warmup:
            return self.lr * step / warmup
        level = max(warmup, math.ceil(self.steps * 2 / 3))
        decayed = max(step - level, 0) / max(self.steps - level, 1)
        return self.lr * (0.55 + 0.45 * math.cos(math.pi * decayed))


def usual_lr(config: Config, fresh: bool) -> float:
    """V3's peak rate at V3's width, higher for narrower models, and a tenth for trained weights."""
    return 2.2e-4 * (7168 / config.hidden_size) ** (2 / 3) * (1 if fresh else 0.1)


def train(
    trainer: Trainer,
    recipe: Recipe,
    data: Sequences,
    held_out: Sequences | None,
    done: int = 0,
    sequences: int = 0,
) -> Iterator[tuple[dict[str, Any], torch.Tensor]]:
    """The metrics and expert load of each step after `done`, which used `sequences` of the data."""
    share = recipe.batch_size // trainer.data_ranks
    for step in range(done + 1, recipe.steps + 1):
        began = time.perf_counter()
        for group in trainer.optimizer.param_groups:
            group["lr"] = recipe.lr_at(step)
        start = sequences + (step - 1 - done) * recipe.batch_size + trainer.data_rank * share
        losses = _forward_backward(trainer, data, start, share, recipe.seed)
        trainer.wait_for_weights = step == recipe.steps
        try:
            stats = trainer.step()
        except NotFiniteError as error:
            raise NotFiniteError(f"Step {step}: {error}") from None
        metrics = {"step": step, **{name: loss.item() for name, loss in losses.items()}}
        metrics |= {"grad_norm": stats["grad_norm"], "lr": stats["lr"]}
        metrics["tokens_per_s"] = recipe.batch_size * recipe.seq_len / (time.perf_counter() - began)
        if len(load := stats["expert_load"].cpu()):
            metrics["max_load"] = (load.amax(1) * load.shape[1] / load.sum(1).clamp(1)).max().item()
            metrics["unused_experts"] = int((load[load.any(1)] == 0).sum())  # Of layers that ran.
        if "max_logits" in stats:
            metrics["max_logit"] = (largest := stats["max_logits"].cpu()).max().item()
            metrics["clipped_heads"] = int((largest > recipe.qk_clip).sum())
        if held_out and (step == recipe.steps or step % (recipe.eval_every or recipe.steps) == 0):
            metrics["eval_loss"] = held_out_loss(trainer, recipe, held_out)
        yield metrics, load


def require_finite(trainer: Trainer, recipe: Recipe, data: Sequences, sequences: int) -> None:
    """Tries the weights as the next step would, on one micro-batch, and changes nothing.

    An update can ruin a model whose weights all stay finite, and only its gradients may show it.
    """
    layout = parallel_of(trainer.model).layout
    rows = recipe.micro_batch_size * micro_batches_together(layout)
    if layout.pp > 1:  # The schedule needs all its micro-batches.
        rows = recipe.batch_size // trainer.data_ranks
    losses = _forward_backward(trainer, data, sequences + trainer.data_rank * rows, rows, None)
    norm = gradient_norm(trainer._masters, losses["loss"].device)
    if not math.isfinite(norm + sum(losses.values())):
        trainer.step()  # It updates nothing, and says where the fault is.
    trainer.optimizer.zero_grad()


def _forward_backward(
    trainer: Trainer, data: Sequences, start: int, count: int, seed: int | None
) -> dict[str, torch.Tensor]:
    rows = start, count, seed
    packed: Any = {} if (found := data.positions(*rows)) is None else {"position_ids": found}
    return trainer.forward_backward(*data.batch(*rows), **packed)


def held_out_loss(trainer: Trainer, recipe: Recipe, data: Sequences) -> float:
    """The mean over the first sequences, each counted once, whatever the layout."""
    share = recipe.batch_size // trainer.data_ranks
    rows = min(len(data), recipe.batch_size * (recipe.eval_batches or min(recipe.steps, 8)))
    total = count = 0.0
    for first in range(0, rows, recipe.batch_size):
        start = first + trainer.data_rank * share
        tokens, scored = data.batch(start, share, None)
        scored[max(rows - start, 0) :] = False
        result = trainer.evaluate(tokens, scored, position_ids=data.positions(start, share, None))
        total += result["loss"].item() * result["tokens"].item()
        count += result["tokens"].item()
    return total / max(count, 1)
