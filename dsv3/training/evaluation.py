"""The loss and the log-probabilities of rows, under any layout, with no gradient or optimizer."""

import math
from functools import partial

import torch
from torch import Tensor

from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.pipeline.schedules import relay
from dsv3.parallel.state import parallel_of
from dsv3.stages import Stage
from dsv3.training.objective import Objective, Terms
from dsv3.training.rows import Rows


def mean_loss(model: DeepseekV3, rows: Rows, micro_batch_size: int | None) -> dict[str, Tensor]:
    """The mean `loss` of the scored tokens of all ranks' rows, and their number."""
    run = _forward(model, rows, micro_batch_size, Terms())
    return {"loss": run.losses[0], "tokens": run.targets}


def log_probs(model: DeepseekV3, rows: Rows, micro_batch_size: int | None) -> Tensor:
    """Of each next token of this rank's rows: float32 [B, S], and 0 where it isn't scored."""
    found = _forward(model, rows, micro_batch_size, Terms(keep_log_probs=True)).log_probs
    assert found is not None
    return found[: len(rows.tokens)]


@torch.no_grad()
def _forward(model: DeepseekV3, rows: Rows, size: int | None, terms: Terms) -> Objective:
    parallel, own = parallel_of(model), len(rows.tokens)
    # Ranks that swap tokens or weights must run as many micro-batches as each other.
    count = max(parallel.mesh.from_all(own)) if parallel.mesh["dp"].size > 1 else own
    run = Objective(model, parallel, rows.filled(count), math.gcd(count, size or count), terms)
    hidden = run.hidden()
    for number in range(run.count):
        relay(parallel, partial(_call, run, number), hidden)
    run.finish()
    if run.record:
        run.record.latest = run.record.routed_experts[:own]
    return run


def _call(run: Objective, number: int, stage: Stage, h: Tensor | None) -> Tensor:
    return run(stage, number, h)
