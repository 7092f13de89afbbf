"""The report of `dsv3 layouts`: a dry run under a recorder."""

import re
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from dsv3.checkpoint.hf.names import prediction_layers
from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.fp8.linears import compute_in_fp8
from dsv3.generation.batch import Batch, Chunk, check_supported
from dsv3.inputs.mask import Mask
from dsv3.model.attention import Attention
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.layout import overlaps
from dsv3.parallel.pipeline.stages import plan_stages
from dsv3.planning.dry_run import DryRun, Job, fake_rank, steered
from dsv3.planning.fake_world import MetaMode
from dsv3.planning.memory import meta_model
from dsv3.planning.recorder import Recorder
from dsv3.planning.report import Report, ranges

PASS_OF_PART = dict.fromkeys(["backward", "receive gradient", "send gradient"], "backward")
PASS_OF_PART |= dict.fromkeys(["publish", "finish"], "step")


def trace(
    job: Job, rank: int, phase: str = "backward", layers: Collection[int] | None = None
) -> Report:
    """What `rank` does with one micro-batch, without hardware."""
    check_layers(job, rank, phase, layers)
    with fake_rank(job, rank, phase == "inference") as (model, world):
        return observe(model, job, phase, layers, world)


def check_layers(job: Job, rank: int, phase: str, layers: Collection[int] | None) -> None:
    if phase == "inference":
        check_supported(job.config, job.layout)
    if not layers:
        return
    own: list[int] = []
    for stage in plan_stages(meta_model(job.config), job.layout):
        if stage.rank == rank * job.layout.pp // job.world_size:
            own += [*stage.layers, *(prediction_layers(job.config) if stage.last else ())]
    for layer in layers:
        if layer not in own:
            raise UsageError(
                f"Layer {layer} is in another pipeline stage: rank {rank} has "
                f"{f'layers {ranges(own)}' if own else 'none'}. Choose another --rank or --layers."
            )
        if layer in prediction_layers(job.config) and phase != "backward":
            raise UsageError(
                f"Layer {layer} predicts further tokens: see it with --phase backward."
            )


def _needed(config: Config, layers: Collection[int]) -> set[int]:
    """These layers, and those whose indexers they share."""
    shared = (layer for layer in layers if config.index_topk)
    return {*layers, *(max(filter(config.has_indexer, range(layer + 1))) for layer in shared)}


def _skipped(h: Tensor, *rest: Any) -> tuple[Tensor, None]:
    if isinstance(rest[-1], Mask):
        rest[-1].served = Attention
    return h + 0, None


def observe(
    model: DeepseekV3,
    job: Job,
    phase: str,
    layers: Collection[int] | None = None,
    world: MetaMode | None = None,
    steer: bool = True,
) -> Report:
    """Run `model`, which this changes, and record it. Unless steered, its routers choose."""
    for index, block in model.model.layers.items():
        if layers is not None and int(index) not in _needed(model.config, layers):
            block.forward = _skipped
    trainer = DryRun(model, job) if phase == "backward" else None
    if phase == "forward":
        compute_in_fp8(model, job.fp8)
    recorder = Recorder(model)

    def routing(seq_len: int | None = None) -> AbstractContextManager:
        routes = job.routes(recorder.report.rank, seq_len)
        return steered(model, routes, world) if steer else nullcontext()

    def announce(part: str, _: Any) -> None:
        recorder.sites.outside = PASS_OF_PART.get(part, "forward")
        recorder.paused = part == "warm-up"

    if trainer and overlaps(job.layout):
        recorder.first_micro_batch = job.micro_batches - 2
        recorder.report.repeat = 1 if job.together == 2 else None
    size, device = job.micro_batch_size, next(model.parameters()).device
    with routing(), recorder.recording(), torch.no_grad():
        if trainer:
            trainer.run_step(job, announce, paired=True)
        elif phase == "forward":
            model(torch.zeros(size, job.seq_len, dtype=torch.int64, device=device))
        else:
            batch = Batch(model, [[0] * job.seq_len] * size, 2)
            recorder.labels = {"phase": "prefill"}
            batch.prefill(Chunk(slice(0, size), 0, job.seq_len))
    if phase == "inference":
        recorder.labels = {"phase": "decode"}
        with routing(1), recorder.recording(), torch.no_grad():
            batch.step(job.seq_len + 1)
    if layers is None:
        return recorder.report
    return recorder.report.only(
        re.compile(rf"model\.layers\.({'|'.join(map(str, layers))})\b").match
    )
