"""Running a rank's stages: by torch's schedules in training, and in plain order otherwise."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from dsv3.parallel.state import Parallel
from dsv3.stages import Stage
from dsv3.torch_private import pipeline_stage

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


class Pipeline:
    """Forward and backward of `count` micro-batches, whose hidden states are like `hidden`."""

    def __init__(
        self, parallel: Parallel, count: int, hidden: Tensor, device: torch.device
    ) -> None:
        self.weight_grads, self.count = parallel.mesh.weight_grads, count
        self.split = parallel.layout.schedule in SPLIT_BACKWARD
        self.modules = [_StageModule(stage) for stage in parallel.own_stages]
        # With the shapes given, torch doesn't run the model an extra time to find them.
        hidden = torch.empty_like(hidden, device="meta", requires_grad=True)
        number = torch.empty(1, dtype=torch.int64, device="meta")
        loss = torch.empty((), device="meta", requires_grad=True)
        stages = [
            pipeline_stage()(
                module,
                module.stage.number,
                len(parallel.stages),
                device,
                input_args=number if module.stage.first else hidden,
                output_args=loss if module.stage.last else hidden,
                group=parallel.mesh["pp"].group,
                # Backward runs once, and leaves the weight gradients for the schedule to place.
                dw_builder=self.weight_grads.take,
            )
            for module in self.modules
        ]
        kind = SCHEDULES[parallel.layout.schedule]
        single = issubclass(kind, pipelining.schedules.PipelineScheduleSingle)
        self.schedule = kind(
            stages[0] if single else stages, count, loss_fn=lambda loss, _: loss, scale_grads=False
        )

    def run(self, run_stage: RunStage) -> None:
        numbers = torch.arange(self.count, device="cpu")
        first = [numbers] if self.modules[0].stage.first else []
        self._hand_over(run_stage)
        try:
            self.schedule.step(*first, number=numbers, target=numbers, return_outputs=False)
        finally:
            self._hand_over(None)

    def _hand_over(self, run_stage: RunStage | None) -> None:
        self.weight_grads.held = self.split and run_stage is not None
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
