"""Running a rank's stages: by torch's schedules in training, and in plain order otherwise."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from dsv3.parallel.layout import Layout, overlaps, runs_pairs
from dsv3.parallel.pipeline.stage import PipelineStage
from dsv3.parallel.state import Parallel
from dsv3.stages import Stage
from dsv3.torch_private import run_pairs_with

SCHEDULES: dict[str, Any] = {
    "1f1b": pipelining.Schedule1F1B,
    "gpipe": pipelining.ScheduleGPipe,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
    "dualpipev": pipelining.ScheduleDualPipeV,
}
SPLIT_BACKWARD = ("zero-bubble", "dualpipev")

# (stage, micro-batch, hidden state or None) -> the hidden state or, from the last stage, the loss
RunStage = Callable[[Stage, int, Tensor | None], Tensor]


def postpones_briefly(layout: Layout) -> bool:
    """Whether only one backward pass's weight gradients may wait, whatever the schedule allows.

    Their operands are as large as the activations that full recomputation is meant to save.
    """
    return layout.recompute == "full"


class Pipeline:
    """Forward and backward of `count` micro-batches, whose hidden states are like `hidden`."""

    def __init__(
        self, parallel: Parallel, count: int, hidden: Tensor, device: torch.device
    ) -> None:
        layout, mesh, self.count = parallel.layout, parallel.mesh, count
        kind = SCHEDULES[layout.schedule]
        single = issubclass(kind, pipelining.schedules.PipelineScheduleSingle)
        self.modules = [_StageModule(stage) for stage in parallel.own_stages]
        # With the shapes given, torch doesn't run the model an extra time to find them.
        hidden = torch.empty_like(hidden, device="meta", requires_grad=True)
        number = torch.empty(1, dtype=torch.int64, device="meta")
        loss = torch.empty((), device="meta", requires_grad=True)
        self.stages = [
            PipelineStage(
                module,
                module.stage.number,
                len(parallel.stages),
                device,
                input_args=number if module.stage.first else hidden,
                output_args=loss if module.stage.last else hidden,
                group=mesh["pp"].group,
                store=mesh.weight_grads,
                brief=postpones_briefly(layout),
                looped=not single,
            )
            for module in self.modules
        ]
        stages = self.stages[0] if single else self.stages
        self.schedule = kind(stages, count, loss_fn=lambda loss, _: loss, scale_grads=False)
        if overlaps(layout) and not runs_pairs(layout):
            # Backward goes first: its gradients leave at once, and travel behind the attention.
            run_pairs_with(self.schedule, partial(mesh.overlap.together, other_first=True))

    def run(self, run_stage: RunStage) -> None:
        numbers = torch.arange(self.count, device="cpu")
        first = [numbers] if self.modules[0].stage.first else []
        self._hand_over(run_stage)
        try:
            self.schedule.step(*first, number=numbers, target=numbers, return_outputs=False)
        finally:
            self._hand_over(None)
        for stage in self.stages:
            stage.finish_sending("forward", "backward")

    def _hand_over(self, run_stage: RunStage | None) -> None:
        for module in self.modules:
            module.run_stage = run_stage


class _StageModule(nn.Module):
    run_stage: RunStage | None

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, h: Tensor, number: Tensor) -> Tensor:
        assert self.run_stage
        return self.run_stage(self.stage, int(number), None if self.stage.first else h)


def relay(
    parallel: Parallel, run: Callable[[Stage, Tensor | None], Tensor], hidden: Tensor
) -> Tensor | None:
    """Pass one batch through the stages in turn, into `hidden` where it arrives from another rank.

    The last stage's rank gets the result. No gradient crosses between ranks.
    """
    axis, stages, h = parallel.mesh["pp"], parallel.stages, None
    for stage in parallel.own_stages:
        if not stage.first and (source := stages[stage.number - 1].rank) != axis.index:
            dist.recv(h := hidden, axis.ranks[source], axis.group)
        h = run(stage, h)
        if not stage.last and (target := stages[stage.number + 1].rank) != axis.index:
            dist.send(h.contiguous(), axis.ranks[target], axis.group)
            h = None
    return h
