"""The loss and the log-probabilities of rows, under any layout, with no gradient or optimizer."""

import math
from functools import partial

import torch
from torch import Tensor

from dsv3.model.context import Stage
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.pipeline.schedules import relay
from dsv3.parallel.state import parallel_of
from dsv3.training.objective import Objective, Terms
from dsv3.training.rows import Rows, checked_rows


def evaluate(
    model: DeepseekV3,
    tokens: Tensor,
    scored: Tensor | None = None,
    position_ids: Tensor | None = None,
    micro_batch_size: int | None = None,
) -> dict[str, Tensor]:
    """The mean `loss` of the scored tokens of all ranks' rows [B, S+1], and their number."""
    return mean_loss(model, checked_rows(model, tokens, scored, position_ids), micro_batch_size)


def log_probs(
    model: DeepseekV3,
    tokens: Tensor,
    scored: Tensor | None = None,
    position_ids: Tensor | None = None,
    micro_batch_size: int | None = None,
) -> Tensor:
    """Of each next token of this rank's rows [B, S+1]: float32 [B, S], and 0 if it isn't scored."""
    return log_probs_of(model, checked_rows(model, tokens, scored, position_ids), micro_batch_size)


def mean_loss(model: DeepseekV3, rows: Rows, micro_batch_size: int | None) -> dict[str, Tensor]:
    run = _forward(model, rows, micro_batch_size, Terms())
    return {"loss": run.losses[0], "tokens": run.targets}


def log_probs_of(model: DeepseekV3, rows: Rows, micro_batch_size: int | None) -> Tensor:
    found = _forward(model, rows, micro_batch_size, Terms(keep_log_probs=True)).log_probs
    assert found is not None
    return found


@torch.no_grad()
def _forward(model: DeepseekV3, rows: Rows, size: int | None, terms: Terms) -> Objective:
    parallel, count = parallel_of(model), len(rows.tokens)
    run = Objective(model, parallel, rows, math.gcd(count, size or count), terms)
    hidden = run.hidden()
    for number in range(run.count):
        relay(parallel, partial(_call, run, number), hidden)
    run.finish()
    return run


def _call(run: Objective, number: int, stage: Stage, h: Tensor | None) -> Tensor:
    return run(stage, number, h)
